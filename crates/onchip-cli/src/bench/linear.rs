//! `onchip bench linear`.

use std::fmt;
use std::num::NonZeroUsize;
use std::time::Duration;

use onchip::{Buffer, DType, Device, DeviceId, Linear, Tiles};
use onchip_check::{Layer, Operation};
use serde_json::json;

use super::data::Noise;
use super::matrices::{Format, Matrices};
use super::shape::{self, or};
use super::{pool, sampled, timing};
use crate::common::device::DeviceArgs;
use crate::common::{Printer, Result, Verdict};

/// The rows and columns of a result that are checked.
const SAMPLE: [usize; 2] = [24, 96];
const GPU_GRID: [[usize; 3]; 5] = [
    [8192, 8192, 8192],
    [4096, 4096, 4096],
    [512, 14_336, 4096],
    [16, 14_336, 4096],
    [1, 14_336, 4096],
];
const CPU_GRID: [[usize; 3]; 4] =
    [[1024, 1024, 1024], [512, 1536, 576], [16, 4096, 4096], [1, 4096, 4096]];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sizes: Option<Sizes>,
    /// The type of x and of the result: f32, f16 or bf16 [default: f32 on a CPU, bf16 on a GPU]
    #[arg(long)]
    dtype: Option<DType>,
    /// One or more of f32, f16, bf16, int8, int4 and forms such as int4-g128-zp [default: as --dtype]
    #[arg(long, value_name = "FORMAT,...", value_delimiter = ',')]
    weights: Vec<Format>,
    /// Round x to 8 bits too, for quantised weights
    #[arg(long)]
    int8_activations: bool,
    /// Set any of rows, columns, depth, stages and warps, such as rows=128,stages=4
    #[arg(long, value_name = "NAME=N,...", value_parser = tiles)]
    tiles: Option<Tiles>,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(clap::Args)]
struct Sizes {
    /// One or more counts of rows in x, or M [default: 1]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    rows: Vec<NonZeroUsize>,
    /// The rows of the weights, or N [default: 4096]
    #[arg(long, value_name = "N")]
    outputs: Option<NonZeroUsize>,
    /// The length of each row, or K [default: 4096]
    #[arg(long, value_name = "N")]
    inputs: Option<NonZeroUsize>,
}

fn tiles(text: &str) -> Result<Tiles, String> {
    text.split(',').try_fold(Tiles::new(), |tiles, entry| {
        let (name, size) = entry.split_once('=').unwrap_or((entry, ""));
        let set = match name.trim() {
            "rows" => Tiles::rows,
            "columns" => Tiles::columns,
            "depth" => Tiles::depth,
            "stages" => Tiles::stages,
            "warps" => Tiles::warps,
            _ => return Err(format!("{name:?} is none of rows, columns, depth, stages and warps")),
        };
        Ok(set(
            tiles,
            size.trim()
                .parse()
                .map_err(|_| format!("give {name} a whole number, as in {name}=64"))?,
        ))
    })
}

/// `x [rows, inputs]` by weights `[outputs, inputs]`.
#[derive(Clone, Copy)]
struct Product {
    rows: usize,
    outputs: usize,
    inputs: usize,
    dtype: DType,
    format: Format,
}

impl Product {
    fn flops(self) -> f64 {
        2.0 * self.rows as f64 * self.outputs as f64 * self.inputs as f64
    }

    fn weight_bytes(self) -> f64 {
        self.format.bytes([self.outputs, self.inputs])
    }

