use onchip_llm::Config;
use serde_json::json;

use crate::support::{assert_refused, config, folder};

#[test]
fn other_mathematics_is_refused_by_name() {
    let cases = [
        (
            json!({ "model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"] }),
            "\"gemma2\" (Gemma2ForCausalLM)",
        ),
        (
            json!({ "architectures": ["LlamaForSequenceClassification"] }),
            "LlamaForSequenceClassification",
        ),
        (json!({ "hidden_act": "gelu" }), "hidden_act \"gelu\""),
        (json!({ "quantization_config": { "bits": 4 } }), "quantization_config"),
        (json!({ "attn_logit_softcapping": 50.0 }), "attn_logit_softcapping"),
        (json!({ "num_local_experts": 8 }), "num_local_experts"),
        (json!({ "rope_interleaved": true }), "rope_interleaved"),
        (json!({ "is_causal": false }), "is_causal"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } }), "partial_rotary_factor"),
        (json!({ "rope_scaling": { "type": "dynamic", "factor": 2.0 } }), "dynamic"),
        (json!({ "sliding_window": 16 }), "sliding_window"),
        (json!({ "layer_types": ["full_attention", "linear_attention"] }), "linear_attention"),
        (json!({ "model_type": "mistral", "attention_bias": true }), "attention_bias"),
        (json!({ "model_type": "qwen3", "mlp_bias": true }), "mlp_bias"),
    ];
    for (changes, name) in cases {
        assert_refused(Config::from_json(&config(changes)), &[name]);
    }
}

#[test]
fn bad_values_are_refused_by_name() {
    let cases = [
        ("model_type", json!(null)),
        ("hidden_size", json!(null)),
        ("hidden_size", json!("32")),
        ("vocab_size", json!(1e18)),
        ("num_hidden_layers", json!(-1)),
        ("num_attention_heads", json!(0)),
        ("num_key_value_heads", json!(3)),
        ("head_dim", json!(7)),
        ("rms_norm_eps", json!(-1.0)),
        ("rope_scaling", json!(2)),
        ("eos_token_id", json!(["2"])),
        ("layer_types", json!(["full_attention"])),
    ];
    for (key, value) in cases {
        assert_refused(Config::from_json(&config(json!({ key: value }))), &[key]);
    }
    assert_refused(Config::from_json("[]"), &["not a JSON object"]);
}

#[test]
fn keys_that_change_nothing_are_accepted_and_unknown_ones_listed() {
    let changes = json!({
        "rope_interleaved": false, "partial_rotary_factor": 1.0, "quantization_config": null,
        "sliding_window": 300, "_name_or_path": "x", "use_cache": true, "new_trick": 1,
    });
    assert_eq!(Config::from_json(&config(changes)).unwrap().unknown_keys(), ["new_trick"]);
}

#[test]
fn yarn_stretches_the_context() {
    let yarn = json!({ "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 200 });
    let context = |changes| Config::from_json(&config(changes)).unwrap().context();
    assert_eq!((context(json!({})), context(json!({ "rope_scaling": yarn }))), (300, 800));
}

#[test]
fn a_folder_gives_the_end_tokens_of_its_generation_config() {
    let text = format!("\u{feff}{}\r\n", config(json!({ "eos_token_id": 2 })));
    let generation = br#"{"eos_token_id": [7, 9]}"#.into();
    let folder =
        folder(&[("config.json", text.into()), ("generation_config.json", generation)].into());
    assert_eq!(Config::read(&folder).unwrap().end_tokens(), [7, 9]);
    assert_eq!(Config::read(folder.path().join("config.json")).unwrap().end_tokens(), [2]);
}

#[test]
fn the_example_has_eight_billion_weights() {
    let config =
        Config::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/8b-config.json"));
    assert_eq!(config.unwrap().parameters(), 8_029_995_008);
}
