//! Typed reading of a config's keys.

use serde_json::Value;

use crate::error::{Error, Result, error};
use crate::files::Object;

/// Reading a key removes it, so what is left was not understood.
pub(super) struct Keys(pub Object);

impl Keys {
    /// Whether the key is there, even as null.
    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// A null counts as absent.
    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.0.remove(key).filter(|value| !value.is_null())
    }

    pub fn read<T>(
        &mut self,
        key: &str,
        wanted: &str,
        convert: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = |value| error!(InvalidInput, "{key} is {value}; give {wanted}");
        self.take(key).map(|value| convert(&value).ok_or_else(|| wrong(value))).transpose()
    }

    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        self.read(key, "a string", |value| value.as_str().map(String::from))
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.read(key, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    pub fn positive(&mut self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number above 0", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    pub fn count(&mut self, key: &str, least: usize, most: usize) -> Result<Option<usize>> {
        self.read(key, &format!("a whole number from {least} to {most}"), |value| {
            let whole = value.as_f64().filter(|number| number.fract() == 0.0 && *number >= 0.0);
            whole.map(|number| number as usize).filter(|count| (least..=most).contains(count))
        })
    }

    pub fn size(&mut self, key: &str, most: usize) -> Result<usize> {
        self.count(key, 1, most)?.ok_or_else(|| missing(key))
    }

    /// One id, or a list of them.
    pub fn token_ids(&mut self, key: &str) -> Result<Vec<u32>> {
        let ids = self.read(key, "a token id or a list of them", |value| {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            list.iter().map(Value::as_i64).collect::<Option<Vec<_>>>()
        })?;
        // Some configs say "none" with -1.
        Ok(ids.into_iter().flatten().filter_map(|id| id.try_into().ok()).collect())
    }
}

pub(super) fn missing(key: &str) -> Error {
    error!(InvalidInput, "{key} is missing; add it, or check that this is a model's config.json")
}
