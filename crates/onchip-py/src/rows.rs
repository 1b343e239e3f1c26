//! Norms, softmax, RoPE and elementwise operations.

use onchip::{Elementwise, LayerNorm, RmsNorm, Rotate, Softmax};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::attention::with;
use crate::error::Result;
use crate::raw::Raw;
use crate::report::Report;
use crate::rope::Rope;
use crate::session::Session;

/// LayerNorm if `centred`, and otherwise RMSNorm. `inputs` is x, the weight, the bias and the residual.
#[pyfunction]
pub fn norm<'py>(
    queue: &Bound<'py, PyTuple>,
    inputs: (Raw<'py>, Raw<'py>, Option<Raw<'py>>, Option<Raw<'py>>),
    centred: bool,
    eps: f32,
    out: &Raw<'py>,
    sum: Option<Raw<'py>>,
) -> Result<Report> {
    let mut session = Session::new(queue)?;
    let (x, weight) = (session.input("x", &inputs.0)?, session.input("weight", &inputs.1)?);
    let (bias, residual) =
        (session.optional("bias", &inputs.2)?, session.optional("residual", &inputs.3)?);
    let out = session.output("out", out)?;
    let sum = sum.map(|sum| session.output("sum", &sum)).transpose()?;
    macro_rules! run {
        ($builder:ident, $call:expr) => {{
            let call = with($call.eps(eps), residual, $builder::residual);
            session.launch(|device| match sum {
                Some(sum) => call.run_into_with_sum(device, out, sum),
                None => call.run_into(device, out),
            })
        }};
    }
    match (centred, bias) {
        (true, _) => run!(LayerNorm, with(LayerNorm::new(x, weight), bias, LayerNorm::bias)),
        (false, None) => run!(RmsNorm, RmsNorm::new(x, weight)),
        (false, Some(_)) => Err(PyValueError::new_err("RMSNorm has no bias; leave it out").into()),
    }
}

/// Along the last axis.
#[pyfunction]
pub fn softmax<'py>(queue: &Bound<'py, PyTuple>, x: &Raw<'py>, out: &Raw<'py>) -> Result<Report> {
    let mut session = Session::new(queue)?;
    let (x, out) = (session.input("x", x)?, session.output("out", out)?);
    session.launch(|device| Softmax::new(x).run_into(device, out))
}

/// `silu`, which does not read `b`, `swiglu`, `add` or `mul`.
#[pyfunction]
pub fn elementwise<'py>(
    queue: &Bound<'py, PyTuple>,
    function: &str,
    a: &Raw<'py>,
    b: &Raw<'py>,
    out: &Raw<'py>,
) -> Result<Report> {
    let mut session = Session::new(queue)?;
    let call = match function {
        "silu" => Elementwise::silu(session.input("x", a)?),
        "swiglu" => Elementwise::swiglu(session.input("gate", a)?, session.input("up", b)?),
        "add" => Elementwise::add(session.input("a", a)?, session.input("b", b)?),
        "mul" => Elementwise::mul(session.input("a", a)?, session.input("b", b)?),
        _ => return Err(PyValueError::new_err(format!("no function is called {function}")).into()),
    };
    let out = session.output("out", out)?;
    session.launch(|device| call.run_into(device, out))
}

/// Turns `x` into `out`.
#[pyfunction]
pub fn rotate<'py>(
    queue: &Bound<'py, PyTuple>,
    rope: &Bound<'py, Rope>,
    positions: &Raw<'py>,
    x: &Raw<'py>,
    out: &Raw<'py>,
) -> Result<Report> {
    let mut session = Session::new(queue)?;
    let (x, out) = (session.input("x", x)?, session.output("out", out)?);
    let call = Rotate::new(&rope.get().0, session.input("positions", positions)?);
    session.launch(|device| call.run_into(device, x, out))
}

/// Turns `q` and `k` where they are, so the call is never a staged one.
#[pyfunction]
pub fn rotate_in_place<'py>(
    queue: &Bound<'py, PyTuple>,
    rope: &Bound<'py, Rope>,
    positions: &Raw<'py>,
    q: &Raw<'py>,
    k: &Raw<'py>,
) -> Result<Report> {
    let mut session = Session::new(queue)?;
    let (q, k) = (session.output("q", q)?, session.output("k", k)?);
    let call = Rotate::new(&rope.get().0, session.input("positions", positions)?);
    session.launch(|device| call.run_in_place(device, q, k))
}
