//! Attention with its kernels compiled and its memory allocated, so that a run can be timed.

use onchip::{
    Attention, AttentionBackward, Buffer, DType, Device, GradientsMut, MemoryPlan, OutputsMut,
    Report, Result, View,
};

/// A pass that can be run again and again into the same buffers.
pub trait Pass {
    /// Queues one run.
    fn run(&mut self) -> Result<()>;

    /// Which kernel runs.
    fn report(&self) -> &Report;

    /// How a CPU fits it into memory.
    fn memory_plan(&mut self) -> Result<MemoryPlan>;

    /// Each result with its name.
    fn results(&self) -> Vec<(&'static str, &Buffer)>;
}

pub struct Forward<'a> {
    device: &'a Device,
    call: Attention<'a>,
    out: Buffer,
    lse: Buffer,
    scratch: Buffer,
    report: Report,
}

impl<'a> Forward<'a> {
    /// `dtype` is that of the output.
    pub fn new(device: &'a Device, call: Attention<'a>, dtype: DType) -> Result<Self> {
        let (out, lse) = call.output_shapes(device)?;
        let mut out = Buffer::zeros(device, dtype, &out)?;
        let mut lse = Buffer::zeros(device, DType::F32, &lse)?;
        let report = call.prepare(device, &OutputsMut::new(out.view_mut()).lse(lse.view_mut()))?;
        Ok(Self { device, call, out, lse, scratch: scratch(device, &report)?, report })
    }

    /// Gives up the scratch memory, after the last run.
    pub fn release_scratch(&mut self) -> Result<()> {
        self.scratch = Buffer::zeros(self.device, DType::U8, &[0])?;
        Ok(())
    }

    /// The backward pass that goes with the results of the last run.
    pub fn backward<'b>(&'b self, d_out: View<'b>) -> AttentionBackward<'b> {
        self.call.backward(self.out.view(), self.lse.view(), d_out)
    }
}

impl Pass for Forward<'_> {
    fn memory_plan(&mut self) -> Result<MemoryPlan> {
        self.call.memory_plan(self.device, &OutputsMut::new(self.out.view_mut()))
    }

    fn run(&mut self) -> Result<()> {
        let outputs = OutputsMut::new(self.out.view_mut()).lse(self.lse.view_mut());
        self.call.run_into(self.device, outputs.scratch(self.scratch.view_mut())).map(drop)
    }

    fn report(&self) -> &Report {
        &self.report
    }

    fn results(&self) -> Vec<(&'static str, &Buffer)> {
        vec![("out", &self.out), ("lse", &self.lse)]
    }
}

pub struct Backward<'a> {
    device: &'a Device,
    call: AttentionBackward<'a>,
    gradients: Gradients,
    scratch: Buffer,
    report: Report,
}

/// Those of q, k and v, then of any bias and sinks.
struct Gradients([Buffer; 3], [Option<Buffer>; 2]);

impl Gradients {
    fn views(&mut self) -> GradientsMut<'_> {
        let Self([d_q, d_k, d_v], [d_bias, d_sinks]) = self;
        let views = GradientsMut::new(d_q.view_mut(), d_k.view_mut(), d_v.view_mut());
        let views = d_bias.iter_mut().fold(views, |views, x| views.d_bias(x.view_mut()));
        d_sinks.iter_mut().fold(views, |views, x| views.d_sinks(x.view_mut()))
    }
}

impl<'a> Backward<'a> {
    /// Makes a gradient for each of q, k and v, and for the bias and the sinks where there are any.
    pub fn new(
        device: &'a Device,
        call: AttentionBackward<'a>,
        [q, k, v]: [&Buffer; 3],
        [bias, sinks]: [Option<&Buffer>; 2],
    ) -> Result<Self> {
        let like = |tensor: &Buffer| Buffer::zeros(device, tensor.dtype(), tensor.shape());
        let optional = [bias.map(like).transpose()?, sinks.map(like).transpose()?];
        let mut gradients = Gradients([like(q)?, like(k)?, like(v)?], optional);
        let report = call.prepare(device, &gradients.views())?;
        Ok(Self { device, call, gradients, scratch: scratch(device, &report)?, report })
    }
}

impl Pass for Backward<'_> {
    fn memory_plan(&mut self) -> Result<MemoryPlan> {
        self.call.memory_plan(self.device, &self.gradients.views())
    }

    fn run(&mut self) -> Result<()> {
        let gradients = self.gradients.views().scratch(self.scratch.view_mut());
        self.call.run_into(self.device, gradients).map(drop)
    }

    fn report(&self) -> &Report {
        &self.report
    }

    fn results(&self) -> Vec<(&'static str, &Buffer)> {
        let Gradients(always, optional) = &self.gradients;
        let buffers = always.iter().map(Some).chain(optional.iter().map(Option::as_ref));
        let names = ["d_q", "d_k", "d_v", "d_bias", "d_sinks"].into_iter();
        names.zip(buffers).filter_map(|(name, buffer)| Some((name, buffer?))).collect()
    }
}

fn scratch(device: &Device, report: &Report) -> Result<Buffer> {
    Buffer::zeros(device, DType::U8, &[report.scratch_bytes()])
}
