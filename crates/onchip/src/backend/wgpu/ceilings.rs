//! Measuring the most that an adapter can do.

use super::kernels::{Kernel, Kernels};
use super::launch::{Follow, Grid, ROW_MAJOR, Use, execute};
use super::shader::{Access, Shader, halves, parameters, vectors};
use super::tier::{Class, Tier};
use crate::error::Result;
use crate::spec::Ceilings;
use crate::spec::call::{Action, Scratch};
use crate::tensor::DType;

const CHAINS: usize = 4;
const TRIES: usize = 5;
const COPY_THREADS: usize = 256;
/// For aligning scratch memory.
const SPARE: usize = 256;

parameters! {
    struct Loop {
        rounds: u32,
        factor: f32,
    }
}

/// The multiply-adds that kernels of this type use.
#[derive(Debug)]
pub(super) struct Ceiling(pub DType);

impl Kernel for Ceiling {
    fn shader(&self, tier: &Tier) -> Result<Shader> {
        let new = |threads, source| {
            Shader::new::<Loop>("ceiling", tier, threads, &[source])
                .write("out", Access::Words)
                .number("CHAINS", CHAINS)
        };
        let Some(matrices) = tier.matrices.filter(|_| self.0 == DType::F16) else {
            return Ok(new(64, include_str!("ceilings.wgsl")));
        };
        let elements = matrices.size * matrices.size;
        new(matrices.widest_subgroup, include_str!("matrix_ceilings.wgsl")).plan_for_matrices(
            matrices,
            vec![vectors("results", CHAINS * elements / 4)],
            vec![halves("operand", elements)],
        )
    }
}

#[derive(Debug)]
pub(super) struct CopyCeiling;

impl Kernel for CopyCeiling {
    fn shader(&self, tier: &Tier) -> Result<Shader> {
        let source = include_str!("copy_ceiling.wgsl");
        let shader = Shader::new::<Loop>("copy", tier, COPY_THREADS, &[source]);
        Ok(shader.write("out", Access::Quads).read(&["x"]))
    }
}

pub(super) fn measure(kernels: &Kernels, dtype: DType) -> Result<Ceilings> {
    let gpu = &kernels.gpu;
    let best_seconds = |work: &mut dyn FnMut() -> Result<()>| {
        (0..TRIES).try_fold(f64::INFINITY, |best, _| Ok(best.min(gpu.time(work)?.as_secs_f64())))
    };
    let bytes =
        gpu.buffer_bytes.min(if gpu.offer.class == Class::Discrete { 512 << 20 } else { 64 << 20 });
    let (copier, memory) = (kernels.get(&CopyCeiling)?, gpu.queue()?.allocate(2 * bytes + SPARE)?);
    let first = std::ptr::without_provenance_mut(memory.address);
    let shape = [1, 1, bytes / (32 * COPY_THREADS), 8 * COPY_THREADS];
    let seconds = best_seconds(&mut || {
        let lent = Some(Scratch { first, bytes: memory.bytes });
        let launched = execute(kernels, lent, Action::Run, |steps| {
            let mut take = |name| {
                let tensor = steps.take(DType::F32, shape, ROW_MAJOR);
                tensor.map(|tensor| Use::new(name, tensor, Follow::ROWS))
            };
            let uses = [take("out")?, take("x")?];
            steps.launch(&copier, Grid::new([1, 1, shape[2], 1], shape[3]), &Loop::default(), &uses)
        });
        launched.map(drop)
    })?;

    let pipeline = kernels.get(&Ceiling(dtype))?;
    let (threads, workgroups) = (pipeline.shader.threads, 8 * gpu.offer.class.workgroups());
    let call = Loop { rounds: 2048, factor: 0.5 };
    let chain = pipeline.shader.matrices.map_or(4 * threads, |matrices| matrices.size.pow(3));
    let work = call.rounds as usize * CHAINS * chain;
    let mut multiply = || {
        let launched = execute(kernels, None, Action::Run, |steps| {
            let out = steps.take(DType::F32, [1, 1, workgroups, threads], ROW_MAJOR)?;
            let grid = Grid::new([1, 1, workgroups, 1], work);
            steps.launch(&pipeline, grid, &call, &[Use::new("out", out, Follow::ROWS)])
        });
        launched.map(drop)
    };
    let flops = 2.0 * work as f64 * workgroups as f64 / best_seconds(&mut multiply)?;
    Ok(Ceilings { flops, bytes_per_second: 2.0 * bytes as f64 / seconds })
}
