//! Spreads the row-wise and elementwise kernels over threads.
#![allow(unsafe_code)]

use std::ops::Range;

use onchip_core::layer as core;
use onchip_core::{Tensor, TensorMut};

use crate::backend::cpu::report::untiled;
use crate::backend::cpu::tasks::{Load, Tasks};
use crate::backend::cpu::tensors::{Part, Shared};
use crate::backend::cpu::{Engine, cache, pool};
use crate::spec::Report;
use crate::spec::call::{Action, Operand};
use crate::spec::layer::{Elementwise, Function, Norm, NormKind, Rotate, Softmax, Turned};
use crate::tensor::DType;

/// A task takes about this many elements.
const TASK_ELEMENTS: usize = 16 << 10;
/// An element takes about as long as this many floating-point operations.
const WORK_PER_ELEMENT: f64 = 80.0;

pub(in crate::backend::cpu) fn norm(engine: Engine, call: &Norm, action: Action) -> Report {
    let centred = call.kind == NormKind::Layer;
    let threads = spread(engine, (call, action), rows_of(&call.x), &|call, index, rows| {
        let norm = core::Norm {
            x: input(&call.x, index),
            residual: call.residual.as_ref().map(|residual| input(residual, index)),
            // SAFETY: these are outputs, and each row belongs to one task.
            sum: call.sum.as_ref().map(|sum| unsafe { output(sum, index) }),
            centred,
            eps: call.eps,
            weight: input(&call.weight, 0),
            bias: call.bias.as_ref().map(|bias| input(bias, 0)),
            // SAFETY: as above.
            out: unsafe { output(&call.out, index) },
        };
        engine.kernels.norm(&norm, rows);
    });
    untiled(engine, if centred { "layer_norm" } else { "rms_norm" }, call.x.dtype, threads)
}

pub(in crate::backend::cpu) fn softmax(engine: Engine, call: &Softmax, action: Action) -> Report {
    let threads = spread(engine, (call, action), rows_of(&call.x), &|call, index, rows| {
        // SAFETY: this is the output, and each row belongs to one task.
        let out = unsafe { output(&call.out, index) };
        engine.kernels.softmax(&input(&call.x, index), &out, rows);
    });
    untiled(engine, "softmax", call.x.dtype, threads)
}

pub(in crate::backend::cpu) fn elementwise(
    engine: Engine,
    call: &Elementwise,
    action: Action,
) -> Report {
    let (name, function) = match call.function {
        Function::Silu => ("silu", core::Function::Silu),
        Function::SwiGlu => ("swiglu", core::Function::Silu),
        Function::Add => ("add", core::Function::Add),
        Function::Mul => ("mul", core::Function::Mul),
    };
    // A long row is cut into parts, which are numbered along with the first axis.
    let [outer, rows, length] = rows_of(&call.out);
    let parts = length.div_ceil(TASK_ELEMENTS).max(1);
    let width = length.div_ceil(parts).next_multiple_of(16);
    let threads =
        spread(engine, (call, action), [outer * parts, rows, width], &|call, index, rows| {
            let (index, first) = (index / parts, index % parts * width);
            let (a, b) = (input(&call.a, index), call.b.as_ref().map(|b| input(b, index)));
            // SAFETY: this is the output, and each part of a row belongs to one task.
            let out = unsafe { output(&call.out, index) };
            let columns = first..length.min(first + width);
            engine.kernels.elementwise(&core::Elementwise { function, a, b, out }, rows, columns);
        });
    untiled(engine, name, call.out.dtype, threads)
}

pub(in crate::backend::cpu) fn rotate(engine: Engine, call: &Rotate, action: Action) -> Report {
    let [batch, tokens, heads, size] = call.first.x.shape;
    let heads = heads + call.second.map_or(0, |second| second.x.shape[2]);
    let threads =
        spread(engine, (call, action), [batch, tokens, heads * size], &|call, index, tokens| {
            let both = [&call.first, call.second.as_ref().unwrap_or(&call.first)].map(
                |Turned { x, out }| {
                    // SAFETY: this is an output, and each token belongs to one task.
                    ((x.first != out.first).then(|| input(x, index)), unsafe { output(out, index) })
                },
            );
            let mut tokens = tokens.map(|token| {
                let position = call.positions.at([0, 0, index, token]);
                // SAFETY: there is a position of this type for each token.
                let position = unsafe {
                    match call.positions.dtype {
                        DType::I32 => i64::from(*position.cast::<i32>()),
                        _ => *position.cast::<i64>(),
                    }
                };
                (token, position)
            });
            let tensors = &both[..1 + usize::from(call.second.is_some())];
            engine.kernels.rotate(&cache::rope(&call.rope), tensors, &mut tokens);
        });
    untiled(engine, "rope", call.first.x.dtype, threads)
}

/// Calls `work` with each index below `outer` and ranges that cover its `rows`, each of `length` elements.
/// Returns the threads that it takes.
fn spread<Call>(
    engine: Engine,
    (call, action): (&Call, Action),
    [outer, rows, length]: [usize; 3],
    work: &(dyn Fn(&Call, usize, Range<usize>) + Sync),
) -> usize {
    let step = TASK_ELEMENTS.div_ceil(length.max(1));
    let steps = rows.div_ceil(step);
    let elements = (outer * rows) as f64 * length as f64;
    let load = Load { tasks: outer * steps, work: elements * WORK_PER_ELEMENT };
    let threads = load.threads(engine.threads);
    if action == Action::Prepare {
        return threads;
    }
    let tasks = Tasks::new(load);
    // SAFETY: the call's memory is on the host, and no thread outlives this function.
    let call = unsafe { Shared::new(call) };
    pool::run(engine.manner, threads, &|_| {
        for task in tasks.claim() {
            let first = task % steps * step;
            work(*call, task / steps, first..rows.min(first + step));
        }
    });
    threads
}

/// The first axis, the rows under each of its indices, and their length.
fn rows_of(operand: &Operand) -> [usize; 3] {
    let [outer, middle, inner, length] = operand.shape;
    [outer, middle * inner, length]
}

fn part(operand: &Operand, index: usize) -> Part<'_> {
    let [_, middle, inner, length] = operand.shape;
    Part::new(operand, [index, 0, 0, 0], [middle, inner, length], [1, 2, 3])
}

fn input(operand: &Operand, index: usize) -> Tensor<'_> {
    part(operand, index).input()
}

/// # Safety
/// As for [`Part::output`].
unsafe fn output(operand: &Operand, index: usize) -> TensorMut<'_> {
    // SAFETY: the caller vouches for it.
    unsafe { part(operand, index).output() }
}
