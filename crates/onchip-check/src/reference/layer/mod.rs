//! What the layer's operations mean.

mod elementwise;
mod product;
mod rows;
#[cfg(test)]
mod tests;
mod weights;

pub(crate) use weights::{Codes, plain_squared_error};

use super::{Arithmetic, Output};
use crate::layer::{Layer, Operation};

/// The values of one result, and what its tolerance is made from.
#[derive(Default)]
struct Solved {
    values: Vec<f64>,
    /// As in [`Output`]. If empty, only the values count.
    sizes: Vec<f64>,
    /// As in [`Output`].
    slack: Vec<f64>,
}

impl From<Vec<f64>> for Solved {
    fn from(values: Vec<f64>) -> Self {
        Self { values, ..Self::default() }
    }
}

/// Each of [`Layer::results`].
pub(crate) fn solve<A: Arithmetic>(layer: &Layer, arithmetic: A) -> Vec<Output> {
    let result = |(name, dtype, shape): (&'static str, _, Vec<usize>)| {
        let Solved { values, mut sizes, slack } = match &layer.operation {
            _ if shape.contains(&0) => Solved::default(),
            _ if name == "sum" => {
                rows::stream(layer).values.iter().map(|&x| x.into()).collect::<Vec<_>>().into()
            }
            Operation::MatMul | Operation::Linear | Operation::Int8Linear => {
                product::multiply(layer, dtype, arithmetic)
            }
            &Operation::RmsNorm(eps) => rows::normalise(layer, eps, false, arithmetic),
            &Operation::LayerNorm(eps) => rows::normalise(layer, eps, true, arithmetic),
            Operation::Softmax => rows::softmax(layer.require("x"), arithmetic).into(),
            Operation::Rotate(rope) => {
                let (x, positions) = (layer.require(name), layer.require("positions"));
                rows::rotate(x, positions, rope, arithmetic).into()
            }
            Operation::Silu | Operation::Swiglu | Operation::Add | Operation::Mul => {
                elementwise::apply(layer, dtype, &shape, arithmetic).into()
            }
        };
        sizes.resize(values.len() / shape.last().map_or(1, |&width| width.max(1)), 0.0);
        Output { name, dtype, shape, values, sizes, slack }
    };
    layer.results().into_iter().map(result).collect()
}
