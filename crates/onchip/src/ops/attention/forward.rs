//! The forward pass.

use std::task::Poll;
use std::time::{Duration, Instant};

use super::describe::Attention;
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::ops::operand::{self, Named, Shape};
use crate::spec::call::{Action, Forward, Step};
use crate::spec::{AttentionSpec, MemoryPlan, Report};
use crate::tensor::{DType, ViewMut};

/// How long an asynchronous call works before it lets other tasks run.
const STEP: Duration = Duration::from_millis(2);

/// What [`Attention::run`] returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionResult {
    /// `[batch, queries, heads, value_dim]`, in the type of `q`.
    pub out: Buffer,
    /// The natural log-sum-exp of each query's scores: f32 `[batch, heads, queries]`.
    pub lse: Buffer,
    /// Which kernel ran.
    pub report: Report,
}

/// The caller's memory for [`Attention::run_into`], shaped as in [`AttentionResult`].
#[derive(Debug)]
#[must_use]
pub struct OutputsMut<'a> {
    out: ViewMut<'a>,
    lse: Option<ViewMut<'a>>,
    scratch: Option<ViewMut<'a>>,
}

impl<'a> OutputsMut<'a> {
    /// Asks for the output alone.
    pub fn new(out: ViewMut<'a>) -> Self {
        Self { out, lse: None, scratch: None }
    }

    /// Asks for the log-sum-exp too.
    pub fn lse(self, lse: ViewMut<'a>) -> Self {
        Self { lse: Some(lse), ..self }
    }

    /// Lends u8 memory of at least [`Report::scratch_bytes`], so that the call allocates none.
    pub fn scratch(self, scratch: ViewMut<'a>) -> Self {
        Self { scratch: Some(scratch), ..self }
    }
}

impl Attention<'_> {
    /// Runs the forward pass into new buffers.
    pub fn run(&self, device: &Device) -> Result<AttentionResult> {
        let spec = self.spec(device)?;
        let mut out =
            Buffer::zeros(device, spec.dtype, &Shape::out(self.q.shape(), spec.value_dim))?;
        let mut lse = Buffer::zeros(device, DType::F32, &Shape::lse(self.q.shape()))?;
        let report = self.run_into(device, OutputsMut::new(out.view_mut()).lse(lse.view_mut()))?;
        Ok(AttentionResult { out, lse, report })
    }

    /// Runs the forward pass into the caller's memory.
    pub fn run_into(&self, device: &Device, outputs: OutputsMut<'_>) -> Result<Report> {
        device.backend().attention(&self.checked_call(device, &outputs)?, Action::Run)
    }

    /// As [`run_into`](Self::run_into) on a CPU, for any executor. Each poll works for about two milliseconds,
    /// or one block for each thread, and then yields. Dropping the future cancels the call.
    pub async fn run_async(&self, device: &Device, outputs: OutputsMut<'_>) -> Result<Report> {
        ensure!(
            self.file.is_none(),
            Unsupported,
            "reading k and v from a file blocks; call run_into on a thread of its own"
        );
        let report = self.prepare(device, &outputs)?;
        let bytes = if outputs.scratch.is_some() { 0 } else { report.scratch_bytes() };
        let mut own = Buffer::zeros(device, DType::U8, &[bytes])?;
        let outputs =
            if outputs.scratch.is_some() { outputs } else { outputs.scratch(own.view_mut()) };
        let mut from = 0;
        std::future::poll_fn(|context| {
            let step = Step { from, until: Instant::now() + STEP };
            match device.backend().attention_step(&self.checked_call(device, &outputs)?, step)? {
                Some(next) => from = next,
                None => return Poll::Ready(Ok(report.clone())),
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await
    }

    /// Does all that [`run_into`](Self::run_into) would but the work: checks, compiles and reports.
    pub fn prepare(&self, device: &Device, outputs: &OutputsMut<'_>) -> Result<Report> {
        device.backend().attention(&self.checked_call(device, outputs)?, Action::Prepare)
    }

    /// Checks the inputs for a run on `device`, and gives the shapes of `out` and `lse`.
    pub fn output_shapes(&self, device: &Device) -> Result<(Vec<usize>, Vec<usize>)> {
        let value_dim = self.spec(device)?.value_dim;
        Ok((Shape::out(self.q.shape(), value_dim).to_vec(), Shape::lse(self.q.shape()).to_vec()))
    }

    /// Checks the inputs for a run on `device`, and gives the variant of attention that they make.
    pub fn spec(&self, device: &Device) -> Result<AttentionSpec> {
        Ok(self.check(device.location())?.0.spec)
    }

    /// The tiles, threads and working memory that a CPU would give this call, and why.
    pub fn memory_plan(&self, device: &Device, outputs: &OutputsMut<'_>) -> Result<MemoryPlan> {
        device.backend().attention_memory(&self.checked_call(device, outputs)?)
    }

    fn checked_call(&self, device: &Device, outputs: &OutputsMut<'_>) -> Result<Forward> {
        let location = device.location();
        let (inputs, serving) = self.check(location)?;
        let lse = outputs
            .lse
            .as_ref()
            .map(|lse| operand::lse(Named("lse", &lse.view()), self.q.shape(), location));
        Ok(Forward {
            out: self.check_out(Named("out", &outputs.out.view()), &inputs)?,
            lse: lse.transpose()?,
            scratch: operand::scratch(outputs.scratch.as_ref(), location)?,
            inputs,
            serving,
        })
    }
}
