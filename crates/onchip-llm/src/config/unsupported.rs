//! Keys that ask for other mathematics than this crate has, and keys that ask for none.

use serde_json::Value;

use super::keys::Keys;
use crate::error::{Result, error};

/// Each is refused unless it is null, false or 0.
const SWITCHES: &[&str] = &[
    "add_cross_attention",
    "alibi",
    "attention_bias",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "dim_model_base",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "is_encoder_decoder",
    "kv_lora_rank",
    "mlp_bias",
    "n_routed_experts",
    "no_rope_layer_interval",
    "no_rope_layers",
    "num_experts",
    "num_experts_per_tok",
    "num_local_experts",
    "parallel_attn",
    "q_lora_rank",
    "qk_layernorm",
    "query_pre_attn_scalar",
    "rope_interleaved",
    "rope_local_base_freq",
    "scale_depth",
    "sliding_window_pattern",
    "use_bidirectional_attention",
    "use_mrope",
    "use_parallel_residual",
    "use_qk_norm",
    "use_sliding_window",
];

/// Each is refused unless it is null, true or 1.
const FACTORS: &[&str] = &[
    "embedding_multiplier",
    "is_causal",
    "logit_scale",
    "logits_scaling",
    "partial_rotary_factor",
    "residual_multiplier",
    "rope_ratio",
    "rotary_pct",
    "scale_emb",
];

/// These are about training, sampling or other programs.
const HARMLESS: &[&str] = &[
    "attention_dropout",
    "bos_token_id",
    "initializer_range",
    "is_llama_config",
    "max_length",
    "max_sequence_length",
    "max_window_layers",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "pretraining_tp",
    "return_dict",
    "transformers.js_config",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
    "use_cache",
];

/// Judges the keys that nothing has read, and gives the names of those that it does not know.
pub(super) fn check(mut keys: Keys, model_type: &str) -> Result<Vec<String>> {
    for key in ["quantization_config", "compression_config", "quantization"] {
        if keys.take(key).is_some() {
            return Err(error!(
                Unsupported,
                "{key} is not supported; use the model's original f32, f16 or bf16 weights, which can be quantised while they load"
            ));
        }
    }
    for (names, neutral) in [(SWITCHES, 0.0), (FACTORS, 1.0)] {
        for key in names {
            let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
            if let Some(value) = keys.take(key).filter(|value| number(value) != Some(neutral)) {
                return Err(error!(
                    Unsupported,
                    "{key} = {value} is not supported in a {model_type} model; use a model without it"
                ));
            }
        }
    }
    let harmless = |key: &str| key.starts_with('_') || HARMLESS.contains(&key);
    let unknown = keys.0.into_iter().filter(|(key, value)| !value.is_null() && !harmless(key));
    Ok(unknown.map(|(key, _)| key).collect())
}
