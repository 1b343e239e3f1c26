//! Calls that are recorded once and replayed often.

use std::fmt;

use crate::backend::Replay;
use crate::device::Device;
use crate::error::{Error, Result};

/// Calls that [`Device::record`] has kept, to be queued again at the cost of one.
///
/// It keeps the memory of every [`Buffer`](crate::Buffer) that they use, even of one that is dropped.
pub struct Recording(Box<dyn Replay>);

impl Recording {
    /// Queues the calls, on whatever their tensors hold by then.
    pub fn replay(&self) -> Result<()> {
        self.0.replay()
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Recording")
    }
}

impl Device {
    /// Whether [`record`](Self::record) works here. It does on CUDA, where it makes a graph.
    pub fn can_record(&self) -> bool {
        self.backend().can_record()
    }

    /// Keeps the calls that `work` makes on this device from this thread, and runs none of them.
    ///
    /// `work` may allocate, but is refused anything that waits for the device or copies from the host. So give
    /// lengths, offsets and page tables in device memory, and write them before each replay. Memory that came
    /// in through `from_raw_parts` must stay valid for as long as it is replayed.
    ///
    /// ```
    /// use onchip::{Buffer, Device, Elementwise};
    ///
    /// let device = Device::auto()?;
    /// let mut x = Buffer::from_slice(&device, &[1.0_f32], &[1])?;
    /// if device.can_record() {
    ///     let mut sum = Buffer::zeros(&device, x.dtype(), x.shape())?;
    ///     let add = || Elementwise::add(x.view(), x.view()).run_into(&device, sum.view_mut());
    ///     let recording = device.record(add)?;
    ///     x.write_bytes(0, &4.0_f32.to_ne_bytes())?;
    ///     recording.replay()?;
    ///     assert_eq!(sum.to_f32()?, [8.0]);
    /// }
    /// # Ok::<(), onchip::Error>(())
    /// ```
    pub fn record<T, E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<Recording, E> {
        let (mut work, mut outcome) = (Some(work), Ok(()));
        let replay = self.backend().record(&mut || {
            outcome = work.take().map_or(Ok(()), |work| work().map(drop));
        });
        outcome?;
        Ok(Recording(replay?))
    }
}
