//! Quantises a matrix of floats over all cores. The choice of each group's scale is onchip-core's.
#![allow(unsafe_code)]

use std::num::NonZero;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::thread;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use onchip_core::quantize::{self, Grid};

use super::{QuantizedMatrix, WeightFormat};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Location, View};

/// A thread takes about this many weights at a time.
const TASK_WEIGHTS: usize = 1 << 16;
const LARGEST_GROUP: usize = 128;

impl QuantizedMatrix {
    /// Quantises finite floats `[N, K]` in host memory, on all cores.
    ///
    /// Each group gets the scale, out of several tried, that leaves the least squared error. The result is the
    /// same on every machine.
    pub fn quantize(weights: View<'_>, format: WeightFormat) -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        Self::quantize_with_threads(weights, format, cores)
    }

    /// As [`quantize`](Self::quantize), on at most this many threads.
    pub fn quantize_with_threads(
        weights: View<'_>,
        format: WeightFormat,
        threads: usize,
    ) -> Result<Self> {
        ensure!(threads > 0, InvalidInput, "threads is 0; give at least 1");
        let source = Source::new(weights)?;
        let mut matrix = Self::zeros(format, source.shape)?;
        if matrix.codes.is_empty() {
            return Ok(matrix);
        }
        let multiplier = quantize::multiplier(source.largest(threads)?);
        let grid = Grid::new(format.bits(), format.has_zero_point(), multiplier);
        let (columns, size, groups) =
            (source.shape[1], format.group_size(), matrix.groups_per_row());
        let step = source.task_rows();
        let mut zero_points = matrix.zero_points.chunks_mut(step * groups);
        let tasks = (matrix.codes.chunks_mut(step * columns))
            .zip(matrix.scales.chunks_mut(step * groups))
            .map(|(codes, scales)| (codes, scales, zero_points.next().unwrap_or_default()));
        share(tasks.enumerate(), threads, |(task, (codes, scales, zero_points))| {
            let mut floats = [0.0; LARGEST_GROUP];
            let codes = codes.chunks_mut(columns).flat_map(|row| row.chunks_mut(size));
            for (index, (codes, scale)) in codes.zip(scales).enumerate() {
                let floats = &mut floats[..codes.len()];
                source.read(task * step + index / groups, index % groups * size, floats);
                let zero;
                (*scale, zero) = grid.quantize(floats, codes);
                if let Some(zero_point) = zero_points.get_mut(index) {
                    *zero_point = zero;
                }
            }
        });
        matrix.with_multiplier(multiplier)
    }
}

/// A matrix of floats in host memory.
struct Source<'a> {
    view: View<'a>,
    shape: [usize; 2],
}

impl<'a> Source<'a> {
    fn new(view: View<'a>) -> Result<Self> {
        let (dtype, location) = (view.dtype(), view.location());
        ensure!(dtype.is_float(), WrongType, "w is {dtype}; convert it to f32, f16 or bf16");
        ensure!(
            location == Location::Host,
            InvalidInput,
            "w is on {location}, but weights are quantised in host memory; copy it there"
        );
        let shape = view.shape().try_into().map_err(|_| {
            error!(InvalidInput, "w has shape {:?}, but it must be [outputs, inputs]", view.shape())
        })?;
        Ok(Self { view, shape })
    }

    fn task_rows(&self) -> usize {
        TASK_WEIGHTS.div_ceil(self.shape[1])
    }

    /// The largest size of any weight, if all are finite.
    fn largest(&self, threads: usize) -> Result<f32> {
        let ([rows, _], step) = (self.shape, self.task_rows());
        let largest = AtomicU32::new(0);
        share((0..rows).step_by(step), threads, |first| {
            let task = first..rows.min(first + step);
            largest.fetch_max(task.map(|row| self.largest_bits(row)).fold(0, u32::max), Relaxed);
        });
        let largest = f32::from_bits(largest.into_inner());
        ensure!(
            largest.is_finite(),
            InvalidInput,
            "row {} of w holds NaN or an infinity; only finite weights can be quantised",
            (0..rows).take_while(|&row| f32::from_bits(self.largest_bits(row)).is_finite()).count()
        );
        Ok(largest)
    }

    fn largest_bits(&self, row: usize) -> u32 {
        let mut floats = [0.0; LARGEST_GROUP];
        let pieces = (0..self.shape[1]).step_by(LARGEST_GROUP).map(|column| {
            let floats = &mut floats[..LARGEST_GROUP.min(self.shape[1] - column)];
            self.read(row, column, floats);
            quantize::largest_bits(floats)
        });
        pieces.fold(0, u32::max)
    }

    /// Fills `floats` from `column` of `row` on.
    fn read(&self, row: usize, column: usize, floats: &mut [f32]) {
        assert!(row < self.shape[0] && column + floats.len() <= self.shape[1]);
        let strides = self.view.strides();
        let (start, step) = (row as isize * strides[0] + column as isize * strides[1], strides[1]);
        let (first, count) = (self.view.as_ptr(), floats.len());
        // SAFETY: these are elements of a host view that is alive, read as their own type.
        unsafe {
            match self.view.dtype() {
                DType::F16 => gather::<f16>(first, start, step, count, |run, at| {
                    run.convert_to_f32_slice(&mut floats[at..][..run.len()]);
                }),
                DType::BF16 => gather::<bf16>(first, start, step, count, |run, at| {
                    quantize::widen_bf16(run, &mut floats[at..]);
                }),
                _ => gather::<f32>(first, start, step, count, |run, at| {
                    floats[at..][..run.len()].copy_from_slice(run);
                }),
            }
        }
    }
}

/// Gives `take` each run of neighbouring elements, with its index.
///
/// # Safety
/// The `count` elements that lie `step` apart from `start` must be readable.
unsafe fn gather<T>(
    first: *const u8,
    start: isize,
    step: isize,
    count: usize,
    mut take: impl FnMut(&[T], usize),
) {
    let run = if step == 1 { count } else { 1 };
    for at in (0..count).step_by(run) {
        let place = first.cast::<T>().wrapping_offset(start + at as isize * step);
        // SAFETY: the caller vouches for these elements.
        take(unsafe { std::slice::from_raw_parts(place, run) }, at);
    }
}

/// Does every task, here and on as many more threads as are useful and can be started.
fn share<T>(
    tasks: impl ExactSizeIterator<Item = T> + Send,
    threads: usize,
    work: impl Fn(T) + Sync,
) {
    let helpers = threads.min(tasks.len()).saturating_sub(1);
    let tasks = Mutex::new(tasks);
    let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
    let serve = || std::iter::from_fn(next).for_each(&work);
    thread::scope(|scope| {
        (0..helpers).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, serve)));
        serve();
    });
}
