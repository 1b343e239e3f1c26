//! What a call tells about how it ran.

use std::sync::Arc;

/// The facts about a kernel that hold for every call of it.
#[derive(Debug)]
pub(crate) struct KernelInfo {
    pub name: String,
    pub family: &'static str,
    pub shared_bytes: Option<usize>,
}

/// Which kernel served a call, and the memory that it needs.
#[derive(Clone, Debug)]
pub struct Report {
    pub(crate) kernel: Arc<KernelInfo>,
    pub(crate) scratch_bytes: usize,
}

impl Report {
    /// The kernel's name, with its tiles. It is for people to read, and may change between releases.
    pub fn kernel(&self) -> &str {
        &self.kernel.name
    }

    /// The kernel's family: one of [`DeviceInfo::families`](crate::DeviceInfo::families).
    pub fn family(&self) -> &str {
        self.kernel.family
    }

    /// Shared memory that one block uses, on devices that have it.
    pub fn shared_bytes(&self) -> Option<usize> {
        self.kernel.shared_bytes
    }

    /// Bytes of scratch memory that the call takes from its caller, or allocates if given none.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }
}
