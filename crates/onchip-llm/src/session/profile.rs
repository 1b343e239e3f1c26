//! Where the time of a pass goes.

use std::time::{Duration, Instant};

use onchip::{Device, Result};

/// A stopwatch that does nothing unless it is on.
pub(super) struct Profile {
    /// When the operation in hand began.
    since: Option<Instant>,
    pub totals: Vec<(&'static str, Duration)>,
}

impl Profile {
    pub fn new(on: bool) -> Self {
        Self { since: on.then(Instant::now), totals: Vec::new() }
    }

    pub fn is_on(&self) -> bool {
        self.since.is_some()
    }

    /// Leaves out the time since the last operation.
    pub fn resume(&mut self) {
        self.since = self.since.map(|_| Instant::now());
    }

    /// Waits for the device, and charges the time since the last operation to this one.
    pub fn charge(&mut self, device: &Device, operation: &'static str) -> Result<()> {
        let Some(since) = self.since else { return Ok(()) };
        device.synchronize()?;
        match self.totals.iter_mut().find(|(name, _)| *name == operation) {
            Some((_, total)) => *total += since.elapsed(),
            None => self.totals.push((operation, since.elapsed())),
        }
        self.resume();
        Ok(())
    }
}
