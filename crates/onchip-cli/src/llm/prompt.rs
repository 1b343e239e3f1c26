//! The flags that give a prompt.

use std::path::{Path, PathBuf};

use onchip_llm::{ChatTemplate, Message, Tokenizer};

use super::text;
use crate::common::{Error, Result, note};

/// For clap: `#[command(flatten)]`.
#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct PromptArgs {
    /// What the user says; with --raw, the text to continue
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a file
    #[arg(long, value_name = "FILE", group = "input")]
    prompt_file: Option<PathBuf>,
    /// Continue these token ids. The model then needs no tokenizer
    #[arg(long, value_name = "ID,...", group = "input", value_delimiter = ',')]
    prompt_ids: Vec<u32>,
    /// Leave out the chat template
    #[arg(long)]
    raw: bool,
    /// A system message for the chat template
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with_all = ["raw", "prompt_ids"])]
    system: Option<String>,
}

pub struct Prompt {
    pub tokens: Vec<u32>,
    /// Absent only if the prompt came as ids.
    pub tokenizer: Option<Tokenizer>,
    /// Whether the new tokens are an answer, and not more of the prompt's own text.
    pub is_chat: bool,
    /// What ends a turn of the chat. Some configs leave it out of their end tokens.
    pub end_of_turn: Option<u32>,
}

impl PromptArgs {
    /// The prompt, unless it is given as ids.
    pub fn text(&self) -> Result<Option<String>> {
        Ok(self.prompt_file.as_deref().map(text::read).transpose()?.or(self.prompt.clone()))
    }

    pub fn encode(&self, text: Option<String>, folder: &Path) -> Result<Prompt> {
        let raw =
            |tokens, tokenizer| Prompt { tokens, tokenizer, is_chat: false, end_of_turn: None };
        let Some(text) = text else {
            let tokenizer = folder.join("tokenizer.json").exists().then(|| Tokenizer::load(folder));
            return Ok(raw(self.prompt_ids.clone(), tokenizer.transpose()?));
        };
        let tokenizer = Tokenizer::load(folder)?;
        let template = if self.raw { None } else { ChatTemplate::load(folder)? };
        let Some(template) = template else {
            if self.system.is_some() {
                return Err(Error::input(
                    "--system needs a chat template, and the model has none; put the text in the prompt",
                ));
            }
            if !self.raw {
                note("the model has no chat template, so it continues the prompt, as with --raw");
            }
            return Ok(raw(tokenizer.encode(&text)?, Some(tokenizer)));
        };
        let system = self.system.iter().map(|text| Message::new("system", text));
        let messages: Vec<_> = system.chain([Message::new("user", text)]).collect();
        Ok(Prompt {
            tokens: tokenizer.encode_chat(&template, &messages)?,
            end_of_turn: template.end_token().and_then(|name| tokenizer.token(name)),
            tokenizer: Some(tokenizer),
            is_chat: true,
        })
    }
}
