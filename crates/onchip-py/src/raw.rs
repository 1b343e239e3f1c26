//! Arrays as the Python half describes them.
#![allow(unsafe_code)]

use onchip::{DType, Location, View, ViewMut};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::{Result, about};

/// No tensor of any operation has more axes.
const MAX_RANK: usize = 6;
pub const DTYPES: [DType; 11] = [
    DType::BF16,
    DType::F16,
    DType::F32,
    DType::I32,
    DType::I64,
    DType::U8,
    DType::Bool,
    DType::F8E4M3,
    DType::F8E5M2,
    DType::I8,
    DType::I16,
];

/// `(address, type name, location, shape, strides, owner)`. Location -1 is the host; strides count
/// elements, and `None` means row-major.
///
/// Whoever makes one promises that it describes memory that `owner` keeps alive, and that the memory
/// is not reused before the work queued on the call's stream is done.
pub type Raw<'py> = Bound<'py, PyTuple>;

/// The fields of a [`Raw`].
pub struct Parts<'n> {
    name: &'n str,
    first: *mut u8,
    pub dtype: DType,
    location: Location,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
}

impl<'n> Parts<'n> {
    pub fn read(name: &'n str, raw: &Raw<'_>) -> PyResult<Self> {
        let item = |index| raw.get_borrowed_item(index);
        let (dtype, sizes, steps) = (item(1)?, item(3)?, item(4)?);
        let dtype: &str = dtype.extract()?;
        let Some(dtype) = DTYPES.into_iter().find(|known| known.name() == dtype) else {
            return Err(PyTypeError::new_err(format!(
                "{name} is {dtype}, which onchip does not take; convert it to {}",
                if name == "mask" { "bool" } else { "float32, float16 or bfloat16" }
            )));
        };
        let sizes = sizes.cast::<PyTuple>()?;
        let rank = sizes.len();
        if rank > MAX_RANK {
            return Err(PyValueError::new_err(format!(
                "{name} has {rank} axes; no call takes more than {MAX_RANK}"
            )));
        }
        let (mut shape, mut strides) = ([0; MAX_RANK], [0; MAX_RANK]);
        for (slot, size) in shape.iter_mut().zip(sizes.iter_borrowed()) {
            *slot = size.extract()?;
        }
        if steps.is_none() {
            strides = row_major(&shape[..rank]);
        } else {
            for (slot, step) in strides.iter_mut().zip(steps.cast::<PyTuple>()?.iter_borrowed()) {
                *slot = step.extract()?;
            }
        }
        let address: usize = item(0)?.extract()?;
        if address == 0 && !shape[..rank].contains(&0) {
            return Err(PyValueError::new_err(format!(
                "{name} has no memory of its own; pass a plain array, not a fake or wrapped one"
            )));
        }
        let location = usize::try_from(item(2)?.extract::<isize>()?);
        Ok(Self {
            name,
            first: std::ptr::with_exposed_provenance_mut(address),
            dtype,
            location: location.map_or(Location::Host, Location::Cuda),
            rank,
            shape,
            strides,
        })
    }

    /// The array, for reading until the native call returns.
    pub fn view(&self) -> Result<View<'static>> {
        let (shape, strides) = (&self.shape[..self.rank], &self.strides[..self.rank]);
        // SAFETY: the promise of `Raw`. No view is kept beyond the native call.
        unsafe { View::from_raw_parts(self.first, self.location, self.dtype, shape, strides) }
            .map_err(|error| about(self.name, error))
    }

    /// A result or a cache, for writing until the native call returns.
    pub fn view_mut(&self) -> Result<ViewMut<'static>> {
        let (shape, strides) = (&self.shape[..self.rank], &self.strides[..self.rank]);
        // SAFETY: the promise of `Raw`. A result is new, and a cache's owner has asked for it to be written.
        unsafe { ViewMut::from_raw_parts(self.first, self.location, self.dtype, shape, strides) }
            .map_err(|error| about(self.name, error))
    }
}

/// The strides of a row-major tensor. Sizes that overflow here are refused when the view is made.
pub fn row_major(shape: &[usize]) -> [isize; MAX_RANK] {
    let (mut strides, mut step) = ([0; MAX_RANK], 1_isize);
    for (stride, &size) in strides.iter_mut().zip(shape).rev() {
        *stride = step;
        step = step.saturating_mul(size.max(1) as isize);
    }
    strides
}
