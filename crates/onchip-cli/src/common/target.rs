//! The `--target` flag.

use onchip::{Device, DeviceId, DeviceOptions};
use onchip_plan::Target;

use super::{Error, Result};

/// A chip by name, or the one in hand: `device`, `cuda` or `cuda:N`.
pub fn resolve(name: &str) -> Result<Target> {
    let id = if name.eq_ignore_ascii_case("device") { Ok(DeviceId::Cuda(0)) } else { name.parse() };
    let target = match id {
        Ok(id) => Device::open(id, &DeviceOptions::new()).map_err(Error::from).and_then(|device| {
            let mend = "a CPU has no on-chip memory to plan; name a GPU, such as sm_90";
            device.target().ok_or_else(|| Error::input(mend))
        }),
        Err(_) => name.parse().map_err(Error::input),
    };
    target.map_err(|error| error.about(format_args!("--target {name}")))
}
