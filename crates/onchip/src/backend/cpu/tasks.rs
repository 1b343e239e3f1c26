//! Numbered tasks that threads claim in order.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::spec::Progress;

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

    /// Leaves out the tasks before `first`.
    pub fn starting_at(self, first: usize) -> Self {
        Self { next: AtomicUsize::new(first), ..self }
    }

    /// The first task that no thread has claimed.
    pub fn unclaimed(&self) -> Option<usize> {
        Some(self.next.load(Relaxed)).filter(|&next| next < self.count)
    }

    /// Claims tasks, in rising order, until none is left.
    pub fn claim(&self) -> impl Iterator<Item = usize> {
        self.claim_until(None, None)
    }

    /// As [`claim`](Self::claim), but counts them in `progress`. It stops if that is cancelled or, having
    /// claimed some, at `until`. Every task that has been claimed is handed out.
    pub fn claim_until(
        &self,
        progress: Option<&Progress>,
        until: Option<Instant>,
    ) -> impl Iterator<Item = usize> {
        let mut finished = 0;
        std::iter::from_fn(move || -> Option<Range<usize>> {
            progress.inspect(|progress| progress.advance(finished));
            let is_late = finished > 0 && until.is_some_and(|until| Instant::now() >= until);
            if is_late || progress.is_some_and(Progress::is_cancelled) {
                return None;
            }
            let first = self.next.fetch_add(self.batch, Relaxed);
            let claimed = first..self.count.min(first + self.batch);
            finished = claimed.len();
            (finished > 0).then_some(claimed)
        })
        .flatten()
    }
}
