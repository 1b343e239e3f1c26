//! The Jinja templates that lay a conversation out as a model was taught to expect it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value};

use super::date;
use crate::error::{Result, error};
use crate::files::{self, CHAT_TEMPLATE, SPECIAL_TOKENS, TOKENIZER_CONFIG};

/// A template comes with a download, so it may not run for ever. Real ones take some hundred steps a message.
const MOST_STEPS: u64 = 5_000_000;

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
            // Jinja reads every line ending as a newline.
            _ if file.exists() => (files::read_text(&file)?.replace("\r\n", "\n"), file),
            None | Some(serde_json::Value::Null) => return Ok(None),
            Some(entry) => {
                (default_template(entry).map_err(|error| error.about(config.display()))?, config)
            }
        };
        let named = files::read_optional_object(&map)?.into_iter().chain(settings);
        let tokens = named.filter(|(key, _)| key.ends_with("_token")).filter_map(|(key, token)| {
            Some((key, token.get("content").unwrap_or(&token).as_str()?.into()))
        });
        Ok(Some(Self { path, source: without_generation_tags(&source), tokens: tokens.collect() }))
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
        environment().and_then(|jinja| jinja.render_str(&self.source, context)).map_err(|cause| {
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

/// transformers adds a block that marks the assistant's words for training, and changes no text.
fn without_generation_tags(source: &str) -> String {
    let tag = |piece: &str| {
        let inside = piece.split_once("%}").map_or("", |(inside, _)| inside);
        match inside.trim_matches(['-', '+', ' ']) {
            "generation" => piece.replacen("generation", "if true", 1),
            "endgeneration" => piece.replacen("endgeneration", "endif", 1),
            _ => piece.into(),
        }
    };
    source.split("{%").map(tag).collect::<Vec<_>>().join("{%")
}

/// Jinja as transformers sets it up.
fn environment<'a>() -> Result<Environment<'a>, minijinja::Error> {
    fn failure(message: String) -> minijinja::Error {
        minijinja::Error::new(ErrorKind::InvalidOperation, message)
    }
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(MOST_STEPS));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    jinja.add_function("strftime_now", |pattern: String| {
        date::format(&pattern, UNIX_EPOCH.elapsed().unwrap_or_default().as_secs())
            .ok_or_else(|| failure(format!("the date format {pattern:?} is not supported")))
    });
    Ok(jinja)
}
