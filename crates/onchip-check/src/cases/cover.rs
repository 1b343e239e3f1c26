//! A few rows that between them hold every pair of values.

use crate::random::Random;

/// For each option, the levels that a row may take.
pub(super) type Choices = Vec<Vec<usize>>;

/// An option and one of its levels.
type Level = (usize, usize);

/// No option has more levels.
const LEVELS: usize = 4;
/// The rows that are tried for each one that is kept.
const TRIES: usize = 32;

/// Rows of one level for each option. Each fits one of `allowed`, and every pair that fits any is in a row.
pub(super) fn cover(allowed: &[Choices]) -> Vec<Vec<usize>> {
    let mut missing = Missing::new(allowed);
    let (mut random, mut rows) = (Random::new(1), Vec::new());
    while let Some(pair) = missing.scarcest() {
        let holds_pair =
            |choices: &&Choices| pair.iter().all(|(at, level)| choices[*at].contains(level));
        let tries = allowed.iter().filter(holds_pair).cycle().take(TRIES).map(|choices| {
            let mut choices = choices.clone();
            pair.iter().for_each(|&(option, level)| choices[option] = vec![level]);
            missing.climb(&choices, &mut random)
        });
        let worth =
            |row: &Vec<usize>| -> usize { levels(row).map(|level| missing.gain(row, level)).sum() };
        let row = tries.max_by_key(worth).expect("only pairs that fit are missing");
        for a in levels(&row) {
            levels(&row).for_each(|b| missing.worth[slot(a)][slot(b)] = 0);
        }
        rows.push(row);
    }
    rows
}

fn levels(row: &[usize]) -> impl Iterator<Item = Level> {
    row.iter().copied().enumerate()
}

fn slot((option, level): Level) -> usize {
    option * LEVELS + level
}

/// The pairs that are in no row yet.
struct Missing {
    /// 0 once a pair is in a row. Pairs of options with many levels need the most rows, so count for more.
    worth: Vec<Vec<usize>>,
}

impl Missing {
    fn new(allowed: &[Choices]) -> Self {
        let options = allowed[0].len();
        let count = |option: usize| {
            allowed.iter().flat_map(|x| &x[option]).max().map_or(0, |most| most + 1)
        };
        let counts: Vec<_> = (0..options).map(count).collect();
        assert!(counts.iter().all(|&count| count <= LEVELS));
        let mut worth = vec![vec![0; options * LEVELS]; options * LEVELS];
        for choices in allowed {
            let all =
                || (0..options).flat_map(|at| choices[at].iter().map(move |&level| (at, level)));
            for (a, b) in all().flat_map(|a| all().map(move |b| (a, b))).filter(|(a, b)| a.0 != b.0)
            {
                worth[slot(a)][slot(b)] = (counts[a.0] * counts[b.0]).pow(2);
            }
        }
        Self { worth }
    }

    fn scarcest(&self) -> Option<[Level; 2]> {
        let slots = 0..self.worth.len();
        let pairs = slots.clone().flat_map(|a| slots.clone().map(move |b| [a, b]));
        let pair =
            pairs.filter(|&[a, b]| self.worth[a][b] > 0).max_by_key(|&[a, b]| self.worth[a][b])?;
        Some(pair.map(|slot| (slot / LEVELS, slot % LEVELS)))
    }

    /// The worth of the pairs that a level makes with the rest of a row.
    fn gain(&self, row: &[usize], level: Level) -> usize {
        levels(row).map(|other| self.worth[slot(level)][slot(other)]).sum()
    }

    /// Starts from a random row, and improves one option at a time.
    fn climb(&self, choices: &Choices, random: &mut Random) -> Vec<usize> {
        let mut row: Vec<_> =
            choices.iter().map(|levels| levels[random.below(levels.len())]).collect();
        for option in (0..3 * row.len()).map(|step| step % choices.len()) {
            for &level in &choices[option] {
                if self.gain(&row, (option, level)) > self.gain(&row, (option, row[option])) {
                    row[option] = level;
                }
            }
        }
        row
    }
}
