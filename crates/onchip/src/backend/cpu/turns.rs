//! Threads that take turns at a tile of the keys' gradients.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread;
use std::time::Duration;

use onchip_core::Turns;

use super::manner::Manner;
use super::pool;

/// The turns of one KV head of one sequence. Tasks start in the order of their turns, so the one that
/// is waited for is always running.
pub(super) struct Counted<'a> {
    pub counters: &'a [AtomicU32],
    pub failed: &'a AtomicBool,
}

impl Turns for Counted<'_> {
    fn take(&self, tile: usize, earlier: usize) {
        // A long wait means that the other thread has lost its core, perhaps to this one.
        while !pool::spin_until(Manner::BALANCED.spin, || {
            self.counters[tile].load(Acquire) == earlier as u32
        }) {
            assert!(!self.failed.load(Relaxed), "another thread of this call has panicked");
            thread::sleep(Duration::from_micros(50));
        }
    }

    fn pass(&self, tile: usize) {
        self.counters[tile].fetch_add(1, Release);
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.failed.store(true, Relaxed);
        }
    }
}
