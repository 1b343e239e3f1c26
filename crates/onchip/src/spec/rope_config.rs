//! Reads RoPE's settings from the entries of a Hugging Face config.

use std::collections::BTreeMap;

use super::rope_scaling::{CONTEXT, RopeScaling, Yarn, positive};
use crate::error::{Error, Result, ensure, error};

/// A value in a model's `rope_scaling` dict, for [`Rope::from_config`](crate::Rope::from_config).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum RopeValue<'a> {
    /// JSON's `null`, or Python's `None`.
    Null,
    /// True or false.
    Bool(bool),
    /// An integer or a float.
    Number(f64),
    /// A string.
    Text(&'a str),
    /// A list or a dict, which no supported scaling takes.
    Other,
}

/// Gives the rotary size, the base and the scaling.
pub(super) fn read(
    head_dim: usize,
    base: f64,
    entries: BTreeMap<&str, RopeValue<'_>>,
) -> Result<(usize, f64, RopeScaling)> {
    let mut entries = Unread(entries);
    let old_name = entries.text("type")?;
    let kind = entries.text("rope_type")?.or(old_name).unwrap_or("default");
    let scaling = entries.scaling(kind)?;
    let base =
        entries.number("rope_theta")?.map_or(Ok(base), |base| positive("rope_theta", base))?;
    let share = entries.number("partial_rotary_factor")?.unwrap_or(1.0);
    ensure!(
        share > 0.0 && share <= 1.0,
        InvalidInput,
        "RoPE's partial_rotary_factor is {share}; give a number above 0 and at most 1"
    );
    // Early YaRN checkpoints carry this note on their training.
    entries.0.remove("finetuned");
    match entries.0.iter().find(|(_, value)| **value != RopeValue::Null) {
        Some((key, _)) => Err(error!(
            Unsupported,
            "RoPE of rope_type {kind:?} has no key {key:?}; correct the type, or remove the key if the model does not need it"
        )),
        None => Ok(((head_dim as f64 * share) as usize, base, scaling)),
    }
}

/// Reading an entry removes it, so what is left was not understood.
struct Unread<'k, 'v>(BTreeMap<&'k str, RopeValue<'v>>);

impl<'v> Unread<'_, 'v> {
    fn scaling(&mut self, kind: &str) -> Result<RopeScaling> {
        let longest = self.tokens("max_position_embeddings")?;
        let context = self.tokens(CONTEXT)?.or(longest);
        let missing =
            |key: &str| error!(InvalidInput, "RoPE of rope_type {kind:?} needs {key}; add it");
        let mut needed = |key: &str| self.number(key)?.ok_or_else(|| missing(key));
        match kind {
            "default" => {
                self.0.retain(|&key, value| (key, *value) != ("factor", RopeValue::Number(1.0)));
                Ok(RopeScaling::None)
            }
            "linear" => Ok(RopeScaling::Linear { factor: needed("factor")? }),
            "llama3" => Ok(RopeScaling::Llama3 {
                factor: needed("factor")?,
                low_freq_factor: needed("low_freq_factor")?,
                high_freq_factor: needed("high_freq_factor")?,
                original_max_position_embeddings: context.ok_or_else(|| missing(CONTEXT))?,
            }),
            "yarn" => {
                let context = context.ok_or_else(|| missing(CONTEXT))?;
                let implied = longest.map(|longest| longest as f64 / context as f64);
                let factor = self.number("factor")?.or(implied).ok_or_else(|| missing("factor"))?;
                self.yarn(Yarn::new(factor, context)).map(RopeScaling::Yarn)
            }
            _ => Err(error!(
                Unsupported,
                "RoPE of rope_type {kind:?} is not supported; use default, linear, llama3 or yarn"
            )),
        }
    }

    fn yarn(&mut self, yarn: Yarn) -> Result<Yarn> {
        let gain = self.number("attention_factor")?;
        let yarn = gain.map_or(yarn, |gain| yarn.attention_factor(gain));
        // To transformers, a 0 in any of these means that it is absent.
        let mut nonzero = |key| Ok::<_, Error>(self.number(key)?.filter(|&number| number != 0.0));
        let yarn = nonzero("beta_fast")?.map_or(yarn, |turns| yarn.beta_fast(turns));
        let yarn = nonzero("beta_slow")?.map_or(yarn, |turns| yarn.beta_slow(turns));
        let mscales = nonzero("mscale")?.zip(nonzero("mscale_all_dim")?);
        let yarn = mscales.map_or(yarn, |(mscale, all_dim)| yarn.mscale(mscale, all_dim));
        match self.0.remove("truncate") {
            None => Ok(yarn),
            Some(RopeValue::Null) => Ok(yarn.truncate(false)),
            Some(RopeValue::Bool(truncate)) => Ok(yarn.truncate(truncate)),
            Some(other) => Err(mistyped("truncate", other, "true or false")),
        }
    }

    fn text(&mut self, key: &str) -> Result<Option<&'v str>> {
        match self.0.remove(key) {
            None | Some(RopeValue::Null) => Ok(None),
            Some(RopeValue::Text(text)) => Ok(Some(text)),
            Some(other) => Err(mistyped(key, other, "a string")),
        }
    }

    fn number(&mut self, key: &str) -> Result<Option<f64>> {
        match self.0.remove(key) {
            None | Some(RopeValue::Null) => Ok(None),
            Some(RopeValue::Number(number)) => Ok(Some(number)),
            Some(other) => Err(mistyped(key, other, "a number")),
        }
    }

    fn tokens(&mut self, key: &str) -> Result<Option<usize>> {
        let Some(count) = self.number(key)? else { return Ok(None) };
        ensure!(
            count >= 1.0 && count.fract() == 0.0,
            InvalidInput,
            "RoPE's {key} is {count}; give a whole number above 0"
        );
        Ok(Some(count as usize))
    }
}

fn mistyped(key: &str, value: RopeValue<'_>, wanted: &str) -> Error {
    let found = match value {
        RopeValue::Null => "null".into(),
        RopeValue::Bool(flag) => flag.to_string(),
        RopeValue::Number(number) => number.to_string(),
        RopeValue::Text(text) => format!("the string {text:?}"),
        RopeValue::Other => "a list or a dict".into(),
    };
    error!(WrongType, "RoPE's {key} is {found}; give {wanted}")
}
