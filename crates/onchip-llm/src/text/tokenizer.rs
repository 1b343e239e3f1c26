//! A model's `tokenizer.json`.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::Path;

use tokenizers::AddedToken;
use tokenizers::normalizers::{NormalizerWrapper, Replace, Sequence};

use super::{ChatTemplate, Message};
use crate::error::{Error, Result, ensure, error};
use crate::files::{self, Object, TOKENIZER, TOKENIZER_CONFIG};

/// Turns text into a model's tokens, and back.
pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// Reads the `tokenizer.json` of a model's folder, and the `added_tokens_decoder` of its
    /// `tokenizer_config.json`.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(TOKENIZER);
        let name = path.display();
        ensure!(
            path.exists(),
            Io,
            "{name} is missing; download it, or write it with transformers' AutoTokenizer and save_pretrained"
        );
        let mut inner: tokenizers::Tokenizer =
            files::read_text(&path)?.parse().map_err(|cause| {
                error!(
                    InvalidInput,
                    "{name} is not a tokenizer ({cause}); delete it and download it again"
                )
            })?;
        // Some files keep these settings from training, and would cut or pad a prompt.
        inner.with_padding(None).with_truncation(None).map_err(failed)?;
        let settings = files::read_optional_object(&folder.as_ref().join(TOKENIZER_CONFIG))?;
        let known: HashSet<_> =
            inner.get_added_tokens_decoder().into_values().map(|token| token.content).collect();
        let added = declared_tokens(&settings).filter(|token| !known.contains(&token.content));
        inner.add_tokens(added).map_err(failed)?;
        Ok(Self(inner))
    }

    /// The tokens of a text, after any that the model expects at the start. The name of a special token,
    /// such as `<|im_end|>`, becomes that token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        encode(&self.0, text, true)
    }

    /// The tokens of a conversation, up to where the model's answer begins. Only the template makes special
    /// tokens: in a message, their names stay text.
    pub fn encode_chat(&self, template: &ChatTemplate, messages: &[Message]) -> Result<Vec<u32>> {
        let said = |text: &str| messages.iter().any(|message| message.content.contains(text));
        let added = self.0.get_added_tokens_decoder().into_values();
        let quoted: Vec<_> = added.filter(|token| token.special && said(&token.content)).collect();
        if quoted.is_empty() {
            return encode(&self.0, &template.render(messages)?, false);
        }
        // A mark inside each name hides it from the search for special tokens, which comes first. The
        // normaliser then takes the marks out.
        let mark = ('\u{fdd0}'..=char::MAX).map(String::from).find(|mark| !said(mark));
        let mark = mark.ok_or_else(|| error!(InvalidInput, "the messages are not text"))?;
        let mut messages = messages.to_vec();
        for name in quoted.iter().map(|token| &token.content) {
            let (first, rest) = name.split_at(name.ceil_char_boundary(1));
            for message in &mut messages {
                message.content = message.content.replace(name, &format!("{first}{mark}{rest}"));
            }
        }
        let unmark = NormalizerWrapper::from(Replace::new(mark, "").map_err(failed)?);
        let steps = std::iter::once(unmark).chain(self.0.get_normalizer().cloned()).collect();
        let mut literal = self.0.clone();
        literal
            .add_special_tokens(quoted.into_iter().map(|token| token.normalized(false)))
            .map_err(failed)?;
        literal.with_normalizer(Some(Sequence::new(steps))).map_err(failed)?;
        encode(&literal, &template.render(&messages)?, false)
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0.decode(tokens, true).map_err(failed)
    }

    /// The token that has exactly this name.
    pub fn token(&self, name: &str) -> Option<u32> {
        self.0.token_to_id(name)
    }
}

/// Those of a tokenizer's config, in the order of their numbers.
fn declared_tokens(settings: &Object) -> impl Iterator<Item = AddedToken> {
    let entries = settings.get("added_tokens_decoder").and_then(|entries| entries.as_object());
    let numbered = entries.into_iter().flatten().filter_map(|(number, entry)| {
        let is = |key: &str| entry[key].as_bool();
        let special = is("special").unwrap_or(false);
        let token = AddedToken::from(entry["content"].as_str()?, special)
            .normalized(is("normalized").unwrap_or(!special))
            .single_word(is("single_word").unwrap_or(false))
            .lstrip(is("lstrip").unwrap_or(false))
            .rstrip(is("rstrip").unwrap_or(false));
        Some((number.parse().ok()?, token))
    });
    numbered.collect::<BTreeMap<u32, _>>().into_values()
}

fn encode(tokenizer: &tokenizers::Tokenizer, text: &str, add_start: bool) -> Result<Vec<u32>> {
    Ok(tokenizer.encode_fast(text, add_start).map_err(failed)?.get_ids().to_vec())
}

fn failed(cause: tokenizers::Error) -> Error {
    error!(InvalidInput, "the tokenizer failed: {cause}; check {TOKENIZER} and the text")
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.0.get_vocab_size(true))
    }
}
