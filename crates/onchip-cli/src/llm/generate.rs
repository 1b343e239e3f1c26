//! `onchip generate`.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use onchip_llm::{Model, Sampler, Session, TextStream};
use safetensors::tensor::{Dtype, TensorView};
use serde_json::json;

use super::allowance::{Allowance, AllowanceArgs, Spent};
use super::model::{self, ModelArgs};
use super::prompt::{Prompt, PromptArgs};
use super::storage::{self, StorageArgs};
use crate::common::{Error, Printer, Result, Verdict, file, note};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    prompt: PromptArgs,
    /// The most new tokens
    #[arg(long, value_name = "N", default_value = "512")]
    max_tokens: usize,
    /// Divides the logits; 0 takes the likeliest token [default: 0, or 1 with --top-p or --seed]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Draw only from the likeliest tokens whose probabilities add up to this [default: 1]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Makes the draws the same each time [default: a new one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Go on after a token that ends the text
    #[arg(long)]
    ignore_eos: bool,
    /// Write the logits that each new token was chosen from to a safetensors file
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
    #[command(flatten)]
    storage: StorageArgs,
    #[command(flatten)]
    allowance: AllowanceArgs,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Default)]
struct Answer {
    tokens: Vec<u32>,
    text: String,
    /// Kept only for `--logits`.
    logits: Vec<u8>,
    has_ended: bool,
    spent: Option<Spent>,
    /// Until the first new token, and from there to the last.
    prefill: Duration,
    decode: Duration,
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    let (sampler, seed) = sampler(args)?;
    let text = args.prompt.text()?;
    args.logits.as_deref().map(|path| check_logits_path(path, &args.storage)).transpose()?;
    let saved = args.storage.open()?;
    let device = args.model.device.open()?;
    args.allowance.check(&device)?;
    let folder = args.model.folder()?;
    let context = model::config(&folder)?.context();
    let prompt = args.prompt.encode(text, &folder)?;
    let length = prompt.tokens.len();
    if length == 0 {
        return Err(Error::input("the prompt has no tokens; give some text"));
    } else if length > context {
        return Err(Error::input(format!(
            "the prompt has {length} tokens, but the model's context is {context}; shorten it"
        )));
    }

    let model = Model::load(&device, &folder, args.model.weights)?;
    // The last new token is never fed back, so it takes no room.
    let most = args.max_tokens.min(context - length + 1);
    let capacity = length + most.saturating_sub(1);
    let mut session = match args.storage.spill() {
        Some(spill) => args.model.session_within(&model, capacity, &spill)?,
        None => args.model.session(&model, capacity)?,
    };
    let mut reuse = storage::restore(&mut session, saved, &prompt.tokens)?;
    let ends = model.config().end_tokens().iter().copied().chain(prompt.end_of_turn);
    let ends: Vec<_> = ends.filter(|_| !args.ignore_eos).collect();
    let mut generator = Generator {
        session: &mut session,
        sampler,
        ends: &ends,
        keep_logits: args.logits.is_some(),
        fills_cache: args.storage.prompt_cache.is_some(),
        allowance: args.allowance.start(&device),
        printer,
    };
    let answer = generator.run(&prompt, most)?;
    let (time, joules) = (generator.allowance.elapsed(), generator.allowance.joules());
    // Over a shorter time, a counter may not have moved at all.
    let joules = joules.filter(|&joules| joules > 0.0);
    if let Some(path) = &args.logits {
        save_logits(path, &answer, model.config().vocabulary())?;
    }
    // The answer is still printed if this fails.
    let saving = args.storage.save(&mut session, &mut reuse).map(|()| Verdict::Success);

    let count = answer.tokens.len();
    let (stop, reason) = match answer.spent {
        _ if answer.has_ended => ("end", ""),
        Some(Spent::Time) => ("time_budget", "; stopped by --time-budget"),
        Some(Spent::Energy) => ("energy_budget", "; stopped by --energy-budget"),
        None if count == args.max_tokens => ("max_tokens", "; stopped by --max-tokens"),
        None if count == most => ("context", "; stopped because the model's context is full"),
        None => return saving,
    };
    let prefill =
        (count > 0).then(|| (length - reuse.tokens) as f64 / answer.prefill.as_secs_f64());
    let decode = (count > 1).then(|| (count - 1) as f64 / answer.decode.as_secs_f64());
    let (lines, [prompt_cache, memory]) = args.storage.describe(&session, &reuse);
    if !printer.is_json() {
        let [prefill, decode] = [prefill, decode]
            .map(|rate| rate.map(|rate| format!(" ({rate:.1}/s)")).unwrap_or_default());
        let reused = if reuse.tokens > 0 {
            format!(", {} of them cached,", reuse.tokens)
        } else {
            String::new()
        };
        let energy = joules.map(|joules| format!(", which used {joules:.1} J")).unwrap_or_default();
        note(format_args!(
            "{length} prompt tokens{prefill}{reused} and {count} new{decode} on {}{energy}{reason}",
            device.id()
        ));
        lines.iter().for_each(note);
    }
    let json = json!({
        "text": prompt.tokenizer.is_some().then_some(answer.text),
        "tokens": answer.tokens,
        "prompt_tokens": prompt.tokens,
        "stop": stop,
        "seed": seed,
        "seconds": time.as_secs_f64(),
        "joules": joules,
        "prefill_tokens_per_s": prefill,
        "decode_tokens_per_s": decode,
        "recorded": session.is_recorded(),
        "prompt_cache": prompt_cache,
        "memory": memory,
    });
    printer.result("", &args.model.json(&model, &session, json))?;
    saving
}

