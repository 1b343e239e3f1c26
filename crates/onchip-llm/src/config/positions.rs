//! What a config says about positions: RoPE, the context and sliding windows.

use onchip::{Rope, RopeValue};
use serde_json::Value;

use super::Family;
use super::keys::Keys;
use crate::error::{Result, ensure};

/// The most that a cache can address.
const MOST_TOKENS: usize = 1 << 29;
const ORIGINAL: &str = "original_max_position_embeddings";

/// Gives RoPE, and the most tokens that the model can read.
pub(super) fn rope(keys: &mut Keys, family: Family, head_dim: usize) -> Result<(Rope, usize)> {
    let usual = match family {
        Family::Llama => 2048,
        Family::Mistral => 131_072,
        Family::Qwen2 | Family::Qwen3 => 32_768,
    };
    let longest = keys.count("max_position_embeddings", 1, MOST_TOKENS)?.unwrap_or(usual);
    let base = keys.positive("rope_theta")?.unwrap_or(10_000.0);
    let mut dict = |key| keys.read(key, "an object", |value| value.as_object().cloned());
    let (old, new) = (dict("rope_scaling")?, dict("rope_parameters")?);
    let mut entries = old.filter(|old| !old.is_empty()).or(new.clone()).unwrap_or_default();
    // Someone who adds rope_scaling to a new config means to keep its base.
    if let Some(base) = new.as_ref().and_then(|new| new.get("rope_theta")) {
        entries.entry("rope_theta").or_insert(base.clone());
    }
    entries.insert("max_position_embeddings".into(), longest.into());
    entries.extend(keys.take(ORIGINAL).map(|value| (ORIGINAL.into(), value)));

    let pairs = entries.iter().map(|(key, value)| (key.as_str(), rope_value(value)));
    let rope = Rope::from_config(head_dim, base, pairs)?;
    ensure!(
        rope.rotary_dim() == head_dim,
        Unsupported,
        "RoPE's partial_rotary_factor is not supported in these architectures; use a model without it"
    );

    // Models tell their users to turn YaRN on and leave max_position_embeddings as it is.
    let is_yarn =
        entries.get("rope_type").or(entries.get("type")).is_some_and(|name| name == "yarn");
    let number = |key| entries.get(key).and_then(Value::as_f64);
    let factor = number("factor").filter(|_| is_yarn);
    let stretched =
        factor.map_or(0.0, |factor| factor * number(ORIGINAL).unwrap_or(longest as f64));
    Ok((rope, (stretched as usize).clamp(longest, MOST_TOKENS)))
}

fn rope_value(value: &Value) -> RopeValue<'_> {
    match value {
        Value::Null => RopeValue::Null,
        Value::Bool(flag) => RopeValue::Bool(*flag),
        Value::String(text) => RopeValue::Text(text),
        _ => value.as_f64().map_or(RopeValue::Other, RopeValue::Number),
    }
}

/// For each layer, how many keys a query sees, its own included; `None` is all of them.
pub(super) fn windows(
    keys: &mut Keys,
    family: Family,
    layers: usize,
    context: usize,
) -> Result<Vec<Option<usize>>> {
    let is_qwen = matches!(family, Family::Qwen2 | Family::Qwen3);
    let window = if is_qwen && !keys.flag("use_sliding_window")? {
        keys.take("sliding_window");
        None
    } else if keys.has("sliding_window") || family == Family::Llama {
        keys.count("sliding_window", 1, MOST_TOKENS)?
    } else {
        Some(4096)
    };
    ensure!(
        family != Family::Llama || window.is_none_or(|window| window >= context),
        Unsupported,
        "sliding_window is not supported in a llama model; remove it, or make the model_type mistral"
    );
    let first_sliding = match is_qwen && window.is_some() {
        true => keys.count("max_window_layers", 0, MOST_TOKENS)?.unwrap_or(28),
        false => 0,
    };
    let kind = |kind: &Value| match kind.as_str()? {
        "full_attention" => Some(None),
        "sliding_attention" => window.map(Some),
        _ => None,
    };
    let wanted = format!(
        "{layers} of \"full_attention\" or, with a sliding_window in use, \"sliding_attention\""
    );
    let listed = keys.read("layer_types", &wanted, |value| {
        value.as_array().filter(|kinds| kinds.len() == layers)?.iter().map(kind).collect()
    })?;
    let implied = || (0..layers).map(|layer| window.filter(|_| layer >= first_sliding)).collect();
    Ok(listed.unwrap_or_else(implied))
}
