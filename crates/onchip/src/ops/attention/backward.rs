//! The backward pass.

use super::describe::Attention;
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::ops::operand::{self, Named};
use crate::spec::call::{Action, Backward};
use crate::spec::{AttentionSpec, MemoryPlan, RawKvFile, Report};
use crate::tensor::{Location, View, ViewMut};

/// The backward pass of an [`Attention`] call.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AttentionBackward<'a> {
    forward: Attention<'a>,
    out: View<'a>,
    lse: View<'a>,
    d_out: View<'a>,
    d_lse: Option<View<'a>>,
}

/// What [`AttentionBackward::run`] returns. Each gradient has the shape and type of its tensor.
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionGradients {
    /// The gradient of the queries.
    pub d_q: Buffer,
    /// The gradient of the keys.
    pub d_k: Buffer,
    /// The gradient of the values.
    pub d_v: Buffer,
    /// The gradient of the bias, if there is one, summed over the axes that it broadcasts along.
    pub d_bias: Option<Buffer>,
    /// The gradient of the sinks, if there are any.
    pub d_sinks: Option<Buffer>,
    /// Which kernel ran.
    pub report: Report,
}

/// The caller's memory for [`AttentionBackward::run_into`]. It is overwritten, not added to.
#[derive(Debug)]
#[must_use]
pub struct GradientsMut<'a> {
    d_q: ViewMut<'a>,
    d_kv: KvGradients<'a>,
    d_bias: Option<ViewMut<'a>>,
    d_sinks: Option<ViewMut<'a>>,
    scratch: Option<ViewMut<'a>>,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a call allocates nothing")]
