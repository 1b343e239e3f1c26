//! What a power mode asks of the threads in a call.
#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::time::Duration;

use super::system::System;
use crate::spec::PowerMode;

/// One bit for each of the first 1,024 CPUs.
type CpuSet = [usize; 1024 / usize::BITS as usize];

#[derive(Clone, Copy)]
pub(super) struct Manner {
    /// How long a thread looks for news before it sleeps.
    pub spin: Duration,
    /// The only CPUs that work.
    cpus: Option<&'static CpuSet>,
}

impl Manner {
    /// It spins for long enough to bridge the gap between a model's calls.
    pub const BALANCED: Self = Self { spin: Duration::from_micros(100), cpus: None };

    /// With the threads that it uses by default, out of `cores`.
    pub fn of(mode: PowerMode, cores: usize) -> (Self, usize) {
        static LITTLE: OnceLock<Option<(CpuSet, usize)>> = OnceLock::new();
        match mode {
            PowerMode::Balanced => (Self::BALANCED, cores),
            PowerMode::Performance => (Self { spin: Duration::from_millis(5), cpus: None }, cores),
            PowerMode::Saver => {
                let find =
                    || System::real().cores().get(1).map(|x| (set_of(&x.numbers), x.numbers.len()));
                let little = LITTLE.get_or_init(find).as_ref();
                let threads = little.map_or(cores / 2, |&(_, count)| count).clamp(1, cores);
                (Self { spin: Duration::ZERO, cpus: little.map(|(set, _)| set) }, threads)
            }
        }
    }

    /// Runs `work` on this thread, which is held to the manner's CPUs for so long.
    pub fn confine(self, work: impl FnOnce()) {
        struct Restore(CpuSet);
        impl Drop for Restore {
            fn drop(&mut self) {
                swap_affinity(&self.0);
            }
        }
        let _restore = self.cpus.and_then(swap_affinity).map(Restore);
        work();
    }
}

fn set_of(numbers: &[usize]) -> CpuSet {
    let (mut set, bits) = (CpuSet::default(), usize::BITS as usize);
    for number in numbers.iter().filter(|&&number| number < 1024) {
        set[number / bits] |= 1 << (number % bits);
    }
    set
}

/// Sets the CPUs of this thread and returns those that it had, unless the system refuses.
#[cfg(any(target_os = "linux", target_os = "android"))]
fn swap_affinity(set: &CpuSet) -> Option<CpuSet> {
    unsafe extern "C" {
        fn sched_getaffinity(thread: i32, bytes: usize, set: *mut CpuSet) -> i32;
        fn sched_setaffinity(thread: i32, bytes: usize, set: *const CpuSet) -> i32;
    }
    let (mut old, bytes) = (CpuSet::default(), size_of::<CpuSet>());
    // SAFETY: both sets have that many bytes, and thread 0 is this one.
    unsafe {
        (sched_getaffinity(0, bytes, &mut old) == 0 && sched_setaffinity(0, bytes, set) == 0)
            .then_some(old)
    }
}

/// Little cores are found only on Linux.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn swap_affinity(_: &CpuSet) -> Option<CpuSet> {
    None
}

#[cfg(target_os = "linux")]
#[test]
fn a_thread_is_confined_only_while_it_works() {
    let allowed = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        status
            .lines()
            .find_map(|line| Some(line.strip_prefix("Cpus_allowed_list:")?.trim().to_owned()))
    };
    let (before, first) = (allowed(), System::real().cores()[0].numbers[0]);
    let manner = Manner { spin: Duration::ZERO, cpus: Some(Box::leak(Box::new(set_of(&[first])))) };
    manner.confine(|| assert_eq!(allowed(), Some(first.to_string())));
    assert_eq!(allowed(), before);
}
