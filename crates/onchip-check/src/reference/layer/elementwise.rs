//! The operations that work on one element at a time.

use onchip::DType;

use crate::layer::{Layer, Operation};
use crate::reference::arithmetic::{Arithmetic, Real};
use crate::tensor::indices;

pub(super) fn apply<A: Arithmetic>(
    layer: &Layer,
    dtype: DType,
    shape: &[usize],
    arithmetic: A,
) -> Vec<f64> {
    let store = |value| arithmetic.store(value, dtype);
    let each = |names: [&str; 2], apply: &dyn Fn(A::Real, A::Real) -> A::Real| {
        let inputs = names.map(|name| layer.require(name));
        let element = |index| {
            let [a, b] = inputs.map(|input| Real::of(input.at(index).into()));
            store(apply(a, b)).into()
        };
        indices(shape).map(element).collect()
    };
    match layer.operation {
        Operation::Silu => each(["x", "x"], &|x, _| silu(x)),
        Operation::Swiglu => each(["gate", "up"], &|gate, up| store(silu(gate)) * up),
        Operation::Add => each(["a", "b"], &|a, b| a + b),
        _ => each(["a", "b"], &|a, b| a * b),
    }
}

fn silu<T: Real>(x: T) -> T {
    x / (T::one() + (-x).exp())
}
