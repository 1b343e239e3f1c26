//! How calls are timed.

use std::time::{Duration, Instant};

use onchip::{Attention, Buffer, DType, Device, DeviceId, Result};

use crate::common::passes::{Forward, Pass};

pub const MOST_RUNS: usize = 50;

/// The median of 5 to 50 runs: as many as fit in a third of a second.
pub fn device_time(device: &Device, mut run: impl FnMut() -> Result<()>) -> Result<Duration> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 5
        || (times.len() < MOST_RUNS && start.elapsed() < Duration::from_millis(333))
    {
        times.push(device.time(&mut run)?);
    }
    Ok(median(times))
}

/// The wall time of a warm call on tiny tensors, without waiting for a GPU to do it. A GPU has other kernels
/// for one query than for many, and this is the slower of the two.
pub fn host_time(device: &Device, dtype: DType) -> Result<Duration> {
    let one = host_time_with(device, dtype, 1)?;
    Ok(if device.id() == DeviceId::Cpu { one } else { one.max(host_time_with(device, dtype, 32)?) })
}

fn host_time_with(device: &Device, dtype: DType, tokens: usize) -> Result<Duration> {
    /// Few enough that a driver's queue never fills, which would make the host wait.
    const CALLS: u32 = 200;
    let x = Buffer::zeros(device, dtype, &[1, tokens, 1, 64])?;
    let mut pass = Forward::new(device, Attention::new(x.view(), x.view(), x.view()), dtype)?;
    let batch = |_| {
        device.synchronize()?;
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| pass.run())?;
        Ok(start.elapsed() / CALLS)
    };
    (0..25).map(batch).collect::<Result<_>>().map(median)
}

pub fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}

pub fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}
