//! Matrix products.

use onchip::{Linear, MatMul, Tiles, ViewMut};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::attention::with;
use crate::error::Result;
use crate::raw::Raw;
use crate::report::Report;
use crate::scratch::{Hint, Pass};
use crate::session::Session;
use crate::weights::PackedWeights;

/// Rows, columns, depth, stages and warps. The device fits those that are 0.
type TileSizes = Option<[usize; 5]>;

fn tiles(sizes: TileSizes) -> Tiles {
    let setters = [Tiles::rows, Tiles::columns, Tiles::depth, Tiles::stages, Tiles::warps];
    let given = setters.into_iter().zip(sizes.unwrap_or_default()).filter(|(_, size)| *size > 0);
    given.fold(Tiles::new(), |tiles, (set, size)| set(tiles, size))
}

/// Runs a builder of either kind, which `$call` makes anew for each try, and ends the session.
macro_rules! multiply {
    ($session:ident, $builder:ident, $call:expr, $left:ident, $bias:ident, $tiles:ident, $out:ident) => {{
        let (bias, tiles) = ($session.optional("bias", &$bias)?, tiles($tiles));
        let call = || with($call.tiles(tiles), bias, $builder::bias);
        let mut out = $session.output("out", $out)?;
        let last = |shape: &[usize]| shape.last().copied().unwrap_or(0);
        let shape = out.view();
        let sizes = [shape.shape().iter().product(), last(shape.shape()), last($left.shape())];
        let report = $session.run(
            Hint::new(Pass::Product, &sizes),
            &mut out,
            |device, out: &mut ViewMut<'_>, scratch| {
                with(call(), scratch, $builder::scratch).run_into(device, out.reborrow())
            },
            |device, out| call().prepare(device, out.view()),
        )?;
        $session.finish()?;
        Ok(report.into())
    }};
}

/// `a` times `b`.
#[pyfunction]
pub fn matmul<'py>(
    queue: &Bound<'py, PyTuple>,
    a: &Raw<'py>,
    b: &Raw<'py>,
    bias: Option<Raw<'py>>,
    tile_sizes: TileSizes,
    out: &Raw<'py>,
) -> Result<Report> {
    let mut session = Session::new(queue)?;
    let (a, b) = (session.input("a", a)?, session.input("b", b)?);
    multiply!(session, MatMul, MatMul::new(a, b), a, bias, tile_sizes, out)
}

/// `x` times the transpose of dense weights.
#[pyfunction]
pub fn linear<'py>(
    queue: &Bound<'py, PyTuple>,
    x: &Raw<'py>,
    w: &Raw<'py>,
    bias: Option<Raw<'py>>,
    tile_sizes: TileSizes,
    out: &Raw<'py>,
) -> Result<Report> {
    let mut session = Session::new(queue)?;
    let (x, w) = (session.input("x", x)?, session.input("w", w)?);
    multiply!(session, Linear, Linear::new(x, w), x, bias, tile_sizes, out)
}

/// `x` times the transpose of quantised weights.
#[pyfunction]
pub fn quantized_linear<'py>(
    queue: &Bound<'py, PyTuple>,
    x: &Raw<'py>,
    w: &Bound<'py, PackedWeights>,
    bias: Option<Raw<'py>>,
    tile_sizes: TileSizes,
    int8_activations: bool,
    out: &Raw<'py>,
) -> Result<Report> {
    let mut session = Session::new(queue)?;
    let (x, w) = (session.input("x", x)?, &w.get().0);
    multiply!(
        session,
        Linear,
        Linear::new(x, w).int8_activations(int8_activations),
        x,
        bias,
        tile_sizes,
        out
    )
}
