use onchip::DType::{BF16, F16, F32};
use serde_json::json;

use crate::support::*;

fn example_is_within_tolerance(device: &str) {
    let folder = Folder::empty();
    let run = |flags| {
        let words = format!("attention --causal --check --device {device} {flags}");
        Run::of(folder.command(&words).arg(example())).ok()
    };
    let text = run("").stdout;
    for word in [device, "kernel", "time", "against f64", "within tolerance"] {
        assert!(text.contains(word), "{word} in {text}");
    }
    let json = run("--json").json();
    let out = &json["tensors"]["out"];
    assert_eq!((&json["within_tolerance"], &out["dtype"]), (&json!(true), &json!("bf16")));
    let [error, plain] = ["error", "plain_error"].map(|key| out[key].as_f64().unwrap());
    assert!(0.0 < error && error <= 2.0 * plain, "{json}");
    assert!(json["forward"]["seconds"].as_f64().unwrap() > 0.0);
    assert_eq!(folder.file_count(), 0);
}

#[test]
fn the_example_is_within_tolerance_on_the_cpu() {
    example_is_within_tolerance("cpu");
}

#[test]
fn the_example_is_within_tolerance_on_cuda() {
    if has_cuda("the example on CUDA") {
        example_is_within_tolerance("cuda");
    }
}

/// Two queries of 0, and five keys whose values are their indices.
fn probe(more: &[Entry]) -> Folder {
    let q = floats("q", F32, &[1, 2, 1, 1], &[0.0; 2]);
    let [k, v] =
        ["k", "v"].map(|name| floats(name, F32, &[1, 5, 1, 1], &[0.0, 1.0, 2.0, 3.0, 4.0]));
    Folder::with(&[&[q, k, v], more].concat())
}

#[track_caller]
fn assert_gives(folder: &Folder, flags: &str, name: &str, expected: &[f32]) {
    folder.attention(flags).ok();
    let (_, got) = folder.result(name);
    let near = got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-5);
    assert!(near && got.len() == expected.len(), "{flags}: {name} is {got:?}, not {expected:?}");
}

#[test]
fn mask_flags_choose_the_keys() {
    let folder = probe(&[]);
    assert_gives(&folder, "", "out", &[2.0, 2.0]);
    assert_gives(&folder, "--causal", "out", &[1.5, 2.0]);
    assert_gives(&folder, "--causal --align top-left", "out", &[0.0, 0.5]);
    assert_gives(&folder, "--window 1,0", "out", &[2.5, 3.5]);
    assert_gives(&folder, "--window -1,1 --align top-left", "out", &[0.5, 1.0]);
    assert_gives(&folder, "--window=1,-1", "out", &[3.0, 3.5]);
    assert_gives(&folder, "--causal", "lse", &[4_f32.ln(), 5_f32.ln()]);
}

#[test]
fn scale_and_softcap_shape_the_score() {
    let folder =
        Folder::with(&["q", "k", "v"].map(|name| floats(name, F32, &[1, 1, 1, 4], &[1.0; 4])));
    assert_gives(&folder, "", "lse", &[2.0]);
    assert_gives(&folder, "--scale -0.25", "lse", &[-1.0]);
    assert_gives(&folder, "--scale 1 --softcap 2", "lse", &[2.0 * 2_f32.tanh()]);
}

#[test]
fn optional_tensors_are_read_in_the_types_that_people_save() {
    let masks = [
        raw("mask", "BOOL", &[5], vec![0, 1, 0, 0, 1]),
        raw("mask", "U8", &[1, 5], vec![0, 1, 0, 0, 255]),
        i64s("mask", &[0, 1, 0, 0, 1]),
        floats("bias", F16, &[5], &[-f32::INFINITY, 2.0, -f32::INFINITY, -f32::INFINITY, 2.0]),
    ];
    for mask in masks {
        assert_gives(&probe(&[mask]), "", "out", &[2.5, 2.5]);
    }
    assert_gives(&probe(&[floats("alibi_slopes", BF16, &[1], &[64.0])]), "", "out", &[3.0, 4.0]);
    let folder = probe(&[raw("sinks", "F64", &[1], 5_f64.ln().to_le_bytes().into())]);
    assert_gives(&folder, "", "out", &[1.0, 1.0]);
    assert!(folder.attention("").stderr.contains("warning: sinks is f64"));
}

