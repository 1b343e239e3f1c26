//! The right answers, and how far from them a result may be.

use std::fmt;

use onchip::{Compute, DType};

use crate::layer::{Layer, Operation};
use crate::number::{is_fp8, precision, round, ulp};
use crate::problem::Problem;
use crate::reference::{self, Exact, Output, Plain};
use crate::serving::Serving;
use crate::tensor::Tensor;

/// The f64 results of a call, each with its tolerance.
#[derive(Debug)]
pub struct Expected {
    tensors: Vec<ExpectedTensor>,
}

/// The f64 values of one result.
///
/// An element may be off by twice (a gradient: three times) the largest error of the plain operation in the
/// same type, plus two units in the last place (f32: four) of the terms that were summed in its row.
#[derive(Debug)]
pub struct ExpectedTensor {
    pub(crate) name: &'static str,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) values: Vec<f64>,
    plain_error: f64,
    /// One for each run of `values.len() / tolerances.len()` values.
    tolerances: Vec<f64>,
}

/// How a result compares with its f64 values.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Comparison {
    /// The result's name, such as `out`.
    pub tensor: &'static str,
    /// How many elements it has.
    pub elements: usize,
    /// How many are out of tolerance. NaN and infinities must be just where the reference has them.
    pub bad_elements: usize,
    /// The largest error of any element.
    pub largest_error: f64,
    /// The largest error of the plain operation in the same type.
    pub plain_error: f64,
    /// The index of the element whose error is the largest share of its tolerance.
    pub worst_index: Vec<usize>,
    /// That element.
    pub got: f64,
    /// Its f64 value.
    pub expected: f64,
    /// Its error.
    pub error: f64,
    /// Its tolerance.
    pub tolerance: f64,
    /// The smallest box of indices that holds every bad element, as first and last.
    bad_box: Vec<(usize, usize)>,
    /// The index of the first bad element, that element, and its f64 value.
    first_bad: Option<(Vec<usize>, f64, f64)>,
    not_numbers: usize,
}

impl Expected {
    /// Solves the problem, on all cores. The time grows with queries times keys.
    pub fn of(problem: &Problem) -> Self {
        Self::against(problem, Plain::new(problem.out_dtype()))
    }

    pub(crate) fn against(problem: &Problem, plain: Plain) -> Self {
        let rounded = (problem.options.compute == Compute::Int8).then(Serving::default);
        if let Some(serving) = problem.serving.as_ref().or(rounded.as_ref()) {
            let plain = Plain { fp8_weights: is_fp8(problem.q.dtype), ..plain };
            return Self::against(&reference::dequantised(problem, serving), plain);
        }
        let (exact, plain) = rayon::join(
            || reference::attention(problem, Exact),
            || reference::attention(problem, plain),
        );
        Self::new(exact, plain, problem.q.dtype)
    }

    pub(crate) fn of_merge(parts: &[[Tensor; 2]]) -> Self {
        let dtype = parts[0][0].dtype;
        Self::new(reference::merge(parts, Exact), reference::merge(parts, Plain::new(dtype)), dtype)
    }

    /// Solves a call of one of the layer's operations.
    ///
    /// # Panics
    /// If it lacks an input that its operation needs, or their shapes do not agree.
    pub fn of_layer(layer: &Layer) -> Self {
        Self::of_layer_case(layer, false)
    }

    /// With `exact`, nothing but the last rounding may part a result from f64. Sums and products of two
    /// numbers are always held to that.
    pub(crate) fn of_layer_case(layer: &Layer, exact: bool) -> Self {
        let solved = reference::layer::solve(layer, Exact);
        if exact || matches!(layer.operation, Operation::Add | Operation::Mul) {
            return Self { tensors: solved.into_iter().map(ExpectedTensor::exactly).collect() };
        }
        let pair = |(exact, plain): (Output, Output)| match (exact.name, exact.dtype) {
            ("sum", _) => ExpectedTensor::exactly(exact),
            (_, dtype) => ExpectedTensor::new(exact, &plain, dtype),
        };
        let plain = reference::layer::solve(layer, Plain::new(DType::F32));
        Self { tensors: solved.into_iter().zip(plain).map(pair).collect() }
    }

    fn new(exact: Vec<Output>, plain: Vec<Output>, dtype: DType) -> Self {
        let pairs = exact.into_iter().zip(plain);
        Self {
            tensors: pairs
                .map(|(exact, plain)| ExpectedTensor::new(exact, &plain, dtype))
                .collect(),
        }
    }

    /// One of `out`, `lse`, `d_q`, `d_k`, `d_v`, `d_bias` and `d_sinks`, or a result of a [`Layer`], if the call
    /// has it.
    pub fn tensor(&self, name: &str) -> Option<&ExpectedTensor> {
        self.tensors.iter().find(|tensor| tensor.name == name)
    }
}

