//! `attention` over caches, and `bench decode`.

use onchip::DType::{BF16, F16, F32};
use onchip::KvFormat;
use serde_json::Value;

use crate::support::*;

const NAN: f32 = f32::NAN;

fn table(shape: &[usize], pages: &[i32]) -> Entry {
    raw("page_table", "I32", shape, pages.iter().flat_map(|page| page.to_le_bytes()).collect())
}

/// Pages of two, in which the sequences have the values 1, 2, 6 and 8, and two queries of 0.
fn paged(pages: &[i32], lengths: &[i64]) -> Vec<Entry> {
    let slots = [6.0, NAN, NAN, NAN, 8.0, NAN, 1.0, 2.0];
    let [k, v] = ["k", "v"].map(|name| floats(name, F32, &[4, 2, 1, 1], &slots));
    let q = floats("q", F32, &[2, 1, 1, 1], &[0.0; 2]);
    vec![q, k, v, table(&[2, 2], pages), i64s("kv_lengths", lengths)]
}

#[track_caller]
fn assert_near(folder: &Folder, name: &str, expected: &[f32], share: f32) {
    let (_, got) = folder.result(name);
    let near = got.iter().zip(expected).all(|(got, x)| (got - x).abs() <= share * x.abs());
    assert!(near && got.len() == expected.len(), "{name} is {got:?}, not {expected:?}");
}

fn number(json: &Value, path: &str) -> f64 {
    json.pointer(path).unwrap().as_f64().unwrap()
}

#[test]
fn pages_are_followed_in_every_format_and_spare_slots_ignored() {
    let folder = Folder::with(&paged(&[3, 0, 2, -7], &[3, 1]));
    folder.attention("--check").ok();
    assert_near(&folder, "out", &[3.0, 8.0], 1e-6);
    for format in KvFormat::ALL {
        folder.attention(&format!("--check --batch-invariant --kv-format {format}")).ok();
        assert_near(&folder, "out", &[3.0, 8.0], 0.02);
    }
}

#[test]
fn packed_queries_read_a_dense_cache_of_another_type() {
    let q = floats("q", F32, &[3, 1, 1], &[0.0; 3]);
    let [k, v] =
        ["k", "v"].map(|name| floats(name, F16, &[2, 3, 1, 1], &[1.0, 3.0, NAN, 2.0, 4.0, 9.0]));
    let folder =
        Folder::with(&[q, k, v, i64s("cu_seqlens_q", &[0, 1, 3]), i64s("kv_lengths", &[2, 3])]);
    folder.attention("--causal --check").ok();
    assert_near(&folder, "out", &[2.0, 3.0, 5.0], 1e-6);
}

#[test]
fn packed_keys_can_be_quantised() {
    let offsets = [i64s("cu_seqlens_q", &[0, 4, 9]), i64s("cu_seqlens_k", &[0, 2, 12])];
    let folder = Folder::with(&[&qkv(F16, &[])[..], &offsets].concat());
    let json = folder.attention("--kv-format int16 --check --json").ok().json();
    assert!(number(&json, "/cache/relative_error") < 1e-3, "{json}");
    Folder::with(&qkv(F32, &[0])).attention("--kv-format int4 --check").ok();
}

#[test]
fn fp8_tensors_take_their_scales() {
    // 0x38 is 1 and 0x40 is 2.
    let [q, k, v] =
        ["q", "k", "v"].map(|name| raw(name, "F8_E4M3", &[1, 1, 1, 2], vec![0x38, 0x40]));
    let scales = [floats("k_scale", F32, &[], &[0.5]), floats("v_scale", BF16, &[1], &[3.0])];
    let wide = floats("q", F32, &[1, 1, 1, 2], &[1.0, 2.0]);
    let folder = Folder::with(&[&[wide, k.clone(), v.clone()][..], &scales].concat());
    folder.attention("--scale 1 --check").ok();
    assert_near(&folder, "out", &[3.0, 6.0], 1e-6);
    assert_near(&folder, "lse", &[2.5], 1e-6);
    folder.attention("--kv-format int8").refused(&["FP8 already"]);

    let folder =
        Folder::with(&[&[q, k, v, floats("q_scale", F32, &[1, 1], &[4.0])][..], &scales].concat());
    for (flags, dtype) in [("", "bf16"), ("--out-dtype f16", "f16")] {
        let json = folder.attention(&format!("--scale 1 --check --json {flags}")).ok().json();
        assert_eq!(json["tensors"]["out"]["dtype"], dtype);
        assert_near(&folder, "lse", &[10.0], 1e-6);
    }
    folder.attention("--out-dtype i32").refused(&["f16 or bf16"]);
}

