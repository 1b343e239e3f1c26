//! `onchip bench model`.

use std::fmt::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use onchip_llm::{Model, Sampler, Session};
use serde_json::{Map, json};

use super::timing::median;
use crate::common::{Error, Printer, Result, Verdict};
use crate::llm::model::{self, ModelArgs};

#[derive(clap::Args)]
#[command(mut_arg("model", |arg| arg.help("A model's folder or hub name, or a bare config.json for random weights")))]
pub struct Args {
    /// Tokens that are in the cache before the prompt, and before the new tokens
    #[arg(long, value_name = "N", default_value = "0")]
    depth: usize,
    /// Tokens in the prompt
    #[arg(long, value_name = "N", default_value = "512")]
    prompt_tokens: NonZeroUsize,
    /// Tokens to decode, one at a time
    #[arg(long, value_name = "N", default_value = "64")]
    new_tokens: NonZeroUsize,
    /// Time each this many times, and take the median
    #[arg(long, value_name = "N", default_value = "3")]
    repeat: NonZeroUsize,
    /// Also time each kind of operation, in a run of its own
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    model: ModelArgs,
}

type Profile = Vec<(&'static str, Duration)>;

struct Measured {
    tokens: usize,
    time: Duration,
    profile: Option<Profile>,
}

impl Measured {
    fn rate(&self) -> f64 {
        self.tokens as f64 / self.time.as_secs_f64()
    }

    /// Seconds for each token.
    fn operations(&self) -> impl Iterator<Item = (&'static str, f64)> {
        self.profile
            .iter()
            .flatten()
            .map(|&(name, time)| (name, time.as_secs_f64() / self.tokens as f64))
    }
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    let (depth, prompt_tokens, new_tokens) =
        (args.depth, args.prompt_tokens.get(), args.new_tokens.get());
    let device = args.model.device.open()?;
    let (path, is_random) = locate(&args.model)?;
    let config = model::config(&path)?;
    let (capacity, context) =
        (depth.saturating_add(prompt_tokens.max(new_tokens)), config.context());
    if capacity > context {
        return Err(Error::input(format!(
            "this needs a context of {capacity} tokens, but the model's is {context}; lower --depth, --prompt-tokens or --new-tokens"
        )));
    }
    // Any ids will do. A large prime step spreads them over the table.
    let tokens: Vec<_> = (0..capacity as u64)
        .map(|index| (index * 7919 % config.vocabulary() as u64) as u32)
        .collect();

    let start = Instant::now();
    let model = match is_random {
        true => Model::random(&device, config, args.model.weights)?,
        false => Model::load(&device, &path, args.model.weights)?,
    };
    device.synchronize()?;
    let load_seconds = start.elapsed().as_secs_f64();
    let mut session = args.model.session(&model, capacity)?;
    let (cached, fresh) = tokens.split_at(depth);
    if depth > 0 {
        session.feed(cached)?;
    }
    let prefill = measure(args, &mut session, &fresh[..prompt_tokens], prompt_tokens)?;
    let decode = measure(args, &mut session, &fresh[..new_tokens], 1)?;
    let ceiling = device.measure_ceilings(model.activation_dtype())?.bytes_per_second;
    let weight_rate = model.weight_bytes() as f64 * decode.rate();

    let mut text = format!(
        "{} ({}), {:.0}M parameters, {}{} weights, {} cache, {depth} tokens cached\n\
         prefill {:>10.1} tokens/s over {prompt_tokens}\n\
         decode  {:>10.1} tokens/s over {new_tokens}, reading weights at {:.1} GB/s: {:.0}% of the bandwidth\n",
        device.id(),
        device.info().name,
        model.config().parameters() as f64 / 1e6,
        if is_random { "random " } else { "" },
        args.model.weights_name(&model),
        session.kv_format(),
        prefill.rate(),
        decode.rate(),
        weight_rate / 1e9,
        100.0 * weight_rate / ceiling,
    );
    if args.profile {
        text += &profile_table(&prefill, &decode);
    }
    let profile = |measured: &Measured| {
        measured
            .operations()
            .map(|(name, seconds)| (name.into(), seconds.into()))
            .collect::<Map<_, _>>()
    };
    let json = json!({
        "prefill_tokens_per_s": prefill.rate(),
        "decode_tokens_per_s": decode.rate(),
        "weight_bytes": model.weight_bytes(),
        "weight_bytes_per_s": weight_rate,
        "ceilings": { "bytes_per_s": ceiling },
        "share_of_ceiling": weight_rate / ceiling,
        "depth": depth,
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "parameters": model.config().parameters(),
        "random_weights": is_random,
        "load_seconds": load_seconds,
        "recorded": session.is_recorded(),
        "profile": args.profile.then(|| json!({ "prefill": profile(&prefill), "decode": profile(&decode) })),
    });
    printer.result(text, &args.model.json(&model, &session, json))?;
    Ok(Verdict::Success)
}

/// The folder or config, and whether there are no weights to go with it.
fn locate(args: &ModelArgs) -> Result<(PathBuf, bool)> {
    let path: &Path = &args.model;
    if path.extension().is_some_and(|extension| extension == "json") && !path.is_dir() {
        return Ok((path.into(), true));
    }
    let folder = args.folder()?;
    let is_bare = folder.read_dir().is_ok_and(|entries| entries.count() == 1);
    Ok((folder, is_bare))
}

/// Feeds the tokens `step` at a time after those that are cached. Each step also chooses a token, which
/// checks that the logits are finite.
fn measure(
    args: &Args,
    session: &mut Session<'_>,
    tokens: &[u32],
    step: usize,
) -> Result<Measured> {
    let mut sampler = Sampler::greedy();
    let mut run = |session: &mut Session<'_>, tokens: &[u32]| {
        let start = Instant::now();
        for step in tokens.chunks(step) {
            sampler.sample(session.feed(step)?)?;
        }
        let time = start.elapsed();
        session.truncate(args.depth).map(|()| time)
    };
    // This compiles the kernels, and brings mapped weights into memory.
    run(session, &tokens[..step])?;
    let times = (0..args.repeat.get()).map(|_| run(session, tokens)).collect::<Result<_, _>>()?;
    let profile = args.profile.then(|| session.profile(|session| run(session, tokens).map(drop)));
    Ok(Measured { tokens: tokens.len(), time: median(times), profile: profile.transpose()? })
}

fn profile_table(prefill: &Measured, decode: &Measured) -> String {
    let mut table = format!("{:<12}{:>16}{:>16}\n", "us a token", "prefill", "decode");
    let share = |measured: &Measured, name| {
        let total: f64 = measured.operations().map(|(_, seconds)| seconds).sum();
        let seconds = measured
            .operations()
            .find(|&(other, _)| other == name)
            .map_or(0.0, |(_, seconds)| seconds);
        format!("{:>11.1}{:>4.0}%", seconds * 1e6, 100.0 * seconds / total)
    };
    for (name, _) in decode.operations() {
        let _ = writeln!(table, "{name:<12}{}{}", share(prefill, name), share(decode, name));
    }
    table
}
