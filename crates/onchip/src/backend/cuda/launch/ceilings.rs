//! Timing work, and measuring the most that the card can do.

use std::time::Duration;

use super::queue::execute;
use crate::backend::cuda::kernels::Kernels;
use crate::backend::cuda::parameters::{Ceiling, Pointer};
use crate::backend::cuda::runtime::Stream;
use crate::backend::cuda::support::{self, CeilingLoop, Support};
use crate::error::Result;
use crate::spec::Ceilings;
use crate::spec::call::Action;
use crate::tensor::DType;

const COPY_BYTES: usize = 512 << 20;
const ROUNDS: usize = 1000;
const TRIES: usize = 7;

pub(crate) fn time(stream: Stream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
    let _entered = stream.gpu.enter()?;
    // The flush also keeps the card busy while the host queues the work, so that its time is not counted.
    let mut flush = stream.allocate(4 * stream.gpu.l2_bytes)?;
    flush.zero()?;
    flush.zero()?;
    stream.time(work)
}

pub(crate) fn measure_ceilings(
    kernels: &Kernels,
    stream: Stream,
    dtype: DType,
) -> Result<Ceilings> {
    let _entered = stream.gpu.enter()?;
    let best_seconds = |work: &mut dyn FnMut() -> Result<()>| {
        (0..TRIES)
            .try_fold(f64::INFINITY, |best, _| Ok(best.min(time(stream, work)?.as_secs_f64())))
    };
    let bytes = COPY_BYTES.min(stream.gpu.memory_bytes / 16);
    let (source, mut target) = (stream.allocate(bytes)?, stream.allocate(bytes)?);
    let bytes_per_second = 2.0 * bytes as f64 / best_seconds(&mut || target.copy_from(&source))?;

    let blocks = stream.gpu.multiprocessors;
    let sums = stream.allocate(blocks * support::THREADS * size_of::<f32>())?;
    let call = Ceiling { rounds: ROUNDS as i32, sums: Pointer::new(sums.address) };
    let mut multiply = || {
        execute(kernels, stream, None, Action::Run, |queue| {
            queue.launch_support(Support::Ceiling(dtype), blocks, &call)
        })
        .map(drop)
    };
    let flops =
        CeilingLoop::new(dtype, &kernels.target).flops_per_block_and_round() * blocks * ROUNDS;
    Ok(Ceilings { flops: flops as f64 / best_seconds(&mut multiply)?, bytes_per_second })
}
