//! What operations and back ends share: specs, checked calls and reports.

mod attention;
mod board;
pub(crate) mod call;
mod compute;
mod device;
mod kv_file;
pub(crate) mod layer;
mod memory_plan;
mod power;
mod progress;
mod quantized;
mod report;
mod rope;
mod rope_config;
mod rope_scaling;
pub(crate) mod serving;
mod tiles;

pub use attention::AttentionSpec;
pub use board::{Board, Cores, Instructions, PowerSource};
pub use compute::Compute;
pub use device::{Ceilings, DeviceInfo, DeviceOptions};
pub use kv_file::RawKvFile;
pub use memory_plan::{MemoryPlan, MemoryStrategy};
pub use power::PowerMode;
pub use progress::Progress;
pub(crate) use quantized::zeroed_weights;
pub use quantized::{QuantizedMatrix, WeightFormat};
pub(crate) use report::KernelInfo;
pub use report::{Occupancy, Report};
pub use rope::Rope;
pub use rope_config::RopeValue;
pub use rope_scaling::{RopeScaling, Yarn};
pub use tiles::Tiles;
