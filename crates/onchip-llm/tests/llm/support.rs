use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::Path;

use onchip::{Device, bf16};
use onchip_llm::{Model, Result, Session, SessionOptions, WeightType};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub const VOCABULARY: usize = 50;

/// A tiny Llama, with these keys changed.
pub fn config(changes: Value) -> String {
    let mut config = json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 40,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 300,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config.to_string()
}

#[derive(Clone)]
pub struct Entry {
    pub dtype: &'static str,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub type Tensors = BTreeMap<String, Entry>;

/// Random bf16 weights for [`config`].
pub fn tensors() -> Tensors {
    let in_layer: [(&str, &[usize]); 9] = [
        ("input_layernorm", &[32]),
        ("post_attention_layernorm", &[32]),
        ("self_attn.q_proj", &[32, 32]),
        ("self_attn.k_proj", &[16, 32]),
        ("self_attn.v_proj", &[16, 32]),
        ("self_attn.o_proj", &[32, 32]),
        ("mlp.gate_proj", &[40, 32]),
        ("mlp.up_proj", &[40, 32]),
        ("mlp.down_proj", &[32, 40]),
    ];
    let outside: [(&str, &[usize]); 3] = [
        ("model.embed_tokens", &[VOCABULARY, 32]),
        ("lm_head", &[VOCABULARY, 32]),
        ("model.norm", &[32]),
    ];
    let layers = (0..2).flat_map(|layer| {
        in_layer.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape))
    });
    let mut random = fastrand::Rng::with_seed(0);
    let entries =
        layers.chain(outside.map(|(name, shape)| (name.into(), shape))).map(|(name, shape)| {
            let middle = if shape.len() == 1 { 1.0 } else { 0.0 };
            let values = (0..shape.iter().product())
                .map(|_: usize| bf16::from_f32(middle + 0.6 * (random.f32() - 0.5)));
            (
                name + ".weight",
                Entry {
                    dtype: "BF16",
                    shape: shape.into(),
                    bytes: values.flat_map(bf16::to_le_bytes).collect(),
                },
            )
        });
    entries.collect()
}

/// A safetensors file whose data starts `misalignment` bytes past a multiple of 8.
pub fn file_bytes(tensors: &Tensors, misalignment: usize) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, Entry { dtype, shape, bytes }) in tensors {
        header.insert(name.clone(), json!({ "dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()] }));
        data.extend(bytes);
    }
    let mut header = Value::from(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8) + misalignment, b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

pub type Files = BTreeMap<&'static str, Vec<u8>>;

pub fn model_files(changes: Value, tensors: &Tensors) -> Files {
    [("config.json", config(changes).into()), ("model.safetensors", file_bytes(tensors, 0))].into()
}

/// The tiny model in two shards, with a layer's projections spread over both.
pub fn sharded_files() -> Files {
    let shard = |name: &str| {
        if name.contains("up_proj") || name.contains("q_proj") {
            "a.safetensors"
        } else {
            "b.safetensors"
        }
    };
    let map: Map<_, _> = tensors().keys().map(|name| (name.clone(), shard(name).into())).collect();
    let (a, b) = tensors().into_iter().partition(|(name, _)| shard(name) == "a.safetensors");
    Files::from([
        ("config.json", config(json!({})).into()),
        ("model.safetensors.index.json", json!({ "weight_map": map }).to_string().into()),
        ("a.safetensors", file_bytes(&a, 0)),
        ("b.safetensors", file_bytes(&b, 0)),
    ])
}

pub fn folder(files: &Files) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in files {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

pub fn load(folder: impl AsRef<Path>, weights: WeightType) -> Result<Model> {
    Model::load(&Device::cpu()?, folder, weights)
}

/// The logits after a short prompt, with an f32 cache.
pub fn logits(folder: impl AsRef<Path>, weights: WeightType) -> Vec<f32> {
    let model = load(folder, weights).unwrap();
    let options = SessionOptions::new(8).kv_format(onchip::KvFormat::F32);
    Session::new(&model, &options).unwrap().feed(&[3, 1, 4, 1, 5]).unwrap().to_vec()
}

#[track_caller]
pub fn assert_close(got: &[f32], expected: &[f32]) {
    assert_eq!(got.len(), expected.len());
    assert!(got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{got:?} {expected:?}");
}

/// An error whose message has all the words.
#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} in {message:?}");
}
