//! Results, with the size of the terms that were summed to make them.

use ndarray::{Array1, Array2, ArrayView2, Axis};

use super::arithmetic::Real;

/// A matrix of sums. Terms may cancel, so what rounding can do to a row depends on them, not on the sums.
pub(crate) struct Sums<T> {
    pub values: Array2<T>,
    /// For each row, the sum of the squares of its terms.
    pub squares: Array1<f64>,
}

impl<T: Real> Sums<T> {
    pub fn zeros(rows: usize, width: usize) -> Self {
        Self { values: Array2::zeros((rows, width)), squares: Array1::zeros(rows) }
    }

    /// Adds `weights . rows`, from row `first` on. `sizes` are the weights' own before any cancellation.
    pub fn add_product(
        &mut self,
        first: usize,
        [weights, sizes]: [ArrayView2<'_, T>; 2],
        rows: ArrayView2<'_, T>,
    ) {
        let largest = rows.fold_axis(Axis(1), 0.0_f64, |most, &x| most.max(x.abs().into()));
        let squares = sizes.mapv(|size| size.into().powi(2)).dot(&largest.mapv(|x| x * x));
        let part = ndarray::Slice::from(first..first + weights.nrows());
        self.values.slice_axis_mut(Axis(0), part).scaled_add(T::one(), &product(weights, rows));
        self.squares.slice_axis_mut(Axis(0), part).scaled_add(1.0, &squares);
    }

    /// Adds one term to a matrix of one column.
    pub fn add(&mut self, row: usize, value: T, size: T) {
        self.values[[row, 0]] += value;
        self.squares[row] += size.into().powi(2);
    }

    /// Adds each row of `part` to the row that `place` gives for it.
    pub fn scatter(&mut self, part: &Self, place: impl Fn(usize) -> usize) {
        for (from, values) in part.values.rows().into_iter().enumerate() {
            let to = place(from);
            self.values.row_mut(to).scaled_add(T::one(), &values);
            self.squares[to] += part.squares[from];
        }
    }
}

/// `weights . rows`, in which a weight of 0 takes nothing from its row, not even a NaN.
fn product<T: Real>(weights: ArrayView2<'_, T>, rows: ArrayView2<'_, T>) -> Array2<T> {
    if rows.iter().all(|value| value.is_finite()) {
        return weights.dot(&rows);
    }
    let mut sums = Array2::zeros((weights.nrows(), rows.ncols()));
    for ((to, from), &weight) in weights.indexed_iter().filter(|(_, weight)| !weight.is_zero()) {
        sums.row_mut(to).scaled_add(weight, &rows.row(from));
    }
    sums
}
