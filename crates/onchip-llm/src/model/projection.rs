//! Linear layers that share an input.

use std::ops::Range;

use onchip::{Buffer, Linear, QuantizedWeights, View};

use crate::error::Result;
use crate::weights::{Tensor, size_of_element};

/// Weights `[outputs, inputs]`.
pub(crate) enum Matrix {
    /// Still in the checkpoint's mapping.
    Mapped(Tensor),
    Dense(Buffer),
    Quantized {
        weights: QuantizedWeights,
        int8_activations: bool,
    },
}

/// Matrices whose outputs lie side by side. There is only one, unless joining them would copy mapped weights.
pub(crate) struct Projection {
    pub matrices: Vec<Matrix>,
    pub bias: Option<Buffer>,
}

impl Projection {
    /// Each product to run on `x`, and the columns of the output that it fills.
    pub fn products<'a>(
        &'a self,
        x: View<'a>,
    ) -> impl Iterator<Item = Result<(Linear<'a>, Range<usize>)>> {
        let mut end = 0;
        self.matrices.iter().map(move |matrix| {
            let (linear, outputs) = match matrix {
                Matrix::Mapped(tensor) => (Linear::new(x, tensor.view()?), tensor.rows()),
                Matrix::Dense(buffer) => (Linear::new(x, buffer.view()), buffer.shape()[0]),
                Matrix::Quantized { weights, int8_activations } => (
                    Linear::new(x, weights).int8_activations(*int8_activations),
                    weights.shape()[0],
                ),
            };
            let columns = end..end + outputs;
            end = columns.end;
            Ok(match &self.bias {
                Some(bias) => (linear.bias(bias.view().narrow(0, columns.clone())?), columns),
                None => (linear, columns),
            })
        })
    }

    pub fn bytes(&self) -> usize {
        let bytes = |matrix: &Matrix| match matrix {
            Matrix::Mapped(tensor) => tensor.range.len(),
            Matrix::Dense(buffer) => {
                buffer.shape().iter().product::<usize>() * size_of_element(buffer.dtype())
            }
            Matrix::Quantized { weights, .. } => weights.bytes(),
        };
        self.matrices.iter().map(bytes).sum()
    }
}
