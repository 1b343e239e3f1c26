//! Joining partial results.

use onchip::Merge;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::Result;
use crate::raw::Raw;
use crate::report::Report;
use crate::session::Session;

/// Merges `(out, lse)` pairs into `out` and `lse`.
#[pyfunction]
pub fn merge<'py>(
    queue: &Bound<'py, PyTuple>,
    parts: Vec<(Raw<'py>, Raw<'py>)>,
    out: &Raw<'py>,
    lse: &Raw<'py>,
) -> Result<Report> {
    let mut session = Session::new(queue)?;
    let views = parts.iter().enumerate().map(|(index, (out, lse))| {
        let out = session.input(&format!("outs[{index}]"), out)?;
        Ok((out, session.input(&format!("lses[{index}]"), lse)?))
    });
    let merge = Merge::new(views.collect::<Result<Vec<_>>>()?);
    let (out, lse) = (session.output("out", out)?, session.output("lse", lse)?);
    session.launch(|device| merge.run_into(device, out, lse))
}
