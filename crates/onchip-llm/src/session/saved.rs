//! A session's text on disk: a KV cache file whose metadata has the tokens, and says which model they went
//! through. `docs/kv-files.md` defines it.

use std::path::{Path, PathBuf};

use onchip::{Codec, SaveOptions, SaveReport, SavedKv};

use super::Session;
use crate::error::{Result, ensure, error};

const MAGIC: &[u8; 12] = b"onchip text\n";
const VERSION: u32 = 1;

/// A file that [`Session::save`] wrote, opened to be restored.
#[derive(Debug)]
pub struct SavedText {
    path: PathBuf,
    cache: SavedKv,
    fingerprint: u64,
    weights: String,
    tokens: Vec<u32>,
}

impl SavedText {
    /// Refuses, by its cause, a file that is damaged, truncated or of another kind.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, cache) = (path.as_ref(), SavedKv::open(&path)?);
        let rest = cache.metadata().strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
        let name = path.display();
        let (&version, rest) = rest.ok_or_else(|| {
            error!(
                InvalidInput,
                "{name} is a KV cache, but not one of a model's text; name another file"
            )
        })?;
        let version = u32::from_le_bytes(version);
        ensure!(
            version == VERSION,
            Unsupported,
            "{name} has a text of version {version}, and this release reads only {VERSION}; update onchip, or name another file"
        );
        let fields = fields(rest).filter(|(.., tokens)| cache.lengths() == [tokens.len()]);
        let (fingerprint, weights, tokens) = fields.ok_or_else(|| {
            error!(
                InvalidInput,
                "{name} is damaged: its tokens do not agree with its cache; delete it"
            )
        })?;
        Ok(Self { path: path.into(), cache, fingerprint, weights, tokens })
    }

    /// The text.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}

/// What follows the version.
fn fields(bytes: &[u8]) -> Option<(u64, String, Vec<u32>)> {
    let (&fingerprint, rest) = bytes.split_first_chunk()?;
    let (&length, rest) = rest.split_first()?;
    let (weights, rest) = rest.split_at_checked(length.into())?;
    let (tokens, []) = rest.as_chunks() else { return None };
    let tokens = tokens.iter().map(|&token| u32::from_le_bytes(token)).collect();
    Some((u64::from_le_bytes(fingerprint), weights.escape_ascii().to_string(), tokens))
}

impl Session<'_> {
    /// Writes the text and its cache to a file, whole or not at all. It replaces an earlier cache or an empty
    /// file, but nothing else.
    ///
    /// A model's first save or restore reads all its weights, to take their fingerprint.
    pub fn save(&mut self, path: impl AsRef<Path>, codec: Codec) -> Result<SaveReport> {
        let (model, weights) = (self.pass.model, self.pass.model.weights.to_string());
        let mut metadata =
            [&MAGIC[..], &VERSION.to_le_bytes(), &model.fingerprint()?.to_le_bytes()].concat();
        metadata.push(weights.len() as u8);
        metadata.extend(weights.bytes());
        metadata.extend(self.tokens.iter().flat_map(|token| token.to_le_bytes()));
        let options = SaveOptions::new().codec(codec).metadata(&metadata);
        Ok(self.pass.cache.save(&model.device, path.as_ref(), &options)?)
    }

    /// Makes the text the longest start that `tokens` has in common with the saved one, and gives its length.
    /// Leave a prompt's last token out, since feeding that is what gives the logits.
    ///
    /// A file of another model, weight type or KV format is refused, and the text stays. If a chunk turns
    /// out to be damaged, the text is left empty.
    pub fn restore(&mut self, saved: SavedText, tokens: &[u32]) -> Result<usize> {
        let (model, name) = (self.pass.model, saved.path.display());
        let (weights, format) = (model.weights.to_string(), self.kv_format());
        ensure!(
            saved.fingerprint == model.fingerprint()?,
            InvalidInput,
            "{name} was saved with another model; name another file, or delete it"
        );
        ensure!(
            (&saved.weights, saved.cache.format()) == (&weights, format),
            InvalidInput,
            "{name} was saved with {} weights and KV format {}, not {weights} and {format}; use those, name another file, or delete it",
            saved.weights,
            saved.cache.format()
        );
        let common = saved.tokens.iter().zip(tokens).take_while(|(old, new)| old == new);
        let length = common.count().min(self.options.capacity);
        self.truncate(0)?;
        self.pass.cache.restore(&model.device, &saved.cache.truncated(length))?;
        self.tokens.extend(&tokens[..length]);
        Ok(length)
    }
}
