//! RoPE's frequencies are those of transformers, and the kernels turn by them.

mod common;

use common::{assert_close, devices, fails};
use onchip::ErrorKind::{InvalidInput, Unsupported, WrongType};
use onchip::{
    Attention, Buffer, DType, Device, Kv, KvAppend, Result, Rope, RopeScaling, RopeValue, View,
    Yarn,
};

/// Reads `key=value` words whose values are JSON.
fn configured(head_dim: usize, entries: &str) -> Result<Rope> {
    let entries = entries.split_whitespace().map(|entry| {
        let (key, value) = entry.split_once('=').unwrap();
        let value = match value {
            "null" => RopeValue::Null,
            "true" | "false" => RopeValue::Bool(value == "true"),
            _ if value.starts_with('[') => RopeValue::Other,
            _ => value.parse().map_or(RopeValue::Text(value.trim_matches('"')), RopeValue::Number),
        };
        (key, value)
    });
    Rope::from_config(head_dim, 1e4, entries)
}

const YARN: &str = "type=yarn factor=64 original_max_position_embeddings=4096";
const LLAMA3: &str = "rope_type=llama3 factor=8 low_freq_factor=1 high_freq_factor=4 \
                      original_max_position_embeddings=8192";

#[test]
fn frequencies_and_gains_are_those_of_transformers() {
    let cases: Vec<_> =
        include_str!("data/rope.txt").lines().filter(|line| !line.starts_with('#')).collect();
    assert!(cases.len() >= 25);
    for case in cases {
        let fields: Vec<_> = case.split(" | ").collect();
        let [head_dim, entries, gain, frequencies] = fields[..] else { panic!("{case}") };
        let rope = configured(head_dim.parse().unwrap(), entries).unwrap();
        assert_eq!(rope.gain(), gain.parse::<f32>().unwrap(), "{entries}");
        let expected: Vec<f64> = frequencies.split(' ').map(|word| word.parse().unwrap()).collect();
        assert_eq!(rope.rotary_dim(), 2 * expected.len(), "{entries}");
        for (found, expected) in rope.frequencies().iter().zip(expected) {
            // transformers works in f32.
            assert!((found / expected - 1.0).abs() < 3e-6, "{entries}: {found} is not {expected}");
        }
    }
}

#[test]
fn constructors_agree_with_configs() {
    let same = |entries: &str, scaling| {
        assert_eq!(configured(64, entries).unwrap(), Rope::scaled(64, 1e4, scaling).unwrap());
    };
    same("", RopeScaling::None);
    same("rope_type=default factor=1 unheard_of=null", RopeScaling::None);
    same("type=dynamic rope_type=linear factor=9 factor=2", RopeScaling::Linear { factor: 2.0 });
    same(
        LLAMA3,
        RopeScaling::Llama3 {
            factor: 8.0,
            low_freq_factor: 1.0,
            high_freq_factor: 4.0,
            original_max_position_embeddings: 8192,
        },
    );
    let yarn = Yarn::new(64.0, 4096);
    same(&format!("{YARN} finetuned=true"), RopeScaling::Yarn(yarn.mscale(0.7, 0.0)));
    same(
        &format!("{YARN} beta_fast=9 beta_slow=2 truncate=false mscale=2 mscale_all_dim=3"),
        RopeScaling::Yarn(yarn.beta_fast(9.0).beta_slow(2.0).truncate(false).mscale(2.0, 3.0)),
    );
    assert_eq!(Rope::new(4, 1e4).unwrap().frequencies(), [1.0, 0.01]);
    assert!(Rope::new(4, 1e4).unwrap().interleaved(true).is_interleaved());
}

#[test]
fn a_stated_attention_factor_of_one_is_kept() {
    assert_close(&[configured(64, YARN).unwrap().gain()], &[1.4159], 1e-4);
    assert_eq!(configured(64, &format!("{YARN} attention_factor=1")).unwrap().gain(), 1.0);
}

