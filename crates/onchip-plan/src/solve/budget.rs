//! Limits on a search: counted work, which repeats exactly, and the clock, which does not.

use std::time::Instant;

/// Work between looks at the clock.
const CLOCK_INTERVAL: u64 = 100_000;

/// Counts work in units of about one inner-loop step.
#[derive(Debug)]
pub(crate) struct Budget {
    spent: u64,
    limit: u64,
    deadline: Option<Instant>,
    next_look: u64,
    late: bool,
}

impl Budget {
    pub fn new(deadline: Option<Instant>) -> Self {
        Self { spent: 0, limit: u64::MAX, deadline, next_look: 0, late: false }
    }

    pub fn spend(&mut self, work: usize) {
        self.spent += work as u64;
    }

    pub fn spent(&self) -> u64 {
        self.spent
    }

    pub fn exhausted(&mut self) -> bool {
        if self.spent >= self.next_look {
            self.next_look = self.spent + CLOCK_INTERVAL;
            self.late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        }
        self.late || self.spent >= self.limit
    }

    /// Runs `task` with at most `work` of what is left.
    pub fn slice<T>(&mut self, work: u64, task: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.limit;
        self.limit = outer.min(self.spent.saturating_add(work));
        let result = task(self);
        self.limit = outer;
        result
    }
}
