//! Keeps memory that a recording uses from being freed while it can still be replayed.

use std::collections::BTreeMap;
use std::ops::Range;

/// Pinned addresses, and the allocations that were let go of while they held one.
pub(super) struct Pins<T> {
    counts: BTreeMap<u64, usize>,
    waiting: Vec<(Range<u64>, T)>,
}

impl<T> Default for Pins<T> {
    fn default() -> Self {
        Self { counts: BTreeMap::new(), waiting: Vec::new() }
    }
}

impl<T> Pins<T> {
    pub fn pin(&mut self, address: u64) {
        *self.counts.entry(address).or_default() += 1;
    }

    /// Gives `allocation` back if it may be freed now; otherwise `unpin` will.
    pub fn release(&mut self, range: Range<u64>, allocation: T) -> Option<T> {
        if self.counts.range(range.clone()).next().is_none() {
            return Some(allocation);
        }
        self.waiting.push((range, allocation));
        None
    }

    /// Takes back one pin on each address, and gives the allocations that may now be freed.
    pub fn unpin(&mut self, addresses: &[u64]) -> Vec<T> {
        for address in addresses {
            match self.counts.get_mut(address) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.counts.remove(address)),
            }
        }
        let waiting = std::mem::take(&mut self.waiting).into_iter();
        waiting.filter_map(|(range, allocation)| self.release(range, allocation)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_freed_when_its_last_pin_goes() {
        let mut pins = Pins::default();
        [100, 100, 250].into_iter().for_each(|address| pins.pin(address));
        assert_eq!(pins.release(0..100, "before"), Some("before"));
        assert_eq!(pins.release(100..200, "twice"), None);
        assert_eq!(pins.release(200..300, "inside"), None);
        assert_eq!(pins.unpin(&[100, 250]), ["inside"]);
        assert_eq!(pins.unpin(&[100]), ["twice"]);
    }
}
