//! `onchip bench attention`.

use std::num::NonZeroUsize;
use std::time::Duration;

use onchip::{Ceilings, DType, Device, DeviceId};
use serde_json::{Value, json};

use super::data::Data;
use super::shape::{self, Grid, Shape, or};
use super::timing;
use super::workload::{Task, Workload};
use crate::common::device::DeviceArgs;
use crate::common::scores::ScoreArgs;
use crate::common::{Printer, Result, Verdict};

#[derive(clap::Args)]
pub struct Args {
    /// The shapes to time if no size is given [default: cpu on a CPU, prefill on a GPU]
    #[arg(long, value_enum, conflicts_with = "Sizes")]
    grid: Option<Grid>,
    #[command(flatten)]
    sizes: Option<Sizes>,
    /// f32, f16 or bf16 [default: f32 on a CPU, bf16 on a GPU]
    #[arg(long)]
    dtype: Option<DType>,
    /// Time the backward pass
    #[arg(long)]
    backward: bool,
    #[command(flatten)]
    scores: ScoreArgs,
    #[command(flatten)]
    pub device: DeviceArgs,
}

#[derive(clap::Args)]
struct Sizes {
    /// Batch entries [default: 1]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// Queries in each [default: 2048]
    #[arg(long, value_name = "N")]
    queries: Option<NonZeroUsize>,
    /// Keys in each [default: as many as queries]
    #[arg(long, value_name = "N")]
    keys: Option<NonZeroUsize>,
    /// Query heads [default: 8]
    #[arg(long, value_name = "N")]
    heads: Option<NonZeroUsize>,
    /// Key and value heads [default: as many as query heads]
    #[arg(long, value_name = "N")]
    kv_heads: Option<NonZeroUsize>,
    /// The size of a head [default: 128]
    #[arg(long, value_name = "N")]
    head_dim: Option<NonZeroUsize>,
}

struct Measured {
    shape: Shape,
    kernel: String,
    time: Duration,
    flops: f64,
    bytes_per_second: f64,
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    args.device.cap_reference_threads();
    let device = args.device.open()?;
    let on_cpu = device.id() == DeviceId::Cpu;
    let dtype = shape::dtype(args.dtype, on_cpu)?;
    let shapes = shapes(args, dtype, on_cpu)?;
    let ceilings = device.measure_ceilings(dtype)?;
    let (unit, per_unit) = if on_cpu { ("GFLOP/s", 1e9) } else { ("TFLOP/s", 1e12) };
    let pass = if args.backward { "backward" } else { "forward" };
    let mut heading = Some(format!(
        "{} ({}), {dtype} {pass}\nceilings: {:.1} {unit}, {:.1} GB/s\n{:<42}{:>10}{unit:>10}{:>9}{:>9}  kernel",
        device.id(),
        device.info().name,
        ceilings.flops / per_unit,
        ceilings.bytes_per_second / 1e9,
        "shape",
        "time",
        "GB/s",
        "ceiling",
    ));

    let (data, mut results) = (Data::new(dtype)?, Vec::new());
    for shape in shapes {
        let result = measure(&device, shape, &data, args.task())?;
        heading.take().map_or(Ok(()), |heading| printer.line(heading))?;
        printer.line(format_args!(
            "{shape:<42}{:>10.1?}{:>10.1}{:>9.1}{:>8.0}%  {}",
            result.time,
            result.flops / per_unit,
            result.bytes_per_second / 1e9,
            100.0 * result.share(&ceilings),
            result.kernel,
        ))?;
        results.push(result);
    }

    let mean = timing::geometric_mean(results.iter().map(|result| result.flops));
    let host_time = timing::host_time(&device, dtype)?;
    let text = format!(
        "geometric mean: {:.1} {unit}\nhost time of a warm call: {host_time:.2?}",
        mean / per_unit
    );
    let json = json!({
        "device": device.id().to_string(),
        "device_name": device.info().name,
        "dtype": dtype.name(),
        "pass": pass,
        "ceilings": { "flops_per_s": ceilings.flops, "bytes_per_s": ceilings.bytes_per_second },
        "shapes": results.iter().map(|result| result.json(&ceilings)).collect::<Value>(),
        "geometric_mean_flops_per_s": mean,
        "host_seconds_per_call": host_time.as_secs_f64(),
    });
    printer.result(text, &json)?;
    Ok(Verdict::Success)
}

impl Args {
    fn task(&self) -> Task {
        if self.backward { Task::Backward } else { Task::Forward }
    }

    /// All that a GPU is asked to do.
    pub fn work(&self) -> Result<Vec<(Shape, Task)>> {
        let shapes = shapes(self, shape::dtype(self.dtype, false)?, false)?;
        Ok(shapes.into_iter().map(|shape| (shape, self.task())).collect())
    }
}

fn shapes(args: &Args, dtype: DType, on_cpu: bool) -> Result<Vec<Shape>> {
    let options = args.scores.options();
    let Some(sizes) = &args.sizes else {
        let usual = if on_cpu { Grid::Cpu } else { Grid::Prefill };
        return Ok(args.grid.unwrap_or(usual).shapes(dtype, options));
    };
    let (queries, heads) = (or(sizes.queries, 2048), or(sizes.heads, 8));
    let (keys, kv_heads) = (or(sizes.keys, queries), or(sizes.kv_heads, heads));
    let (batch, head_dim) = (or(sizes.batch, 1), or(sizes.head_dim, 128));
    Ok(vec![Shape { dtype, batch, queries, keys, heads, kv_heads, head_dim, options }.checked()?])
}

fn measure(device: &Device, shape: Shape, data: &Data, task: Task) -> Result<Measured> {
    let workload = Workload::new(device, shape, task, data)?;
    workload.check(device, &workload.sample()?)?;
    let pass = &mut workload.passes(device)?[0];
    let time = timing::device_time(device, || pass.run())?;
    let (report, backward) = (pass.report(), task == Task::Backward);
    let rate = |work: f64| work / time.as_secs_f64();
    let (flops, bytes_per_second) = (rate(shape.flops(backward)), rate(shape.bytes(backward)));
    Ok(Measured { shape, kernel: report.kernel().into(), time, flops, bytes_per_second })
}

impl Measured {
    /// How near it comes to the ceiling that binds it.
    fn share(&self, ceilings: &Ceilings) -> f64 {
        (self.flops / ceilings.flops).max(self.bytes_per_second / ceilings.bytes_per_second)
    }

    fn json(&self, ceilings: &Ceilings) -> Value {
        self.shape.json(json!({
            "kernel": self.kernel,
            "seconds": self.time.as_secs_f64(),
            "flops_per_s": self.flops,
            "bytes_per_s": self.bytes_per_second,
            "share_of_ceiling": self.share(ceilings),
        }))
    }
}
