//! The whole suite, on each device that this machine has.

mod cpu_schedules;

use std::collections::BTreeSet;
use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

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

/// Over few keys, no averaging hides the rounding of a long dot product.
#[test]
fn the_cpu_passes_every_head_size_over_a_few_keys() {
    let mut suite = Suite::default();
    (suite.filters, suite.max_work) = (vec!["head-size/".into()], Some(2_000_000));
    conforms(DeviceId::Cpu, &suite);
}

#[test]
fn cuda_conforms() {
    if available("cuda", "the conformance suite on CUDA", Device::cuda(0)) {
        conforms(DeviceId::Cuda(0), &Suite::default());
    }
}

/// A software adapter is slow, so `ONCHIP_CHECK_DEADLINE`, in seconds since 1970, can say when to stop.
fn wgpu_conforms_in(tier: &str) {
    let (what, opened) = (format!("the conformance suite in wgpu's {tier} tier"), Device::wgpu(0));
    if !available("wgpu", &what, opened.clone()) {
        return;
    }
    if !opened.unwrap().info().families.contains(&tier) {
        return tell(&format!("skipped: {what}: the adapter lacks it\n"));
    }
    let mut suite = Suite::default();
    suite.family = Some(tier.into());
    suite.time_limit = std::env::var("ONCHIP_CHECK_DEADLINE").ok().map(|seconds| {
        let deadline = Duration::from_secs(seconds.parse().expect("ONCHIP_CHECK_DEADLINE"));
        deadline.saturating_sub(UNIX_EPOCH.elapsed().unwrap())
    });
    conforms(DeviceId::Wgpu(0), &suite);
}

#[test]
fn wgpu_conforms_in_the_tuned_tier() {
    wgpu_conforms_in("tuned");
}

#[test]
fn wgpu_conforms_in_the_baseline_tier() {
    wgpu_conforms_in("baseline");
}

#[test]
fn a_time_limit_starts_with_the_quick_cases_and_counts_the_rest() {
    let mut suite = Suite::default();
    (suite.filters, suite.time_limit) = (vec!["lengths/f32".into()], Some(Duration::ZERO));
    let summary = suite.run(DeviceId::Cpu, &mut |_| {}).unwrap();
    let ran = summary.outcomes.iter().map(|outcome| outcome.case.as_str());
    assert_eq!(BTreeSet::from_iter(ran), ["lengths/f32-d64-causal-q193k385"].into());
    assert_eq!((summary.cases_out_of_time, summary.cases_not_run), (25, 0));
    assert!(summary.to_string().contains("skipped: 25 cases in portable"));
}