#[test]
fn d_out_brings_every_gradient() {
    let more = [
        random("d_out", F32, &[2, 9, 4, 8]),
        random("d_lse", F32, &[2, 4, 9]),
        random("bias", F32, &[4, 1, 12]),
        random("sinks", F32, &[4]),
    ];
    let folder = Folder::with(&[&qkv(F32, &[2])[..], &more].concat());
    let json =
        folder.attention("--causal --dropout 0.2 --deterministic --check --json").ok().json();
    assert!(json["backward"]["kernel"].is_string());
    let shapes: [(_, &[usize]); 7] = [
        ("out", &[2, 9, 4, 8]),
        ("lse", &[2, 4, 9]),
        ("d_q", &[2, 9, 4, 16]),
        ("d_k", &[2, 12, 2, 16]),
        ("d_v", &[2, 12, 2, 8]),
        ("d_bias", &[4, 1, 12]),
        ("d_sinks", &[4]),
    ];
    for (name, shape) in shapes {
        assert_eq!(folder.result(name).0, shape);
        assert_eq!(json["tensors"][name]["within_tolerance"], true, "{name}");
    }
    let d_out = floats("d_out", F32, &[1, 2, 1, 1], &[1.0, 4.0]);
    assert_gives(&probe(&[d_out]), "", "d_v", &[1.0; 5]);
}

#[test]
fn packed_batches_take_i64_offsets() {
    let offsets = [i64s("cu_seqlens_q", &[0, 0, 4, 9]), i64s("cu_seqlens_k", &[0, 2, 12, 12])];
    let folder = Folder::with(&[&qkv(F16, &[])[..], &offsets].concat());
    folder.attention("--check").ok();
    let (shape, lse) = folder.result("lse");
    assert_eq!(shape, [4, 9]);
    assert!(lse[3].is_finite() && lse[4] == f32::NEG_INFINITY);
}

#[test]
fn the_seed_fixes_the_dropout_on_any_number_of_threads() {
    let folder = Folder::with(&qkv(BF16, &[1]));
    let bits = |flags| (folder.attention(flags).ok(), folder.output()).1;
    let first = bits("--dropout 0.5 --seed 18446744073709551615");
    assert_eq!(first, bits("--dropout 0.5 --seed 18446744073709551615 --threads 1"));
    assert_ne!(first, bits("--dropout 0.5 --seed 2"));
}

#[test]
fn a_family_can_be_forced() {
    let run =
        Folder::with(&qkv(F32, &[1])).attention("--device cpu --family portable --check --json");
    assert_eq!(run.ok().json()["forward"]["family"], "portable");
}

#[test]
fn an_empty_batch_gives_empty_results() {
    let folder = Folder::with(&qkv(F32, &[0]));
    folder.attention("--check").ok();
    assert_eq!(folder.result("out"), (vec![0, 9, 4, 8], vec![]));
}

#[test]
fn a_result_out_of_tolerance_exits_with_1() {
    // The products pass f32's range, though not f64's.
    let [q, k] = ["q", "k"].map(|name| floats(name, F32, &[1, 1, 1, 1], &[1e30]));
    let run = Folder::with(&[q, k, floats("v", F32, &[1, 1, 1, 1], &[1.0])]).attention("--check");
    assert!(run.code == Some(1) && run.stdout.contains("OUT OF TOLERANCE"), "{run:?}");
}

#[test]
fn unknown_tensors_are_warned_about_on_standard_error() {
    let run = probe(&[random("attn_mask", F32, &[5])]).attention("--json").ok();
    assert!(run.stderr.contains("warning: ignoring \"attn_mask\""), "{run:?}");
    assert_eq!(run.json()["output"], "out.safetensors");
}

#[cfg(unix)]
#[test]
fn an_output_keeps_its_link_and_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = probe(&[]);
    std::fs::write(folder.path("real"), "old").unwrap();
    std::fs::set_permissions(folder.path("real"), PermissionsExt::from_mode(0o640)).unwrap();
    symlink("real", folder.path("out.safetensors")).unwrap();
    assert_gives(&folder, "", "out", &[2.0, 2.0]);
    assert!(folder.path("out.safetensors").is_symlink());
    assert_eq!(folder.path("real").metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(folder.file_count(), 3);
}
