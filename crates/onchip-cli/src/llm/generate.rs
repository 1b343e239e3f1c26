//! `onchip generate`.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use onchip_llm::{Model, Sampler, Session, TextStream};
use safetensors::tensor::{Dtype, TensorView};
use serde_json::json;

use super::model::{self, ModelArgs};
use super::prompt::{Prompt, PromptArgs};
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
    model: ModelArgs,
}

#[derive(Default)]
struct Answer {
    tokens: Vec<u32>,
    text: String,
    /// Kept only for `--logits`.
    logits: Vec<u8>,
    has_ended: bool,
    /// Until the first new token, and from there to the last.
    prefill: Duration,
    decode: Duration,
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    let (sampler, seed) = sampler(args)?;
    let text = args.prompt.text()?;
    args.logits.as_deref().map(check_logits_path).transpose()?;
    let device = args.model.device.open()?;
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
    let mut session = args.model.session(&model, length + most.saturating_sub(1))?;
    let ends = model.config().end_tokens().iter().copied().chain(prompt.end_of_turn);
    let ends: Vec<_> = ends.filter(|_| !args.ignore_eos).collect();
    let mut generator = Generator {
        session: &mut session,
        sampler,
        ends: &ends,
        keep_logits: args.logits.is_some(),
        printer,
    };
    let answer = generator.run(&prompt, most)?;
    if let Some(path) = &args.logits {
        save_logits(path, &answer, model.config().vocabulary())?;
    }

    let count = answer.tokens.len();
    let (stop, reason) = match count {
        _ if answer.has_ended => ("end", ""),
        _ if count == args.max_tokens => ("max_tokens", "; stopped by --max-tokens"),
        _ if count == most => ("context", "; stopped because the model's context is full"),
        _ => return Ok(Verdict::Success),
    };
    let prefill = (count > 0).then(|| length as f64 / answer.prefill.as_secs_f64());
    let decode = (count > 1).then(|| (count - 1) as f64 / answer.decode.as_secs_f64());
    if !printer.is_json() {
        let [prefill, decode] = [prefill, decode]
            .map(|rate| rate.map(|rate| format!(" ({rate:.1}/s)")).unwrap_or_default());
        note(format_args!(
            "{length} prompt tokens{prefill} and {count} new{decode} on {}{reason}",
            device.id()
        ));
    }
    let json = json!({
        "text": prompt.tokenizer.is_some().then_some(answer.text),
        "tokens": answer.tokens,
        "prompt_tokens": prompt.tokens,
        "stop": stop,
        "seed": seed,
        "prefill_tokens_per_s": prefill,
        "decode_tokens_per_s": decode,
        "recorded": session.is_recorded(),
    });
    printer.result("", &args.model.json(&model, &session, json))?;
    Ok(Verdict::Success)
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
    printer: Printer,
}

impl Generator<'_, '_> {
    /// Prints up to `most` new tokens as they come, or their ids if there is no tokenizer. It stops early if
    /// nothing reads them any more.
    fn run(&mut self, prompt: &Prompt, most: usize) -> Result<Answer> {
        let earlier = if prompt.is_chat { &[] } else { &prompt.tokens[..] };
        let mut stream =
            prompt.tokenizer.as_ref().map(|tokenizer| TextStream::new(tokenizer, earlier));
        let (mut answer, start) = (Answer::default(), Instant::now());
        while answer.tokens.len() < most && !answer.has_ended {
            let last = answer.tokens.last();
            let logits = self.session.feed(last.map_or(&prompt.tokens, std::slice::from_ref))?;
            let (token, is_first) = (self.sampler.sample(logits)?, last.is_none());
            if is_first {
                answer.prefill = start.elapsed();
            }
            answer.decode = start.elapsed() - answer.prefill;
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

/// A slip of the hand must not put logits in the place of weights.
fn check_logits_path(path: &Path) -> Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if path.exists() && name.starts_with("model") && path.with_file_name("config.json").exists() {
        return Err(Error::input(format!(
            "--logits {} is a model's own file; name another",
            path.display()
        )));
    }
    file::check_writable(path)
}

fn save_logits(path: &Path, answer: &Answer, vocabulary: usize) -> Result<()> {
    let bytes = TensorView::new(Dtype::F32, vec![answer.tokens.len(), vocabulary], &answer.logits)
        .and_then(|logits| safetensors::serialize([("logits", logits)], None))
        .map_err(|error| Error::failed(error).about(path.display()))?;
    file::write_whole(path, &[&bytes])
}
