//! RMSNorm and LayerNorm, alone or fused with the residual sum.

use super::axes::{self, Joined};
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::ops::operand::Named;
use crate::spec::Report;
use crate::spec::call::Action;
use crate::spec::layer::{self, NormKind};
use crate::tensor::{View, ViewMut};

/// `x / sqrt(mean(x^2) + eps) * weight`, along the last axis of `x`.
///
/// ```no_run
/// use onchip::{Device, RmsNorm, View};
///
/// let (x, weight) = (View::new(&[3.0_f32, -3.0], &[1, 2])?, View::new(&[1.0_f32, 2.0], &[2])?);
/// let result = RmsNorm::new(x, weight).eps(0.0).run(&Device::cpu()?)?;
/// assert_eq!(result.out.to_f32()?, [1.0, -2.0]);
/// # Ok::<(), onchip::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsNorm<'a>(Norm<'a>);

/// `(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis of `x`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LayerNorm<'a>(Norm<'a>);

/// What a norm's `run` returns. Both have the type and shape of `x`.
#[derive(Debug)]
#[non_exhaustive]
pub struct NormResult {
    /// The normalised rows.
    pub out: Buffer,
    /// `x + residual`, if there was a residual.
    pub sum: Option<Buffer>,
}

macro_rules! norm_methods {
    () => {
        /// What is added under the square root.
        pub fn eps(self, eps: f32) -> Self {
            Self(Norm { eps, ..self.0 })
        }

        /// Normalises `x + residual` instead. The residual is like `x`, and the sum is rounded to their type.
        pub fn residual(self, residual: View<'a>) -> Self {
            Self(Norm { residual: Some(residual), ..self.0 })
        }

        /// Normalises into new buffers.
        pub fn run(&self, device: &Device) -> Result<NormResult> {
            self.0.run(device)
        }

        /// Normalises into the caller's memory, which is like `x`. A residual sum is not stored.
        pub fn run_into(&self, device: &Device, out: ViewMut<'_>) -> Result<Report> {
            self.0.dispatch(device, &out.view(), None, Action::Run)
        }

        /// As [`run_into`](Self::run_into), and stores the sum of `x` and the [residual](Self::residual) too.
        pub fn run_into_with_sum(
            &self,
            device: &Device,
            out: ViewMut<'_>,
            sum: ViewMut<'_>,
        ) -> Result<Report> {
            self.0.dispatch(device, &out.view(), Some(&sum.view()), Action::Run)
        }

        /// Adds `x` to the residual `stream` in place, and writes the norm of that sum to `out`.
        pub fn run_updating(
            &self,
            device: &Device,
            out: ViewMut<'_>,
            stream: ViewMut<'_>,
        ) -> Result<Report> {
            self.0.run_updating(device, &out.view(), stream.view())
        }

        /// Checks, compiles and reports without the work. For [`run_updating`](Self::run_updating), give the
        /// stream as the residual.
        pub fn prepare(&self, device: &Device, out: View<'_>) -> Result<Report> {
            self.0.dispatch(device, &out, None, Action::Prepare)
        }
    };
}

impl<'a> RmsNorm<'a> {
    /// `weight` has a float, of any type, for each element of a row. `eps` starts as 1e-6.
    pub fn new(x: View<'a>, weight: View<'a>) -> Self {
        Self(Norm { kind: NormKind::Rms, x, weight, bias: None, residual: None, eps: 1e-6 })
    }

    norm_methods!();
}

impl<'a> LayerNorm<'a> {
    /// `weight` has a float, of any type, for each element of a row. `eps` starts as 1e-5.
    pub fn new(x: View<'a>, weight: View<'a>) -> Self {
        Self(Norm { kind: NormKind::Layer, x, weight, bias: None, residual: None, eps: 1e-5 })
    }

    /// Adds a float, of any type, to each element of a row.
    pub fn bias(self, bias: View<'a>) -> Self {
        Self(Norm { bias: Some(bias), ..self.0 })
    }

    norm_methods!();
}

#[derive(Clone, Copy, Debug)]
struct Norm<'a> {
    kind: NormKind,
    x: View<'a>,
    weight: View<'a>,
    bias: Option<View<'a>>,
    residual: Option<View<'a>>,
    eps: f32,
}

impl Norm<'_> {
    fn run(&self, device: &Device) -> Result<NormResult> {
        axes::rows(Named("x", &self.x))?;
        let like_x = || Buffer::zeros(device, self.x.dtype(), self.x.shape());
        let (out, sum) = (like_x()?, self.residual.map(|_| like_x()).transpose()?);
        self.dispatch(device, &out.view(), sum.as_ref().map(Buffer::view).as_ref(), Action::Run)?;
        Ok(NormResult { out, sum })
    }

    fn run_updating(&self, device: &Device, out: &View<'_>, stream: View<'_>) -> Result<Report> {
        ensure!(
            self.residual.is_none(),
            InvalidInput,
            "run_updating takes its stream as the residual; leave the other residual out"
        );
        Norm { residual: Some(stream), ..*self }.dispatch(device, out, Some(&stream), Action::Run)
    }

    /// `out` and `sum` are the caller's to write.
    fn dispatch(
        &self,
        device: &Device,
        out: &View<'_>,
        sum: Option<&View<'_>>,
        action: Action,
    ) -> Result<Report> {
        let (x, location, Self { kind, eps, .. }) = (Named("x", &self.x), device.location(), *self);
        let (_, length) = axes::rows(x)?;
        let vector = |name, view| {
            axes::vector(Named(name, view), length, "one for each element of a row of x", location)
        };
        let weight = vector("weight", &self.weight)?;
        let bias = self.bias.as_ref().map(|bias| vector("bias", bias)).transpose()?;
        ensure!(
            eps.is_finite() && eps >= 0.0,
            InvalidInput,
            "eps is {eps}; give a finite number, 0 or more"
        );
        ensure!(
            sum.is_none() || self.residual.is_some(),
            InvalidInput,
            "there is no residual, so there is no sum to store; give a residual, or use run_into"
        );
        // `x` stands in for what is absent.
        let like_x = |name, view: Option<_>| view.map_or(Ok(x), |view| Named(name, view).like(x));
        let residual = like_x("residual", self.residual.as_ref())?;
        let tensors = [like_x("out", Some(out))?, x, residual, like_x("sum", sum)?];
        Joined::rows(tensors, location)?.launch(action, |[out, x, residual, stored], action| {
            let (residual, sum) = (self.residual.map(|_| residual), sum.map(|_| stored));
            device
                .backend()
                .norm(&layer::Norm { kind, x, residual, sum, weight, bias, eps, out }, action)
        })
    }
}
