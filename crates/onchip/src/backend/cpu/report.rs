//! Kernel names, formatted once so that a tiny call need not.

use std::cell::RefCell;
use std::sync::Arc;
use std::thread::LocalKey;

use super::tiles::Tiles;
use super::{Engine, detect};
use crate::spec::{AttentionSpec, Compute, KernelInfo, Occupancy, Report};
use crate::tensor::{DType, KvFormat};

/// A thread that has met more kernels than this starts afresh.
const MOST_NAMES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
struct Kernel {
    family: &'static str,
    /// The instruction that multiplies bytes, if the products are of integers.
    int8: Option<&'static str>,
    backward: bool,
    dtype: DType,
    cache: Option<KvFormat>,
    tiles: Tiles,
}

/// What a call takes of the machine.
#[derive(Clone, Copy)]
pub(super) struct Footprint {
    pub threads: usize,
    /// Of each thread.
    pub tile_bytes: usize,
    pub scratch_bytes: usize,
}

/// By kernel, and by the threads in use, the device's threads and the bytes of the tiles.
pub(super) type Names<K> = RefCell<Vec<(([usize; 3], K), Arc<KernelInfo>)>>;

thread_local! {
    /// Each thread has its own, so there is no lock to fight over or to inherit in a fork.
    static NAMES: Names<Kernel> = const { RefCell::new(Vec::new()) };
    static UNTILED: Names<(&'static str, &'static str, DType)> = const { RefCell::new(Vec::new()) };
}

pub(super) fn report(
    engine: Engine,
    spec: &AttentionSpec,
    tiles: Tiles,
    footprint: Footprint,
) -> Report {
    let int8 = (spec.compute == Compute::Int8).then(|| detect::integer_dots(engine.kernels).name());
    let wanted = Kernel::new(engine.kernels.family().name(), int8, spec, tiles);
    recall(&NAMES, engine, (wanted, footprint), Kernel::describe)
}

/// For an operation that needs neither tiles nor scratch memory.
pub(super) fn untiled(
    engine: Engine,
    operation: &'static str,
    dtype: DType,
    threads: usize,
) -> Report {
    let kernel = (engine.kernels.family().name(), operation, dtype);
    let footprint = Footprint { threads, tile_bytes: 0, scratch_bytes: 0 };
    recall(&UNTILED, engine, (kernel, footprint), |(family, operation, dtype)| {
        KernelInfo::new(format!("{family} {operation} {dtype}"), family, None)
    })
}

/// The name that a kernel has on any machine.
pub(super) fn name(
    family: &'static str,
    int8: Option<&'static str>,
    spec: &AttentionSpec,
    tiles: Tiles,
) -> String {
    Kernel::new(family, int8, spec, tiles).describe().name
}

/// A report whose description of the kernel is made now, unless this thread has it.
pub(super) fn recall<K: Copy + PartialEq>(
    names: &'static LocalKey<Names<K>>,
    engine: Engine,
    (kernel, Footprint { threads, tile_bytes, scratch_bytes }): (K, Footprint),
    describe: fn(K) -> KernelInfo,
) -> Report {
    let wanted = ([threads, engine.threads, tile_bytes], kernel);
    let describe = || {
        let fraction = Some(threads as f64 / engine.threads as f64);
        let mut info = describe(kernel).occupying(Occupancy { threads, blocks: None, fraction });
        info.tile_bytes = tile_bytes;
        Arc::new(info)
    };
    let cached = names.try_with(|names| {
        let mut names = names.borrow_mut();
        if let Some((_, info)) = names.iter().find(|(kernel, _)| *kernel == wanted) {
            return info.clone();
        }
        if names.len() == MOST_NAMES {
            names.clear();
        }
        let info = describe();
        names.push((wanted, info.clone()));
        info
    });
    Report { kernel: cached.unwrap_or_else(|_| describe()), scratch_bytes }
}

impl Kernel {
    fn new(
        family: &'static str,
        int8: Option<&'static str>,
        spec: &AttentionSpec,
        tiles: Tiles,
    ) -> Self {
        Self {
            family,
            int8,
            backward: spec.backward,
            dtype: spec.dtype,
            cache: spec.kv_format,
            tiles,
        }
    }

    fn describe(self) -> KernelInfo {
        let Self { dtype, tiles: Tiles { rows, keys, .. }, .. } = self;
        let (family, pass) = (self.family, if self.backward { "backward" } else { "forward" });
        let cache = self.cache.map_or(String::new(), |format| format!(" over {format}"));
        let int8 = self.int8.map_or(String::new(), |dots| format!(" in int8 ({dots})"));
        let name = format!("{family} {pass} {dtype}{cache}{int8} {rows}x{keys}");
        KernelInfo::new(name, family, None)
    }
}
