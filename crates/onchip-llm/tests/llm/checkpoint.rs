use onchip::{Device, WeightFormat};
use onchip_llm::WeightType::{self, F32, Stored};
use onchip_llm::{Config, Model};
use serde_json::json;

use crate::support::*;

const INT8: WeightType = WeightType::Quantized(WeightFormat::int8());
const WEIGHTS: &str = "model.safetensors";
const UP: &str = "model.layers.1.mlp.up_proj.weight";

#[test]
fn shards_alignment_and_stored_types_change_no_result() {
    let plain = model_files(json!({}), &tensors());
    let mut unaligned = plain.clone();
    unaligned.insert(WEIGHTS, file_bytes(&tensors(), 1));
    let mut mixed = tensors();
    let up = mixed.get_mut(UP).unwrap();
    (up.dtype, up.bytes) =
        ("F32", up.bytes.chunks(2).flat_map(|high| [0, 0, high[0], high[1]]).collect());

    let [exact, quantised] = [F32, INT8].map(|weights| logits(folder(&plain), weights));
    assert!(exact.iter().zip(&quantised).all(|(a, b)| (a - b).abs() < 0.1) && exact != quantised);
    for files in [plain, unaligned, sharded_files(), model_files(json!({}), &mixed)] {
        let folder = folder(&files);
        assert_close(&logits(&folder, Stored), &exact);
        assert_close(&logits(&folder, F32), &exact);
        assert_close(&logits(&folder, INT8), &quantised);
    }
}

#[test]
fn four_bit_weights_keep_eight_in_the_output_matrix() {
    let config = Config::from_json(&config(json!({ "vocab_size": 4096, "hidden_size": 64 })));
    let (device, int4) = (Device::cpu().unwrap(), "int4".parse().unwrap());
    let bytes = Model::random(&device, config.unwrap(), int4).unwrap().weight_bytes();
    assert!((4096 * 64..4096 * 96).contains(&bytes), "{bytes}");
}

#[test]
fn tied_embeddings_may_have_either_name() {
    let names = ["model.embed_tokens.weight", "lm_head.weight"];
    let mut both = tensors();
    both.insert(names[1].into(), both[names[0]].clone());
    let expected = logits(folder(&model_files(json!({}), &both)), Stored);
    for absent in [names[0], names[1], "neither"] {
        let mut tensors = both.clone();
        tensors.remove(absent);
        let files = model_files(json!({ "tie_word_embeddings": true }), &tensors);
        assert_eq!(logits(folder(&files), Stored), expected);
    }
}

#[test]
fn a_file_that_is_not_whole_is_refused() {
    let mut files = model_files(json!({}), &tensors());
    let whole = files[WEIGHTS].clone();
    let cuts = [0, 5, 100, whole.len() - 1].map(|length| (&whole[..length], "truncated"));
    let others = [
        (&b"version https://git-lfs.github.com/spec/v1\n"[..], "git lfs pull"),
        (b"<html>Sign in to continue</html>", "not a safetensors file"),
    ];
    for (bytes, cause) in cuts.into_iter().chain(others) {
        files.insert(WEIGHTS, bytes.into());
        assert_refused(load(folder(&files), Stored), &[WEIGHTS, cause]);
    }
    files.remove(WEIGHTS);
    assert_refused(load(folder(&files), Stored), &["neither model.safetensors"]);
}

#[test]
fn a_bad_shard_or_index_is_refused() {
    let changed = |name, bytes: Option<Vec<u8>>| {
        let mut files = sharded_files();
        files.remove(name);
        files.extend(bytes.map(|bytes| (name, bytes)));
        load(folder(&files), Stored)
    };
    assert_refused(changed("b.safetensors", None), &["b.safetensors is missing"]);
    assert_refused(changed("b.safetensors", Some(file_bytes(&tensors(), 0))), &["another shard"]);
    let index = |text: &str| changed("model.safetensors.index.json", Some(text.into()));
    assert_refused(index("{}"), &["weight_map"]);
    assert_refused(index(r#"{"weight_map": {"x": "../a.safetensors"}}"#), &["no folder"]);
}

#[test]
fn a_tensor_that_does_not_fit_is_refused_by_name() {
    let changed = |change: &dyn Fn(&mut Tensors)| {
        let mut tensors = tensors();
        change(&mut tensors);
        load(folder(&model_files(json!({}), &tensors)), Stored)
    };
    let added =
        |name: &str| changed(&|tensors| drop(tensors.insert(name.into(), tensors[UP].clone())));
    assert_refused(changed(&|tensors| drop(tensors.remove(UP))), &[UP, "missing"]);
    assert_refused(
        changed(&|tensors| tensors.get_mut(UP).unwrap().shape.reverse()),
        &[UP, "[32, 40], not [40, 32]"],
    );
    assert_refused(changed(&|tensors| tensors.get_mut(UP).unwrap().dtype = "I16"), &[UP, "I16"]);
    assert_refused(added("model.layers.0.self_attn.q_proj.bias"), &["q_proj.bias", "no place"]);
    added("model.layers.0.self_attn.rotary_emb.inv_freq").unwrap();
}
