//! The names of a model's files, and reading the small ones.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Error, Result, ensure, error};

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub const WEIGHTS: &str = "model.safetensors";
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// Several times the largest tokenizer in use.
const MOST_BYTES: u64 = 128 << 20;

pub type Object = Map<String, Value>;

/// UTF-8 text, without its byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let unreadable = |cause| Error::unreadable(path, &cause);
    let file = File::open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    let mut size = file.metadata().map_err(unreadable)?.len();
    if size <= MOST_BYTES {
        size = file.take(MOST_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64;
    }
    let (name, most) = (path.display(), MOST_BYTES >> 20);
    ensure!(
        size <= MOST_BYTES,
        InvalidInput,
        "{name} is over {most} MiB; check that it is the right file"
    );
    refuse_lfs_pointer(path, &bytes)?;
    let mut text = String::from_utf8(bytes)
        .map_err(|_| error!(InvalidInput, "{name} is not UTF-8 text; save it as that"))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

pub fn read_object(path: &Path) -> Result<Object> {
    parse_object(&read_text(path)?).map_err(|error| error.about(path.display()))
}

/// An absent file reads as an empty object.
pub fn read_optional_object(path: &Path) -> Result<Object> {
    if path.exists() { read_object(path) } else { Ok(Object::new()) }
}

pub fn parse_object(text: &str) -> Result<Object> {
    serde_json::from_str(text).map_err(|cause| {
        error!(InvalidInput, "not a JSON object ({cause}); correct it, or download it again")
    })
}

/// A clone made without Git LFS has short notes in place of its large files.
pub fn refuse_lfs_pointer(path: &Path, bytes: &[u8]) -> Result<()> {
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        InvalidInput,
        "{} is a Git LFS pointer, not the file itself; run `git lfs pull`",
        path.display()
    );
    Ok(())
}

/// The files that an index spreads the weights over. All are in the index's own folder.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let (object, index) = (read_object(index)?, index.display());
    let map = object.get("weight_map").and_then(Value::as_object).filter(|map| !map.is_empty());
    let map =
        map.ok_or_else(|| error!(InvalidInput, "{index} has no weight_map; download it again"))?;
    let name = |value: &Value| match value.as_str() {
        Some(name) if Path::new(name).file_name().is_some_and(|last| last == name) => {
            Ok(name.into())
        }
        _ => Err(error!(
            InvalidInput,
            "{index} names the shard {value}; give a file name with no folder"
        )),
    };
    map.values().map(name).collect()
}
