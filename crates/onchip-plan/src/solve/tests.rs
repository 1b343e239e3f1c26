//! The searches on their own, without the greedy passes that settle most small problems first.

use super::budget::Budget;
use super::problem::{Block, Problem};
use super::rng::Rng;
use super::search::{Model, Search};
use super::{Answer, portfolio, shapes};
use crate::spans::{meet, merge};

fn clash(problem: &Problem, (a, at): (usize, u64), (b, other_at): (usize, u64)) -> bool {
    let (a, b) = (&problem.blocks[a], &problem.blocks[b]);
    at < other_at + b.size && other_at < at + a.size && meet(&a.parts[0].spans, &b.parts[0].spans)
}

fn assert_valid(problem: &Problem, offsets: &[u64], capacity: u64) {
    for (a, (block, &at)) in problem.blocks.iter().zip(offsets).enumerate() {
        assert!(
            at % block.alignment == 0
                && at + block.size <= capacity
                && block.fixed.is_none_or(|fixed| fixed == at)
        );
        assert!(
            (0..a).all(|b| !clash(problem, (a, at), (b, offsets[b]))),
            "{problem:?} {offsets:?}"
        );
    }
}

/// Tries every offset of every block.
fn fits(problem: &Problem, capacity: u64, offsets: &mut Vec<u64>) -> bool {
    let next = offsets.len();
    let Some(block) = problem.blocks.get(next) else { return true };
    (0..(capacity + 1).saturating_sub(block.size)).step_by(block.alignment as usize).any(|at| {
        if block.fixed.is_some_and(|fixed| fixed != at)
            || (0..next).any(|b| clash(problem, (next, at), (b, offsets[b])))
        {
            return false;
        }
        offsets.push(at);
        let found = fits(problem, capacity, offsets);
        offsets.pop();
        found
    })
}

fn random_problem(rng: &mut Rng) -> Problem {
    let (aligned, gapped, pinned) = (rng.below(2), rng.below(2), rng.below(3));
    let blocks = (0..4 + rng.below(4)).map(|nth| {
        let span = |rng: &mut Rng| {
            let start = rng.below(6) as u64;
            start..start + 1 + rng.below(3) as u64
        };
        let mut spans: Vec<_> = (0..1 + gapped * rng.below(2)).map(|_| span(rng)).collect();
        merge(&mut spans);
        let alignment = 1 + (aligned * rng.below(4)) as u64;
        let fixed = (nth == 0 && pinned == 0).then(|| alignment * rng.below(3) as u64);
        Block { fixed, ..Block::solid(1 + rng.below(4) as u64, alignment, spans) }
    });
    Problem::new(blocks.collect())
}

#[test]
fn both_complete_searches_agree_with_brute_force() {
    let mut rng = Rng::default();
    let mut proofs = 0;
    for _ in 0..4000 {
        let problem = random_problem(&mut rng);
        let (bound, load) = (problem.lower_bound(), problem.loads().into_iter().max().unwrap());
        for capacity in load.. {
            let expected = fits(&problem, capacity, &mut Vec::new());
            assert!(capacity >= bound || !expected, "the bound {bound} is too high: {problem:?}");
            let budget = &mut Budget::new(None);
            for answer in [
                portfolio::fit(&problem, capacity, &mut rng, budget),
                shapes::search(&problem, capacity, budget),
            ] {
                match answer {
                    Answer::Found(offsets) => assert_valid(&problem, &offsets, capacity),
                    Answer::Impossible => assert!(!expected, "it fits {capacity}: {problem:?}"),
                    Answer::Stopped => panic!("stopped with no limit"),
                }
            }
            proofs += usize::from(!expected && capacity >= bound);
            if expected {
                break;
            }
        }
    }
    assert!(proofs > 500, "only {proofs} cases needed a search to refute");
}

/// A full rectangle, filled from the bottom with pieces that no straight cut need separate.
fn jigsaw(rng: &mut Rng, width: usize, height: u64) -> Problem {
    let (mut tops, mut blocks) = (vec![0; width], Vec::new());
    while let Some(start) = (0..width).filter(|&at| tops[at] < height).min_by_key(|&at| tops[at]) {
        let level = tops[start..].iter().take_while(|&&top| top == tops[start]).count();
        let (end, size) =
            (start + 1 + rng.below(level), (1 + rng.below(6) as u64).min(height - tops[start]));
        tops[start..end].iter_mut().for_each(|top| *top += size);
        blocks.push(Block::solid(size, 1, std::iter::once(start as u64..end as u64).collect()));
        // Start some pieces further right, or every row would be cut where the one below is.
        tops.reverse();
        blocks.iter_mut().for_each(|block| {
            let span = &mut block.parts[0].spans[0];
            *span = width as u64 - span.end..width as u64 - span.start;
        });
    }
    blocks.retain(|_| rng.below(12) > 0);
    Problem::new(blocks)
}

#[test]
fn no_rule_prunes_the_last_solution_of_a_tight_problem() {
    let mut rng = Rng::default();
    for _ in 0..1500 {
        let problem = jigsaw(&mut rng, 9, 14);
        let model = Model::new(&problem);
        match Search::new(&model, 14)
            .map(|mut search| search.run(u64::MAX, &mut rng, &mut Budget::new(None)))
        {
            Some(Answer::Found(offsets)) => assert_valid(&problem, &offsets, 14),
            _ => panic!("no placement of {problem:?}"),
        }
    }
}
