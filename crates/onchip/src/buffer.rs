//! Tensors that own their memory.

use std::fmt;

use half::{bf16, f16};

use crate::backend::Memory;
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{DType, Element, Layout, View, ViewMut};

/// A row-major tensor that owns its memory on a device.
pub struct Buffer {
    memory: Box<dyn Memory>,
    bytes: usize,
    /// Only ever lent out for as long as `self` is borrowed.
    whole: View<'static>,
}

impl Buffer {
    /// A tensor of zeros.
    pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = Layout::dense(shape)?.count() * dtype.size();
        let memory = device.backend().allocate(bytes)?;
        let whole = View::over(memory.address(), bytes, device.location(), dtype, shape)?;
        Ok(Self { memory, bytes, whole })
    }

    /// Copies row-major host data to the device.
    pub fn from_slice<T: Element>(device: &Device, data: &[T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(device, bytemuck::cast_slice(data), T::DTYPE, shape)
    }

    /// Copies row-major host bytes, in any alignment, to the device.
    pub fn from_bytes(
        device: &Device,
        bytes: &[u8],
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        Layout::dense_over(shape, dtype, bytes.len())?;
        let mut buffer = Self::zeros(device, dtype, shape)?;
        buffer.write_bytes(0, bytes)?;
        Ok(buffer)
    }

    /// Rounds row-major host data to a floating-point `dtype` and copies it to the device.
    pub fn from_f32(device: &Device, data: &[f32], dtype: DType, shape: &[usize]) -> Result<Self> {
        fn rounded<T>(data: &[f32], round: fn(f32) -> T) -> Vec<T> {
            data.iter().copied().map(round).collect()
        }
        match dtype {
            DType::F32 => Self::from_slice(device, data, shape),
            DType::F16 => Self::from_slice(device, &rounded(data, f16::from_f32), shape),
            DType::BF16 => Self::from_slice(device, &rounded(data, bf16::from_f32), shape),
            _ => Err(error!(
                WrongType,
                "from_f32 makes f32, f16 or bf16, not {dtype}; use from_slice"
            )),
        }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.whole.dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.whole.shape()
    }

    /// Borrows the tensor for reading.
    pub fn view(&self) -> View<'_> {
        self.whole
    }

    /// Borrows the tensor for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::of_dense(self.whole)
    }

    /// Copies the elements to the host, once the device's queued work is done.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(
            T::DTYPE == self.dtype(),
            WrongType,
            "the buffer holds {}, not {}",
            self.dtype(),
            T::DTYPE
        );
        self.read_as(|element: T| element)
    }

    /// Copies floating-point elements to the host as f32, once the device's queued work is done.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        match self.dtype() {
            DType::F16 => self.read_as(f16::to_f32),
            DType::BF16 => self.read_as(bf16::to_f32),
            _ => self.to_vec(),
        }
    }

    /// Copies all the bytes to the host, once the device's queued work is done.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = bytemuck::try_zeroed_vec(self.bytes).map_err(no_room_for_a_copy)?;
        self.read_bytes(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Fills `bytes` from `offset` bytes into the buffer, once the device's queued work is done.
    pub fn read_bytes(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.check_range(offset, bytes.len())?;
        self.memory.read(offset, bytes)
    }

    /// Copies `bytes` to `offset` bytes into the buffer.
    pub fn write_bytes(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check_range(offset, bytes.len())?;
        self.memory.write(offset, bytes)
    }

    fn read_as<T: Element, U>(&self, convert: impl Fn(T) -> U) -> Result<Vec<U>> {
        let bytes = self.to_bytes()?;
        let mut elements = Vec::new();
        elements.try_reserve_exact(bytes.len() / size_of::<T>()).map_err(no_room_for_a_copy)?;
        elements.extend(
            bytes.chunks_exact(size_of::<T>()).map(|element| convert(T::from_bytes(element))),
        );
        Ok(elements)
    }

    fn check_range(&self, offset: usize, length: usize) -> Result<()> {
        ensure!(
            offset.checked_add(length).is_some_and(|end| end <= self.bytes),
            InvalidInput,
            "{length} bytes at offset {offset} do not fit in a buffer of {} bytes",
            self.bytes
        );
        Ok(())
    }
}

fn no_room_for_a_copy<Cause>(_: Cause) -> Error {
    error!(OutOfMemory, "no host memory for a copy of the buffer; read it in parts with read_bytes")
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} {:?} on {})", self.dtype(), self.shape(), self.whole.location())
    }
}
