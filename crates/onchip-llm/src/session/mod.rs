//! One text on its way through a model.

mod activations;
mod cache;
mod pass;
mod profile;
mod saved;

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use onchip::{KvCacheOptions, KvFormat, Recording, SpillOptions, SpillingKvCache, View};

use crate::error::{Error, Result, ensure};
use crate::model::Model;
use crate::sample::likeliest;
use crate::weights::{convert, size_of_element};
use activations::{Activations, LOGIT_ROWS, Scratch};
use cache::Cache;
use pass::Pass;
use profile::Profile;
pub use saved::SavedText;

/// How much memory a [`Session`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct SessionOptions {
    capacity: usize,
    chunk: usize,
    kv_format: Option<KvFormat>,
}

impl SessionOptions {
    /// Room for a text of this many tokens, which is at most the model's context.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, chunk: 512, kv_format: None }
    }

    /// The most tokens that go through the layers together. The default is 512.
    pub fn chunk(self, chunk: usize) -> Self {
        Self { chunk, ..self }
    }

    /// How keys and values are stored. The default is the model's [`dtype`](Model::dtype).
    pub fn kv_format(self, format: KvFormat) -> Self {
        Self { kv_format: Some(format), ..self }
    }
}

/// One text, with its cache. Feed it a prompt, and then each token that is chosen.
pub struct Session<'m> {
    /// The pass for one token.
    recording: Option<Recording>,
    pass: Pass<'m>,
    tokens: Vec<u32>,
    options: SessionOptions,
    /// What goes to the device, and what comes back. The first is f32 only to be aligned for any type.
    embeddings: Vec<f32>,
    logits: Vec<f32>,
}

impl<'m> Session<'m> {
    /// Allocates the cache and the activations.
    pub fn new(model: &'m Model, options: &SessionOptions) -> Result<Self> {
        Self::start(model, options, None)
    }

    /// As [`new`](Self::new), with the cache held to a memory budget. If it could outgrow that, its earlier
    /// tokens [spill to disk](SpillingKvCache). Weights and activations are outside the budget.
    pub fn with_budget(
        model: &'m Model,
        options: &SessionOptions,
        spill: &SpillOptions,
    ) -> Result<Self> {
        Self::start(model, options, Some(spill))
    }

    fn start(
        model: &'m Model,
        options: &SessionOptions,
        spill: Option<&SpillOptions>,
    ) -> Result<Self> {
        let (Model { device, config, .. }, SessionOptions { capacity, chunk, kv_format }) =
            (model, *options);
        ensure!(
            (1..=config.context()).contains(&capacity),
            InvalidInput,
            "a text of {capacity} tokens does not fit the model's context; give 1 to {}",
            config.context()
        );
        ensure!(chunk > 0, InvalidInput, "the chunk is 0 tokens; give at least 1");
        let chunk = chunk.min(capacity);
        let format = kv_format.or(KvFormat::of(model.dtype())).unwrap_or(KvFormat::F32);
        let shape = KvCacheOptions::new(format, config.kv_heads, config.head_dim);
        let cache = Cache::new(device, shape.layers(config.layers()), capacity, spill).map_err(
            |error| Error::from(error).about(format_args!("a cache for {capacity} tokens")),
        )?;
        let (x, scratch) = (Activations::new(model, chunk)?, Scratch::new(device)?);
        Ok(Self {
            recording: None,
            pass: Pass { model, cache, x, scratch, profile: Profile::new(false) },
            tokens: Vec::new(),
            options: options.chunk(chunk),
            embeddings: Vec::new(),
            logits: Vec::new(),
        })
    }

