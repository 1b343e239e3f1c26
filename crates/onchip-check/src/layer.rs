//! A call of one of the layer's operations, as plain data.

use onchip::{DType, Rope};

use crate::tensor::Tensor;

/// What a [`Layer`] computes. Each variant names its inputs; those in brackets may be left out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Operation {
    /// `a`, `b` and (`bias`).
    MatMul,
    /// `x`, `w` and (`bias`). Quantised weights are given dequantised, in f32.
    Linear,
    /// As `Linear`, by a kernel that first rounds `x` to 8 bits in blocks.
    Int8Linear,
    /// `x`, `weight` and (`residual`), with this epsilon. A residual adds the result `sum`.
    RmsNorm(f32),
    /// As `RmsNorm`, and (`bias`).
    LayerNorm(f32),
    /// `x`.
    Softmax,
    /// `positions`, `q` and (`k`). The results have the names of what was turned.
    Rotate(Rope),
    /// `x`.
    Silu,
    /// `gate` and `up`.
    Swiglu,
    /// `a` and `b`.
    Add,
    /// `a` and `b`.
    Mul,
}

impl Operation {
    /// What its pass is called.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::MatMul => "matmul",
            Self::Linear | Self::Int8Linear => "linear",
            Self::RmsNorm(_) => "rms_norm",
            Self::LayerNorm(_) => "layer_norm",
            Self::Softmax => "softmax",
            Self::Rotate(_) => "rotate",
            Self::Silu => "silu",
            Self::Swiglu => "swiglu",
            Self::Add => "add",
            Self::Mul => "mul",
        }
    }
}

/// An operation with its inputs, which have at most four axes. Its result is `out`.
#[derive(Clone, Debug)]
pub struct Layer {
    pub(crate) operation: Operation,
    pub(crate) inputs: Vec<(&'static str, Tensor)>,
    /// A product's result is f32, whatever its inputs are.
    pub(crate) f32_out: bool,
}

impl Layer {
    /// The inputs go by the names that `operation` lists.
    pub fn new(
        operation: Operation,
        inputs: impl IntoIterator<Item = (&'static str, Tensor)>,
    ) -> Self {
        Self { operation, inputs: inputs.into_iter().collect(), f32_out: false }
    }

    pub(crate) fn input(&self, name: &str) -> Option<&Tensor> {
        self.inputs.iter().find(|(known, _)| *known == name).map(|(_, tensor)| tensor)
    }

    pub(crate) fn require(&self, name: &str) -> &Tensor {
        self.input(name).unwrap_or_else(|| panic!("{} needs {name}", self.operation.name()))
    }

    /// The name, type and shape of each result.
    pub(crate) fn results(&self) -> Vec<(&'static str, DType, Vec<usize>)> {
        let like = |name, tensor: &Tensor| (name, tensor.dtype, tensor.shape.clone());
        let product = |x: &Tensor, mut shape: Vec<usize>, last: &[usize]| {
            shape.extend(last);
            vec![("out", if self.f32_out { DType::F32 } else { x.dtype }, shape)]
        };
        match self.operation {
            Operation::MatMul => {
                let [a, b] = ["a", "b"].map(|name| self.require(name));
                let batch = broadcast([a, b].map(|x| &x.shape[..x.shape.len() - 2]));
                product(a, batch, &[a.axes()[2], b.axes()[3]])
            }
            Operation::Linear | Operation::Int8Linear => {
                let x = self.require("x");
                product(x, x.shape[..x.shape.len() - 1].to_vec(), &self.require("w").shape[..1])
            }
            Operation::Rotate(_) => ["q", "k"]
                .into_iter()
                .filter_map(|name| Some(like(name, self.input(name)?)))
                .collect(),
            Operation::Add | Operation::Mul => {
                let [a, b] = ["a", "b"].map(|name| self.require(name));
                vec![("out", a.dtype, broadcast([&a.shape, &b.shape]))]
            }
            Operation::Swiglu => vec![like("out", self.require("gate"))],
            _ => {
                let x = self.require("x");
                let sum = self.input("residual").map(|_| like("sum", x));
                [like("out", x)].into_iter().chain(sum).collect()
            }
        }
    }
}

/// Shapes meet at their ends, and an axis of 1 takes the other's size.
fn broadcast([a, b]: [&[usize]; 2]) -> Vec<usize> {
    let size =
        |shape: &[usize], back: usize| shape.len().checked_sub(back).map_or(1, |at| shape[at]);
    let sizes = (1..=a.len().max(b.len())).rev().map(|back| (size(a, back), size(b, back)));
    sizes.map(|(a, b)| if a == 1 { b } else { a }).collect()
}
