//! Runs the cases on the CPU, shortened. It needs far less built than `onchip check`, which suits a board or
//! an emulator.
//!
//! `cargo run -p onchip-check --example small_cases -- MAX_WORK|all [FILTER...]`, with the work in millions.

use std::process::ExitCode;

use onchip::Device;
use onchip_check::{Event, Status, Suite};

fn main() -> onchip::Result<ExitCode> {
    let mut arguments = std::env::args().skip(1);
    let limit = |text: String| if text == "all" { Some(usize::MAX) } else { text.parse().ok() };
    let Some(millions) = arguments.next().and_then(limit) else {
        eprintln!("usage: small_cases MAX_WORK|all [FILTER...], with the work in millions");
        return Ok(ExitCode::from(2));
    };
    let (device, mut suite) = (Device::cpu()?, Suite::default());
    suite.family = Some(device.info().families[0].into());
    suite.filters = arguments.collect();
    let all = suite.case_names().len();
    suite.max_work = Some(millions.saturating_mul(1_000_000));
    println!("{} of {all} cases on {}", suite.case_names().len(), device.info().architecture);

    let summary = suite.run(device.id(), &mut |event| match event {
        Event::Finished(outcome) if matches!(outcome.status, Status::Failed(_)) => {
            println!("{outcome}")
        }
        _ => {}
    })?;
    print!("{summary}");
    let passed = !summary.outcomes.is_empty() && summary.failures().next().is_none();
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