    /// Adds tokens to the text, and gives the logits of the one that would follow. After an error the text
    /// is as it was.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        self.extend(tokens, |session, chunk, end| match (chunk.len(), end == tokens.len()) {
            (count, false) => session.pass.layers(count, 0),
            (1, true) => session.decode().and_then(|()| session.read_logits(1)),
            (count, true) => {
                session.pass.layers(count, 1)?;
                session.make_logits(count - 1..count)
            }
        })?;
        Ok(&self.logits)
    }

    /// Adds tokens to the text, and gives the natural log of the probability of each but the first.
    pub fn score(&mut self, tokens: &[u32]) -> Result<Vec<f64>> {
        let vocabulary = self.pass.model.config.vocabulary;
        let mut scores = Vec::with_capacity(tokens.len());
        self.extend(tokens, |session, chunk, _| {
            session.pass.layers(chunk.len(), chunk.len())?;
            for first in (0..chunk.len()).step_by(LOGIT_ROWS) {
                session.make_logits(first..chunk.len().min(first + LOGIT_ROWS))?;
                for (logits, &next) in
                    session.logits.chunks(vocabulary).zip(&tokens[scores.len() + 1..])
                {
                    scores.push(log_probability(logits, next)?);
                }
            }
            Ok(())
        })?;
        Ok(scores)
    }

    /// Keeps the text's first `length` tokens.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        ensure!(
            length <= self.length(),
            InvalidInput,
            "cannot truncate the text to {length} tokens; it has only {}",
            self.length()
        );
        self.pass.cache.truncate(&self.pass.model.device, length)?;
        self.tokens.truncate(length);
        Ok(())
    }

    /// How many tokens the text has.
    pub fn length(&self) -> usize {
        self.tokens.len()
    }

    /// The text.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The most tokens that go through the layers together.
    pub fn chunk(&self) -> usize {
        self.options.chunk
    }

    /// The cache, if it is one that spills.
    pub fn spilling_cache(&self) -> Option<&SpillingKvCache> {
        match &self.pass.cache {
            Cache::Spilling(cache) => Some(cache),
            Cache::Paged(..) => None,
        }
    }

    /// How its keys and values are stored.
    pub fn kv_format(&self) -> KvFormat {
        self.pass.cache.format()
    }

    /// Whether a single token now takes one replay of a recorded pass, and not a launch for each operation.
    pub fn is_recorded(&self) -> bool {
        self.recording.is_some()
    }

    /// Runs `work`, and gives the time that each kind of operation took in it. A GPU is waited for after
    /// each one and replays nothing, so it is slower than usual.
    pub fn profile(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Vec<(&'static str, Duration)>> {
        self.pass.profile = Profile::new(true);
        let outcome = work(self);
        let profile = std::mem::replace(&mut self.pass.profile, Profile::new(false));
        outcome.map(|()| profile.totals)
    }

    /// Gets each chunk of the tokens ready, and has `run` take it from there. `run` is also told where the
    /// chunk ends.
    fn extend(
        &mut self,
        tokens: &[u32],
        mut run: impl FnMut(&mut Self, &[u32], usize) -> Result<()>,
    ) -> Result<()> {
        self.check(tokens)?;
        self.pass.profile.resume();
        let start = self.length();
        for chunk in tokens.chunks(self.options.chunk) {
            let end = self.length() + chunk.len() - start;
            if let Err(error) = self.embed(chunk).and_then(|()| run(self, chunk, end)) {
                self.truncate(start)?;
                return Err(error);
            }
            self.tokens.extend(chunk);
        }
        Ok(())
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        let (vocabulary, room) =
            (self.pass.model.config.vocabulary, self.options.capacity - self.length());
        ensure!(!tokens.is_empty(), InvalidInput, "there are no tokens; give at least one");
        ensure!(
            tokens.len() <= room,
            InvalidInput,
            "{} tokens do not fit in a session that has room for {room} more; give it a larger capacity",
            tokens.len()
        );
        let largest = tokens.iter().copied().fold(0, u32::max);
        ensure!(
            (largest as usize) < vocabulary,
            InvalidInput,
            "the model has no token {largest}; give ids below {vocabulary}, from the model's own tokenizer"
        );
        Ok(())
    }

    /// Makes room in the cache, and starts the stream from the tokens' embeddings.
    fn embed(&mut self, tokens: &[u32]) -> Result<()> {
        let (Model { device, embeddings: table, .. }, dtype) =
            (self.pass.model, self.pass.model.activation_dtype());
        self.pass.cache.reserve(device, tokens.len())?;
        let row_bytes = table.columns * size_of_element(dtype);
        self.embeddings.resize(tokens.len() * table.columns, 0.0);
        let bytes = &mut bytemuck::cast_slice_mut(&mut self.embeddings)[..tokens.len() * row_bytes];
        for (&token, row) in tokens.iter().zip(bytes.chunks_mut(row_bytes)) {
            convert(table.row(token as usize), table.dtype, row, dtype);
        }
        let rows = View::from_bytes(bytes, dtype, &[tokens.len(), table.columns])?;
        device.copy(rows, self.pass.x.stream.get_mut(&(0..tokens.len()))?)?;
        self.pass.charge("embed")
    }

    /// The pass for one token. It is the same kernels on the same memory every time, since the cache keeps
    /// its lengths on the device, so a device that can record it then only replays it.
    fn decode(&mut self) -> Result<()> {
        let (device, pass) = (&self.pass.model.device, &mut self.pass);
        let run = |pass: &mut Pass<'_>| pass.layers(1, 1).and_then(|()| pass.logits(&(0..1)));
        if !device.can_record() || pass.profile.is_on() || matches!(pass.cache, Cache::Spilling(_))
        {
            return run(pass);
        }
        if let Some(recording) = &self.recording {
            return Ok(recording.replay()?);
        }
        // Recording runs nothing. This run also compiles the kernels and sizes the scratch memory.
        run(pass)?;
        self.recording = Some(device.record(|| run(pass))?);
        Ok(())
    }

    fn make_logits(&mut self, rows: Range<usize>) -> Result<()> {
        self.pass.logits(&rows)?;
        self.read_logits(rows.len())
    }

    fn read_logits(&mut self, rows: usize) -> Result<()> {
        self.logits.resize(rows * self.pass.model.config.vocabulary, 0.0);
        self.pass.x.logits.read(&mut self.logits)?;
        self.pass.charge("read")
    }
}

fn log_probability(logits: &[f32], token: u32) -> Result<f64> {
    let (_, largest) = likeliest(logits)?;
    let total: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    Ok(f64::from(logits[token as usize] - largest) - total.ln())
}

impl fmt::Debug for Session<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({} of {} tokens)", self.length(), self.options.capacity)
    }
}
