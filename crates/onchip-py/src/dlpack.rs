//! DLPack, for the arrays of libraries that the Python half does not know by name.
#![allow(unsafe_code)]

use std::sync::Arc;

use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
};
use dlpark::metadata::Dynamic;
use dlpark::python::{DlpackExporter, ExportRequest, export_dlpack, from_dlpack};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use onchip::{Buffer, DType, Location};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};

use crate::error::Result;
use crate::session::Session;

fn element(dtype: DType) -> DLDataType {
    let code = match dtype {
        DType::F32 | DType::F16 => DLDataTypeCode::FLOAT,
        DType::BF16 => DLDataTypeCode::BFLOAT,
        DType::F8E4M3 => DLDataTypeCode::FLOAT8_E4M3FN,
        DType::F8E5M2 => DLDataTypeCode::FLOAT8_E5M2,
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => DLDataTypeCode::INT,
        DType::Bool => DLDataTypeCode::BOOL,
        _ => DLDataTypeCode::UINT,
    };
    DLDataType { code, bits: dtype.bits() as u8, lanes: 1 }
}

/// Consumes a capsule, and describes its tensor at `location` as a [`Raw`](crate::raw::Raw) that owns it.
#[pyfunction]
pub fn read_dlpack<'py>(
    capsule: &Bound<'py, PyAny>,
    location: isize,
) -> PyResult<Bound<'py, PyTuple>> {
    let py = capsule.py();
    let imported = from_dlpack(capsule.as_borrowed(), None, None)?;
    let tensor = imported.validate().map_err(|error| PyValueError::new_err(error.to_string()))?;
    let found = tensor.dtype();
    let matches = |dtype: &DType| {
        let DLDataType { code, bits, lanes } = element(*dtype);
        (code, bits, lanes) == (found.code, found.bits, found.lanes)
    };
    let dtype = match crate::raw::DTYPES.into_iter().find(matches) {
        Some(dtype) => dtype.name().into(),
        None => format!("of a {}-bit type", found.bits),
    };
    let address = tensor.data_ptr().expose_provenance().wrapping_add(tensor.byte_offset() as usize);
    let shape = PyTuple::new(py, tensor.shape())?;
    let strides = tensor.strides().map(|strides| PyTuple::new(py, strides)).transpose()?;
    let owner = PyCapsule::new_with_value(py, imported.into_deleter(), c"onchip.imported")?;
    (address, dtype, location, shape, strides, owner).into_pyobject(py)
}

/// A result that any library can take over through DLPack.
#[pyclass(frozen, module = "onchip._native")]
pub struct Array {
    buffer: Arc<Buffer>,
    device: onchip::Device,
}

#[pymethods]
impl Array {
    #[new]
    fn zeros(queue: &Bound<'_, PyTuple>, dtype: &str, shape: Vec<usize>) -> Result<Self> {
        let device = Session::new(queue)?.device;
        Ok(Self { buffer: Arc::new(Buffer::zeros(&device, dtype.parse()?, &shape)?), device })
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.buffer.shape())
    }

    fn _address(&self) -> usize {
        self.buffer.view().as_ptr().expose_provenance()
    }

    /// Waits for the work that fills it, after which it is ready on every stream.
    fn _wait(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.device.synchronize())?)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let DLDevice { device_type, device_id } = self.device();
        (device_type.0, device_id)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        export_dlpack(self, py, ExportRequest::parse(stream, max_version, dl_device, copy)?)
    }
}

impl Array {
    fn export<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let view = self.buffer.view();
        let mut tensor = Dynamic::new(view.shape(), view.strides())
            .initialize_as::<M>(Arc::clone(&self.buffer))
            .map_err(|error| PyBufferError::new_err(error.to_string()))?;
        tensor.set_data(view.as_ptr().cast_mut().cast());
        tensor.set_dtype(element(view.dtype())).set_device(self.device());
        // SAFETY: every field describes the buffer, which the tensor's context keeps alive.
        Ok(unsafe { tensor.finish() })
    }
}

impl DlpackExporter for Array {
    fn device(&self) -> DLDevice {
        match self.device.location() {
            Location::Cuda(ordinal) => {
                DLDevice { device_type: DLDeviceType::CUDA, device_id: ordinal as i32 }
            }
            _ => DLDevice::CPU,
        }
    }

    fn flags(&self) -> DlpackFlags {
        DlpackFlags::empty()
    }

    fn prepare_export(&self, _py: Python<'_>, _request: &ExportRequest<'_>) -> PyResult<()> {
        Ok(())
    }

    fn export_legacy(&self, _py: Python<'_>) -> PyResult<Managed<DLManagedTensor>> {
        self.export()
    }

    fn export_versioned(&self, _py: Python<'_>) -> PyResult<Managed<DLManagedTensorVersioned>> {
        self.export()
    }
}
