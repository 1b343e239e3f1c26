//! A linear layer, with dense or quantised weights.

use super::axes::{self, Joined, Sizes};
use super::product::{self, Options, product_methods};
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::ops::operand::Named;
use crate::spec::call::{Action, Operand};
use crate::spec::{Report, Tiles, layer};
use crate::tensor::{DType, View, ViewMut};
use crate::weights::QuantizedWeights;

/// The weights `[N, K]` of a [`Linear`]. A [`View`] or a borrowed [`QuantizedWeights`] turns into one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Weights<'a> {
    /// Floats in the type of `x`, or in any type if `x` is f32.
    Dense(View<'a>),
    /// Codes, which are dequantised as they are used.
    Quantized(&'a QuantizedWeights),
}

impl<'a> From<View<'a>> for Weights<'a> {
    fn from(view: View<'a>) -> Self {
        Self::Dense(view)
    }
}

impl<'a> From<&'a QuantizedWeights> for Weights<'a> {
    fn from(weights: &'a QuantizedWeights) -> Self {
        Self::Quantized(weights)
    }
}

/// `x [.., K]` times the transpose of `w [N, K]`, summed in f32, which gives `[.., N]`.
///
/// ```no_run
/// use onchip::{Device, Linear, QuantizedMatrix, QuantizedWeights, View, WeightFormat};
///
/// let device = Device::cpu()?;
/// let w = View::new(&[1.0_f32, 0.5, -2.0, 0.0], &[2, 2])?;
/// let w = QuantizedWeights::new(&device, &QuantizedMatrix::quantize(w, WeightFormat::int4())?)?;
/// let out = Linear::new(View::new(&[3.0_f32, 4.0], &[2])?, &w).run(&device)?;
/// assert_eq!(out.to_f32()?, [5.0, -6.0]);
/// # Ok::<(), onchip::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Linear<'a> {
    x: View<'a>,
    w: Weights<'a>,
    int8_activations: bool,
    options: Options<'a>,
}

impl<'a> Linear<'a> {
    /// The input and the weights.
    pub fn new(x: View<'a>, w: impl Into<Weights<'a>>) -> Self {
        Self { x, w: w.into(), int8_activations: false, options: Options::default() }
    }

    /// Rounds `x` to 8 bits, in blocks of 32 along each row, so that the products are of integers.
    ///
    /// This is faster on a CPU, and moves each element by up to 1/254 of the largest in its block. It needs
    /// quantised weights, and a device that has no such kernel refuses it. Off by default.
    pub fn int8_activations(self, int8_activations: bool) -> Self {
        Self { int8_activations, ..self }
    }

    product_methods!(x);

    fn shape(&self) -> Result<Sizes> {
        let (leading, depth) = axes::rows(Named("x", &self.x))?;
        let w = match &self.w {
            Weights::Quantized(w) => w.shape(),
            Weights::Dense(w) => {
                product::check_types(Named("x", &self.x), Named("w", w))?;
                ensure!(
                    !self.int8_activations,
                    InvalidInput,
                    "int8_activations needs quantised weights, but w is {}; quantise it, or leave the option off",
                    w.dtype()
                );
                w.shape().try_into().map_err(|_| {
                    error!(
                        InvalidInput,
                        "w has shape {:?}, but it must be [outputs, inputs]",
                        w.shape()
                    )
                })?
            }
        };
        ensure!(
            w[1] == depth,
            InvalidInput,
            "x has shape {:?} and w has {w:?}, but w must be [outputs, inputs] with {depth} inputs",
            self.x.shape()
        );
        product::check_sizes(&[leading.iter().product(), w[0]])?;
        Ok(Sizes::new(leading, &w[..1]))
    }

    fn dispatch(&self, device: &Device, out: &View<'_>, action: Action) -> Result<Report> {
        let (x, location, backend) = (Named("x", &self.x), device.location(), device.backend());
        let (bias, tiles, scratch) = self.options.check(x, out, &self.shape()?, location)?;
        let joined = Joined::rows([Named("out", out), x], location)?;
        let launch = |[out, x]: [Operand; 2], action| match &self.w {
            Weights::Dense(w) => {
                let mut b = Named("w", w).at(location)?;
                b.shape.swap(2, 3);
                b.strides.swap(2, 3);
                backend.matmul(&layer::MatMul { a: x, b, bias, out, tiles, scratch }, action)
            }
            Weights::Quantized(w) => {
                let (weights, int8_activations) = (w.packed(), self.int8_activations);
                ensure!(
                    weights.bytes.location == location,
                    InvalidInput,
                    "w is on {}, but the call runs on {location}; make its QuantizedWeights there",
                    w.location()
                );
                let call = layer::QuantizedLinear {
                    x,
                    weights,
                    bias,
                    out,
                    int8_activations,
                    tiles,
                    scratch,
                };
                backend.quantized_linear(&call, action)
            }
        };
        joined.launch(action, launch)
    }
}
