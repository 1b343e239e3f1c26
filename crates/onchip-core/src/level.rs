//! The cache into which a kernel asks for long runs of main memory that it reads just once.

use crate::simd::Simd;

/// A level of the caches. It changes no result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Level {
    L1,
    L2,
}

impl Level {
    /// The better one for long runs on this CPU.
    #[inline(always)]
    pub fn for_runs() -> Self {
        if is_zen4_or_later() { Self::L2 } else { Self::L1 }
    }

    /// Asks for the cache line at `address`, which need not be valid.
    #[inline(always)]
    pub fn prefetch<S: Simd>(self, s: S, address: *const u8) {
        match self {
            Self::L1 => s.prefetch_near(address),
            Self::L2 => s.prefetch(address),
        }
    }
}

/// These read main memory up to half as fast again when it is asked into L2.
#[cfg(target_arch = "x86_64")]
fn is_zen4_or_later() -> bool {
    use core::arch::x86_64::{__cpuid, __cpuid_count};
    use core::sync::atomic::{AtomicU8, Ordering::Relaxed};

    // In a virtual machine, asking takes microseconds.
    const UNKNOWN: u8 = 2;
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    if ANSWER.load(Relaxed) == UNKNOWN {
        let maker = __cpuid(0);
        let is_amd = maker.ebx.to_le_bytes() == *b"Auth";
        // Zen 3 has the same family number, but no AVX-512.
        let has_avx512 = maker.eax >= 7 && __cpuid_count(7, 0).ebx & (1 << 16) != 0;
        ANSWER.store(u8::from(is_amd && has_avx512), Relaxed);
    }
    ANSWER.load(Relaxed) == 1
}

#[cfg(not(target_arch = "x86_64"))]
const fn is_zen4_or_later() -> bool {
    false
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn only_amd_cores_with_avx512_ask_into_l2() {
        // No other maker has SSE4a.
        let is_zen4 = is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("avx512f");
        let expected = if is_zen4 { Level::L2 } else { Level::L1 };
        assert_eq!([Level::for_runs(), Level::for_runs()], [expected; 2]);
    }
}
