//! What this machine has, read once.
#![allow(unsafe_code)]

use std::num::NonZero;
use std::sync::OnceLock;

use onchip_core::layer::IntegerDots;
use onchip_core::{Family, Kernels};

/// What could not be read is `None`.
pub(super) struct Machine {
    pub name: String,
    /// The cores that this process may use.
    pub cores: usize,
    /// Best first.
    pub kernels: Vec<Kernels>,
    /// The bytes in the first core's data caches, from L1 to L3.
    pub caches: [Option<usize>; 3],
    pub memory_bytes: Option<usize>,
}

impl Machine {
    pub fn get() -> &'static Self {
        static MACHINE: OnceLock<Machine> = OnceLock::new();
        MACHINE.get_or_init(|| Self {
            name: system::name().unwrap_or_else(|| format!("{} CPU", std::env::consts::ARCH)),
            cores: std::thread::available_parallelism().map_or(1, NonZero::get),
            kernels: kernels(),
            caches: [1, 2, 3].map(|level| system::cache(level).filter(|&bytes| bytes > 0)),
            memory_bytes: system::memory(),
        })
    }
}

fn kernels() -> Vec<Kernels> {
    #[cfg(target_arch = "x86_64")]
    let avx2 = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c");
    #[cfg(target_arch = "x86_64")]
    let avx512 = avx2
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq");
    let families = [
        #[cfg(target_arch = "x86_64")]
        (Family::Avx512, avx512),
        #[cfg(target_arch = "x86_64")]
        (Family::Avx2, avx2),
        #[cfg(target_arch = "aarch64")]
        (Family::Neon, std::arch::is_aarch64_feature_detected!("neon")),
        (Family::Portable, true),
    ];
    let present = families.into_iter().filter(|&(_, present)| present);
    // SAFETY: the CPU has just been found to have all that each of these needs.
    present.map(|(family, _)| unsafe { Kernels::new(family) }).collect()
}

/// The best way to multiply bytes that goes with these kernels.
pub(super) fn integer_dots(kernels: Kernels) -> IntegerDots {
    let has = |feature: &str| match feature {
        #[cfg(target_arch = "x86_64")]
        "avx512bw" => is_x86_feature_detected!("avx512bw"),
        #[cfg(target_arch = "x86_64")]
        "avx512vnni" => is_x86_feature_detected!("avx512vnni"),
        #[cfg(target_arch = "x86_64")]
        "avxvnni" => is_x86_feature_detected!("avxvnni"),
        #[cfg(target_arch = "aarch64")]
        "dotprod" => std::arch::is_aarch64_feature_detected!("dotprod"),
        _ => false,
    };
    // SAFETY: each answer comes from the CPU.
    unsafe { IntegerDots::new(kernels, has) }
}

/// Linux's files. Other systems lack them, and so report nothing.
#[cfg(not(target_vendor = "apple"))]
mod system {
    use std::fs::{self, File};
    use std::io::{BufRead, BufReader};

    pub fn name() -> Option<String> {
        field("/proc/cpuinfo", "model name")
    }

    pub fn memory() -> Option<usize> {
        bytes(&field("/proc/meminfo", "MemTotal")?)
    }

    pub fn cache(level: usize) -> Option<usize> {
        (0..8).find_map(|index| {
            let folder = format!("/sys/devices/system/cpu/cpu0/cache/index{index}");
            let read = |name: &str| fs::read_to_string(format!("{folder}/{name}")).ok();
            let wanted = read("level")?.trim().parse() == Ok(level);
            (wanted && read("type")?.trim() != "Instruction").then(|| bytes(&read("size")?))?
        })
    }

    /// The value on the first line that reads `name: value`.
    fn field(path: &str, name: &str) -> Option<String> {
        BufReader::new(File::open(path).ok()?).lines().map_while(Result::ok).find_map(|line| {
            let (key, value) = line.split_once(':')?;
            (key.trim() == name).then(|| value.trim().to_owned())
        })
    }

    /// Reads sizes such as `32K` and `24576 kB`.
    fn bytes(text: &str) -> Option<usize> {
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
        let unit = match unit.trim() {
            "K" | "kB" => 1 << 10,
            "M" => 1 << 20,
            _ => return None,
        };
        number.parse::<usize>().ok()?.checked_mul(unit)
    }

    #[test]
    fn sizes_are_read_with_their_units() {
        assert_eq!(bytes("32K\n"), Some(32 << 10));
        assert_eq!(bytes("24 kB"), Some(24 << 10));
        assert_eq!(bytes("2M"), Some(2 << 20));
        assert_eq!(bytes("unknown"), None);
    }
}

#[cfg(target_vendor = "apple")]
mod system {
    use std::ffi::{CStr, c_char, c_int, c_void};

    unsafe extern "C" {
        fn sysctlbyname(
            name: *const c_char,
            value: *mut c_void,
            length: *mut usize,
            new_value: *mut c_void,
            new_length: usize,
        ) -> c_int;
    }

    pub fn name() -> Option<String> {
        let text = read::<128>(c"machdep.cpu.brand_string")?;
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into_owned())
    }

    pub fn memory() -> Option<usize> {
        number(c"hw.memsize")
    }

    pub fn cache(level: usize) -> Option<usize> {
        number([c"hw.l1dcachesize", c"hw.l2cachesize", c"hw.l3cachesize"][level - 1])
    }

    fn number(name: &CStr) -> Option<usize> {
        u64::from_le_bytes(read(name)?).try_into().ok()
    }

    fn read<const BYTES: usize>(name: &CStr) -> Option<[u8; BYTES]> {
        let (mut value, mut length, nothing) = ([0; BYTES], BYTES, std::ptr::null_mut());
        // SAFETY: the name ends in a zero, and `length` is the size of `value`.
        let status = unsafe {
            sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut length, nothing, 0)
        };
        (status == 0).then_some(value)
    }
}
