//! Rotary position embeddings.

use onchip::RopeValue;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyString};

use crate::error::Result;

/// What `onchip.Rope` holds.
#[pyclass(frozen, module = "onchip._native")]
pub struct Rope(pub onchip::Rope);

#[pymethods]
impl Rope {
    #[new]
    fn new(
        size: usize,
        base: f64,
        interleaved: bool,
        scaling: Vec<(String, Bound<'_, PyAny>)>,
    ) -> Result<Self> {
        let entries = scaling.iter().map(|(key, value)| Ok((key.as_str(), read(value)?)));
        let entries = entries.collect::<PyResult<Vec<_>>>()?;
        Ok(Self(onchip::Rope::from_config(size, base, entries)?.interleaved(interleaved)))
    }

    #[getter]
    fn frequencies(&self) -> Vec<f64> {
        self.0.frequencies().to_vec()
    }

    #[getter]
    fn gain(&self) -> f32 {
        self.0.gain()
    }
}

fn read<'a>(value: &'a Bound<'_, PyAny>) -> PyResult<RopeValue<'a>> {
    Ok(if value.is_none() {
        RopeValue::Null
    } else if let Ok(flag) = value.cast::<PyBool>() {
        RopeValue::Bool(flag.is_true())
    } else if let Ok(text) = value.cast::<PyString>() {
        RopeValue::Text(text.to_str()?)
    } else {
        value.extract().map_or(RopeValue::Other, RopeValue::Number)
    })
}
