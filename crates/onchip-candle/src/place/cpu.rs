//! Tensors in host memory.

use std::sync::LazyLock;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, Error, Result, Storage, WithDType, bail};
use onchip::{DType, Device, DeviceId, DeviceOptions, Element, View, ViewMut, bf16, f16};

use super::{Place, unsupported};

pub struct Cpu(&'static Device);

impl Cpu {
    /// The CPU, on no more threads than candle uses.
    pub fn get() -> Result<Self> {
        static DEVICE: LazyLock<onchip::Result<Device>> = LazyLock::new(|| {
            let threads = candle_core::utils::get_num_threads().max(1);
            Device::open(DeviceId::Cpu, &DeviceOptions::new().threads(threads))
        });
        DEVICE.as_ref().map(Self).map_err(Error::wrap)
    }
}

impl Place for Cpu {
    type Storage = CpuStorage;
    type Reading<'a> = ();

    fn device(&self) -> &Device {
        self.0
    }

    fn row<'a>(&'a self, storage: &'a CpuStorage) -> Result<(View<'a>, ())> {
        let row = match storage {
            CpuStorage::F32(data) => View::new(data, &[data.len()]),
            CpuStorage::F16(data) => View::new(data, &[data.len()]),
            CpuStorage::BF16(data) => View::new(data, &[data.len()]),
            CpuStorage::I32(data) => View::new(data, &[data.len()]),
            CpuStorage::U32(data) => View::new::<i32>(bytemuck::cast_slice(data), &[data.len()]),
            CpuStorage::U8(data) => View::from_bytes(data, DType::Bool, &[data.len()]),
            other => return Err(unsupported(other.dtype())),
        };
        Ok((row.map_err(Error::wrap)?, ()))
    }

    fn fresh(
        &self,
        dtype: DType,
        count: usize,
        fill: impl FnOnce(ViewMut<'_>) -> Result<()>,
    ) -> Result<CpuStorage> {
        match dtype {
            DType::F16 => filled::<f16>(count, fill),
            DType::BF16 => filled::<bf16>(count, fill),
            _ => filled::<f32>(count, fill),
        }
    }

    fn own(storage: &Storage) -> Result<&CpuStorage> {
        let Storage::Cpu(storage) = storage else { bail!("a tensor is not on the CPU, as q is") };
        Ok(storage)
    }

    fn wrap(storage: CpuStorage) -> Storage {
        Storage::Cpu(storage)
    }
}

fn filled<T: Element + WithDType + bytemuck::Zeroable>(
    count: usize,
    fill: impl FnOnce(ViewMut<'_>) -> Result<()>,
) -> Result<CpuStorage> {
    let Ok(mut data) = bytemuck::try_zeroed_vec::<T>(count) else {
        bail!("there is no memory for a result of {count} elements; use smaller tensors");
    };
    fill(ViewMut::new(&mut data, &[count]).map_err(Error::wrap)?)?;
    Ok(T::to_cpu_storage_owned(data))
}
