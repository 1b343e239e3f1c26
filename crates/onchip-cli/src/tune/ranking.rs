//! Which of several timed kernels is the best.

use std::time::Duration;

use crate::bench::timing::geometric_mean;

/// Less of a gain than this is no more than noise.
const MARGIN: f64 = 1.01;

pub struct Timed {
    pub label: String,
    /// One for each shape.
    pub times: Vec<Duration>,
}

impl Timed {
    /// Short shapes count as much as long ones.
    fn score(&self) -> f64 {
        geometric_mean(self.times.iter().map(Duration::as_secs_f64))
    }
}

/// The usual time of runs that followed each other. A card is quicker until it meets its power limit, and then
/// swings about it, so this is the mean of the middle half of the last two thirds.
pub fn settled(mut times: Vec<Duration>) -> Duration {
    let mut late = times.split_off(times.len() / 3);
    late.sort_unstable();
    let middle = &late[late.len() / 4..late.len() - late.len() / 4];
    middle.iter().sum::<Duration>() / middle.len() as u32
}

pub fn quickest_first(all: &mut [Timed]) {
    all.sort_by(|a, b| a.score().total_cmp(&b.score()));
}

/// The quickest, if it is clearly quicker than the default.
pub fn winner<'a>(all: &'a [Timed], default: &'a str) -> &'a str {
    let score = |timed: &Timed| timed.score() * if timed.label == default { 1.0 } else { MARGIN };
    all.iter().min_by(|a, b| score(a).total_cmp(&score(b))).map_or(default, |timed| &timed.label)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timed(label: &str, micros: [u64; 2]) -> Timed {
        Timed { label: label.into(), times: micros.map(Duration::from_micros).into() }
    }

    #[test]
    fn a_quick_start_and_a_stray_run_do_not_count() {
        let times = [5, 5, 9, 90, 11, 1].map(Duration::from_micros);
        assert_eq!(settled(times.into()), Duration::from_micros(10));
    }

    #[test]
    fn the_default_stays_unless_it_is_clearly_beaten() {
        let against = |micros| [timed("other", micros), timed("default", [100, 10_000])];
        assert_eq!(winner(&against([100, 9_900]), "default"), "default");
        assert_eq!(winner(&against([90, 10_100]), "default"), "other");
        assert_eq!(winner(&against([120, 9_000]), "default"), "default");
    }
}