enum KvGradients<'a> {
    Memory([ViewMut<'a>; 2]),
    File(&'a RawKvFile),
}

impl<'a> GradientsMut<'a> {
    /// Asks for the gradients of the queries, keys and values.
    pub fn new(d_q: ViewMut<'a>, d_k: ViewMut<'a>, d_v: ViewMut<'a>) -> Self {
        let d_kv = KvGradients::Memory([d_k, d_v]);
        Self { d_q, d_kv, d_bias: None, d_sinks: None, scratch: None }
    }

    /// As [`new`](Self::new) for a call [over a file](Attention::over_file), with `d_k` and `d_v` written to
    /// `file` a piece at a time. It is open for writing, and shares no byte with the keys and values.
    pub fn with_file(d_q: ViewMut<'a>, file: &'a RawKvFile) -> Self {
        Self { d_q, d_kv: KvGradients::File(file), d_bias: None, d_sinks: None, scratch: None }
    }

    /// Asks for the gradient of the bias too.
    pub fn d_bias(self, d_bias: ViewMut<'a>) -> Self {
        Self { d_bias: Some(d_bias), ..self }
    }

    /// Asks for the gradient of the sinks too.
    pub fn d_sinks(self, d_sinks: ViewMut<'a>) -> Self {
        Self { d_sinks: Some(d_sinks), ..self }
    }

    /// Lends u8 memory of at least [`Report::scratch_bytes`], so that the call allocates none.
    pub fn scratch(self, scratch: ViewMut<'a>) -> Self {
        Self { scratch: Some(scratch), ..self }
    }
}

impl<'a> Attention<'a> {
    /// Describes the backward pass, given what the forward pass returned and the gradient of its output.
    pub fn backward(self, out: View<'a>, lse: View<'a>, d_out: View<'a>) -> AttentionBackward<'a> {
        AttentionBackward { forward: self, out, lse, d_out, d_lse: None }
    }
}

impl<'a> AttentionBackward<'a> {
    /// The gradient of the log-sum-exp, where the loss depends on that too.
    pub fn d_lse(self, d_lse: View<'a>) -> Self {
        Self { d_lse: Some(d_lse), ..self }
    }

    /// Computes every gradient into new buffers.
    pub fn run(&self, device: &Device) -> Result<AttentionGradients> {
        let forward = &self.forward;
        forward.check(device.location())?;
        let like = |view: View<'_>| Buffer::zeros(device, view.dtype(), view.shape());
        let (mut d_q, mut d_k, mut d_v) =
            (like(forward.q)?, like(forward.k.codes)?, like(forward.v.codes)?);
        let mut d_bias = forward.bias.map(like).transpose()?;
        let mut d_sinks = forward.sinks.map(like).transpose()?;
        let gradients = GradientsMut {
            d_bias: d_bias.as_mut().map(Buffer::view_mut),
            d_sinks: d_sinks.as_mut().map(Buffer::view_mut),
            ..GradientsMut::new(d_q.view_mut(), d_k.view_mut(), d_v.view_mut())
        };
        let report = self.run_into(device, gradients)?;
        Ok(AttentionGradients { d_q, d_k, d_v, d_bias, d_sinks, report })
    }

    /// Computes the gradients asked for into the caller's memory.
    pub fn run_into(&self, device: &Device, gradients: GradientsMut<'_>) -> Result<Report> {
        device.backend().attention_backward(&self.checked_call(device, &gradients)?, Action::Run)
    }

    /// Does all that [`run_into`](Self::run_into) would but the work: checks, compiles and reports.
    pub fn prepare(&self, device: &Device, gradients: &GradientsMut<'_>) -> Result<Report> {
        device.backend().attention_backward(&self.checked_call(device, gradients)?, Action::Prepare)
    }

    /// The tiles, threads and working memory that a CPU would give this call, and why.
    pub fn memory_plan(&self, device: &Device, gradients: &GradientsMut<'_>) -> Result<MemoryPlan> {
        device.backend().attention_backward_memory(&self.checked_call(device, gradients)?)
    }

    /// Checks the forward inputs for a run on `device`, and gives the variant of this pass.
    pub fn spec(&self, device: &Device) -> Result<AttentionSpec> {
        self.spec_after(self.forward.spec(device)?, device.location())
    }

    fn spec_after(&self, forward: AttentionSpec, location: Location) -> Result<AttentionSpec> {
        // Only a fixed order of sums keeps a gradient from depending on its batch.
        let deterministic = self.forward.deterministic || self.forward.batch_invariant;
        let spec = forward.backward(true).deterministic(deterministic);
        let spec = AttentionSpec { decode_rows: None, ..spec };
        spec.check_on(location).map(|()| spec)
    }

    fn check_files(&self, gradients: Option<&RawKvFile>, wants_d_bias: bool) -> Result<()> {
        let inputs = self.forward.file.ok_or_else(|| {
            error!(
                Unsupported,
                "d_k and d_v go to a file only if k and v are in one; use over_file"
            )
        })?;
        ensure!(
            gradients.is_none_or(|file| !std::ptr::eq(file, inputs) && !file.overlaps()),
            InvalidInput,
            "d_k and d_v would be written over each other, or over k and v; give each bytes of its own"
        );
        let (k, bias) = (self.forward.k.codes.shape(), self.forward.bias.filter(|_| wants_d_bias));
        ensure!(
            k.iter().nth_back(2).is_none_or(|&keys| keys <= 1)
                || bias.is_none_or(|bias| bias.shape().last().is_some_and(|&keys| keys != 1)),
            Unsupported,
            "the gradient of a bias that broadcasts along the keys needs all of them at once; hold k and v in memory, or leave d_bias out"
        );
        Ok(())
    }

    fn checked_call(&self, device: &Device, gradients: &GradientsMut<'_>) -> Result<Backward> {
        let (d_k, d_v, gradient_file) = match &gradients.d_kv {
            KvGradients::Memory([d_k, d_v]) => (d_k.view(), d_v.view(), None),
            KvGradients::File(file) => (file.outlines[0], file.outlines[1], Some(*file)),
        };
        if self.forward.file.or(gradient_file).is_some() {
            self.check_files(gradient_file, gradients.d_bias.is_some())?;
        }
        let (forward, location) = (&self.forward, device.location());
        let (mut inputs, _) = forward.check(location)?;
        inputs.spec = self.spec_after(inputs.spec, location)?;
        let gradient = |name: &str, gradient: &View<'_>, of: Option<&View<'_>>| {
            let input = name.trim_start_matches("d_");
            let of = of.ok_or_else(|| {
                error!(InvalidInput, "{name} was asked for, but the call has no {input}")
            })?;
            Named(name, gradient).like(Named(input, of))?.at(location)
        };
        let lse = |name, lse| operand::lse(Named(name, lse), forward.q.shape(), location);
        let d_bias = gradients
            .d_bias
            .as_ref()
            .map(|d_bias| gradient("d_bias", &d_bias.view(), forward.bias.as_ref()));
        let d_sinks = gradients
            .d_sinks
            .as_ref()
            .map(|d_sinks| gradient("d_sinks", &d_sinks.view(), forward.sinks.as_ref()));
        Ok(Backward {
            out: forward.check_out(Named("out", &self.out), &inputs)?,
            lse: lse("lse", &self.lse)?,
            d_out: forward.check_out(Named("d_out", &self.d_out), &inputs)?,
            d_lse: self.d_lse.as_ref().map(|d_lse| lse("d_lse", d_lse)).transpose()?,
            d_q: gradient("d_q", &gradients.d_q.view(), Some(&forward.q))?,
            d_k: gradient("d_k", &d_k, Some(&forward.k.codes))?,
            d_v: gradient("d_v", &d_v, Some(&forward.v.codes))?,
            gradient_file: gradient_file.map(std::ptr::from_ref),
            d_bias: d_bias.transpose()?,
            d_sinks: d_sinks.transpose()?,
            scratch: operand::scratch(gradients.scratch.as_ref(), location)?,
            inputs,
        })
    }
}
