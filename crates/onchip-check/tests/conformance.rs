//! The whole suite, on each device that this machine has.

use std::io::Write;

use onchip::{Device, DeviceId};
use onchip_check::{Event, Status, Suite, available};

/// Goes past the test harness's capture, so that a skip is seen even when the test passes.
fn tell(text: &str) {
    std::io::stderr().write_all(text.as_bytes()).unwrap();
}

fn conforms(id: DeviceId) {
    let mut print_failure = |event: Event<'_>| match event {
        Event::Finished(outcome) if matches!(outcome.status, Status::Failed(_)) => {
            println!("{outcome}")
        }
        _ => {}
    };
    let summary = Suite::default().run(id, &mut print_failure).unwrap();
    tell(&summary.to_string());
    assert_eq!(summary.failures().count(), 0);
    assert!(summary.outcomes.iter().any(|outcome| outcome.status == Status::Passed));
}

#[test]
fn the_cpu_conforms() {
    conforms(DeviceId::Cpu);
}

#[test]
fn cuda_conforms() {
    if available("cuda", "the conformance suite on CUDA", Device::cuda(0)) {
        conforms(DeviceId::Cuda(0));
    }
}