#[test]
fn rope_flags_turn_the_queries() {
    // The query is at position 1, and its score tells where its first element went.
    let q = floats("q", F32, &[1, 1, 1, 4], &[1.0, 0.0, 0.0, 0.0]);
    let [k, v] =
        ["k", "v"].map(|name| floats(name, F32, &[1, 2, 1, 4], &[0.0, 1.0, 2.0, 0.0].repeat(2)));
    let folder = Folder::with(&[q, k, v]);
    for (flags, sines) in [("", 2.0), ("--rope-interleaved", 1.0), ("--rope-dim 2", 1.0)] {
        folder.attention(&format!("--rope-base 10000 --scale 1 --window 0,0 --check {flags}")).ok();
        assert_near(&folder, "lse", &[sines * 1_f32.sin()], 1e-6);
    }
    folder.attention("--rope-base 10000 --rope-dim 3").refused(&["--rope-dim 3", "even"]);
    folder.attention("--rope-base 10000 --rope-dim 6").refused(&["only 4"]);
    folder.attention("--rope-base -1").refused(&["--rope-base -1"]);
    folder.attention("--rope-interleaved").refused(&["--rope-base"]);
}

fn real_activations_keep_their_accuracy(device: &str) {
    // Each of the 150 tokens has 3 keys and 3 values of 64 elements.
    let formats = [("bf16", 128, 0.0..0.005), ("int8", 68, 0.001..0.02), ("int4", 40, 0.02..0.3)];
    for (format, bytes, errors) in formats {
        let words =
            format!("attention --causal --check --json --device {device} --kv-format {format}");
        let json = Run::of(Folder::empty().command(&words).arg(example())).ok().json();
        assert_eq!(
            [&json["cache"]["bytes"], &json["cache"]["input_bytes"]],
            [900 * bytes, 900 * 128]
        );
        assert!(errors.contains(&number(&json, "/cache/relative_error")), "{json}");
    }
}

#[test]
fn real_activations_keep_their_accuracy_on_the_cpu() {
    real_activations_keep_their_accuracy("cpu");
}

#[test]
fn real_activations_keep_their_accuracy_on_cuda() {
    if has_cuda("quantised caches on CUDA") {
        real_activations_keep_their_accuracy("cuda");
    }
}

#[test]
fn caches_that_are_wrong_are_refused() {
    let sound = paged(&[3, 0, 2, 0], &[3, 1]);
    let with = |more: Entry| [&sound[..], &[more]].concat();
    let d_out = with(floats("d_out", F32, &[2, 1, 1, 1], &[1.0; 2]));
    let faults = [
        (paged(&[3, 4, 2, 0], &[3, 1]), "page_table[0, 1] is 4"),
        (paged(&[3, 0, 2, 0], &[5, 1]), "kv_lengths[0] is 5"),
        (paged(&[3, 0, 2, 0], &[3, -1]), "kv_lengths[1] is -1"),
        (paged(&[3, 0, 2, 0], &[3]), "kv_lengths has shape"),
        (sound[..4].to_vec(), "no kv_lengths"),
        (with(random("k_scale", F32, &[5])), "k_scale has shape"),
        (d_out, "cache"),
    ];
    for (entries, words) in faults {
        let folder = Folder::with(&entries);
        for flags in ["--check", "--check --kv-format int8"] {
            folder.attention(flags).refused(&["in.safetensors", words]);
        }
        assert_eq!(folder.file_count(), 1);
    }
    Folder::with(&sound).attention("--kv-format int3").refused(&["--kv-format", "int4"]);
    Folder::with(&sound).attention("--dropout 0.5").refused(&["dropout"]);
}

fn decode_rates_follow_from_times(device: &str) {
    let sizes = "--batch 3 --keys 700 --queries 2 --heads 8 --kv-heads 4 --head-dim 100";
    for (flags, bytes_per_head) in [("--kv-format int8 --page-size 4", 136.0), ("--dense", 200.0)] {
        let words = format!("bench decode --device {device} --dtype f16 {sizes} {flags} --json");
        let json = Folder::empty().run(&words).ok().json();
        let figure = |key| number(&json, &format!("/shapes/0/{key}"));
        assert_eq!(figure("cache_bytes"), 2.0 * 3.0 * 700.0 * 4.0 * bytes_per_head);
        let bytes = figure("cache_bytes") + 2.0 * 3.0 * 2.0 * 8.0 * 200.0;
        assert!((figure("bytes_per_s") * figure("seconds") / bytes - 1.0).abs() < 1e-9, "{json}");
        assert!(device != "cpu" || figure("working_set_bytes") >= 2_f64.powi(28), "{json}");
    }
}

#[test]
fn decode_rates_follow_from_times_on_the_cpu() {
    decode_rates_follow_from_times("cpu");
}

#[test]
fn decode_rates_follow_from_times_on_cuda() {
    if has_cuda("bench decode on CUDA") {
        decode_rates_follow_from_times("cuda");
    }
}

#[test]
fn bench_decode_refuses_shapes_that_make_no_sense() {
    let run = |flags| Folder::empty().run(&format!("bench decode {flags}"));
    run("--page-size 12").refused(&["--page-size", "power of two"]);
    run("--page-size 8 --dense").refused(&["--dense"]);
    run("--grid --keys 5").refused(&["--grid"]);
    run("--keys 3 --queries 4").refused(&["--queries 4", "--keys"]);
    run("--heads 6 --kv-heads 4").refused(&["--heads 6", "--kv-heads 4"]);
    run("--kv-format int8,int3").refused(&["int3"]);
    run("--keys 8 --head-dim 5000").refused(&["5000"]);
    run("--batch 18446744073709551615").refused(&["too large", "--batch"]);
}
