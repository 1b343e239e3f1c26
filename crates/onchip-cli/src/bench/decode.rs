//! `onchip bench decode`.

use std::num::NonZeroUsize;
use std::time::Duration;

use onchip::{DType, Device, DeviceId, KvFormat};
use onchip_check::Options;
use serde_json::json;

use super::data::Data;
use super::shape::{self, Grid, Shape, or};
use super::timing;
use super::workload::{Task, Workload};
use crate::common::device::DeviceArgs;
use crate::common::{Error, Printer, Result, Verdict};

#[derive(clap::Args)]
pub struct Args {
    /// Time six shapes of 4,096 to 131,072 keys; the default on a GPU if no size is given
    #[arg(long, conflicts_with = "Sizes")]
    grid: bool,
    #[command(flatten)]
    sizes: Option<Sizes>,
    /// New tokens in each sequence
    #[arg(long, value_name = "N", default_value = "1")]
    queries: NonZeroUsize,
    /// The type of the queries: f32, f16 or bf16 [default: f32 on a CPU, bf16 on a GPU]
    #[arg(long)]
    dtype: Option<DType>,
    /// One or more of f32, f16, bf16, fp8, fp8-e5m2, int16, int8 and int4 [default: as --dtype]
    #[arg(long, value_name = "FORMAT,...", value_delimiter = ',')]
    kv_format: Vec<KvFormat>,
    /// Tokens in a page: a power of two up to 256
    #[arg(long, value_name = "N", default_value = "16", value_parser = page_size)]
    page_size: usize,
    /// Use a cache with no pages
    #[arg(long, conflicts_with = "page_size")]
    dense: bool,
    /// Give each token the same bits whatever shares its batch
    #[arg(long)]
    batch_invariant: bool,
    #[command(flatten)]
    pub device: DeviceArgs,
}

#[derive(clap::Args, Default)]
struct Sizes {
    /// Sequences [default: 1]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// The length of each, with its new tokens [default: 16384]
    #[arg(long, value_name = "N")]
    keys: Option<NonZeroUsize>,
    /// Query heads [default: 32]
    #[arg(long, value_name = "N")]
    heads: Option<NonZeroUsize>,
    /// Key and value heads [default: a quarter of the query heads, or as many if 4 does not divide them]
    #[arg(long, value_name = "N")]
    kv_heads: Option<NonZeroUsize>,
    /// The size of a head [default: 128]
    #[arg(long, value_name = "N")]
    head_dim: Option<NonZeroUsize>,
}

fn page_size(text: &str) -> Result<usize, &'static str> {
    let size = text.parse().ok().filter(|&size: &usize| size.is_power_of_two() && size <= 256);
    size.ok_or("give a power of two from 1 to 256, or --dense for no pages")
}

struct Measured {
    kernel: String,
    time: Duration,
    /// What the runs took turns over.
    pool_bytes: usize,
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    args.device.cap_reference_threads();
    let device = args.device.open()?;
    let dtype = shape::dtype(args.dtype, device.id() == DeviceId::Cpu)?;
    let shapes = shapes(args, dtype, device.id() == DeviceId::Cpu)?;
    let (formats, page_size) = (args.formats(dtype), args.page_size());
    let ceiling = device.measure_ceilings(dtype)?.bytes_per_second;
    let mut heading = Some(format!(
        "{} ({}), {dtype} queries, {}\nbandwidth: {:.1} GB/s\n{:<42}{:<9}{:>10}{:>9}{:>9}  kernel",
        device.id(),
        device.info().name,
        page_size.map_or("no pages".into(), |size| format!("pages of {size}")),
        ceiling / 1e9,
        "shape",
        "cache",
        "us",
        "GB/s",
        "ceiling",
    ));

