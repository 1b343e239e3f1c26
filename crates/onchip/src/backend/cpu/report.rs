//! Kernel names, formatted once so that a tiny call need not.

use std::cell::RefCell;
use std::sync::Arc;
use std::thread::LocalKey;

use onchip_core::{Family, IntegerDots};

use super::tiles::Tiles;
use super::{Engine, detect};
use crate::spec::{AttentionSpec, Compute, KernelInfo, Report};
use crate::tensor::{DType, KvFormat};

/// A thread that has met more kernels than this starts afresh.
const MOST_NAMES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
struct Kernel {
    family: Family,
    backward: bool,
    dtype: DType,
    cache: Option<KvFormat>,
    tiles: Tiles,
    int8: Option<IntegerDots>,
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
    let family = engine.kernels.family();
    let int8 = (spec.compute == Compute::Int8).then(|| detect::integer_dots(engine.kernels));
    let wanted = Kernel {
        family,
        backward: spec.backward,
        dtype: spec.dtype,
        cache: spec.kv_format,
        tiles,
        int8,
    };
    Report { kernel: recall(&NAMES, wanted, Kernel::describe), scratch_bytes }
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
    fn describe(self) -> Arc<KernelInfo> {
        let Self { dtype, tiles: Tiles { rows, keys, .. }, .. } = self;
        let (family, pass) =
            (self.family.name(), if self.backward { "backward" } else { "forward" });
        let cache = self.cache.map_or(String::new(), |format| format!(" over {format}"));
        let int8 = self.int8.map_or(String::new(), |dots| format!(" in int8 ({})", dots.name()));
        let name = format!("{family} {pass} {dtype}{cache}{int8} {rows}x{keys}");
        Arc::new(KernelInfo { name, family, shared_bytes: None })
    }
}
