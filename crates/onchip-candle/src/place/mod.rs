//! candle's memory as onchip's views.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Error, Layout, Result, Storage, Tensor};
use onchip::{View, ViewMut};

pub use cpu::Cpu;
#[cfg(feature = "cuda")]
pub use cuda::Cuda;

/// One of candle's devices, for the length of a call.
pub trait Place {
    type Storage;
    /// Tells other streams, when dropped, that the work which reads some storage has been queued.
    type Reading<'a>
    where
        Self: 'a;

    fn device(&self) -> &onchip::Device;

    /// The whole of `storage`, as one row.
    fn row<'a>(&'a self, storage: &'a Self::Storage) -> Result<(View<'a>, Self::Reading<'a>)>;

    /// A new row of floats, all of which `fill` must write.
    fn fresh(
        &self,
        dtype: onchip::DType,
        count: usize,
        fill: impl FnOnce(ViewMut<'_>) -> Result<()>,
    ) -> Result<Self::Storage>;

    fn own(storage: &Storage) -> Result<&Self::Storage>;

    fn wrap(storage: Self::Storage) -> Storage;
}

/// A tensor's elements, and what must be kept until the work on them is queued.
pub fn lend<'a, P: Place>(
    place: &'a P,
    (storage, layout): (&'a P::Storage, &Layout),
) -> Result<(View<'a>, P::Reading<'a>)> {
    let (row, reading) = place.row(storage)?;
    let strides: Vec<_> = layout.stride().iter().map(|&stride| stride as isize).collect();
    // An empty tensor may start beyond its storage.
    let offset = if layout.shape().elem_count() == 0 { 0 } else { layout.start_offset() };
    Ok((row.as_strided(offset, layout.dims(), &strides).map_err(Error::wrap)?, reading))
}

/// Locks the tensors that are present, and lends `work` their elements.
pub fn lend_all<P: Place, T, const N: usize>(
    place: &P,
    tensors: [Option<&Tensor>; N],
    work: impl FnOnce([Option<View<'_>>; N]) -> Result<T>,
) -> Result<T> {
    let locked = tensors.map(|tensor| tensor.map(Tensor::storage_and_layout));
    let (mut views, mut readings) = ([None; N], Vec::new());
    for (slot, tensor) in views.iter_mut().zip(&locked) {
        if let Some((storage, layout)) = tensor {
            let (view, reading) = lend(place, (P::own(storage)?, layout))?;
            *slot = Some(view);
            readings.push(reading);
        }
    }
    work(views)
}

fn unsupported(dtype: DType) -> Error {
    Error::msg(format!("onchip takes no {dtype:?} tensors"))
}
