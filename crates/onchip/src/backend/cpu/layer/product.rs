//! Spreads a matrix product's blocks over threads.
#![allow(unsafe_code)]

use onchip_core::layer::{Blocking, Matrix, Product, RightFactor};

use super::blocking::{Problem, Right};
use super::names::{Kernel, report};
use super::weights;
use crate::backend::cpu::Engine;
use crate::backend::cpu::scratch::Needs;
use crate::backend::cpu::tasks::{Load, Tasks};
use crate::backend::cpu::tensors::{Part, Shared};
use crate::error::Result;
use crate::spec::call::{Action, Operand, Scratch};
use crate::spec::layer::{MatMul, PackedWeights, QuantizedLinear};
use crate::spec::{Report, Tiles};

/// Either kind of product.
struct Call<'a> {
    left: &'a Operand,
    right: Factor<'a>,
    bias: Option<&'a Operand>,
    out: &'a Operand,
}

#[derive(Clone, Copy)]
enum Factor<'a> {
    Floats(&'a Operand),
    Codes(&'a PackedWeights),
}

pub(in crate::backend::cpu) fn matmul(
    engine: Engine,
    call: &MatMul,
    action: Action,
) -> Result<Report> {
    let MatMul { a, b, bias, out, tiles, scratch } = call;
    let right =
        if b.count() > 0 && matrix(b, [0, 0]).is_dense() { Right::Dense } else { Right::Strided };
    let call = Call { left: a, right: Factor::Floats(b), bias: bias.as_ref(), out };
    call.run(engine, right, (*tiles, *scratch), action)
}

pub(in crate::backend::cpu) fn quantized(
    engine: Engine,
    call: &QuantizedLinear,
    action: Action,
) -> Result<Report> {
    let QuantizedLinear { x, weights, bias, out, int8_activations, tiles, scratch } = call;
    let right = if *int8_activations {
        Right::Integers { bits: weights.format.bits() }
    } else {
        Right::Codes
    };
    let call = Call { left: x, right: Factor::Codes(weights), bias: bias.as_ref(), out };
    call.run(engine, right, (*tiles, *scratch), action)
}

impl Call<'_> {
    fn run(
        &self,
        engine: Engine,
        right: Right,
        (tiles, scratch): (Tiles, Option<Scratch>),
        action: Action,
    ) -> Result<Report> {
        let [outer, inner, rows, columns] = self.out.shape.map(|size| size.max(1));
        let problem =
            Problem { batch: outer * inner, rows, columns, depth: self.left.shape[3], right };
        let (blocking, threads) = problem.plan(engine, tiles)?;
        let needs = Needs::new(threads, blocking.scratch(problem.depth), []);
        needs.check(scratch)?;
        if action == Action::Run && self.out.count() > 0 {
            let tasks = Tasks::one_by_one(Load { tasks: problem.tasks(&blocking), work: 0.0 });
            // SAFETY: the call's memory is on the host, and no thread outlives this function.
            let call = unsafe { Shared::new(self) };
            needs.provide(engine.manner, scratch, |pieces| {
                pieces.spread(threads, &|scratch| {
                    tasks.claim().for_each(|task| call.run_task(engine, &blocking, task, scratch));
                });
            })?;
        }
        let kernel = match self.right {
            Factor::Floats(b) => Kernel::Floats(b.dtype, blocking),
            Factor::Codes(weights) => Kernel::Codes(weights.format, blocking),
        };
        Ok(report(engine, self.left.dtype, kernel, needs.footprint()))
    }

    /// Neighbouring tasks share their columns, so that the right factor is read from memory about once.
    fn run_task(&self, engine: Engine, blocking: &Blocking, task: usize, scratch: &mut [f32]) {
        let [_, inner, rows, columns] = self.out.shape;
        let (down, across) = (rows.div_ceil(blocking.rows), columns.div_ceil(blocking.columns));
        let (row, column) = (task % down * blocking.rows, task / down % across * blocking.columns);
        let index = task / down / across;
        let index = [index / inner, index % inner];
        let product = Product {
            left: matrix(self.left, index),
            right: match self.right {
                Factor::Floats(b) => RightFactor::Floats(matrix(b, index)),
                Factor::Codes(weights) => RightFactor::Codes(weights::codes(weights)),
            },
            bias: self.bias.map(|bias| lines(bias, [0, 0], [2, 3]).input()),
            // SAFETY: this is the output, and each of its elements belongs to one task.
            out: unsafe { lines(self.out, index, [2, 3]).output() },
        };
        let block =
            (row..rows.min(row + blocking.rows), column..columns.min(column + blocking.columns));
        engine.kernels.multiply(&product, blocking, block, scratch);
    }
}

/// One matrix of a batch, to be read along whichever axis has the shorter steps.
fn matrix(operand: &Operand, index: [usize; 2]) -> Matrix<'_> {
    // An axis of size 1 has stride 0, and is the worst to read along.
    let step = |axis: usize| operand.strides[axis].unsigned_abs().wrapping_sub(1);
    match step(2) < step(3) {
        true => Matrix::from_columns(lines(operand, index, [3, 2]).input()),
        false => Matrix::from_rows(lines(operand, index, [2, 3]).input()),
    }
}

fn lines(operand: &Operand, [outer, inner]: [usize; 2], [across, along]: [usize; 2]) -> Part<'_> {
    let shape = [operand.shape[across], 1, operand.shape[along]];
    Part::new(operand, [outer, inner, 0, 0], shape, [across, 1, along])
}
