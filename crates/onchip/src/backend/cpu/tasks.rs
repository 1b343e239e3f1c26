//! Numbered tasks that threads claim in order.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Floating-point operations that are worth waking a thread for: some 25 microseconds.
const WORK_PER_THREAD: f64 = 2e6;
/// What starting a task costs, in the same unit.
const TASK_OVERHEAD: f64 = 2e4;

/// How much there is to do.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub tasks: usize,
    /// In floating-point operations, or their equal in time.
    pub work: f64,
}

impl Load {
    fn cost(self) -> f64 {
        self.work + self.tasks as f64 * TASK_OVERHEAD
    }

    /// The threads that it keeps busy, out of `most`.
    pub fn threads(self, most: usize) -> usize {
        ((self.cost() / WORK_PER_THREAD) as usize).min(most).min(self.tasks).max(1)
    }
}

pub(super) struct Tasks {
    next: AtomicUsize,
    count: usize,
    batch: usize,
}

impl Tasks {
    /// Tiny tasks are claimed several at a time, so that threads do not fight over the counter.
    pub fn new(load: Load) -> Self {
        let batch = load.tasks as f64 * (WORK_PER_THREAD / 8.0) / load.cost();
        Self { batch: (batch as usize).max(1), ..Self::one_by_one(load) }
    }

    /// For tasks that may wait for earlier ones: all of those have then been started.
    pub fn one_by_one(load: Load) -> Self {
        Self { next: AtomicUsize::new(0), count: load.tasks, batch: 1 }
    }

    /// Claims tasks, in rising order, until none is left.
    pub fn claim(&self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(|| -> Option<Range<usize>> {
            let first = self.next.fetch_add(self.batch, Relaxed);
            (first < self.count).then(|| first..self.count.min(first + self.batch))
        })
        .flatten()
    }
}
