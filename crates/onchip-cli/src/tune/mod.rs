//! `onchip tune`: times every kernel that fits the card, and remembers those that beat the defaults.

mod contest;
mod ranking;

use std::time::Duration;

use onchip::{AttentionSpec, Device, DeviceId, DeviceOptions, cuda};
use serde_json::{Value, json};

use self::contest::{Contest, Outcome};
use crate::bench::data::Data;
use crate::bench::shape::Shape;
use crate::bench::workload::{Task, Workload};
use crate::bench::{attention, decode};
use crate::common::{Error, Printer, Result, Verdict, warn};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// Only report; leave the cache as it is
    #[arg(long, global = true)]
    dry_run: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Tune attention for one shape, or for a grid of them
    Attention(attention::Args),
    /// Tune one step of decoding over a KV cache
    Decode(decode::Args),
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    let (flags, work) = match &args.command {
        Command::Attention(args) => (&args.device, args.work()?),
        Command::Decode(args) => (&args.device, args.work()?),
    };
    if work[0].0.options.batch_invariant {
        return Err(Error::input(
            "--batch-invariant kernels are not tuned, since their tiles decide their bits; leave it out",
        ));
    }
    flags.cap_reference_threads();
    let (device, options) = (flags.open()?, flags.options());
    let (DeviceId::Cuda(_), Some(target)) = (device.id(), device.target()) else {
        return Err(Error::input(format!(
            "only NVIDIA cards have kernels to tune, and {} sizes its tiles from what it detects; pass --device cuda",
            device.id()
        )));
    };
    printer.line(format_args!("{} ({})", device.id(), device.info().name))?;

    let data = Data::new(work[0].0.dtype)?;
    let (mut variants, mut changed) = (Vec::new(), 0);
    for (spec, task, shapes) in by_variant(&device, &work, &data)? {
        let contest = Contest::new(&device, &target, spec, task, &shapes, &data)?;
        let outcomes = contest.run(&options)?;
        printer.line(shapes.iter().map(|shape| format!("\n{shape}")).collect::<String>())?;
        outcomes.iter().try_for_each(|outcome| report(outcome, printer))?;
        let better: Vec<_> =
            outcomes.iter().filter(|outcome| outcome.winner != outcome.default).collect();
        changed += better.len();
        if !args.dry_run {
            let pick = |all: DeviceOptions, outcome: &&Outcome| {
                all.pick(&outcome.computes, &outcome.winner)
            };
            cuda::remember(&spec, &target, &better.iter().fold(options.clone(), pick))?;
            cuda::explain(&spec, &target, &options)?.fill_cache()?;
        }
        variants.push(json!({
            "shapes": shapes.iter().map(|shape| shape.json(Value::Null)).collect::<Value>(),
            "kernels": outcomes.iter().map(describe).collect::<Value>(),
        }));
    }
    let json = json!({
        "device": device.id().to_string(),
        "device_name": device.info().name,
        "variants": variants,
        "better_than_default": changed,
        "remembered": !args.dry_run,
    });
    let kept = if args.dry_run {
        "the cache was left as it is"
    } else {
        "the cache remembers the outcome"
    };
    printer.result(format_args!("\nkernels that beat their default: {changed}; {kept}"), &json)?;
    Ok(Verdict::Success)
}

/// Shapes that share their kernels are tuned together.
fn by_variant(
    device: &Device,
    work: &[(Shape, Task)],
    data: &Data,
) -> Result<Vec<(AttentionSpec, Task, Vec<Shape>)>> {
    let mut variants: Vec<(AttentionSpec, Task, Vec<Shape>)> = Vec::new();
    for &(shape, task) in work {
        let spec = Workload::new(device, Shape { batch: 1, ..shape }, task, data)?.spec(device)?;
        match variants.iter_mut().find(|variant| variant.0 == spec) {
            Some(variant) => variant.2.push(shape),
            None => variants.push((spec, task, vec![shape])),
        }
    }
    Ok(variants)
}

fn report(outcome: &Outcome, printer: Printer) -> Result<()> {
    let Outcome { computes, default, winner, finalists, others, failures } = outcome;
    for (label, cause) in failures {
        warn(format_args!("the kernel {label} for {computes} was left out: {cause}"));
    }
    printer.line(format_args!("  {computes}, the best of {}:", finalists.len() + others.len()))?;
    finalists.iter().try_for_each(|timed| {
        let times: String = timed
            .times
            .iter()
            .map(|time| format!("{:>10.1} us", time.as_secs_f64() * 1e6))
            .collect();
        let roles = [(default, " (default)"), (winner, " (picked)")];
        let roles: String =
            roles.iter().filter(|role| *role.0 == timed.label).map(|role| role.1).collect();
        printer.line(format_args!("  {times}  {}{roles}", timed.label))
    })
}

fn describe(outcome: &Outcome) -> Value {
    let timings = |all: &[ranking::Timed]| -> Value {
        let seconds =
            |times: &[Duration]| times.iter().map(Duration::as_secs_f64).collect::<Value>();
        all.iter()
            .map(|timed| json!({ "candidate": timed.label, "seconds": seconds(&timed.times) }))
            .collect()
    };
    let failures = outcome
        .failures
        .iter()
        .map(|(label, cause)| json!({ "candidate": label, "reason": cause }));
    json!({
        "computes": outcome.computes,
        "default": outcome.default,
        "picked": outcome.winner,
        "finalists": timings(&outcome.finalists),
        "others": timings(&outcome.others),
        "rejected": failures.collect::<Value>(),
    })
}
