//! The flags that choose a device.

use std::num::NonZeroUsize;

use onchip::{Device, DeviceId, DeviceOptions, PowerMode};

use super::{Error, Result, warn};

/// For clap: `#[command(flatten)]`.
#[derive(clap::Args, Clone, Debug)]
pub struct DeviceArgs {
    /// Where to run: auto, cpu, cuda, cuda:N, wgpu or wgpu:N
    #[arg(long, default_value = "auto")]
    pub device: DeviceId,
    /// Use at most this many CPU threads
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// How a CPU trades speed for energy: saver, balanced or performance
    #[arg(long, value_name = "MODE", default_value_t)]
    pub power: PowerMode,
    /// Use only this kernel family; `onchip devices` lists them
    #[arg(long, value_name = "NAME")]
    pub family: Option<String>,
}

impl DeviceArgs {
    /// The limits that the flags set, but for the family.
    pub fn limits(&self) -> DeviceOptions {
        self.threads
            .into_iter()
            .fold(DeviceOptions::new().power(self.power), |options, n| options.threads(n.get()))
    }

    /// All that the flags set.
    pub fn options(&self) -> DeviceOptions {
        self.family.iter().fold(self.limits(), |options, name| options.family(name))
    }

    /// Holds the f64 reference to `--threads` too.
    pub fn cap_reference_threads(&self) {
        if let Some((threads, cores)) = self.threads.zip(std::thread::available_parallelism().ok())
        {
            // It fails only if the pool is already in use, and no command comes here that late.
            let _ = rayon::ThreadPoolBuilder::new()
                .num_threads(threads.min(cores).get())
                .build_global();
        }
    }

    /// Opens the device, with a warning if `auto` has to pass over a GPU.
    pub fn open(&self) -> Result<Device> {
        let device = Device::open(self.device, &self.options())
            .map_err(|error| Error::from(error).about(format_args!("--device {}", self.device)))?;
        if self.device == DeviceId::Auto && device.id() == DeviceId::Cpu {
            for gpu in DeviceId::detect().into_iter().filter(|&id| id != DeviceId::Cpu) {
                match Device::open(gpu, &DeviceOptions::new()) {
                    // An adapter that opens and was passed over is only software.
                    Ok(_) if matches!(gpu, DeviceId::Wgpu(_)) => {}
                    Ok(_) => warn(format_args!(
                        "running on the CPU; pass --device {gpu} to use that GPU"
                    )),
                    Err(error) => warn(format_args!(
                        "running on the CPU, since {gpu} cannot be used: {error}"
                    )),
                }
            }
        }
        Ok(device)
    }
}

/// Every device that was detected. Where a kind of GPU is missing, its first is listed too, to tell why.
pub fn candidates() -> Vec<DeviceId> {
    let mut ids = DeviceId::detect();
    if !ids.contains(&DeviceId::Cuda(0)) {
        ids.insert(1, DeviceId::Cuda(0));
    }
    if !ids.contains(&DeviceId::Wgpu(0)) {
        ids.push(DeviceId::Wgpu(0));
    }
    ids
}
