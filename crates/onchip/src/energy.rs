//! The energy that a device uses.

use std::fmt;

use crate::backend::EnergyCounter;
use crate::device::Device;

/// Reads the energy that a device's hardware uses, for all programs together.
///
/// A CPU needs Linux: it is the sum of RAPL's packages, or else of hwmon's sockets, or else hwmon's only
/// counter. A CUDA card needs NVML, which comes with the driver, and Volta or later. wgpu has no counter.
pub struct EnergyMeter {
    /// Gone once it has failed, since what was used meanwhile is lost.
    counter: Option<Box<dyn EnergyCounter>>,
    joules: f64,
}

impl EnergyMeter {
    /// Starts to count, unless the device has no counter that this process may read.
    pub fn start(device: &Device) -> Option<Self> {
        Some(Self { counter: Some(device.backend().energy_counter()?), joules: 0.0 })
    }

    /// The joules since the start, unless the counter has failed. It does not wait for queued work.
    ///
    /// RAPL moves about once a millisecond and NVML about every tenth of a second. Read a CPU's meter at
    /// least once a minute, since its counters go round.
    pub fn joules(&mut self) -> Option<f64> {
        let mut counter = self.counter.take()?;
        self.joules += counter.read()?;
        self.counter = Some(counter);
        Some(self.joules)
    }
}

impl fmt::Debug for EnergyMeter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "EnergyMeter({} J at the last reading)", self.joules)
    }
}