impl ExpectedTensor {
    fn new(exact: Output, plain: &Output, input_type: DType) -> Self {
        let Output { name, dtype, shape, values, sizes, slack } = exact;
        let errors = values.iter().zip(&plain.values).map(|(exact, plain)| (exact - plain).abs());
        let plain_error = largest_finite(errors);
        let gradient = name.starts_with("d_");
        // A gradient is no finer than the weights that it comes from, whatever type it is stored in.
        let coarse = gradient && precision(input_type) < precision(dtype);
        let unit_type = if coarse { input_type } else { dtype };
        let units = if unit_type == DType::F32 { 4.0 } else { 2.0 };
        let factor = if gradient { 3.0 } else { 2.0 };
        let rows = values.chunks((values.len() / sizes.len().max(1)).max(1)).zip(sizes);
        let tolerance = |(row, size): (&[f64], f64)| {
            let size = largest_finite(row.iter().map(|value| value.abs()).chain([size]));
            factor * plain_error + units * ulp(size, unit_type)
        };
        let mut tolerances: Vec<_> = rows.map(tolerance).collect();
        if !slack.is_empty() {
            let run = slack.len() / tolerances.len();
            tolerances = (0..slack.len()).map(|at| tolerances[at / run] + slack[at]).collect();
        }
        Self { name, dtype, shape, values, plain_error, tolerances }
    }

    fn exactly(Output { name, dtype, shape, mut values, .. }: Output) -> Self {
        values.iter_mut().for_each(|value| *value = round(*value as f32, dtype).into());
        Self { name, dtype, shape, values, plain_error: 0.0, tolerances: vec![0.0] }
    }

    /// Compares a row-major result with this one.
    ///
    /// # Panics
    /// If it has another number of elements.
    pub fn compare(&self, got: &[f32]) -> Comparison {
        assert_eq!(got.len(), self.values.len(), "{} has the wrong size", self.name);
        let mut result = Comparison {
            tensor: self.name,
            elements: got.len(),
            plain_error: self.plain_error,
            ..Comparison::default()
        };
        let width = (got.len() / self.tolerances.len().max(1)).max(1);
        let mut worst_share = -1.0;
        for (at, (&got, &expected)) in got.iter().zip(&self.values).enumerate() {
            if f64::from(got) == expected && at > 0 {
                continue;
            }
            let (got, tolerance) = (f64::from(got), self.tolerances[at / width]);
            let error = distance(got, expected);
            result.largest_error = result.largest_error.max(error);
            if error > tolerance {
                result.count_bad(&self.index(at), got, expected);
            }
            if error / tolerance > worst_share {
                worst_share = error / tolerance;
                let worst_index = self.index(at);
                result = Comparison { worst_index, got, expected, error, tolerance, ..result };
            }
        }
        result
    }

    /// The length of a row-major result's difference from this one, over this one's length.
    pub fn relative_error(&self, got: &[f32]) -> f64 {
        let errors = got.iter().zip(&self.values).map(|(&got, &exact)| distance(got.into(), exact));
        let error = errors.map(|error| error * error).sum::<f64>();
        let size = self.values.iter().filter(|x| x.is_finite()).map(|x| x * x).sum::<f64>();
        if error == 0.0 { 0.0 } else { (error / size).sqrt() }
    }

    /// The values as a kernel would at best store them.
    pub(crate) fn rounded(&self) -> Tensor {
        Tensor::from_fn(self.dtype, &self.shape, |at| self.values[at] as f32)
    }

    fn index(&self, mut position: usize) -> Vec<usize> {
        let mut index = self.shape.clone();
        for slot in index.iter_mut().rev() {
            (position, *slot) = (position / *slot, position % *slot);
        }
        index
    }
}

/// How far apart two values are: 0 between like NaNs or infinities, and infinite if only one is NaN.
pub(crate) fn distance(got: f64, expected: f64) -> f64 {
    match (got - expected).abs() {
        _ if got == expected || (got.is_nan() && expected.is_nan()) => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error,
    }
}

fn largest_finite(values: impl Iterator<Item = f64>) -> f64 {
    values.filter(|value| value.is_finite()).fold(0.0, f64::max)
}

impl Comparison {
    /// Whether every element is within its tolerance.
    pub fn passed(&self) -> bool {
        self.bad_elements == 0
    }

    /// The share of its tolerance that the worst element uses; above 1 fails.
    pub fn share_of_tolerance(&self) -> f64 {
        if self.error == 0.0 { 0.0 } else { self.error / self.tolerance }
    }

    fn count_bad(&mut self, index: &[usize], got: f64, expected: f64) {
        self.first_bad.get_or_insert_with(|| (index.to_vec(), got, expected));
        self.bad_elements += 1;
        self.not_numbers += usize::from(got.is_nan());
        self.bad_box.resize(index.len(), (usize::MAX, 0));
        for ((first, last), &at) in self.bad_box.iter_mut().zip(index) {
            (*first, *last) = (at.min(*first), at.max(*last));
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tensor, worst_index, got, expected, error, tolerance, .. } = self;
        write!(
            f,
            "{tensor}{worst_index:?} got {:?} expected {:?} error {error:.2e} tolerance {tolerance:.2e}, {} of {} bad",
            *got as f32, *expected as f32, self.bad_elements, self.elements
        )?;
        if !self.passed() {
            let spans = self.bad_box.iter().map(|(first, last)| format!("{first}-{last}"));
            write!(f, " ({} NaN) in [{}]", self.not_numbers, spans.collect::<Vec<_>>().join(", "))?;
        }
        if let Some((index, got, expected)) =
            self.first_bad.as_ref().filter(|x| x.0 != *worst_index)
        {
            write!(f, ", first {index:?} got {:?} expected {:?}", *got as f32, *expected as f32)?;
        }
        Ok(())
    }
}
