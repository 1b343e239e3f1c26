//! `onchip attention`: one call on the tensors of a file.

mod budget;
mod cache;
mod inputs;
mod results;
mod stored;
mod summary;
mod tensor_file;

use std::path::PathBuf;
use std::time::Duration;

use onchip::{Compute, Device, DeviceId, EnergyMeter};
use onchip_check::{Comparison, Expected, Tensor};

use crate::common::device::DeviceArgs;
use crate::common::kv::{self, KvBuffer};
use crate::common::passes::{Backward, Forward, Pass};
use crate::common::scores::{self, ScoreArgs};
use crate::common::{Error, Printer, Result, Verdict, file, size, warn};
use cache::CacheArgs;
use inputs::{Inputs, Reading, Settings};
use results::{GradientFile, Output};
use summary::{CacheSummary, Summary, Timed};
use tensor_file::TensorFile;

#[derive(clap::Args)]
pub struct Args {
    /// Holds q, k and v as [batch, tokens, heads, head size], and any of bias, mask, alibi_slopes, sinks,
    /// cu_seqlens_q, cu_seqlens_k, page_table, kv_lengths, q_scale, k_scale, v_scale, d_out and d_lse
    #[arg(value_name = "IN.safetensors")]
    input: PathBuf,
    /// Write out and lse here, and with d_out the gradients too
    #[arg(short, long, value_name = "OUT.safetensors")]
    output: Option<PathBuf>,
    /// Compare with f64, and exit with 1 if a result is out of tolerance
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    scores: ScoreArgs,
    /// Drop each weight with this probability
    #[arg(long, value_name = "P", value_parser = scores::probability, allow_hyphen_values = true)]
    dropout: Option<f32>,
    /// Fix which weights are dropped [default: 0]
    #[arg(long, requires = "dropout")]
    seed: Option<u64>,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    device: DeviceArgs,
    /// Multiply in float, or on a CPU in int8, which is off by a percent or two
    #[arg(long, value_name = "KIND", default_value_t)]
    compute: Compute,
    /// On a CPU, hold all tensors and working memory to this size, such as 64MiB, reading k and v from the
    /// file piece by piece if need be
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    memory_budget: Option<usize>,
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    check_output(args)?;
    args.device.cap_reference_threads();
    let mut options = args.scores.options();
    options.compute = args.compute;
    options.dropout = args.dropout.map(|probability| (probability, args.seed.unwrap_or(0)));

    let in_file = |error: Error| error.about(args.input.display());
    let file = TensorFile::open(&args.input)?;
    let device = args.device.open()?;
    let spending =
        args.memory_budget.map(|bytes| budget::spend(bytes, args, options, &file, &device));
    let spending = spending.transpose()?;
    let streams = spending.is_some_and(|spending| spending.streams);
    let inputs =
        Inputs::load(&file, &device, Reading { streams, is_hollow: false }).map_err(in_file)?;

    let mut settings = args.cache.settings(options, &inputs)?;
    settings.memory_budget = spending.map(|spending| spending.budget - spending.tensors);
    let stored = args.cache.store(&device, &inputs, &settings).map_err(in_file)?;
    let call = inputs.attention(&settings, stored.as_ref()).map_err(in_file)?;
    let mut forward =
        Forward::new(&device, call, inputs.out_dtype(&settings)).map_err(|e| in_file(e.into()))?;
    let mut passes = vec![timed("forward", &device, &mut forward, &settings)?];
    forward.release_scratch()?;
    let spilled = gradient_file(args, &file, &inputs, streams)?;
    let mut backward =
        backward(&device, &inputs, &forward, spilled.as_ref()).map_err(|e| in_file(e.into()))?;
    let mut results: Vec<_> = forward.results().into_iter().map(Output::of).collect();
    if let Some(backward) = &mut backward {
        passes.push(timed("backward", &device, backward, &settings)?);
        let mut gradients = backward.results().into_iter().map(Output::of);
        results.extend(gradients.next());
        results.extend(spilled.iter().flat_map(GradientFile::outputs).chain(gradients));
    }

