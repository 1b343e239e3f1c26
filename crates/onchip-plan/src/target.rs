//! Descriptions of chips.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

const KIB: u64 = 1024;

/// Architecture, KiB of shared memory per SM, blocks and threads per SM, tensor memory.
const NVIDIA: [(u32, u64, u32, u32, bool); 13] = [
    (70, 96, 32, 2048, false),
    (75, 64, 16, 1024, false),
    (80, 164, 32, 2048, false),
    (86, 100, 16, 1536, false),
    (87, 164, 16, 1536, false),
    (88, 100, 16, 1536, false),
    (89, 100, 24, 1536, false),
    (90, 228, 32, 2048, false),
    (100, 228, 32, 2048, true),
    (103, 228, 32, 2048, true),
    (110, 228, 24, 1536, true),
    (120, 100, 24, 1536, false),
    (121, 100, 24, 1536, false),
];

/// The limits of one streaming multiprocessor, which several blocks share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Multiprocessor {
    pub bytes: u64,
    pub blocks: u32,
    pub threads: u32,
}

/// A chip's on-chip memory.
///
/// Parse one from a name (`sm_90a`, `90`, `9.0`, `apple9`, `webgpu`), or describe one with
/// [`Target::custom`] or [`Target::cuda`] and the `with_` methods.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    name: String,
    compute_capability: Option<(u32, u32)>,
    bytes_per_block: u64,
    reserved_bytes: u64,
    pub(crate) granule: u64,
    max_threads_per_block: u32,
    pub(crate) multiprocessor: Option<Multiprocessor>,
    tensor_columns: u64,
}

impl Target {
    /// A chip that gives each block (workgroup, threadgroup) this many bytes of shared memory.
    pub fn custom(name: impl Into<String>, bytes_per_block: u64) -> Self {
        Self {
            name: name.into(),
            compute_capability: None,
            bytes_per_block,
            reserved_bytes: 0,
            granule: 1,
            max_threads_per_block: 1024,
            multiprocessor: None,
            tensor_columns: 0,
        }
    }

    /// No chip in particular: any amount of shared memory, and 512 columns of tensor memory.
    pub fn unbounded() -> Self {
        Self::custom("unbounded", u64::MAX).with_tensor_columns(512)
    }

    /// The NVIDIA GPU with this compute capability, named like `sm_90`.
    ///
    /// A capability that the table lacks gets the 48 KiB that every GPU has. For a device in hand, set what
    /// it reports with [`with_bytes_per_block`](Self::with_bytes_per_block),
    /// [`with_multiprocessor`](Self::with_multiprocessor) and [`with_reserved_bytes`](Self::with_reserved_bytes).
    pub fn cuda(major: u32, minor: u32) -> Self {
        let mut target = Self::custom(format!("sm_{major}{minor}"), 48 * KIB);
        target.compute_capability = Some((major, minor));
        (target.reserved_bytes, target.granule) = if major >= 8 { (KIB, 128) } else { (0, 256) };
        let row = NVIDIA.iter().find(|row| (row.0 / 10, row.0 % 10) == (major, minor));
        if let Some(&(_, kib, blocks, threads, tensor_memory)) = row {
            target.bytes_per_block = kib * KIB - target.reserved_bytes;
            target.multiprocessor = Some(Multiprocessor { bytes: kib * KIB, blocks, threads });
            target.tensor_columns = if tensor_memory { 512 } else { 0 };
        }
        target
    }

    /// Every built-in target.
    pub fn known() -> Vec<Self> {
        let nvidia = NVIDIA.iter().map(|row| Self::cuda(row.0 / 10, row.0 % 10));
        nvidia.chain((3..=10).map(Self::apple)).chain([Self::webgpu()]).collect()
    }

    fn apple(family: u32) -> Self {
        let (bytes, threads) = if family < 4 { (16 * KIB, 512) } else { (32 * KIB, 1024) };
        Self::custom(format!("apple{family}"), bytes).with_max_threads_per_block(threads)
    }

    fn webgpu() -> Self {
        Self::custom("webgpu", 16 * KIB).with_max_threads_per_block(256)
    }

    /// Renames the target, for example to `sm_90a`.
    #[must_use]
    pub fn with_name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Sets the shared memory that one block may use, which is the capacity that plans must fit.
    #[must_use]
    pub fn with_bytes_per_block(mut self, bytes: u64) -> Self {
        self.bytes_per_block = bytes;
        self
    }

    /// Sets what the driver keeps for each block. It counts toward occupancy and not toward the capacity.
    #[must_use]
    pub fn with_reserved_bytes(mut self, bytes: u64) -> Self {
        self.reserved_bytes = bytes;
        self
    }

    /// Sets the shared memory, resident blocks and resident threads of one multiprocessor.
    #[must_use]
    pub fn with_multiprocessor(mut self, bytes: u64, blocks: u32, threads: u32) -> Self {
        self.multiprocessor = Some(Multiprocessor { bytes, blocks, threads });
        self
    }

    /// Sets the largest block.
    #[must_use]
    pub fn with_max_threads_per_block(mut self, threads: u32) -> Self {
        self.max_threads_per_block = threads;
        self
    }

    /// Sets the columns of tensor memory; 0 means none.
    #[must_use]
    pub fn with_tensor_columns(mut self, columns: u64) -> Self {
        self.tensor_columns = columns;
        self
    }

    /// The name, such as `sm_90a`. A parsed name keeps its `a` or `f` suffix.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `(major, minor)` of an NVIDIA GPU.
    pub fn compute_capability(&self) -> Option<(u32, u32)> {
        self.compute_capability
    }

    /// The shared memory that one block may use. On CUDA, more than 48 KiB needs the kernel to opt in.
    pub fn bytes_per_block(&self) -> u64 {
        self.bytes_per_block
    }

    /// The shared memory of one multiprocessor, where the vendor publishes it.
    pub fn bytes_per_sm(&self) -> Option<u64> {
        self.multiprocessor.map(|sm| sm.bytes)
    }

    /// What the driver keeps for each block.
    pub fn reserved_bytes(&self) -> u64 {
        self.reserved_bytes
    }

    /// The largest block.
    pub fn max_threads_per_block(&self) -> u32 {
        self.max_threads_per_block
    }

    /// The columns of tensor memory; 0 on a chip without it.
    pub fn tensor_columns(&self) -> u64 {
        self.tensor_columns
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase().replace(['_', '-', '.', ' '], "");
        let bare = name.strip_prefix("sm").or(name.strip_prefix("compute")).unwrap_or(&name);
        let digits = bare.strip_suffix(['a', 'f']).unwrap_or(bare);
        if let Some(&(arch, ..)) = NVIDIA.iter().find(|row| row.0.to_string() == digits) {
            return Ok(Self::cuda(arch / 10, arch % 10).with_name(format!("sm_{bare}")));
        }
        Self::known().into_iter().find(|target| target.name == name).ok_or_else(|| {
            let nvidia: Vec<String> = NVIDIA.iter().map(|row| format!("sm_{}", row.0)).collect();
            Error::invalid(format!(
                "unknown target {text:?}: use {}, apple3 to apple10 or webgpu",
                nvidia.join(", ")
            ))
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}
