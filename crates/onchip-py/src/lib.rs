//! The native half of the Python package: `onchip._native`.
//!
//! It is private to the package, whose Python half finds each array's address and keeps the array alive
//! for the call. `python/onchip/_native.pyi` describes it to type checkers.

mod attention;
mod device;
mod dlpack;
mod error;
mod kernel_cache;
mod kv_cache;
mod kv_files;
mod merge;
mod plan;
mod products;
mod raw;
mod report;
mod rope;
mod rows;
mod scratch;
mod serving;
mod session;
mod weights;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::attention::{attention, attention_backward, warm};
    #[pymodule_export]
    use crate::device::{Device, add_search_root, detect};
    #[pymodule_export]
    use crate::dlpack::{Array, read_dlpack};
    #[pymodule_export]
    use crate::kernel_cache::{allow_compiling, cache_directory, cache_entries};
    #[pymodule_export]
    use crate::kv_cache::{KvCache, SequenceId};
    #[pymodule_export]
    use crate::kv_files::{RawKvFile, SavedKv, SpillingKvCache};
    #[pymodule_export]
    use crate::merge::merge;
    #[pymodule_export]
    use crate::plan::{Arena, Plan, Tile, plan_target, plan_targets};
    #[pymodule_export]
    use crate::products::{linear, matmul, quantized_linear};
    #[pymodule_export]
    use crate::report::{EnergyMeter, MemoryPlan, Occupancy, Report, energy_meter};
    #[pymodule_export]
    use crate::rope::Rope;
    #[pymodule_export]
    use crate::rows::{elementwise, norm, rotate, rotate_in_place, softmax};
    #[pymodule_export]
    use crate::serving::{append, is_rotated, kv_layout, serve};
    #[pymodule_export]
    use crate::weights::PackedWeights;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
