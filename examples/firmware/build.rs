//! Makes the firmware's inputs, and their attention in f64, as constants for its flash.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

const TOKENS: usize = 256;
const HEAD_DIM: usize = 64;

/// Roughly normal numbers, around a level for each column.
fn tensor(seed: u64, level: impl Fn(usize) -> f64) -> Vec<f32> {
    let mut state = seed;
    let mut uniform = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 11) as f64 / (1_u64 << 52) as f64 - 1.0
    };
    let number = |at| (level(at % HEAD_DIM) + uniform() + uniform() + uniform()) as f32;
    (0..TOKENS * HEAD_DIM).map(number).collect()
}

/// Causal attention from its definition: the output, and the log-sum-exp.
fn attention(q: &[f32], k: &[f32], v: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let (mut out, mut lse) = (Vec::new(), Vec::new());
    for (token, query) in q.chunks(HEAD_DIM).enumerate() {
        let weight = |key: &[f32]| {
            let dot: f64 = query.iter().zip(key).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
            (dot / (HEAD_DIM as f64).sqrt()).exp()
        };
        let weights: Vec<_> = k.chunks(HEAD_DIM).take(token + 1).map(weight).collect();
        let total: f64 = weights.iter().sum();
        for column in 0..HEAD_DIM {
            let terms = weights.iter().zip(v.chunks(HEAD_DIM));
            out.push(
                (terms.map(|(w, value)| w * f64::from(value[column])).sum::<f64>() / total) as f32,
            );
        }
        lse.push(total.ln() as f32);
    }
    (out, lse)
}

fn main() {
    // A model's keys have a few large columns in common.
    let k = tensor(2, |column| if column % 16 == 0 { 8.0 } else { 0.0 });
    let (q, v) = (tensor(1, |_| 0.0), tensor(3, |_| 0.0));
    let (out, lse) = attention(&q, &k, &v);

    let mut source =
        format!("const TOKENS: usize = {TOKENS};\nconst HEAD_DIM: usize = {HEAD_DIM};\n");
    for (name, values) in [("Q", q), ("K", k), ("V", v), ("EXACT_OUT", out), ("EXACT_LSE", lse)] {
        writeln!(source, "static {name}: [f32; {}] = {values:?};", values.len()).unwrap();
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    fs::write(folder.join("data.rs"), source).unwrap();
    fs::copy("memory.x", folder.join("memory.x")).unwrap();
    println!("cargo::rustc-link-search={}", folder.display());
    println!("cargo::rerun-if-changed=memory.x");
}