#[test]
fn bad_settings_are_refused_by_name() {
    for rotary_dim in [0, 7, 514, usize::MAX - 1] {
        fails(Rope::new(rotary_dim, 1e4), InvalidInput, "rotary size");
    }
    for base in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        fails(Rope::new(8, base), InvalidInput, "base");
    }
    fails(Rope::from_frequencies(&[], 1.0), InvalidInput, "0 pairs");
    fails(Rope::from_frequencies(&[f64::NAN], 1.0), InvalidInput, "not finite");
    for (sound, change, kind, words) in [
        ("", "rope_type=dynamic factor=2", Unsupported, "\"dynamic\""),
        ("", "type=longrope long_factor=[1]", Unsupported, "\"longrope\""),
        ("", "mrope_section=[16,24,24]", Unsupported, "\"mrope_section\""),
        ("", "factor=2", Unsupported, "\"factor\""),
        ("", "rope_type=3", WrongType, "rope_type is 3"),
        ("", "rope_theta=0", InvalidInput, "rope_theta is 0"),
        ("", "partial_rotary_factor=1.5", InvalidInput, "partial_rotary_factor"),
        ("", "partial_rotary_factor=0.01", InvalidInput, "rotary size is 0"),
        ("", "type=linear", InvalidInput, "needs factor"),
        ("", "type=linear factor=\"2\"", WrongType, "factor is the string \"2\""),
        ("", "type=linear factor=NaN", InvalidInput, "factor is NaN"),
        ("", "type=linear factor=2 attention_factor=2", Unsupported, "\"attention_factor\""),
        (LLAMA3, "low_freq_factor=null", InvalidInput, "needs low_freq_factor"),
        (LLAMA3, "high_freq_factor=0.5", InvalidInput, "high_freq_factor is 0.5"),
        (LLAMA3, "original_max_position_embeddings=null", InvalidInput, "needs original_max"),
        (YARN, "original_max_position_embeddings=1.5", InvalidInput, "whole number"),
        (YARN, "factor=null", InvalidInput, "needs factor"),
        (YARN, "factor=-2", InvalidInput, "factor is -2"),
        (YARN, "attention_factor=-1", InvalidInput, "attention_factor is -1"),
        (YARN, "mscale=1 mscale_all_dim=-1", InvalidInput, "mscale_all_dim is -1"),
        (YARN, "beta_slow=33", InvalidInput, "beta_fast is 32"),
        (YARN, "truncate=0", WrongType, "truncate is 0"),
        (YARN, "rope_theta=1", InvalidInput, "above 1"),
        (YARN, "extrapolation_factor=0.5", Unsupported, "\"extrapolation_factor\""),
    ] {
        fails(configured(64, &format!("{sound} {change}")), kind, words);
    }
}

/// What `[1, 0, 0, 0]` becomes at a position as a key, and as a query.
fn turned(device: &Device, dtype: DType, rope: &Rope, position: usize) -> [Vec<f32>; 2] {
    let tensor =
        |data: &[f32], shape: &[usize]| Buffer::from_f32(device, data, dtype, shape).unwrap();
    let x = tensor(&[1.0, 0.0, 0.0, 0.0], &[1, 1, 1, 4]);
    // Every position is in the one page.
    let (length, table) = ([position as i32 + 1], vec![0; position / 256 + 1]);
    let length = View::new(&length, &[1]).unwrap();
    let table = View::new(&table, &[1, table.len()]).unwrap();
    let [mut k, mut v] = [(); 2].map(|()| Buffer::zeros(device, dtype, &[1, 256, 1, 4]).unwrap());
    let append = KvAppend::new(x.view(), x.view()).page_table(table).kv_lengths(length).rope(rope);
    append.run_into(device, Kv::floats(k.view_mut()), Kv::floats(v.view_mut())).unwrap();
    let slot = |cache: &Buffer| cache.to_f32().unwrap()[position % 256 * 4..][..4].to_vec();
    assert_eq!(slot(&v), [1.0, 0.0, 0.0, 0.0], "values do not turn");

    // Against one key that is a unit vector, the log-sum-exp is one element of the turned query.
    let element = |index: usize| {
        let keys: Vec<_> = (0..256 * 4).map(|at| f32::from(at % 4 == index)).collect();
        let keys = tensor(&keys, &[1, 256, 1, 4]);
        let attention =
            Attention::new(x.view(), keys.view(), keys.view()).page_table(table).kv_lengths(length);
        let result = attention.window(Some(0), Some(0)).scale(1.0).rope(rope).run(device).unwrap();
        result.lse.to_f32().unwrap()[0]
    };
    [slot(&k), (0..4).map(element).collect()]
}

#[test]
fn keys_and_queries_turn_in_either_pairing_and_at_any_position() {
    let halves = Rope::new(4, 1e4).unwrap();
    let interleaved = halves.clone().interleaved(true);
    let partial = Rope::from_frequencies(&[1.0], 2.0).unwrap();
    // Not a whole number of radians, which f32 would hold exactly.
    let uneven = Rope::from_frequencies(&[0.7], 1.0).unwrap();
    let (sin, cos) = (0.7_f64 * 1_000_001.0).sin_cos();
    for device in devices("RoPE") {
        for (dtype, rope, position, expected, tolerance) in [
            (DType::F32, &interleaved, 1, [0.5403, 0.8415, 0.0, 0.0], 1e-4),
            (DType::F32, &halves, 1, [0.5403, 0.0, 0.8415, 0.0], 1e-4),
            (DType::F32, &partial, 1, [1.0806, 1.6829, 0.0, 0.0], 1e-4),
            (DType::BF16, &halves, 257, [0.8193, 0.0, -0.5734, 0.0], 4e-3),
            (DType::F32, &uneven, 1_000_001, [cos as f32, sin as f32, 0.0, 0.0], 2e-6),
        ] {
            for found in turned(&device, dtype, rope, position) {
                assert_close(&found, &expected, tolerance);
            }
        }
    }
}
