//! Quantises a matrix over all threads.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use onchip_core::layer::{QuantizedRows, Quantizer};

use crate::backend::cpu::tensors::{Part, Shared};
use crate::backend::cpu::{Engine, pool};
use crate::error::{Result, ensure};
use crate::spec::call::Operand;
use crate::spec::{QuantizedMatrix, WeightFormat};

/// A thread takes about this many weights at a time.
const TASK_WEIGHTS: usize = 1 << 16;

pub(in crate::backend::cpu) fn run(
    engine: Engine,
    weights: &Operand,
    format: WeightFormat,
) -> Result<QuantizedMatrix> {
    let [_, _, rows, columns] = weights.shape;
    let mut matrix = QuantizedMatrix::zeros(format, [rows, columns])?;
    if weights.count() == 0 {
        return Ok(matrix);
    }
    // SAFETY: the weights are on the host, and no thread outlives this function.
    let weights = unsafe { Shared::new(weights) };
    let tensor = || Part::new(&weights, [0; 4], [rows, 1, columns], [2, 1, 3]).input();
    let step = TASK_WEIGHTS.div_ceil(columns);
    let tasks = || (0..rows).step_by(step).map(|first| first..rows.min(first + step));

    // The bits of sizes are in the order of the sizes, with NaN last.
    let (largest, largest_in) = (AtomicU32::new(0), |rows| engine.kernels.largest(&tensor(), rows));
    share(engine, tasks(), |rows: Range<usize>| {
        _ = largest.fetch_max(largest_in(rows).to_bits(), Relaxed)
    });
    let largest = f32::from_bits(largest.into_inner());
    ensure!(
        largest.is_finite(),
        InvalidInput,
        "row {} of w holds NaN or an infinity; only finite weights can be quantised",
        (0..rows).take_while(|&row| largest_in(row..row + 1).is_finite()).count()
    );

    let quantizer =
        Quantizer::new(format.bits(), format.group_size(), format.has_zero_point(), largest);
    let groups = step * matrix.groups_per_row();
    let mut zero_points = matrix.zero_points.chunks_mut(groups);
    let outputs = matrix.codes.chunks_mut(step * columns).zip(matrix.scales.chunks_mut(groups));
    let outputs = outputs.map(|(codes, scales)| QuantizedRows {
        codes,
        scales,
        zero_points: zero_points.next().unwrap_or_default(),
    });
    share(engine, tasks().zip(outputs), |(rows, out)| {
        engine.kernels.quantize(&quantizer, &tensor(), rows, out)
    });
    matrix.with_multiplier(quantizer.multiplier())
}

fn share<T>(
    engine: Engine,
    tasks: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(T) + Sync,
) {
    let (threads, tasks) = (engine.threads.min(tasks.len()), Mutex::new(tasks));
    let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
    pool::run(engine.manner, threads, &|_| std::iter::from_fn(next).for_each(&work));
}
