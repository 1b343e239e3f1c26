//! Softmax along rows.

use super::axes::{self, Joined};
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::Result;
use crate::ops::operand::Named;
use crate::spec::call::Action;
use crate::spec::{Report, layer};
use crate::tensor::{View, ViewMut};

/// `exp(x) / sum(exp(x))`, along the last axis of `x`.
///
/// A row of nothing but -inf gives zeros, as in attention. One that holds NaN or +inf gives NaN.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Softmax<'a> {
    x: View<'a>,
}

impl<'a> Softmax<'a> {
    /// The scores.
    pub fn new(x: View<'a>) -> Self {
        Self { x }
    }

    /// Runs into a new buffer.
    pub fn run(&self, device: &Device) -> Result<Buffer> {
        axes::rows(Named("x", &self.x))?;
        let mut out = Buffer::zeros(device, self.x.dtype(), self.x.shape())?;
        self.run_into(device, out.view_mut())?;
        Ok(out)
    }

    /// Runs into the caller's memory, which is like `x`.
    pub fn run_into(&self, device: &Device, out: ViewMut<'_>) -> Result<Report> {
        self.dispatch(device, &out.view(), Action::Run)
    }

    /// Does all that [`run_into`](Self::run_into) would but the work: checks, compiles and reports.
    pub fn prepare(&self, device: &Device, out: View<'_>) -> Result<Report> {
        self.dispatch(device, &out, Action::Prepare)
    }

    fn dispatch(&self, device: &Device, out: &View<'_>, action: Action) -> Result<Report> {
        let x = Named("x", &self.x);
        axes::rows(x)?;
        Joined::rows([Named("out", out).like(x)?, x], device.location())?
            .launch(action, |[out, x], action| {
                device.backend().softmax(&layer::Softmax { x, out }, action)
            })
    }
}
