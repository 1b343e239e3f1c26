//! The reference against values that were worked out without it.

use onchip::{DType::F32, Rope};

use super::*;
use crate::reference::Exact;
use crate::tensor::Tensor;

type Input<'a> = (&'static str, &'a [usize], &'a [f32]);

/// Every result, end to end, to four decimal places.
fn solved(operation: Operation, inputs: &[Input<'_>]) -> Vec<f64> {
    let tensor =
        |&(name, shape, values): &Input<'_>| (name, Tensor::from_fn(F32, shape, |at| values[at]));
    let outputs = solve(&Layer::new(operation, inputs.iter().map(tensor)), Exact);
    outputs.into_iter().flat_map(|x| x.values).map(|x| (x * 1e4).round() / 1e4).collect()
}

#[test]
fn products_broadcast_and_add_their_bias() {
    let (counting, bias): (&[f32], Input<'_>) =
        (&[1., 2., 3., 4., 5., 6.], ("bias", &[2], &[100., 200.]));
    let inputs = [("a", &[2, 1, 1, 2][..], counting), ("b", &[3, 2, 1], counting)];
    assert_eq!(solved(Operation::MatMul, &inputs), [5., 11., 17., 11., 25., 39.]);
    let inputs = [("x", &[3][..], counting), ("w", &[2, 3], counting), bias];
    assert_eq!(solved(Operation::Linear, &inputs), [114., 232.]);
    let inputs = [("a", &[1, 0][..], counting), ("b", &[0, 2], counting), bias];
    assert_eq!(solved(Operation::MatMul, &inputs), [100., 200.]);
}

#[test]
fn norms_and_softmax() {
    let x: Input<'_> = ("x", &[4], &[40000., 40001., 40002., 40003.]);
    let inputs = [x, ("weight", &[4], &[1., 1., 1., 2.]), ("bias", &[4], &[0., 0., 1., 0.])];
    assert_eq!(solved(Operation::LayerNorm(0.0), &inputs), [-1.3416, -0.4472, 1.4472, 2.6833]);
    let inputs: [Input<'_>; 3] =
        [("x", &[2], &[1., 1.]), ("residual", &[2], &[2., 3.]), ("weight", &[2], &[1., -1.])];
    assert_eq!(solved(Operation::RmsNorm(3.5), &inputs), [0.75, -1., 3., 4.]);
    let hidden = f32::NEG_INFINITY;
    let x: Input<'_> = ("x", &[3, 2], &[1e4, 1e4 + 1., hidden, hidden, hidden, -7.]);
    assert_eq!(solved(Operation::Softmax, &[x]), [0.2689, 0.7311, 0., 0., 0., 1.]);
}

#[test]
fn rotations_and_elementwise_operations() {
    let inputs: [Input<'_>; 2] =
        [("positions", &[1, 1], &[1.]), ("q", &[1, 1, 1, 4], &[1., 0., 0., 0.])];
    let rope = Rope::new(4, 1e4).unwrap();
    assert_eq!(solved(Operation::Rotate(rope.clone()), &inputs), [0.5403, 0., 0.8415, 0.]);
    assert_eq!(
        solved(Operation::Rotate(rope.interleaved(true)), &inputs),
        [0.5403, 0.8415, 0., 0.]
    );
    let inputs: [Input<'_>; 2] = [("gate", &[2], &[1., -1.]), ("up", &[2], &[1., 10.])];
    assert_eq!(solved(Operation::Swiglu, &inputs), [0.7311, -2.6894]);
    let inputs: [Input<'_>; 2] = [("a", &[2, 1], &[1., 2.]), ("b", &[2], &[10., 20.])];
    assert_eq!(solved(Operation::Add, &inputs), [11., 21., 12., 22.]);
    assert_eq!(solved(Operation::Mul, &inputs), [10., 20., 20., 40.]);
}
