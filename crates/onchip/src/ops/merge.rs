//! Joining attention that was computed over separate ranges of keys.

use super::operand::{self, Named, Shape};
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::spec::Report;
use crate::spec::call::{self, Action, Partial};
use crate::tensor::{DType, Location, View, ViewMut};

/// Joins the results of the same queries over separate keys into the result over all of them.
///
/// A part whose log-sum-exp is -inf saw no key and counts for nothing. Give sinks to one part only.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Merge<'a> {
    parts: Vec<(View<'a>, View<'a>)>,
}

/// What [`Merge::run`] returns, shaped as each part is.
#[derive(Debug)]
#[non_exhaustive]
pub struct MergeResult {
    /// The output over all the keys.
    pub out: Buffer,
    /// The log-sum-exp over all the keys.
    pub lse: Buffer,
}

impl<'a> Merge<'a> {
    /// Takes each part as its `(out, lse)`, batched or packed, as attention returned them.
    pub fn new(parts: impl IntoIterator<Item = (View<'a>, View<'a>)>) -> Self {
        Self { parts: parts.into_iter().collect() }
    }

    /// Merges into new buffers.
    pub fn run(&self, device: &Device) -> Result<MergeResult> {
        let first = self.first()?;
        let mut out = Buffer::zeros(device, first.dtype(), first.shape())?;
        let mut lse = Buffer::zeros(device, DType::F32, &Shape::lse(first.shape()))?;
        self.run_into(device, out.view_mut(), lse.view_mut())?;
        Ok(MergeResult { out, lse })
    }

    /// Merges into the caller's memory.
    pub fn run_into(&self, device: &Device, out: ViewMut<'_>, lse: ViewMut<'_>) -> Result<Report> {
        self.dispatch(device, [out.view(), lse.view()], Action::Run)
    }

    /// Does all that [`run_into`](Self::run_into) would but the work: checks, compiles and reports.
    pub fn prepare(&self, device: &Device, out: View<'_>, lse: View<'_>) -> Result<Report> {
        self.dispatch(device, [out, lse], Action::Prepare)
    }

    fn dispatch(
        &self,
        device: &Device,
        [out, lse]: [View<'_>; 2],
        action: Action,
    ) -> Result<Report> {
        let (first, location) = (self.first()?, device.location());
        let parts = self.parts.iter().enumerate().map(|(index, (out, lse))| {
            partial(
                Named(&format!("outs[{index}]"), out),
                Named(&format!("lses[{index}]"), lse),
                first,
                location,
            )
        });
        let parts = parts.collect::<Result<_>>()?;
        let merged = partial(Named("out", &out), Named("lse", &lse), first, location)?;
        device.backend().merge(&call::Merge { parts, merged }, action)
    }

    fn first(&self) -> Result<&View<'a>> {
        let (out, _) = self
            .parts
            .first()
            .ok_or_else(|| error!(InvalidInput, "merge has no parts; give at least one"))?;
        Named("outs[0]", out).float()?;
        ensure!(
            matches!(out.shape().len(), 3 | 4),
            InvalidInput,
            "outs[0] has shape {:?}, but it must be [batch, queries, heads, size] or, packed, [queries, heads, size]",
            out.shape()
        );
        ensure!(
            out.shape().last() != Some(&0),
            InvalidInput,
            "outs[0] has shape {:?}, but a head's size must be at least 1",
            out.shape()
        );
        Ok(out)
    }
}

fn partial(
    out: Named<'_, '_>,
    lse: Named<'_, '_>,
    first: &View<'_>,
    location: Location,
) -> Result<Partial> {
    let out = out.like(Named("outs[0]", first))?.at(location)?;
    Ok(Partial { out, lse: operand::lse(lse, first.shape(), location)? })
}
