//! `onchip perplexity`.

use std::path::PathBuf;
use std::time::Instant;

use onchip_llm::{Model, Tokenizer};
use serde_json::json;

use super::model::{self, ModelArgs};
use super::{progress, text};
use crate::common::{Error, Printer, Result, Verdict};

/// A model that has a shorter context uses its own.
const USUAL_CONTEXT: usize = 512;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// A text file
    file: PathBuf,
    /// Cut the file's tokens into whole chunks of this many [default: 512]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    let text = text::read(&args.file)?;
    let device = args.model.device.open()?;
    let folder = args.model.folder()?;
    let longest = model::config(&folder)?.context();
    let context = args.context.unwrap_or(USUAL_CONTEXT.min(longest));
    if !(2..=longest).contains(&context) {
        return Err(Error::input(format!(
            "--context is {context}; give 2 to {longest}, which is the model's context"
        )));
    }
    let tokens = Tokenizer::load(&folder)?.encode(&text)?;
    let chunks = tokens.len() / context;
    if chunks == 0 {
        return Err(Error::input(format!(
            "{} has {} tokens, which is not one whole chunk of {context}; give a longer text, or lower --context",
            args.file.display(),
            tokens.len()
        )));
    }

    let model = Model::load(&device, &folder, args.model.weights)?;
    let mut session = args.model.session(&model, context)?;
    let (mut loss, start) = (0.0, Instant::now());
    for chunk in progress::bar("scoring", chunks as u64, "{pos} of {len} chunks")
        .wrap_iter(tokens.chunks_exact(context))
    {
        session.truncate(0)?;
        loss -= session.score(chunk)?.iter().sum::<f64>();
    }
    let (scored, seconds) = (chunks * (context - 1), start.elapsed().as_secs_f64());
    let perplexity = (loss / scored as f64).exp();
    let json = json!({
        "perplexity": perplexity,
        "context": context,
        "chunks": chunks,
        "scored_tokens": scored,
        "file_tokens": tokens.len(),
        "seconds": seconds,
    });
    let text = format!("perplexity {perplexity:.4} over {scored} tokens, in chunks of {context}");
    printer.result(text, &args.model.json(&model, &session, json))?;
    Ok(Verdict::Success)
}
