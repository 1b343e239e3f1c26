//! `onchip bench norm`.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::ValueEnum;
use onchip::{Buffer, DType, Device, DeviceId, Elementwise, LayerNorm, RmsNorm, Softmax};
use onchip_check::{Layer, Operation, Tensor};
use serde_json::json;

use super::data::{Data, Noise};
use super::shape::{self, or};
use super::{sampled, timing};
use crate::common::device::DeviceArgs;
use crate::common::{Printer, Result, Verdict};

const SAMPLED_ROWS: usize = 24;
const EPS: f32 = 1e-5;

#[derive(clap::Args)]
pub struct Args {
    /// One or more operations [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    op: Vec<Op>,
    /// Rows [default: 8192 on a CPU, 32768 on a GPU]
    #[arg(long, value_name = "N")]
    rows: Option<NonZeroUsize>,
    /// Elements in a row
    #[arg(long, value_name = "N", default_value = "4096")]
    width: NonZeroUsize,
    /// f32, f16 or bf16 [default: f32 on a CPU, bf16 on a GPU]
    #[arg(long)]
    dtype: Option<DType>,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Op {
    RmsNorm,
    RmsNormResidual,
    LayerNorm,
    LayerNormResidual,
    Softmax,
    Silu,
    Swiglu,
    Add,
    Mul,
}

impl Op {
    /// What the reference calls it, and the matrices that it reads.
    fn describe(self) -> (Operation, &'static [&'static str]) {
        match self {
            Self::RmsNorm => (Operation::RmsNorm(EPS), &["x"]),
            Self::RmsNormResidual => (Operation::RmsNorm(EPS), &["x", "residual"]),
            Self::LayerNorm => (Operation::LayerNorm(EPS), &["x"]),
            Self::LayerNormResidual => (Operation::LayerNorm(EPS), &["x", "residual"]),
            Self::Softmax => (Operation::Softmax, &["x"]),
            Self::Silu => (Operation::Silu, &["x"]),
            Self::Swiglu => (Operation::Swiglu, &["gate", "up"]),
            Self::Add => (Operation::Add, &["a", "b"]),
            Self::Mul => (Operation::Mul, &["a", "b"]),
        }
    }

    fn results(self) -> &'static [&'static str] {
        if self.describe().1.contains(&"residual") { &["out", "sum"] } else { &["out"] }
    }

    /// The matrices that it reads or writes.
    fn matrices(self) -> usize {
        self.describe().1.len() + self.results().len()
    }

    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    args.device.cap_reference_threads();
    let device = args.device.open()?;
    let on_cpu = device.id() == DeviceId::Cpu;
    let dtype = shape::dtype(args.dtype, on_cpu)?;
    let shape @ [rows, width] =
        [or(args.rows, if on_cpu { 8192 } else { 32_768 }), args.width.get()];
    let ops = if args.op.is_empty() { Op::value_variants() } else { &args.op };
    let matrix_bytes = rows as f64 * width as f64 * (dtype.bits() / 8) as f64;
    let sizes = format!("{rows} x {width}");
    sampled::require_room(&device, &sizes, 4.0 * matrix_bytes, "--rows or --width")?;
    let ceiling = device.measure_ceilings(dtype)?.bytes_per_second;
    let mut heading = Some(format!(
        "{} ({}), {dtype}, {sizes}\nbandwidth: {:.1} GB/s\n{:<22}{:>10}{:>9}{:>9}  kernel",
        device.id(),
        device.info().name,
        ceiling / 1e9,
        "operation",
        "us",
        "GB/s",
        "ceiling",
    ));

    let (mut tensors, mut lines) = (Tensors::new(&device, dtype, shape)?, Vec::new());
    for &op in ops {
        let (kernel, time) = tensors.measure(&device, op)?;
        let (name, seconds) = (op.name(), time.as_secs_f64());
        let rate = op.matrices() as f64 * matrix_bytes / seconds;
        heading.take().map_or(Ok(()), |heading| printer.line(heading))?;
        printer.line(format_args!(
            "{name:<22}{:>10.1}{:>9.1}{:>8.0}%  {kernel}",
            seconds * 1e6,
            rate / 1e9,
            100.0 * rate / ceiling,
        ))?;
        lines.push(json!({
            "operation": name,
            "kernel": kernel,
            "seconds": seconds,
            "bytes_per_s": rate,
            "share_of_ceiling": rate / ceiling,
        }));
    }
    let json = json!({
        "device": device.id().to_string(),
        "device_name": device.info().name,
        "dtype": dtype.name(),
        "rows": rows,
        "width": width,
        "ceilings": { "bytes_per_s": ceiling },
        "operations": lines,
    });
    printer.result("", &json)?;
    Ok(Verdict::Success)
}