    /// Each tensor once.
    fn bytes(self) -> f64 {
        let row = (self.outputs as f64 + self.inputs as f64) * (self.dtype.bits() / 8) as f64;
        self.weight_bytes() + self.rows as f64 * row
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("M={} N={} K={} {}", self.rows, self.outputs, self.inputs, self.format))
    }
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    args.device.cap_reference_threads();
    let device = args.device.open()?;
    let on_cpu = device.id() == DeviceId::Cpu;
    let dtype = shape::dtype(args.dtype, on_cpu)?;
    let products = products(args, dtype, on_cpu);
    for &product in &products {
        sampled::require_room(&device, product, product.bytes(), "--rows, --outputs or --inputs")?;
    }
    let ceilings = device.measure_ceilings(dtype)?;
    let (unit, per_unit) = if on_cpu { ("GFLOP/s", 1e9) } else { ("TFLOP/s", 1e12) };
    let mut heading = Some(format!(
        "{} ({}), {dtype} activations{}\nceilings: {:.1} {unit}, {:.1} GB/s\n{:<38}{:>10}{unit:>10}{:>9}{:>9}  kernel",
        device.id(),
        device.info().name,
        if args.int8_activations { ", rounded to 8 bits" } else { "" },
        ceilings.flops / per_unit,
        ceilings.bytes_per_second / 1e9,
        "shape and weights",
        "us",
        "GB/s",
        "ceiling",
    ));

    let (noise, mut rows) = (Noise::new(dtype, 1)?, Vec::new());
    for product in products {
        let (kernel, time, copies) = measure(&device, product, args, &noise)?;
        let seconds = time.as_secs_f64();
        let (flops, rate) = (product.flops() / seconds, product.bytes() / seconds);
        let share = f64::max(flops / ceilings.flops, rate / ceilings.bytes_per_second);
        heading.take().map_or(Ok(()), |heading| printer.line(heading))?;
        printer.line(format_args!(
            "{product:<38}{:>10.1}{:>10.1}{:>9.1}{:>8.0}%  {kernel}",
            seconds * 1e6,
            flops / per_unit,
            rate / 1e9,
            100.0 * share,
        ))?;
        rows.push(json!({
            "rows": product.rows,
            "outputs": product.outputs,
            "inputs": product.inputs,
            "weights": product.format.to_string(),
            "kernel": kernel,
            "seconds": seconds,
            "working_set_bytes": (copies as f64 * product.weight_bytes()) as u64,
            "flops_per_s": flops,
            "bytes_per_s": rate,
            "share_of_ceiling": share,
        }));
    }
    let json = json!({
        "device": device.id().to_string(),
        "device_name": device.info().name,
        "dtype": dtype.name(),
        "int8_activations": args.int8_activations,
        "ceilings": { "flops_per_s": ceilings.flops, "bytes_per_s": ceilings.bytes_per_second },
        "shapes": rows,
    });
    printer.result("", &json)?;
    Ok(Verdict::Success)
}

fn products(args: &Args, dtype: DType, on_cpu: bool) -> Vec<Product> {
    let shapes = match &args.sizes {
        None if on_cpu => CPU_GRID.to_vec(),
        None => GPU_GRID.to_vec(),
        Some(Sizes { rows, outputs, inputs }) => {
            let rows = rows.iter().map(|rows| rows.get()).chain(rows.is_empty().then_some(1));
            rows.map(|rows| [rows, or(*outputs, 4096), or(*inputs, 4096)]).collect()
        }
    };
    let formats = || {
        args.weights.iter().copied().chain(args.weights.is_empty().then_some(Format::Dense(dtype)))
    };
    let each = |[rows, outputs, inputs]: [usize; 3]| {
        formats().map(move |format| Product { rows, outputs, inputs, dtype, format })
    };
    shapes.into_iter().flat_map(each).collect()
}

/// The kernel's name, its time, and how many copies of the weights the runs took turns over.
fn measure(
    device: &Device,
    product: Product,
    args: &Args,
    noise: &Noise,
) -> Result<(String, Duration, usize)> {
    let Product { rows, outputs, inputs, dtype, format } = product;
    // As with the layers of a model, each copy has left a CPU's caches when its turn returns.
    let copies = (pool::least_bytes(device) as f64 / product.weight_bytes()).ceil() as usize;
    let matrices =
        Matrices::new(device, format, [outputs, inputs], copies.clamp(1, timing::MOST_RUNS + 1))?;
    let (x, copies) = (noise.upload(device, &[rows, inputs])?, matrices.copies());
    let call = |turn: usize| {
        let call = Linear::new(x.view(), copies[turn % copies.len()]);
        call.int8_activations(args.int8_activations).tiles(args.tiles.unwrap_or_default())
    };
    let mut out = Buffer::zeros(device, dtype, &[rows, outputs])?;
    let report = call(0).prepare(device, out.view())?;
    let mut scratch = Buffer::zeros(device, DType::U8, &[report.scratch_bytes()])?;
    let mut run = |turn, out: &mut Buffer| {
        call(turn).scratch(scratch.view_mut()).run_into(device, out.view_mut()).map(drop)
    };

    run(0, &mut out)?;
    let (rows, columns) = (sampled::spread(rows, SAMPLE[0]), sampled::spread(outputs, SAMPLE[1]));
    let sample =
        [("x", sampled::rows_of(noise, dtype, &rows, inputs)), ("w", matrices.rows(&columns)?)];
    let operation = if args.int8_activations { Operation::Int8Linear } else { Operation::Linear };
    sampled::check(product, &Layer::new(operation, sample), &[("out", &out)], [&rows, &columns])?;

    let mut turns = 1..;
    let time = timing::device_time(device, || run(turns.next().unwrap_or(0), &mut out))?;
    Ok((report.kernel().into(), time, copies.len()))
}
