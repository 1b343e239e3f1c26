//! A card's counter of energy, through NVML. The library is loaded when it is first asked for.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;

use super::driver::{call, output};
use super::gpu::Gpu;
use crate::backend::EnergyCounter;

const LIBRARY: &str = if cfg!(windows) { "nvml.dll" } else { "libnvidia-ml.so.1" };
const SUCCESS: c_int = 0;

type Find = unsafe extern "C" fn(name: *const c_char, card: *mut *mut c_void) -> c_int;
type Total = unsafe extern "C" fn(card: *mut c_void, millijoules: *mut u64) -> c_int;

#[derive(Clone, Copy)]
struct Nvml {
    /// By UUID, and by place on the bus. NVML numbers the cards otherwise than CUDA does.
    find: [Find; 2],
    total: Total,
}

impl Nvml {
    fn get() -> Option<Self> {
        static LOADED: OnceLock<Option<Nvml>> = OnceLock::new();
        // SAFETY: these are the signatures in nvml.h, and the library is never unloaded.
        *LOADED.get_or_init(|| unsafe {
            let library = Box::leak(Box::new(Library::new(LIBRARY).ok()?));
            let start = *library.get::<unsafe extern "C" fn() -> c_int>("nvmlInit_v2").ok()?;
            let find = |name| library.get::<Find>(name).ok().map(|symbol| *symbol);
            let nvml = Self {
                find: [
                    find("nvmlDeviceGetHandleByUUID")?,
                    find("nvmlDeviceGetHandleByPciBusId_v2")?,
                ],
                total: *library.get::<Total>("nvmlDeviceGetTotalEnergyConsumption").ok()?,
            };
            (start() == SUCCESS).then_some(nvml)
        })
    }

    fn counter(self, names: [Option<String>; 2]) -> Option<Counter> {
        let card = self.find.into_iter().zip(names).find_map(|(find, name)| {
            let (name, mut card) = (CString::new(name?).ok()?, null_mut());
            // SAFETY: the name ends in a zero, and the call writes one handle.
            (unsafe { find(name.as_ptr(), &raw mut card) } == SUCCESS).then_some(card)
        })?;
        let counter = Counter { total: self.total, card, last: 0 };
        Some(Counter { last: counter.millijoules()?, ..counter })
    }
}

struct Counter {
    total: Total,
    card: *mut c_void,
    last: u64,
}

// SAFETY: NVML may be called from any thread.
unsafe impl Send for Counter {}
// SAFETY: as above.
unsafe impl Sync for Counter {}

impl Counter {
    /// Since the driver was loaded.
    fn millijoules(&self) -> Option<u64> {
        let mut total = 0;
        // SAFETY: NVML gave out the handle and is never shut down. The call writes one integer.
        (unsafe { (self.total)(self.card, &raw mut total) } == SUCCESS).then_some(total)
    }
}

impl EnergyCounter for Counter {
    fn read(&mut self) -> Option<f64> {
        let now = self.millijoules()?;
        Some(now.checked_sub(std::mem::replace(&mut self.last, now))? as f64 / 1e3)
    }
}

impl Gpu {
    pub fn energy_counter(&self) -> Option<Box<dyn EnergyCounter>> {
        let mut bus = [0_u8; 32];
        // SAFETY: the driver has started, and each call writes only the output that it is given.
        let (uuid, found) = unsafe {
            let device = output(|device| call!(cuDeviceGet(device, self.ordinal as i32))).ok()?;
            let uuid = output(|uuid| call!(cuDeviceGetUuid_v2(uuid, device)));
            (uuid, call!(cuDeviceGetPCIBusId(bus.as_mut_ptr().cast(), 31, device)))
        };
        let uuid = uuid.ok().map(|uuid| uuid_name(bytemuck::cast(uuid.bytes)));
        let bus = found.ok().map(|()| String::from_utf8_lossy(&bus).replace('\0', ""));
        Some(Box::new(Nvml::get()?.counter([uuid, bus])?))
    }
}

fn uuid_name(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    static MILLIJOULES: AtomicU64 = AtomicU64::new(7000);

    extern "C" fn absent(_: *const c_char, _: *mut *mut c_void) -> c_int {
        6
    }

    extern "C" fn present(_: *const c_char, _: *mut *mut c_void) -> c_int {
        SUCCESS
    }

    unsafe extern "C" fn total(_: *mut c_void, millijoules: *mut u64) -> c_int {
        // SAFETY: the caller gives room for one integer.
        unsafe { millijoules.write(MILLIJOULES.load(Relaxed)) };
        SUCCESS
    }

    #[test]
    fn a_stand_in_for_nvml_is_read_in_joules() {
        let name = uuid_name(std::array::from_fn(|index| index as u8));
        assert_eq!(name, "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f");
        let counter = |find| Nvml { find, total }.counter([(); 2].map(|()| Some(name.clone())));
        assert!(counter([absent, absent]).is_none());
        let mut counter = counter([absent, present]).unwrap();
        let after = |millijoules| {
            MILLIJOULES.store(millijoules, Relaxed);
            counter.read()
        };
        assert_eq!([8500, 8500, 3].map(after), [Some(1.5), Some(0.0), None]);
    }
}
