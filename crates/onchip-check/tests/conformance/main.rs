//! The whole suite, on each device that this machine has.

mod cpu_schedules;

use std::io::Write;

use onchip::{Device, DeviceId};
use onchip_check::{Event, Status, Suite, available};

/// Goes past the test harness's capture, so that a skip is seen even when the test passes.
fn tell(text: &str) {
    std::io::stderr().write_all(text.as_bytes()).unwrap();
}

fn conforms(id: DeviceId, suite: &Suite) {
    let mut print_failure = |event: Event<'_>| match event {
        Event::Finished(outcome) if matches!(outcome.status, Status::Failed(_)) => {
            println!("{outcome}")
        }
        _ => {}
    };
    let summary = suite.run(id, &mut print_failure).unwrap();
    tell(&summary.to_string());
    assert_eq!(summary.failures().count(), 0);
    assert!(summary.outcomes.iter().any(|outcome| outcome.status == Status::Passed));
}

#[test]
fn the_cpu_conforms() {
    conforms(DeviceId::Cpu, &Suite::default());
}

/// It compiles nothing, so it can take many more than a GPU.
#[test]
fn the_cpu_passes_more_random_cases() {
    let mut suite = Suite::default();
    (suite.filters, suite.seeds) = (vec!["random/".into()], Some(8..208));
    conforms(DeviceId::Cpu, &suite);
}

#[test]
fn cuda_conforms() {
    if available("cuda", "the conformance suite on CUDA", Device::cuda(0)) {
        conforms(DeviceId::Cuda(0), &Suite::default());
    }
}

#[test]
fn wgpu_conforms() {
    if available("wgpu", "the conformance suite on wgpu", Device::wgpu(0)) {
        conforms(DeviceId::Wgpu(0), &Suite::default());
    }
}
