//! `onchip attention`: one call on the tensors of a file.

mod inputs;
mod stored;
mod summary;

use std::path::PathBuf;
use std::time::Duration;

use onchip::{Buffer, Device};
use onchip_check::{Comparison, Expected, Options};

use crate::common::device::DeviceArgs;
use crate::common::passes::{Backward, Forward, Pass};
use crate::common::scores::{self, ScoreArgs};
use crate::common::{Error, Printer, Result, Verdict, file, size};
use inputs::Inputs;
use summary::{Summary, Timed};

#[derive(clap::Args)]
pub struct Args {
    /// Holds q, k and v as [batch, tokens, heads, head size], and any of bias, mask, alibi_slopes, sinks,
    /// cu_seqlens_q, cu_seqlens_k, d_out and d_lse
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
    device: DeviceArgs,
    #[arg(long, hide = true)]
    kv_format: Option<String>,
    #[arg(long, hide = true)]
    compute: Option<String>,
    #[arg(long, hide = true, value_parser = size::parse)]
    memory_budget: Option<usize>,
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    refuse_what_is_not_built(args)?;
    check_output(args)?;
    args.device.cap_reference_threads();
    let mut options = args.scores.options();
    options.dropout = args.dropout.map(|probability| (probability, args.seed.unwrap_or(0)));

    let in_file = |error: Error| error.about(args.input.display());
    let bytes = file::read(&args.input)?;
    let tensors = stored::parse(&bytes).map_err(in_file)?;
    let device = args.device.open()?;
    let inputs = Inputs::load(&tensors, &device).map_err(in_file)?;
    drop(bytes);

    let call = inputs.attention(&options)?;
    let mut forward =
        Forward::new(&device, call, inputs.q.dtype()).map_err(|e| in_file(e.into()))?;
    let mut passes = vec![timed("forward", &device, &mut forward)?];
    let mut backward = backward(&device, &inputs, &forward).map_err(|e| in_file(e.into()))?;
    let mut results = forward.results();
    if let Some(backward) = &mut backward {
        passes.push(timed("backward", &device, backward)?);
        results.extend(backward.results());
    }

    let comparisons = args.check.then(|| compare(&inputs, &options, &results)).transpose()?;
    if let Some(path) = &args.output {
        stored::save(path, &results)?;
    }
    let summary =
        Summary { device: &device, passes, results, comparisons, output: args.output.as_deref() };
    printer.result(&summary, &summary.json())?;
    Ok(Verdict::of(summary.within_tolerance() != Some(false)))
}

fn refuse_what_is_not_built(args: &Args) -> Result<()> {
    let flags = [
        (
            args.kv_format.is_some(),
            "--kv-format",
            "reads keys and values only in the type that they are stored in",
        ),
        (args.compute.is_some(), "--compute", "computes only in floating point"),
        (
            args.memory_budget.is_some(),
            "--memory-budget",
            "holds all the tensors in the device's memory at once",
        ),
    ];
    match flags.into_iter().find(|(given, ..)| *given) {
        Some((_, flag, reason)) => Err(Error::input(format!(
            "{flag} is not supported: this version {reason}; leave the flag out"
        ))),
        None => Ok(()),
    }
}

fn check_output(args: &Args) -> Result<()> {
    let Some(output) = &args.output else { return Ok(()) };
    let real = |path| std::fs::canonicalize(path).ok();
    if real(output).is_some_and(|output| Some(output) == real(&args.input)) {
        let message = "the results would replace the input; name another file";
        return Err(Error::input(message).about(format_args!("-o {}", output.display())));
    }
    file::check_writable(output)
}

fn backward<'a>(
    device: &'a Device,
    inputs: &'a Inputs,
    forward: &'a Forward<'_>,
) -> onchip::Result<Option<Backward<'a>>> {
    let Inputs { q, k, v, bias, sinks, d_out: Some(d_out), d_lse, .. } = inputs else {
        return Ok(None);
    };
    let call = d_lse.iter().fold(forward.backward(d_out.view()), |call, x| call.d_lse(x.view()));
    Backward::new(device, call, [q, k, v], [bias.as_ref(), sinks.as_ref()]).map(Some)
}

/// A short pass runs twice, since the first run would mostly time the waking of the device.
fn timed(name: &'static str, device: &Device, pass: &mut impl Pass) -> Result<Timed> {
    let mut time = device.time(|| pass.run())?;
    if time < Duration::from_millis(100) {
        time = device.time(|| pass.run())?;
    }
    Ok(Timed { name, report: pass.report().clone(), time })
}

fn compare(
    inputs: &Inputs,
    options: &Options,
    results: &[(&str, &Buffer)],
) -> Result<Vec<Comparison>> {
    let expected = Expected::of(&inputs.problem(options)?);
    let compare = |&(name, buffer): &(&str, &Buffer)| {
        Ok(expected
            .tensor(name)
            .expect("the reference has every result")
            .compare(&buffer.to_f32()?))
    };
    results.iter().map(compare).collect()
}
