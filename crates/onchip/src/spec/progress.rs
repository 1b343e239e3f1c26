//! Watching and stopping a long call.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::error::{Result, ensure};

/// Lets other threads watch a call of [`Attention`](crate::Attention) on a CPU, and cancel it. It serves
/// one call at a time.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicUsize,
    total: AtomicUsize,
    cancelled: AtomicBool,
}

impl Progress {
    /// One that no call has started on.
    pub fn new() -> Self {
        Self::default()
    }

    /// The share of the latest call's blocks that are done. It is 1 only once the call has succeeded.
    pub fn fraction(&self) -> f64 {
        (self.done.load(Relaxed) as f64 / self.total.load(Relaxed).max(1) as f64).min(1.0)
    }

    /// Ends the call once each thread has finished its block, and any later call at once. They fail with
    /// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), and leave their results partly written.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    /// Starts on so many steps. What follows them counts as one more.
    pub(crate) fn begin(&self, steps: usize) {
        self.done.store(0, Relaxed);
        self.total.store(steps.saturating_add(1), Relaxed);
    }

    pub(crate) fn advance(&self, steps: usize) {
        self.done.fetch_add(steps, Relaxed);
    }

    pub(crate) fn finish(&self) {
        self.done.store(self.total.load(Relaxed), Relaxed);
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            !self.is_cancelled(),
            Cancelled,
            "the call was cancelled; its results are incomplete"
        );
        Ok(())
    }
}
