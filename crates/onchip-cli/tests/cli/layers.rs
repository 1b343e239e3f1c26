//! `bench linear` and `bench norm`.

use serde_json::Value;

use crate::support::*;

/// A row's rate times its time.
fn work(row: &Value, rate: &str) -> f64 {
    (row[rate].as_f64().unwrap() * row["seconds"].as_f64().unwrap()).round()
}

fn rates_follow_from_times(device: &str) {
    let run =
        |words| Folder::empty().run(&format!("bench {words} --device {device} --json")).ok().json();
    let json = run(
        "linear --dtype bf16 --rows 3,40 --outputs 50 --inputs 200 --weights bf16,int4-g128-zp",
    );
    let shapes = json["shapes"].as_array().unwrap();
    assert_eq!(shapes.len(), 4);
    for (row, (rows, row_bytes)) in
        shapes.iter().zip([(3.0, 400.0), (3.0, 105.0), (40.0, 400.0), (40.0, 105.0)])
    {
        assert_eq!(work(row, "flops_per_s"), 2.0 * rows * 50.0 * 200.0);
        assert_eq!(work(row, "bytes_per_s"), 50.0 * row_bytes + 2.0 * rows * 250.0);
    }
    let json = run("norm --dtype bf16 --rows 30 --width 576");
    let matrices = json["operations"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| work(row, "bytes_per_s") / 34_560.0);
    assert_eq!(matrices.collect::<Vec<_>>(), [2.0, 4.0, 2.0, 4.0, 2.0, 2.0, 3.0, 3.0, 3.0]);
}

#[test]
fn layer_rates_follow_from_times_on_the_cpu() {
    rates_follow_from_times("cpu");
}

#[test]
fn layer_rates_follow_from_times_on_cuda() {
    if has_cuda("bench linear and bench norm on CUDA") {
        rates_follow_from_times("cuda");
    }
}

#[test]
fn layer_benchmarks_refuse_what_makes_no_sense() {
    let run = |words| Folder::empty().run(&format!("bench {words} --device cpu"));
    run("linear --weights int3").refused(&["int3", "int4", "bf16"]);
    run("linear --tiles lanes=3").refused(&["lanes", "columns"]);
    run("linear --tiles rows").refused(&["rows=64"]);
    run("linear --rows 18446744073709551615").refused(&["too large", "--rows"]);
    run("linear --outputs 8 --inputs 8 --int8-activations")
        .refused(&["int8_activations", "quantised"]);
    run("norm --op gelu").refused(&["gelu", "softmax"]);
    run("norm --width 18446744073709551615").refused(&["too large", "--width"]);
    run("norm --dtype i32").refused(&["i32"]);
}
