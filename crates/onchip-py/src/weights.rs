//! Quantised weights.

use onchip::{
    Buffer, Elementwise, Location, QuantizedMatrix, QuantizedWeights, View, WeightFormat, f16,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::device::Device;
use crate::error::Result;
use crate::raw::Raw;
use crate::session::Session;

/// The codes, the little-endian f16 scales, any zero points, and the multiplier.
type Parts<'py> = (Bound<'py, PyBytes>, Bound<'py, PyBytes>, Option<Bound<'py, PyBytes>>, f32);

/// What `onchip.QuantizedWeights` holds. It is ready on every stream once it has been made.
#[pyclass(frozen, module = "onchip._native")]
pub struct PackedWeights(pub QuantizedWeights);

impl PackedWeights {
    fn new(
        device: &Bound<'_, Device>,
        matrix: impl FnOnce() -> onchip::Result<QuantizedMatrix> + Send,
    ) -> Result<Self> {
        let (py, device) = (device.py(), &device.get().0);
        py.detach(|| {
            let weights = QuantizedWeights::new(device, &matrix()?)?;
            device.synchronize()?;
            Ok(Self(weights))
        })
    }
}

#[pymethods]
impl PackedWeights {
    /// `queue` is for where `w` is.
    #[staticmethod]
    fn quantize(
        queue: &Bound<'_, PyTuple>,
        w: &Raw<'_>,
        format: &str,
        threads: usize,
        device: &Bound<'_, Device>,
    ) -> Result<Self> {
        let session = Session::new(queue)?;
        let (w, format, source) = (session.unmoved("w", w)?, format.parse()?, &session.device);
        let quantize = |w: View<'_>| QuantizedMatrix::quantize_with_threads(w, format, threads);
        Self::new(device, || match w.location() {
            Location::Host => quantize(w),
            _ => {
                // Multiplying by 1 gathers any strides into a buffer that can be read back.
                let one = Buffer::from_f32(source, &[1.0], w.dtype(), &[1])?;
                let bytes = Elementwise::mul(w, one.view()).run(source)?.to_bytes()?;
                quantize(
                    Buffer::from_bytes(&onchip::Device::cpu()?, &bytes, w.dtype(), w.shape())?
                        .view(),
                )
            }
        })
    }

    #[staticmethod]
    fn from_ggml(
        blocks: &[u8],
        bits: usize,
        shape: [usize; 2],
        device: &Bound<'_, Device>,
    ) -> Result<Self> {
        let import =
            if bits == 8 { QuantizedMatrix::from_q8_0 } else { QuantizedMatrix::from_q4_0 };
        Self::new(device, || import(blocks, shape[0], shape[1]))
    }

    #[staticmethod]
    fn from_parts(
        format: &str,
        shape: [usize; 2],
        parts: Parts<'_>,
        device: &Bound<'_, Device>,
    ) -> Result<Self> {
        let signed =
            |bytes: &Bound<'_, PyBytes>| bytes.as_bytes().iter().map(|&byte| byte as i8).collect();
        let (format, codes, zero_points): (WeightFormat, _, _) =
            (format.parse()?, signed(&parts.0), parts.2.as_ref().map(signed));
        let (scales, []) = parts.1.as_bytes().as_chunks() else {
            return Err(
                PyValueError::new_err("the scales are cut short; each has two bytes").into()
            );
        };
        let (scales, multiplier) =
            (scales.iter().copied().map(f16::from_le_bytes).collect(), parts.3);
        Self::new(device, || {
            QuantizedMatrix::from_parts(format, shape, codes, scales, zero_points)?
                .with_multiplier(multiplier)
        })
    }

    fn parts<'py>(&self, py: Python<'py>) -> Result<Parts<'py>> {
        let matrix = py.detach(|| self.0.to_matrix())?;
        let bytes = |codes: &[i8]| {
            PyBytes::new(py, &codes.iter().map(|&code| code as u8).collect::<Vec<_>>())
        };
        let scales: Vec<_> = matrix.scales().iter().flat_map(|scale| scale.to_le_bytes()).collect();
        Ok((
            bytes(matrix.codes()),
            PyBytes::new(py, &scales),
            matrix.zero_points().map(bytes),
            matrix.multiplier(),
        ))
    }

    fn copy_to(&self, device: &Bound<'_, Device>) -> Result<Self> {
        Self::new(device, || self.0.to_matrix())
    }

    /// Fills a new f32 array.
    fn dequantize(&self, queue: &Bound<'_, PyTuple>, out: &Raw<'_>) -> Result<()> {
        let mut session = Session::new(queue)?;
        let (out, device) = (session.output("out", out)?, &session.device);
        queue.py().detach(|| {
            let values = self.0.to_matrix()?.dequantize()?;
            device.copy(View::new(&values, &self.0.shape())?, out)
        })?;
        session.finish()
    }

    /// The bits of a code, the size of a group, and whether it has a zero point.
    #[getter]
    fn format(&self) -> (usize, usize, bool) {
        let format = self.0.format();
        (format.bits(), format.group_size(), format.has_zero_point())
    }

    #[getter]
    fn shape(&self) -> (usize, usize) {
        self.0.shape().into()
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.0.bytes()
    }
}
