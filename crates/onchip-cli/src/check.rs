//! `onchip check`: the conformance suite.

use std::time::Instant;

use onchip::{Device, DeviceId};
use onchip_check::{Event, Outcome, Status, Suite, Summary, required_devices};
use serde_json::{Value, json};

use crate::common::device::{self, DeviceArgs};
use crate::common::{Error, Printer, Result, Verdict, note};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,
    /// Run only the cases whose name contains this; may be given more than once
    #[arg(long, value_name = "TEXT")]
    filter: Vec<String>,
    /// Run a small subset that still touches every option, fit for a memory checker
    #[arg(long)]
    quick: bool,
    /// The first seed of the random/ cases
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u32,
    /// How many seeds to draw random/ cases from, one of each kind from each
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(..=100_000))]
    draws: u32,
    /// Shorten or leave out the cases of more than N million multiply-adds or their worth, for an emulator
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_work: Option<u32>,
    /// Leave out the backward pass
    #[arg(long)]
    forward_only: bool,
    /// How many runs of each same-bits/ case must give the same bits
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..))]
    repeat: u32,
    /// Name each case before it runs, and print every result
    #[arg(long, short)]
    verbose: bool,
    /// List the chosen cases, and run nothing
    #[arg(long)]
    list: bool,
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    args.device.cap_reference_threads();
    let mut suite = Suite::default();
    suite.family = args.device.family.clone();
    suite.filters = args.filter.clone();
    suite.quick = args.quick;
    suite.seeds = Some(args.seed.into()..u64::from(args.seed) + u64::from(args.draws));
    suite.max_work = args.max_work.map(|millions| (millions as usize).saturating_mul(1_000_000));
    suite.forward_only = args.forward_only;
    suite.repeat = args.repeat as usize;
    suite.device_options = args.device.limits();
    let names = suite.case_names();
    if let Some(text) =
        args.filter.iter().find(|text| !names.iter().any(|name| name.contains(*text)))
    {
        let quick = if args.quick { " --quick" } else { "" };
        return Err(Error::input(format!(
            "--filter {text:?} matches no case; `onchip check{quick} --list` names them"
        )));
    }
    if args.list {
        printer.result(names.join("\n"), &json!({ "cases": names }))?;
        return Ok(Verdict::Success);
    }

    let (mut reports, mut ran, mut passed) = (Vec::new(), Vec::new(), true);
    for (id, opened) in devices(&args.device)? {
        match opened {
            Ok(device) => {
                printer.line(format_args!("{id}: {}", device.info().name))?;
                let start = Instant::now();
                let summary = run_on(id, &suite, args.verbose, printer)?;
                printer.line(format_args!("{summary}{id} took {:.1?}", start.elapsed()))?;
                passed &= summary.failures().next().is_none();
                reports.push(report(&device, &summary));
                ran.push(id.to_string());
            }
            Err(reason) => {
                printer.line(format_args!("skipped: {id}: {reason}"))?;
                reports.push(json!({ "device": id.to_string(), "skipped": reason }));
            }
        }
    }
    let mut missing = required_devices();
    // The tests also take this word, which names no device.
    missing.retain(|kind| kind != "nvrtc");
    missing.retain(|kind| !ran.iter().any(|id| id == kind || id.starts_with(&format!("{kind}:"))));
    for kind in &missing {
        printer.line(format_args!(
            "FAIL {kind}: ONCHIP_REQUIRE asks for it, but the suite did not run on one"
        ))?;
    }
    passed &= missing.is_empty();
    let json = json!({ "passed": passed, "missing": missing, "devices": reports });
    printer.result(if passed { "passed" } else { "FAILED" }, &json)?;
    Ok(Verdict::of(passed))
}

/// The device that was named, or with `auto` all of them, each opened or with the reason to skip it.
fn devices(args: &DeviceArgs) -> Result<Vec<(DeviceId, Result<Device, String>)>> {
    if args.device != DeviceId::Auto {
        return Ok(vec![(args.device, Ok(args.open()?))]);
    }
    let options = args.family.iter().fold(args.limits(), |options, name| options.family(name));
    let open = |id| (id, Device::open(id, &options).map_err(|error| error.to_string()));
    let devices: Vec<_> = device::candidates().into_iter().map(open).collect();
    match devices.iter().any(|(_, opened)| opened.is_ok()) {
        true => Ok(devices),
        false => Err(Error::input(format!(
            "--family {}: no device here has it; `onchip devices` lists the families",
            args.family.as_deref().unwrap_or_default()
        ))),
    }
}

fn run_on(id: DeviceId, suite: &Suite, verbose: bool, printer: Printer) -> Result<Summary> {
    let mut printed = Ok(());
    let summary = suite.run(id, &mut |event| match event {
        Event::Progress(text) => note(text),
        Event::Starting { case, family } if verbose => note(format_args!("run {case} {family}")),
        Event::Finished(outcome) if verbose || matches!(outcome.status, Status::Failed(_)) => {
            if let Err(error) = printer.line(outcome) {
                printed = Err(error);
            }
        }
        _ => {}
    })?;
    printed.map(|()| summary)
}

fn report(device: &Device, summary: &Summary) -> Value {
    let family = |(family, [passed, failed, skipped]): (&str, [usize; 3])| json!({ "family": family, "passed": passed, "failed": failed, "skipped": skipped });
    let skip = |((family, reason), count): ((&str, &str), usize)| json!({ "family": family, "reason": reason, "count": count });
    let failure = |outcome: &Outcome| {
        let Outcome { case, family, pass, kernel, status: Status::Failed(message), .. } = outcome
        else {
            return None;
        };
        Some(
            json!({ "case": case, "family": family, "pass": pass, "kernel": kernel, "message": message }),
        )
    };
    json!({
        "device": device.id().to_string(),
        "name": device.info().name,
        "families": summary.counts().into_iter().map(family).collect::<Value>(),
        "failures": summary.outcomes.iter().filter_map(failure).collect::<Value>(),
        "skips": summary.skips().into_iter().map(skip).collect::<Value>(),
        "cases_not_run": summary.cases_not_run,
    })
}
