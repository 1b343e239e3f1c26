//! The CPU back end: it cuts a call into blocks, and spreads onchip-core's kernels over threads.

mod append;
mod backward;
mod batch;
mod board;
mod budget;
mod cache;
mod ceilings;
mod detect;
mod energy;
mod file;
mod forward;
mod layer;
mod manner;
mod memory;
mod merge;
mod pool;
mod report;
mod schedule;
mod scratch;
mod system;
mod tasks;
mod tensors;
mod terms;
mod tiles;
mod turns;

use std::time::{Duration, Instant};

use onchip_core::Kernels;

use self::batch::Batch;
pub use self::board::{Explanation, detect, explain};
use self::detect::Machine;
use self::manner::Manner;
use self::tiles::Tiles;
use super::{Backend, EnergyCounter, Memory};
use crate::error::{Result, ensure, error};
use crate::spec::call::{Action, Backward, Forward, Merge, Operand, Step};
use crate::spec::layer::{Elementwise, MatMul, Norm, QuantizedLinear, Rotate, Softmax};
use crate::spec::serving::{Append, Transfer};
use crate::spec::{
    AttentionSpec, Ceilings, DeviceInfo, DeviceOptions, MemoryPlan, QuantizedMatrix, Report,
    WeightFormat,
};
use crate::tensor::{DType, Location};

/// More threads than cores are used if asked for, but only up to this many.
const MOST_THREADS: usize = 256;

/// What a device runs its calls with.
#[derive(Clone, Copy)]
struct Engine {
    machine: &'static Machine,
    kernels: Kernels,
    threads: usize,
    manner: Manner,
}

pub(crate) struct Cpu {
    engine: Engine,
    info: DeviceInfo,
}

impl Cpu {
    pub fn open(options: &DeviceOptions) -> Result<Self> {
        let DeviceOptions { threads, family, shared_memory_limit, memory_reuse, power, .. } =
            options;
        ensure!(
            shared_memory_limit.is_none(),
            Unsupported,
            "a CPU has no shared memory to limit; leave shared_memory_limit out, or use a GPU"
        );
        ensure!(
            *memory_reuse,
            Unsupported,
            "a CPU has no planned shared memory; leave memory_reuse on, or use a GPU"
        );
        let machine = Machine::get();
        let families: Vec<_> = machine.kernels.iter().map(|k| k.family().name()).collect();
        let chosen = family.as_deref().map_or(Ok(0), |wanted| {
            families.iter().position(|&name| name == wanted).ok_or_else(|| {
                let known = families.join(" or ");
                error!(Unsupported, "this CPU has no kernel family {wanted:?}; use {known}")
            })
        })?;
        let (manner, usual) = Manner::of(*power, machine.cores);
        let threads = threads.map_or(usual, |n| n.min(machine.cores.max(MOST_THREADS)));
        let caches = ["L1", "L2", "L3"].into_iter().zip(machine.caches);
        let info = DeviceInfo {
            name: machine.name.clone(),
            architecture: std::env::consts::ARCH.into(),
            families,
            units: threads,
            memory_bytes: machine.memory_bytes,
            caches: caches.filter_map(|(name, bytes)| Some((name, bytes?))).collect(),
            ..DeviceInfo::default()
        };
        Ok(Self {
            engine: Engine { machine, kernels: machine.kernels[chosen], threads, manner },
            info,
        })
    }
}

impl Backend for Cpu {
    fn location(&self) -> Location {
        Location::Host
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn energy_counter(&self) -> Option<Box<dyn EnergyCounter>> {
        Some(Box::new(energy::Counters::start()?))
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::HostMemory::zeroed(bytes)?))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        work()?;
        Ok(start.elapsed())
    }

    /// Every type is widened to f32, so all have the same ceilings.
    fn measure_ceilings(&self, _dtype: DType) -> Result<Ceilings> {
        ceilings::measure(self.engine)
    }

    /// The kernels are built in, so all there is to get ready is the threads.
    fn warm(&self, spec: &AttentionSpec) -> Result<Report> {
        pool::run(self.engine.manner, self.engine.threads, &|_| {});
        let tiles = Tiles::largest(self.engine, spec);
        let scratch = scratch::Needs::new(self.engine.threads, tiles.scratch_floats(spec), []);
        Ok(report::report(self.engine, spec, tiles, scratch.footprint()))
    }

    fn attention(&self, call: &Forward, action: Action) -> Result<Report> {
        match call.inputs.control.file {
            Some(_) => file::forward::run(self.engine, call, action),
            None => forward::run(self.engine, call, action, None).map(|(report, _)| report),
        }
    }

    fn attention_step(&self, call: &Forward, step: Step) -> Result<Option<usize>> {
        Ok(forward::run(self.engine, call, Action::Run, Some(step))?.1)
    }

    fn attention_memory(&self, call: &Forward) -> Result<MemoryPlan> {
        match call.inputs.control.file {
            Some(_) => file::forward::fitting(self.engine, call).plan(),
            None => forward::fitting(self.engine, Batch::of(call)).plan(),
        }
    }

    fn attention_backward_memory(&self, call: &Backward) -> Result<MemoryPlan> {
        match call.inputs.control.file {
            Some(_) => file::backward::fitting(self.engine, call).plan(),
            None => backward::fitting(self.engine, call).plan(),
        }
    }

    fn attention_backward(&self, call: &Backward, action: Action) -> Result<Report> {
        match call.inputs.control.file {
            Some(_) => file::backward::run(self.engine, call, action),
            None => backward::run(self.engine, call, action),
        }
    }

    fn append(&self, call: &Append, action: Action) -> Result<Report> {
        let threads = append::run(self.engine, call, action);
        Ok(report::untiled(self.engine, "append", call.new[0].dtype, threads))
    }

    fn transfer(&self, call: &Transfer) -> Result<()> {
        memory::transfer(call);
        Ok(())
    }

    fn merge(&self, call: &Merge, action: Action) -> Result<Report> {
        let threads = merge::run(self.engine, call, action);
        Ok(report::untiled(self.engine, "merge", call.merged.out.dtype, threads))
    }

    fn matmul(&self, call: &MatMul, action: Action) -> Result<Report> {
        layer::product::matmul(self.engine, call, action)
    }

    fn quantized_linear(&self, call: &QuantizedLinear, action: Action) -> Result<Report> {
        layer::product::quantized(self.engine, call, action)
    }

    fn quantize(&self, weights: &Operand, format: WeightFormat) -> Result<QuantizedMatrix> {
        layer::quantize::run(self.engine, weights, format)
    }

    fn pack_weights(&self, matrix: &QuantizedMatrix) -> Result<Vec<u8>> {
        layer::weights::pack(matrix)
    }

    fn unpack_weights(&self, packed: &[u8], matrix: &mut QuantizedMatrix) -> Result<()> {
        layer::weights::unpack(packed, matrix);
        Ok(())
    }

    fn norm(&self, call: &Norm, action: Action) -> Result<Report> {
        Ok(layer::rows::norm(self.engine, call, action))
    }

    fn softmax(&self, call: &Softmax, action: Action) -> Result<Report> {
        Ok(layer::rows::softmax(self.engine, call, action))
    }

    fn rotate(&self, call: &Rotate, action: Action) -> Result<Report> {
        Ok(layer::rows::rotate(self.engine, call, action))
    }

    fn elementwise(&self, call: &Elementwise, action: Action) -> Result<Report> {
        Ok(layer::rows::elementwise(self.engine, call, action))
    }
}