    if args.check && spending.is_some() {
        warn(
            "the call has kept its budget, but --check now holds every tensor in memory, also as f64",
        );
    }
    let checked = args.check.then(|| {
        let whole =
            streams.then(|| Inputs::load(&file, &device, Reading::default())).transpose()?;
        compare(whole.as_ref().unwrap_or(&inputs), &settings, stored.as_ref(), &results)
    });
    let (comparisons, relative_error) = checked.transpose()?.unzip();
    let cache = args.cache.kv_format.zip(stored.as_ref()).map(|(format, [k, v])| CacheSummary {
        format,
        bytes: k.bytes() + v.bytes(),
        input_bytes: kv::bytes(&inputs.k) + kv::bytes(&inputs.v),
        relative_error: relative_error.flatten(),
    });
    if let Some(path) = &args.output {
        stored::save(path, &results)?;
    }
    let summary = Summary {
        device: &device,
        passes,
        results,
        comparisons,
        cache,
        spending,
        int8_error: relative_error.flatten().filter(|_| args.compute == Compute::Int8),
        output: args.output.as_deref(),
    };
    printer.result(&summary, &summary.json())?;
    Ok(Verdict::of(summary.within_tolerance() != Some(false)))
}

fn check_output(args: &Args) -> Result<()> {
    let Some(output) = &args.output else { return Ok(()) };
    if file::is_same(output, &args.input) {
        let message = "the results would replace the input; name another file";
        return Err(Error::input(message).about(format_args!("-o {}", output.display())));
    }
    file::check_writable(output)
}

fn gradient_file(
    args: &Args,
    file: &TensorFile,
    inputs: &Inputs,
    streams: bool,
) -> Result<Option<GradientFile>> {
    let create = || GradientFile::new(file, inputs.q.dtype(), args.output.as_deref());
    (streams && inputs.d_out.is_some()).then(create).transpose()
}

fn backward<'a>(
    device: &'a Device,
    inputs: &'a Inputs,
    forward: &'a Forward<'_>,
    spilled: Option<&'a GradientFile>,
) -> onchip::Result<Option<Backward<'a>>> {
    let Inputs { q, k, v, bias, sinks, d_out: Some(d_out), d_lse, .. } = inputs else {
        return Ok(None);
    };
    let call = d_lse.iter().fold(forward.backward(d_out.view()), |call, x| call.d_lse(x.view()));
    Backward::new(
        device,
        call,
        [q, k, v],
        [bias.as_ref(), sinks.as_ref()],
        spilled.map(|file| &file.tensors),
    )
    .map(Some)
}

/// A short pass runs twice, since the first run would mostly time the waking of the device.
fn timed(
    name: &'static str,
    device: &Device,
    pass: &mut impl Pass,
    settings: &Settings,
) -> Result<Timed> {
    let mut run = || {
        let meter = EnergyMeter::start(device);
        let time = device.time(|| pass.run())?;
        // A CPU's counters move about once a millisecond, and go round in a minute at the soonest.
        let countable = match device.id() {
            DeviceId::Cpu => Duration::from_millis(20)..Duration::from_secs(60),
            _ => Duration::from_secs(1)..Duration::MAX,
        };
        let meter = meter.filter(|_| countable.contains(&time));
        Ok::<_, Error>((time, meter.and_then(|mut meter| meter.joules())))
    };
    let (mut time, mut joules) = run()?;
    if time < Duration::from_millis(100) {
        (time, joules) = run()?;
    }
    let memory = settings.memory_budget.map(|_| pass.memory_plan()).transpose()?;
    Ok(Timed { name, report: pass.report().clone(), time, joules, memory })
}

/// Each result against f64 and, if the inputs were `stored` or rounded to integers, what that did to the output.
fn compare(
    inputs: &Inputs,
    settings: &Settings,
    stored: Option<&[KvBuffer; 2]>,
    results: &[Output<'_>],
) -> Result<(Vec<Comparison>, Option<f64>)> {
    let mut problem = inputs.problem(settings)?;
    let compute = std::mem::take(&mut problem.options.compute);
    let (mut expected, mut relative_error) = (Expected::of(&problem), None);
    if stored.is_some() || compute != Compute::Float {
        let out = expected.tensor("out").expect("the reference has every result");
        relative_error = Some(out.relative_error(&results[0].to_f32()?));
        stored.map(|stored| kv::describe(&mut problem, stored, Tensor::read)).transpose()?;
        problem.options.compute = compute;
        expected = Expected::of(&problem);
    }
    let compare = |result: &Output<'_>| {
        Ok(expected
            .tensor(result.name)
            .expect("the reference has every result")
            .compare(&result.to_f32()?))
    };
    Ok((results.iter().map(compare).collect::<Result<_>>()?, relative_error))
}
