//! What a run of the suite tells.

use std::fmt;

/// Something that happened in a run, told as soon as it does.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A word on what the suite is busy with.
    Progress(&'a str),
    /// A case is about to run.
    Starting {
        /// The case's name.
        case: &'a str,
        /// As in [`Outcome::family`].
        family: &'a str,
    },
    /// One pass of a case has ended.
    Finished(&'a Outcome),
}

/// How one pass of one case ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Status {
    /// Every result was right.
    Passed,
    /// What was wrong.
    Failed(String),
    /// Why it did not run.
    Skipped(String),
}

/// One pass of one case in one kernel family. It prints as one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The case's name.
    pub case: String,
    /// The family that was forced, with any limit that it ran under, such as `mma/99KiB`.
    pub family: String,
    /// `forward`, `backward`, `merge`, `append`, or one of the layer's operations, such as `matmul`.
    pub pass: &'static str,
    /// The kernel's name, if one was chosen.
    pub kernel: String,
    /// How it ended.
    pub status: Status,
    /// The tensor that came nearest to its tolerance, and the share of it that it used.
    pub nearest: Option<(&'static str, f64)>,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { case, family, pass, kernel, status, nearest } = self;
        let (word, detail) = match (status, nearest) {
            (Status::Passed, Some((tensor, share))) => {
                ("ok", format!("{tensor} uses {share:.2} of its tolerance"))
            }
            (Status::Passed, None) => ("ok", "passed".into()),
            (Status::Failed(faults), _) => ("FAIL", faults.clone()),
            (Status::Skipped(reason), _) => ("skip", reason.clone()),
        };
        let kernel = if kernel.is_empty() { String::new() } else { format!(" ({kernel})") };
        write!(f, "{word} {case} {family} {pass}{kernel}: {detail}")
    }
}

/// All that a run on one device found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// Every pass that was tried, in order.
    pub outcomes: Vec<Outcome>,
    /// The cases that never ran, because a driver error left the device unusable.
    pub cases_not_run: usize,
    /// The cases that were left when the time limit came.
    pub cases_out_of_time: usize,
}

impl Summary {
    /// The passes that failed.
    pub fn failures(&self) -> impl Iterator<Item = &Outcome> {
        self.outcomes.iter().filter(|outcome| matches!(outcome.status, Status::Failed(_)))
    }

    /// Each family, with how many passes passed, failed and were skipped.
    #[doc(hidden)]
    pub fn counts(&self) -> Vec<(&str, [usize; 3])> {
        tally(self.outcomes.iter().map(|outcome| {
            let column = match outcome.status {
                Status::Passed => 0,
                Status::Failed(_) => 1,
                Status::Skipped(_) => 2,
            };
            (outcome.family.as_str(), column)
        }))
    }

    /// Each family and reason for a skip, with how many passes it covers.
    #[doc(hidden)]
    pub fn skips(&self) -> Vec<((&str, &str), usize)> {
        let skips = self.outcomes.iter().filter_map(|outcome| match &outcome.status {
            Status::Skipped(reason) => Some(((outcome.family.as_str(), reason.as_str()), 0)),
            _ => None,
        });
        tally(skips).into_iter().map(|(key, [count])| (key, count)).collect()
    }
}

/// Counts each key's columns, keeping the keys in the order in which they first came.
fn tally<K: PartialEq, const N: usize>(
    items: impl Iterator<Item = (K, usize)>,
) -> Vec<(K, [usize; N])> {
    let mut rows: Vec<(K, [usize; N])> = Vec::new();
    for (key, column) in items {
        let row = rows.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
            rows.push((key, [0; N]));
            rows.len() - 1
        });
        rows[row].1[column] += 1;
    }
    rows
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((family, reason), count) in self.skips() {
            writeln!(f, "skipped: {count} passes in {family}: {reason}")?;
        }
        for (family, [passed, failed, skipped]) in self.counts() {
            if let left @ 1.. = self.cases_out_of_time {
                writeln!(f, "skipped: {left} cases in {family}: the time limit came")?;
            }
            writeln!(f, "{family}: {passed} passed, {failed} failed, {skipped} skipped")?;
        }
        if self.cases_not_run > 0 {
            writeln!(f, "stopped by a driver error; {} cases did not run", self.cases_not_run)?;
        }
        Ok(())
    }
}
