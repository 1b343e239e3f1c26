//! Products of dense matrices.

use super::axes::Sizes;
use super::product::{self, Options, product_methods};
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::ops::operand::Named;
use crate::spec::call::Action;
use crate::spec::{Report, Tiles, layer};
use crate::tensor::{DType, View, ViewMut};

/// `a [.., M, K]` times `b [.., K, N]`, summed in f32.
///
/// Up to two batch axes lead, and broadcast. For a transpose, [permute](View::permute) the view. `b` has the
/// type of `a`, or any float type if `a` is f32.
///
/// ```no_run
/// use onchip::{Device, MatMul, View};
///
/// let a = View::new(&[1.0_f32, 2.0, 3.0, 4.0], &[2, 2])?;
/// let gram = MatMul::new(a, a.permute(&[1, 0])?).run(&Device::cpu()?)?;
/// assert_eq!(gram.to_f32()?, [5.0, 11.0, 11.0, 25.0]);
/// # Ok::<(), onchip::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct MatMul<'a> {
    a: View<'a>,
    b: View<'a>,
    options: Options<'a>,
}

impl<'a> MatMul<'a> {
    /// The left and the right factor.
    pub fn new(a: View<'a>, b: View<'a>) -> Self {
        Self { a, b, options: Options::default() }
    }

    product_methods!(a);

    fn shape(&self) -> Result<Sizes> {
        product::check_types(Named("a", &self.a), Named("b", &self.b))?;
        let (a_batch, [rows, depth]) = matrices(Named("a", &self.a), "M, K")?;
        let (b_batch, [b_depth, columns]) = matrices(Named("b", &self.b), "K, N")?;
        let (a, b) = (self.a.shape(), self.b.shape());
        ensure!(
            depth == b_depth,
            InvalidInput,
            "a has shape {a:?} and b has {b:?}, but b must have a row for each of a's {depth} columns; permute it if it is stored transposed"
        );
        let batch = Sizes::broadcast(a_batch, b_batch).ok_or_else(|| {
            error!(
                InvalidInput,
                "a has shape {a:?} and b has {b:?}, whose batch axes do not broadcast; make each pair equal, or one of them 1"
            )
        })?;
        Ok(Sizes::new(&batch, &[rows, columns]))
    }

    fn dispatch(&self, device: &Device, out: &View<'_>, action: Action) -> Result<Report> {
        let (a, location) = (Named("a", &self.a), device.location());
        let (bias, tiles, scratch) = self.options.check(a, out, &self.shape()?, location)?;
        let (a, b) = (a.at(location)?, Named("b", &self.b).at(location)?);
        let out = Named("out", out).at(location)?;
        device.backend().matmul(&layer::MatMul { a, b, bias, out, tiles, scratch }, action)
    }
}

/// The batch axes, and the two sides of each matrix.
fn matrices<'v>(
    Named(name, view): Named<'v, '_>,
    sides: &str,
) -> Result<(&'v [usize], [usize; 2])> {
    let shape = view.shape();
    let split = shape.split_last_chunk().filter(|(batch, _)| batch.len() <= 2);
    let (batch, sides) = split.ok_or_else(|| {
        error!(
            InvalidInput,
            "{name} has shape {shape:?}, but it must be [{sides}] after at most two batch axes; reshape it"
        )
    })?;
    product::check_sizes(shape)?;
    Ok((batch, *sides))
}