    let (data, mut rows, mut rates) = (Data::new(dtype)?, Vec::new(), Vec::new());
    for (shape, format) in
        shapes.iter().flat_map(|&shape| formats.iter().map(move |&format| (shape, format)))
    {
        let Measured { kernel, time, pool_bytes } =
            measure(&device, shape, format, page_size, &data)?;
        let Shape { batch, queries, keys, heads, kv_heads, head_dim, .. } = shape;
        let cache_bytes = 2 * batch * keys * kv_heads * format.bytes_per_head(head_dim);
        let bytes = cache_bytes + 2 * batch * queries * heads * head_dim * dtype.bits() / 8;
        let (seconds, rate) = (time.as_secs_f64(), bytes as f64 / time.as_secs_f64());
        heading.take().map_or(Ok(()), |heading| printer.line(heading))?;
        printer.line(format_args!(
            "{shape:<42}{format:<9}{:>10.1}{:>9.1}{:>8.0}%  {kernel}",
            seconds * 1e6,
            rate / 1e9,
            100.0 * rate / ceiling,
        ))?;
        rates.push(rate);
        rows.push(shape.json(json!({
            "kv_format": format.name(),
            "kernel": kernel,
            "seconds": seconds,
            "cache_bytes": cache_bytes,
            "working_set_bytes": pool_bytes,
            "bytes_per_s": rate,
            "share_of_ceiling": rate / ceiling,
        })));
    }
    let mean = timing::geometric_mean(rates.into_iter());
    let json = json!({
        "device": device.id().to_string(),
        "device_name": device.info().name,
        "dtype": dtype.name(),
        "page_size": page_size,
        "batch_invariant": args.batch_invariant,
        "ceilings": { "bytes_per_s": ceiling },
        "shapes": rows,
        "geometric_mean_bytes_per_s": mean,
    });
    printer.result(format!("geometric mean: {:.1} GB/s", mean / 1e9), &json)?;
    Ok(Verdict::Success)
}

impl Args {
    fn formats(&self, dtype: DType) -> Vec<KvFormat> {
        match self.kv_format.is_empty() {
            true => KvFormat::of(dtype).into_iter().collect(),
            false => self.kv_format.clone(),
        }
    }

    fn page_size(&self) -> Option<usize> {
        (!self.dense).then_some(self.page_size)
    }

    /// All that a GPU is asked to do.
    pub fn work(&self) -> Result<Vec<(Shape, Task)>> {
        let dtype = shape::dtype(self.dtype, false)?;
        let (shapes, formats) = (shapes(self, dtype, false)?, self.formats(dtype));
        let tasks = formats.into_iter().map(|format| Task::Decode(format, self.page_size()));
        Ok(tasks.flat_map(|task| shapes.iter().map(move |&shape| (shape, task))).collect())
    }
}

fn shapes(args: &Args, dtype: DType, on_cpu: bool) -> Result<Vec<Shape>> {
    let (mut options, queries) = (Options::default(), args.queries.get());
    (options.causal, options.batch_invariant) = (true, args.batch_invariant);
    let shapes = if args.grid || (args.sizes.is_none() && !on_cpu) {
        Grid::Decode.shapes(dtype, options)
    } else {
        let Sizes { batch, keys, heads, kv_heads, head_dim } =
            *args.sizes.as_ref().unwrap_or(&Sizes::default());
        let (batch, keys, heads, head_dim) =
            (or(batch, 1), or(keys, 16_384), or(heads, 32), or(head_dim, 128));
        let kv_heads = or(kv_heads, if heads.is_multiple_of(4) { heads / 4 } else { heads });
        vec![Shape { dtype, batch, queries, keys, heads, kv_heads, head_dim, options }]
    };
    let checked = |shape: Shape| match shape.keys {
        keys if keys < queries => Err(Error::input(format!(
            "--queries {queries} is more than the {keys} keys, which include the new tokens; lower it or raise --keys"
        ))),
        _ => Shape { queries, ..shape }.checked(),
    };
    shapes.into_iter().map(checked).collect()
}

fn measure(
    device: &Device,
    shape: Shape,
    format: KvFormat,
    page_size: Option<usize>,
    data: &Data,
) -> Result<Measured> {
    let workload = Workload::new(device, shape, Task::Decode(format, page_size), data)?;
    workload.check(device, &workload.sample()?)?;
    let mut layers = workload.passes(device)?;
    let mut turns = (0..layers.len()).cycle().skip(1);
    let time = timing::device_time(device, || layers[turns.next().unwrap_or(0)].run())?;
    Ok(Measured {
        kernel: layers[0].report().kernel().into(),
        time,
        pool_bytes: workload.pool_bytes(),
    })
}
