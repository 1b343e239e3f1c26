//! Text from tokens that come one at a time.

use super::Tokenizer;
use crate::error::Result;

/// Gives each token's text as soon as it is certain. A character may span several tokens, and a token's
/// leading space may depend on what came before it.
#[derive(Debug)]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The last tokens whose text was given out, and then those whose text was not.
    tokens: Vec<u32>,
    given: usize,
}

impl<'a> TextStream<'a> {
    /// A stream that continues the text of `earlier`, which may be empty.
    pub fn new(tokenizer: &'a Tokenizer, earlier: &[u32]) -> Self {
        Self { tokenizer, tokens: earlier.to_vec(), given: earlier.len() }
    }

    /// The text that this token completes. It is empty in the middle of a character.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.tokens.push(token);
        let text = self.held_text()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.tokens.drain(..self.given);
        self.given = self.tokens.len();
        Ok(text)
    }

    /// The text that was held back, with U+FFFD for a character that never ended.
    pub fn finish(self) -> Result<String> {
        self.held_text()
    }

    fn held_text(&self) -> Result<String> {
        let (given, held) = self.tokens.split_at(self.given);
        match self.tokenizer.decode(&self.tokens)?.strip_prefix(&self.tokenizer.decode(given)?) {
            Some(text) => Ok(text.into()),
            // To some decoders, a lone byte spoils the whole characters just before it.
            None => self.tokenizer.decode(held),
        }
    }
}
