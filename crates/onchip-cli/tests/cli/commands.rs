//! `devices`, `check` and `bench`.

use onchip::Device;
use serde_json::{Value, json};

use crate::support::*;

fn run(words: &str) -> Run {
    Folder::empty().run(words)
}

fn cpu_families() -> Vec<&'static str> {
    Device::cpu().unwrap().info().families.clone()
}

#[test]
fn devices_tells_what_each_gets_or_why_it_cannot_be_used() {
    let json = run("devices --json").ok().json();
    let [cpu, cuda] = [0, 1].map(|index| &json["devices"][index]);
    assert_eq!((&cpu["device"], &cpu["families"]), (&json!("cpu"), &json!(cpu_families())));
    assert!(cpu["kernels"].as_array().unwrap().iter().all(|entry| entry["kernel"].is_string()));
    let reason = Device::cuda(0).err().map(|error| error.to_string());
    assert_eq!((&cuda["device"], cuda["reason"].as_str()), (&json!("cuda:0"), reason.as_deref()));
    assert_eq!(json["auto"], if reason.is_some() { "cpu" } else { "cuda:0" });
    assert!(run("devices").ok().stdout.contains(&cpu_families().join(", ")));
}

#[test]
fn check_runs_the_chosen_cases_in_every_family() {
    let cases = run("check --list --filter causal-corner --filter merge/f32-two").ok().stdout;
    assert_eq!(cases.lines().count(), 5);
    let json =
        run("check --device cpu --filter causal-corner --filter merge/f32-two --json").ok().json();
    let counts = |family| json!({ "family": family, "passed": 9, "failed": 0, "skipped": 0 });
    assert_eq!(
        json["devices"][0]["families"],
        cpu_families().into_iter().map(counts).collect::<Value>()
    );
    assert_eq!(json["passed"], true);
}

#[test]
fn check_can_name_each_case_before_it_runs() {
    let words =
        "check --device cpu --family portable --filter f32-causal-corner-topleft --forward-only -v";
    let Run { stdout, stderr, .. } = run(words).ok();
    assert_eq!(stderr, "run hard/f32-causal-corner-topleft portable\n");
    assert!(stdout.contains("ok hard/f32-causal-corner-topleft portable forward"), "{stdout}");
    assert!(stdout.contains("portable: 1 passed, 0 failed, 0 skipped"), "{stdout}");
}

#[test]
fn check_prints_a_missing_device_as_a_skip_unless_it_is_required() {
    let words = "check --filter merge/f32-two";
    let missing = Device::cuda(0).is_err();
    assert_eq!(run(words).ok().stdout.contains("skipped: cuda:0: "), missing);
    let required = Run::of(Folder::empty().command(words).env("ONCHIP_REQUIRE", "cpu, cuda,nvrtc"));
    assert_eq!(required.code, Some(missing.into()));
    assert_eq!(required.stdout.contains("FAIL cuda"), missing);
    assert!(!required.stdout.contains("FAIL nvrtc"));
}

#[test]
fn check_refuses_to_run_nothing() {
    run("check --filter no-such-case").refused(&["--filter", "--list"]);
    run("check --family abacus").refused(&["--family abacus"]);
    run("check --device cuda:9999").refused(&["cuda:9999"]);
    run("check --repeat 0").refused(&["--repeat"]);
}

#[test]
fn bench_reports_rates_that_follow_from_its_times() {
    for (flags, products) in [("", 2.0), ("--backward --dtype bf16", 5.0)] {
        let sizes = "--batch 2 --queries 100 --heads 4 --kv-heads 2 --head-dim 32 --causal";
        let json = run(&format!("bench attention --device cpu {sizes} {flags} --json")).ok().json();
        let number = |path| json.pointer(path).unwrap().as_f64().unwrap();
        let flops = number("/shapes/0/flops_per_s") * number("/shapes/0/seconds");
        assert!(
            (flops / (products * 2.0 * 4.0 * 100.0 * 100.0 * 32.0) - 1.0).abs() < 1e-9,
            "{json}"
        );
        for path in ["/ceilings/flops_per_s", "/ceilings/bytes_per_s", "/host_seconds_per_call"] {
            assert!(number(path) > 0.0, "{path}");
        }
    }
}

#[test]
fn bench_refuses_shapes_that_make_no_sense() {
    run("bench attention --queries 0").refused(&["--queries"]);
    run("bench attention --heads 6 --kv-heads 4").refused(&["--heads 6", "--kv-heads 4"]);
    run("bench attention --grid cpu --batch 2").refused(&["--grid"]);
    run("bench attention --dtype i32").refused(&["--dtype i32"]);
    run("bench attention --queries 1 --head-dim 5000").refused(&["5000"]);
    run("bench attention --queries 18446744073709551615").refused(&["too large"]);
}

fn pass_on_wgpu(what: &str, cases: &[&str], (variable, value): (&str, &str)) {
    if onchip_check::available("wgpu", what, onchip::Device::wgpu(0)) {
        let words = format!("check --device wgpu --filter {}", cases.join(" --filter "));
        Run::of(Folder::empty().command(&words).env(variable, value)).ok();
    }
}

#[test]
fn ordinary_cases_pass_when_wgpu_must_cut_their_tensors() {
    let cases = [
        "strides/bf16-options-permuted",
        "lengths/bf16-d64-causal-q1100",
        "serving/pages/int8-8",
        "serving/chunks/bf16-17",
        "serving/append/int8-",
        "layer/matmul/f16-several-tiles",
    ];
    pass_on_wgpu("cutting tensors on wgpu", &cases, ("ONCHIP_WGPU_BINDING_BYTES", "262144"));
}

/// The variable gives lavapipe subgroups of 4. Other drivers ignore it.
#[test]
fn an_adapter_with_narrow_subgroups_opens_and_passes() {
    let cases =
        ["lengths/f32-d64-q1k1", "layer/norm/rms-f16-in-place-34x576", "layer/matmul/f16-nn-odd"];
    pass_on_wgpu("narrow subgroups on wgpu", &cases, ("LP_NATIVE_VECTOR_WIDTH", "128"));
}