/// What all the operations share.
struct Tensors {
    noise: [Noise; 4],
    /// Two matrices, the weight and the bias.
    inputs: Vec<Buffer>,
    results: [Buffer; 2],
}

impl Tensors {
    fn new(device: &Device, dtype: DType, shape: [usize; 2]) -> Result<Self> {
        let Data { q, k, v, d_out } = Data::new(dtype)?;
        let noise = [q, k, v, d_out];
        let inputs = noise.iter().zip([&shape[..], &shape, &shape[1..], &shape[1..]]);
        let inputs = inputs
            .map(|(noise, shape)| noise.upload(device, shape))
            .collect::<onchip::Result<_>>()?;
        let result = || Buffer::zeros(device, dtype, &shape);
        Ok(Self { noise, inputs, results: [result()?, result()?] })
    }

    fn measure(&mut self, device: &Device, op: Op) -> Result<(String, Duration)> {
        let kernel = self.launch(device, op)?.kernel().into();
        let (dtype, shape) = (self.inputs[0].dtype(), self.inputs[0].shape());
        let (rows, columns) =
            (sampled::spread(shape[0], SAMPLED_ROWS), (0..shape[1]).collect::<Vec<_>>());
        let (operation, names) = op.describe();
        let matrix = |(&name, noise)| (name, sampled::rows_of(noise, dtype, &rows, shape[1]));
        let vector = |(&name, noise): (&&'static str, &Noise)| {
            (name, Tensor::from_fn(dtype, &shape[1..], |at| noise.at(at)))
        };
        let vectors: &[_] = match operation {
            Operation::RmsNorm(_) => &["weight"],
            Operation::LayerNorm(_) => &["weight", "bias"],
            _ => &[],
        };
        let inputs = names.iter().zip(&self.noise).map(matrix);
        let layer =
            Layer::new(operation, inputs.chain(vectors.iter().zip(&self.noise[2..]).map(vector)));
        let results: Vec<_> = op.results().iter().copied().zip(&self.results).collect();
        sampled::check(op.name(), &layer, &results, [&rows, &columns])?;
        Ok((kernel, timing::device_time(device, || self.launch(device, op).map(drop))?))
    }

    fn launch(&mut self, device: &Device, op: Op) -> onchip::Result<onchip::Report> {
        let [x, other, weight, bias] = [0, 1, 2, 3].map(|index| self.inputs[index].view());
        let [out, sum] = self.results.each_mut().map(Buffer::view_mut);
        let (rms, layer) =
            (RmsNorm::new(x, weight).eps(EPS), LayerNorm::new(x, weight).bias(bias).eps(EPS));
        match op {
            Op::RmsNorm => rms.run_into(device, out),
            Op::RmsNormResidual => rms.residual(other).run_into_with_sum(device, out, sum),
            Op::LayerNorm => layer.run_into(device, out),
            Op::LayerNormResidual => layer.residual(other).run_into_with_sum(device, out, sum),
            Op::Softmax => Softmax::new(x).run_into(device, out),
            Op::Silu => Elementwise::silu(x).run_into(device, out),
            Op::Swiglu => Elementwise::swiglu(x, other).run_into(device, out),
            Op::Add => Elementwise::add(x, other).run_into(device, out),
            Op::Mul => Elementwise::mul(x, other).run_into(device, out),
        }
    }
}
