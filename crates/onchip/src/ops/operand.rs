//! The checks that turn a caller's view into an operand.

use crate::error::{Result, ensure};
use crate::spec::call::{Operand, Scratch};
use crate::tensor::{DType, Location, View, ViewMut};

/// Keeps indices, and their sums with a window's side, within 32 bits.
pub(super) const MAX_SIZE: usize = 1 << 29;

/// A view with the name that errors call it by.
#[derive(Clone, Copy)]
pub(super) struct Named<'v, 'a>(pub &'v str, pub &'v View<'a>);

impl Named<'_, '_> {
    /// Requires `dtype`; `why` completes "it must be f32...".
    pub fn typed(self, dtype: DType, why: &str) -> Result<Self> {
        let Self(name, view) = self;
        ensure!(
            view.dtype() == dtype,
            WrongType,
            "{name} is {}, but it must be {dtype}{why}; convert it",
            view.dtype()
        );
        Ok(self)
    }

    pub fn float(self) -> Result<Self> {
        let Self(name, view) = self;
        ensure!(
            view.dtype().is_float(),
            WrongType,
            "{name} is {}; convert it to f32, f16 or bf16",
            view.dtype()
        );
        Ok(self)
    }

    /// Requires `shape`; `why` says where it comes from.
    pub fn shaped(self, shape: &[usize], why: &str) -> Result<Self> {
        let Self(name, view) = self;
        ensure!(
            view.shape() == shape,
            InvalidInput,
            "{name} has shape {:?}, but it must be {shape:?}, {why}",
            view.shape()
        );
        Ok(self)
    }

    /// Requires the type and shape of another tensor.
    pub fn like(self, other: Named<'_, '_>) -> Result<Self> {
        let (Self(name, view), Named(other_name, other)) = (self, other);
        ensure!(
            view.dtype() == other.dtype(),
            WrongType,
            "{name} is {}, but it must be {} like {other_name}; convert it",
            view.dtype(),
            other.dtype()
        );
        ensure!(
            view.shape() == other.shape(),
            InvalidInput,
            "{name} has shape {:?}, but it must be {:?} like {other_name}",
            view.shape(),
            other.shape()
        );
        Ok(self)
    }

    /// The operand, if it lives at `location`. It must have at most four axes.
    pub fn at(self, location: Location) -> Result<Operand> {
        let Self(name, view) = self;
        ensure!(
            view.location() == location,
            InvalidInput,
            "{name} is on {}, but the call runs on {location}; move it there",
            view.location()
        );
        Ok(Operand::new(view))
    }
}

pub(super) fn scratch(memory: Option<&ViewMut<'_>>, location: Location) -> Result<Option<Scratch>> {
    let Some(view) = memory.map(ViewMut::view) else { return Ok(None) };
    ensure!(
        view.shape().len() == 1 && view.is_dense(),
        InvalidInput,
        "scratch must have one axis with no gaps"
    );
    let operand = Named("scratch", &view).typed(DType::U8, "")?.at(location)?;
    Ok(Some(Scratch { first: operand.first, bytes: operand.count() }))
}

/// A shape of three or four axes, or a part of one, that needs no allocation.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    sizes: [usize; 4],
    skipped: usize,
}

impl Shape {
    /// The shape of attention's output for queries of shape `q`, which has three or four axes.
    pub fn out(q: &[usize], value_dim: usize) -> Self {
        let rank = q.len();
        Self { sizes: [q[0], q[rank - 3], q[rank - 2], value_dim], skipped: 4 - rank }
    }

    /// The shape of the log-sum-exp for queries, or an output, of shape `q`.
    pub fn lse(q: &[usize]) -> Self {
        let rank = q.len();
        Self { sizes: [1, q[0], q[rank - 2], q[rank - 3]], skipped: 5 - rank }
    }
}

impl std::ops::Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.sizes[self.skipped..]
    }
}

/// Checks a log-sum-exp, or its gradient, against the queries or output of shape `q`.
pub(super) fn lse(lse: Named<'_, '_>, q: &[usize], location: Location) -> Result<Operand> {
    let why =
        if q.len() == 4 { "that is [batch, heads, queries]" } else { "that is [heads, queries]" };
    lse.typed(DType::F32, "")?.shaped(&Shape::lse(q), why)?.at(location)
}
