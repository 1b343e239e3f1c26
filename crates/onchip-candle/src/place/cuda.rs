//! Tensors on an NVIDIA card.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::cuda::cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop,
};
use candle_core::cuda::{CudaDType, CudaStorageSlice};
use candle_core::{CudaDevice, CudaStorage, Error, Result, Storage, bail};
use onchip::{DType, Device, Element, View, ViewMut, bf16, f16};

use super::{Place, unsupported};

pub struct Cuda {
    device: Device,
    stream: Arc<CudaStream>,
    candle: CudaDevice,
}

impl Cuda {
    /// The card of one of candle's devices, with its work queued on that one's stream.
    pub fn on(candle: &CudaDevice) -> Result<Self> {
        let stream = candle.cuda_stream();
        let card = opened(stream.context().ordinal())?;
        // SAFETY: candle's streams belong to the primary context. This one is kept beside the device, which makes
        // no buffer, and `row` and `fresh` order it against any other.
        let device = unsafe { card.on_cuda_stream(stream.cu_stream().cast()) };
        Ok(Self { device: device.map_err(Error::wrap)?, stream, candle: candle.clone() })
    }

    fn read<'a, T>(
        &'a self,
        slice: &'a CudaSlice<T>,
        dtype: DType,
    ) -> Result<(View<'a>, SyncOnDrop<'a>)> {
        let (address, reading) = slice.device_ptr(&self.stream);
        let (first, location) = (address as *const u8, self.device.location());
        // SAFETY: this is the whole slice, which is on this card and has elements as wide as `dtype`. candle
        // frees it or writes to it only after the work queued before `reading` is dropped.
        let row = unsafe { View::from_raw_parts(first, location, dtype, &[slice.len()], &[1]) };
        Ok((row.map_err(Error::wrap)?, reading))
    }

    fn filled<T: Element + CudaDType + DeviceRepr>(
        &self,
        count: usize,
        fill: impl FnOnce(ViewMut<'_>) -> Result<()>,
    ) -> Result<CudaStorage> {
        // SAFETY: it is returned only once `fill` has queued the writing of every element.
        let mut slice = unsafe { self.candle.alloc::<T>(count) }?;
        let (address, writing) = slice.device_ptr_mut(&self.stream);
        let (first, location) = (address as *mut u8, self.device.location());
        // SAFETY: this is the whole of a new slice, whose life is ordered by the same stream.
        let row = unsafe { ViewMut::from_raw_parts(first, location, T::DTYPE, &[count], &[1]) };
        fill(row.map_err(Error::wrap)?)?;
        drop(writing);
        Ok(CudaStorage::wrap_cuda_slice(slice, self.candle.clone()))
    }
}

/// Each card is opened once, since a device holds its loaded kernels.
fn opened(ordinal: usize) -> Result<Device> {
    static OPENED: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
    Ok(match OPENED.lock().unwrap_or_else(PoisonError::into_inner).entry(ordinal) {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => entry.insert(Device::cuda(ordinal).map_err(Error::wrap)?).clone(),
    })
}

impl Place for Cuda {
    type Storage = CudaStorage;
    type Reading<'a> = SyncOnDrop<'a>;

    fn device(&self) -> &Device {
        &self.device
    }

    fn row<'a>(&'a self, storage: &'a CudaStorage) -> Result<(View<'a>, SyncOnDrop<'a>)> {
        match &storage.slice {
            CudaStorageSlice::F32(slice) => self.read(slice, DType::F32),
            CudaStorageSlice::F16(slice) => self.read(slice, DType::F16),
            CudaStorageSlice::BF16(slice) => self.read(slice, DType::BF16),
            CudaStorageSlice::I32(slice) => self.read(slice, DType::I32),
            CudaStorageSlice::U32(slice) => self.read(slice, DType::I32),
            CudaStorageSlice::U8(slice) => self.read(slice, DType::Bool),
            _ => Err(unsupported(storage.dtype())),
        }
    }

    fn fresh(
        &self,
        dtype: DType,
        count: usize,
        fill: impl FnOnce(ViewMut<'_>) -> Result<()>,
    ) -> Result<CudaStorage> {
        match dtype {
            DType::F16 => self.filled::<f16>(count, fill),
            DType::BF16 => self.filled::<bf16>(count, fill),
            _ => self.filled::<f32>(count, fill),
        }
    }

    fn own(storage: &Storage) -> Result<&CudaStorage> {
        let Storage::Cuda(storage) = storage else { bail!("a tensor is not on a GPU, as q is") };
        Ok(storage)
    }

    fn wrap(storage: CudaStorage) -> Storage {
        Storage::Cuda(storage)
    }
}