/// Also gives the seed, if anything is drawn.
fn sampler(args: &Args) -> Result<(Sampler, Option<u64>)> {
    let draws = args.top_p.is_some() || args.seed.is_some();
    let temperature = args.temperature.unwrap_or(if draws { 1.0 } else { 0.0 });
    // Small enough to survive a JSON reader that has only doubles.
    let seed = args.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32);
    let about = |flag| move |error| Error::from(error).about(flag);
    let sampler = Sampler::new(temperature, seed).map_err(about("--temperature"))?;
    let sampler = sampler.top_p(args.top_p.unwrap_or(1.0)).map_err(about("--top-p"))?;
    Ok((sampler, (temperature > 0.0).then_some(seed)))
}

struct Generator<'a, 'm> {
    session: &'a mut Session<'m>,
    sampler: Sampler,
    ends: &'a [u32],
    keep_logits: bool,
    /// Whether the prompt is fed even if no new token is wanted.
    fills_cache: bool,
    allowance: Allowance,
    printer: Printer,
}

impl Generator<'_, '_> {
    /// Prints up to `most` new tokens as they come, or their ids if there is no tokenizer. It stops early if
    /// nothing reads them any more.
    fn run(&mut self, prompt: &Prompt, most: usize) -> Result<Answer> {
        let earlier = if prompt.is_chat { &[] } else { &prompt.tokens[..] };
        let mut stream =
            prompt.tokenizer.as_ref().map(|tokenizer| TextStream::new(tokenizer, earlier));
        let mut answer = Answer::default();
        while !answer.has_ended {
            let unfed = match prompt.tokens.get(self.session.length()..) {
                Some(rest @ [_, ..]) if most > 0 || self.fills_cache => rest,
                _ if answer.tokens.len() == most => break,
                _ => &answer.tokens[answer.tokens.len() - 1..],
            };
            // A long prompt can be stopped between its chunks.
            let step = if self.allowance.is_limited() { self.session.chunk() } else { usize::MAX };
            let step = &unfed[..unfed.len().min(step)];
            answer.spent = self.allowance.ask(step.len());
            if answer.spent.is_some() {
                break;
            }
            let logits = self.session.feed(step)?;
            if step.len() < unfed.len() || most == 0 {
                continue;
            }
            let (token, is_first) = (self.sampler.sample(logits)?, answer.tokens.is_empty());
            if is_first {
                answer.prefill = self.allowance.elapsed();
            }
            answer.decode = self.allowance.elapsed() - answer.prefill;
            if self.keep_logits {
                answer.logits.extend(logits.iter().flat_map(|logit| logit.to_le_bytes()));
            }
            answer.tokens.push(token);
            answer.has_ended = self.ends.contains(&token);
            let piece = match &mut stream {
                Some(_) if answer.has_ended => break,
                Some(stream) => stream.push(token)?,
                None => format!("{}{token}", if is_first { "" } else { "," }),
            };
            answer.text += &piece;
            if !self.printer.piece(&piece)? {
                return Ok(answer);
            }
        }
        let rest = stream.map(TextStream::finish).transpose()?.unwrap_or_default();
        answer.text += &rest;
        self.printer.piece(&(rest + "\n"))?;
        Ok(answer)
    }
}

/// A slip of the hand must not put logits in the place of a prompt, a model's file or the prompt cache.
fn check_logits_path(path: &Path, storage: &StorageArgs) -> Result<()> {
    if storage.prompt_cache.as_deref().is_some_and(|cache| file::is_same(cache, path)) {
        return Err(Error::input("--logits and --prompt-cache name one file; give each its own"));
    }
    if path.metadata().is_ok_and(|old| old.is_file() && old.len() > 0) && !holds_logits(path) {
        return Err(Error::input(format!(
            "--logits {} holds something else, so it is not replaced; name another file, or delete it",
            path.display()
        )));
    }
    file::check_writable(path)
}

fn holds_logits(path: &Path) -> bool {
    const LONGEST_HEADER: u64 = 256;
    let names = || -> std::io::Result<serde_json::Map<_, _>> {
        // In safetensors, the header follows its length.
        let (mut file, mut length) = (File::open(path)?, [0; 8]);
        file.read_exact(&mut length)?;
        Ok(serde_json::from_reader(file.take(u64::from_le_bytes(length).min(LONGEST_HEADER)))?)
    };
    names().is_ok_and(|names| names.keys().eq(["logits"]))
}

fn save_logits(path: &Path, answer: &Answer, vocabulary: usize) -> Result<()> {
    let bytes = TensorView::new(Dtype::F32, vec![answer.tokens.len(), vocabulary], &answer.logits)
        .and_then(|logits| safetensors::serialize([("logits", logits)], None))
        .map_err(|error| Error::failed(error).about(path.display()))?;
    file::write_whole(path, &[&bytes])
}
