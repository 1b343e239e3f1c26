//! The Jinja templates that lay a conversation out as a model was taught to expect it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use minijinja::Value;

use super::jinja;
use crate::error::{Result, error};
use crate::files::{self, CHAT_TEMPLATE, Object, SPECIAL_TOKENS, TOKENIZER_CONFIG};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: String,
    pub(super) content: String,
}

impl Message {
    /// The usual roles are `system`, `user` and `assistant`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// A model's chat template.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    path: PathBuf,
    source: String,
    /// The names of tokens such as `bos_token`, which a template may use.
    tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    /// Reads `chat_template.jinja`, or else the template in `tokenizer_config.json`. A model that was not
    /// trained to chat has neither.
    pub fn load(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let [file, config, map] = [CHAT_TEMPLATE, TOKENIZER_CONFIG, SPECIAL_TOKENS]
            .map(|name| folder.as_ref().join(name));
        let settings = files::read_optional_object(&config)?;
        let (source, path) = match settings.get("chat_template") {
            _ if file.exists() => (files::read_text(&file)?, file),
            None | Some(serde_json::Value::Null) => return Ok(None),
            Some(entry) => {
                (default_template(entry).map_err(|error| error.about(config.display()))?, config)
            }
        };
        let tokens = named_tokens(settings, files::read_optional_object(&map)?);
        Ok(Some(Self { path, source, tokens }))
    }

    /// The name of the token that ends a turn.
    pub fn end_token(&self) -> Option<&str> {
        self.tokens.get("eos_token").map(String::as_str)
    }

    /// The text of a conversation, up to where the model's answer begins.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let messages = messages.iter().map(|Message { role, content }| {
            Value::from_pairs([("role", role), ("content", content)])
        });
        let variables = [
            ("messages", messages.collect::<Vec<_>>().into()),
            ("add_generation_prompt", true.into()),
            ("tools", ().into()),
            ("documents", ().into()),
        ];
        let tokens = self.tokens.iter().map(|(key, name)| (key.as_str(), Value::from(name)));
        let context = Value::from_pairs(tokens.chain(variables));
        jinja::render(&self.source, context).map_err(|cause| {
            error!(
                InvalidInput,
                "the chat template in {} failed: {cause}; change the messages, or give the prompt raw",
                self.path.display()
            )
        })
    }
}

/// A config has one template, or a list of named ones.
fn default_template(entry: &serde_json::Value) -> Result<String> {
    let listed =
        entry.as_array().and_then(|list| list.iter().find(|named| named["name"] == "default"));
    listed.map_or(entry, |named| &named["template"]).as_str().map(String::from).ok_or_else(|| {
        error!(
            InvalidInput,
            "chat_template has no default template; correct it, or give the prompt raw"
        )
    })
}

/// The names of `bos_token` and the like, found in transformers' order.
fn named_tokens(settings: Object, map: Object) -> BTreeMap<String, String> {
    let usual: &[_] = match settings.get("tokenizer_class").and_then(|class| class.as_str()) {
        Some("LlamaTokenizer" | "LlamaTokenizerFast") => {
            &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")]
        }
        Some("Qwen2Tokenizer" | "Qwen2TokenizerFast") => {
            &["eos_token", "pad_token", "unk_token"].map(|key| (key, "<|endoftext|>"))
        }
        _ => &[],
    };
    let mut named: Object = usual.iter().map(|&(key, name)| (key.into(), name.into())).collect();
    // The map is the older file, and gives way only to a config of the newer kind.
    let is_newer = settings.contains_key("added_tokens_decoder");
    named.extend(if is_newer { [map, settings] } else { [settings, map] }.into_iter().flatten());
    let tokens = named.into_iter().filter(|(key, _)| key.ends_with("_token"));
    let name =
        |token: &serde_json::Value| Some(token.get("content").unwrap_or(token).as_str()?.into());
    tokens.filter_map(|(key, token)| Some((key, name(&token)?))).collect()
}
