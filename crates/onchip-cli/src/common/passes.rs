//! Attention with its kernels compiled and its memory allocated, so that a run can be timed.

use onchip::{
    Attention, AttentionBackward, Buffer, DType, Device, GradientsMut, MemoryPlan, OutputsMut,
    RawKvFile, Report, Result, View,
};

/// A pass that can be run again and again into the same buffers.
pub trait Pass {
    /// Queues one run.
    fn run(&mut self) -> Result<()>;

    /// Which kernel runs.
    fn report(&self) -> &Report;

    /// How a CPU fits it into memory.
    fn memory_plan(&mut self) -> Result<MemoryPlan>;

    /// Each result that is in memory, with its name.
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
    gradients: Gradients<'a>,
    scratch: Buffer,
    report: Report,
}

struct Gradients<'a> {
    d_q: Buffer,
    d_kv: Place<'a>,
    /// Those of any bias and sinks.
    optional: [Option<Buffer>; 2],
}

/// Of the gradients of k and v.
enum Place<'a> {
    Memory(Box<[Buffer; 2]>),
    File(&'a RawKvFile),
}

impl Gradients<'_> {
    fn views(&mut self) -> GradientsMut<'_> {
        let Self { d_q, d_kv, optional: [d_bias, d_sinks] } = self;
        let views = match d_kv {
            Place::Memory(buffers) => {
                let [d_k, d_v] = buffers.each_mut().map(Buffer::view_mut);
                GradientsMut::new(d_q.view_mut(), d_k, d_v)
            }
            Place::File(file) => GradientsMut::with_file(d_q.view_mut(), file),
        };
        let views = d_bias.iter_mut().fold(views, |views, x| views.d_bias(x.view_mut()));
        d_sinks.iter_mut().fold(views, |views, x| views.d_sinks(x.view_mut()))
    }
}

impl<'a> Backward<'a> {
    /// Makes a gradient for each of q, k and v, and for the bias and the sinks where there are any. With a
    /// `file`, those of k and v go there.
    pub fn new(
        device: &'a Device,
        call: AttentionBackward<'a>,
        [q, k, v]: [&Buffer; 3],
        [bias, sinks]: [Option<&Buffer>; 2],
        file: Option<&'a RawKvFile>,
    ) -> Result<Self> {
        let like = |tensor: &Buffer| Buffer::zeros(device, tensor.dtype(), tensor.shape());
        let optional = [bias.map(like).transpose()?, sinks.map(like).transpose()?];
        let d_kv = match file {
            Some(file) => Place::File(file),
            None => Place::Memory(Box::new([like(k)?, like(v)?])),
        };
        let mut gradients = Gradients { d_q: like(q)?, d_kv, optional };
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
        let Gradients { d_q, d_kv, optional: [d_bias, d_sinks] } = &self.gradients;
        let [d_k, d_v] = match d_kv {
            Place::Memory(buffers) => buffers.each_ref().map(Some),
            Place::File(_) => [None; 2],
        };
        let buffers = [Some(d_q), d_k, d_v, d_bias.as_ref(), d_sinks.as_ref()];
        let names = ["d_q", "d_k", "d_v", "d_bias", "d_sinks"].into_iter();
        names.zip(buffers).filter_map(|(name, buffer)| Some((name, buffer?))).collect()
    }
}

fn scratch(device: &Device, report: &Report) -> Result<Buffer> {
    Buffer::zeros(device, DType::U8, &[report.scratch_bytes()])
}
