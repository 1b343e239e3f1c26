//! What a call tells about how it ran.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// The facts that many calls of a kernel share, so that an ordinary call only counts a reference.
#[derive(Clone, Debug)]
pub(crate) struct KernelInfo {
    pub name: String,
    pub family: &'static str,
    shared_bytes: Option<usize>,
    /// On a CPU, of each thread.
    pub tile_bytes: usize,
    /// A driver tells it only once the kernel is loaded.
    pub occupancy: OnceLock<Occupancy>,
    /// A call that was measured has a copy of its own.
    time: Option<Duration>,
}

impl KernelInfo {
    pub fn new(name: String, family: &'static str, shared_bytes: Option<usize>) -> Self {
        Self { name, family, shared_bytes, tile_bytes: 0, occupancy: OnceLock::new(), time: None }
    }

    pub fn occupying(self, occupancy: Occupancy) -> Self {
        Self { occupancy: occupancy.into(), ..self }
    }
}

/// How much of a device a kernel can keep at work.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Occupancy {
    /// The threads of one block or workgroup. On a CPU, those that the call is spread over.
    pub threads: usize,
    /// On CUDA, how many blocks a multiprocessor holds at once, as the driver reckons it.
    pub blocks: Option<usize>,
    /// The share of a multiprocessor's threads that those blocks fill, or the share of a CPU device's threads.
    /// It is absent on wgpu, which tells nothing of multiprocessors.
    pub fraction: Option<f64>,
}

impl fmt::Display for Occupancy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { threads, blocks, fraction } = *self;
        let plural = |count| if count == 1 { "" } else { "s" };
        blocks.iter().try_for_each(|&count| write!(f, "{count} block{} of ", plural(count)))?;
        write!(f, "{threads} thread{}", plural(threads))?;
        let whole = if blocks.is_some() { "a multiprocessor's" } else { "the device's" };
        match fraction {
            Some(fraction) => write!(f, ", {:.0}% of {whole}", 100.0 * fraction),
            None => f.write_str(" in a workgroup"),
        }
    }
}

/// Which kernel served a call, what it takes of the device and, if that was asked for, how long it ran.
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

    /// What one worker keeps on the chip: a block's shared memory, or the tiles that a CPU thread holds in
    /// its caches.
    pub fn on_chip_bytes(&self) -> usize {
        self.kernel.shared_bytes.unwrap_or(self.kernel.tile_bytes)
    }

    /// Bytes of scratch memory that the call takes from its caller, or allocates if given none.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// That of the kernel with the most on-chip memory, if a call has several. It is absent until a CUDA
    /// kernel has been loaded on a card.
    pub fn occupancy(&self) -> Option<Occupancy> {
        self.kernel.occupancy.get().copied()
    }

    /// How long the call ran, on a device that was opened to [`measure`](crate::DeviceOptions::measure).
    pub fn time(&self) -> Option<Duration> {
        self.kernel.time
    }

    pub(crate) fn timed(mut self, time: Duration) -> Self {
        Arc::make_mut(&mut self.kernel).time = Some(time);
        self
    }
}
