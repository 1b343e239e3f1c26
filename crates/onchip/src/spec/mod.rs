//! What operations and back ends share: specs, checked calls and reports.

mod attention;
pub(crate) mod call;
mod device;
mod report;

pub use attention::AttentionSpec;
pub use device::{Ceilings, DeviceInfo, DeviceOptions};
pub(crate) use report::KernelInfo;
pub use report::Report;
