//! Remembers how much scratch recent calls took, so that the next like them is lent enough at once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Lending this much too much is cheaper than a refusal whenever two kinds of layer alternate.
const SPARE_BYTES: usize = 32 << 20;
const SIZE_BITS: u32 = 40;

/// Each holds a tag above a size. A lost or mistaken entry costs only time.
static SLOTS: [AtomicU64; 256] = [const { AtomicU64::new(0) }; 256];

/// The kinds of call whose sizes are kept apart.
#[derive(Clone, Copy)]
pub enum Pass {
    Forward = 1,
    OverCache,
    Backward,
    Append,
    Product,
}

/// The entry for one kind of call on new tokens of one shape. The keys, which grow, are no part of it.
#[derive(Clone, Copy)]
pub struct Hint(u64);

impl Hint {
    pub fn new(pass: Pass, shape: &[usize]) -> Self {
        let mix = |hash: u64, &size: &usize| {
            (hash.rotate_left(23) ^ size as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        Self(shape.iter().fold(pass as u64, mix))
    }

    pub fn bytes(self) -> usize {
        let entry = self.slot().load(Relaxed) ^ self.tag();
        if entry >> SIZE_BITS == 0 { entry as usize } else { 0 }
    }

    pub fn record(self, lent: usize, needed: usize) {
        if needed > lent || lent - needed > SPARE_BYTES {
            self.slot().store(self.tag() ^ needed as u64, Relaxed);
        }
    }

    pub fn forget(self) {
        self.slot().store(0, Relaxed);
    }

    fn slot(self) -> &'static AtomicU64 {
        &SLOTS[(self.0 >> 56) as usize]
    }

    fn tag(self) -> u64 {
        self.0 >> 32 << SIZE_BITS
    }
}
