//! Kernel names, formatted once so that a tiny call need not.

use std::cell::RefCell;
use std::sync::Arc;
use std::thread::LocalKey;

use super::tiles::Tiles;
use super::{Engine, detect};
use crate::spec::{AttentionSpec, Compute, KernelInfo, Report};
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

pub(super) type Names<K> = RefCell<Vec<(K, Arc<KernelInfo>)>>;

thread_local! {
    /// Each thread has its own, so there is no lock to fight over or to inherit in a fork.
    static NAMES: Names<Kernel> = const { RefCell::new(Vec::new()) };
}

pub(super) fn report(
    engine: Engine,
    spec: &AttentionSpec,
    tiles: Tiles,
    scratch_bytes: usize,
) -> Report {
    let int8 = (spec.compute == Compute::Int8).then(|| detect::integer_dots(engine.kernels).name());
    let wanted = Kernel::new(engine.kernels.family().name(), int8, spec, tiles);
    Report { kernel: recall(&NAMES, wanted, Kernel::describe), scratch_bytes }
}

/// The name that a kernel has on any machine.
pub(super) fn name(
    family: &'static str,
    int8: Option<&'static str>,
    spec: &AttentionSpec,
    tiles: Tiles,
) -> String {
    Kernel::new(family, int8, spec, tiles).describe().name.clone()
}

/// The description of a kernel, made now unless this thread has it.
pub(super) fn recall<K: Copy + PartialEq>(
    names: &'static LocalKey<Names<K>>,
    wanted: K,
    describe: fn(K) -> Arc<KernelInfo>,
) -> Arc<KernelInfo> {
    let cached = names.try_with(|names| {
        let mut names = names.borrow_mut();
        if let Some((_, info)) = names.iter().find(|(kernel, _)| *kernel == wanted) {
            return info.clone();
        }
        if names.len() == MOST_NAMES {
            names.clear();
        }
        let info = describe(wanted);
        names.push((wanted, info.clone()));
        info
    });
    cached.unwrap_or_else(|_| describe(wanted))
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

    fn describe(self) -> Arc<KernelInfo> {
        let Self { dtype, tiles: Tiles { rows, keys, .. }, .. } = self;
        let (family, pass) = (self.family, if self.backward { "backward" } else { "forward" });
        let cache = self.cache.map_or(String::new(), |format| format!(" over {format}"));
        let int8 = self.int8.map_or(String::new(), |dots| format!(" in int8 ({dots})"));
        let name = format!("{family} {pass} {dtype}{cache}{int8} {rows}x{keys}");
        Arc::new(KernelInfo { name, family, shared_bytes: None })
    }
}
