//! The flags that put a text's keys and values on disk: between runs, and beyond a memory budget.

use std::path::PathBuf;

use onchip::{Codec, SaveOptions, SaveReport, SpillOptions};
use onchip_llm::{SavedText, Session};
use serde_json::{Value, json};

use crate::common::{Error, Result, file, size};

/// For clap: `#[command(flatten)]`.
#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("on_disk").multiple(true))]
pub struct StorageArgs {
    /// Start from as much of this file's text as the prompt shares, and leave the new text in it
    #[arg(long, value_name = "FILE", group = "on_disk")]
    pub prompt_cache: Option<PathBuf>,
    /// Hold the keys and values in memory to this size, such as 64MiB, and spill the rest to disk
    #[arg(long, value_name = "SIZE", value_parser = size::parse, group = "on_disk")]
    memory_budget: Option<usize>,
    /// Where to spill [default: the temporary folder]
    #[arg(long, value_name = "DIR", requires = "memory_budget")]
    spill_dir: Option<PathBuf>,
    /// How keys and values are packed on disk: none, lz4, snappy or zstd [default: lz4]
    #[arg(long, value_name = "CODEC", requires = "on_disk")]
    kv_codec: Option<Codec>,
}

/// What became of the prompt cache.
#[derive(Default)]
pub struct Reuse {
    /// The prompt's tokens that came from it.
    pub tokens: usize,
    /// The text that it had.
    earlier: Vec<u32>,
    saved: Option<SaveReport>,
}

impl StorageArgs {
    pub fn spill(&self) -> Option<SpillOptions> {
        let options = SpillOptions::new(self.memory_budget?).codec(self.codec());
        Some(self.spill_dir.iter().fold(options, |options, folder| options.folder(folder)))
    }

    /// Finds what can be found wrong before the model is loaded, and gives the earlier text if there is one.
    pub fn open(&self) -> Result<Option<SavedText>> {
        if let Some(folder) = self.spill_dir.as_ref().filter(|folder| !folder.is_dir()) {
            let subject = format_args!("--spill-dir {}", folder.display());
            return Err(
                Error::input("there is no such folder; make it, or name another").about(subject)
            );
        }
        let Some(path) = &self.prompt_cache else { return Ok(None) };
        file::check_apart_from_messages(path)?;
        let is_used = path.metadata().is_ok_and(|found| !found.is_file() || found.len() > 0);
        let saved = is_used.then(|| SavedText::open(path)).transpose().map_err(about_cache)?;
        SaveOptions::new().codec(self.codec()).check(path).map_err(about_cache)?;
        Ok(saved)
    }

    /// Leaves the session's text in the prompt cache, unless that has it already.
    pub fn save(&self, session: &mut Session<'_>, reuse: &mut Reuse) -> Result<()> {
        if let Some(path) = &self.prompt_cache
            && !reuse.earlier.starts_with(session.tokens())
        {
            let report = session.save(path, self.codec());
            reuse.saved =
                Some(report.map_err(|error| Error::failed(error).about("--prompt-cache"))?);
        }
        Ok(())
    }

    /// Lines for standard error, and the values of `prompt_cache` and `memory` in JSON.
    pub fn describe(&self, session: &Session<'_>, reuse: &Reuse) -> (Vec<String>, [Value; 2]) {
        let (codec, bytes) = (self.codec().name(), |bytes: u64| size::format(bytes as usize));
        let mut lines = Vec::new();
        let cache = self.prompt_cache.as_ref().map(|path| {
            let saved = reuse.saved.map(|report| {
                let (tokens, size, ratio) =
                    (session.length(), bytes(report.file_bytes), report.ratio());
                let path = path.display();
                lines.push(format!(
                    "saved {tokens} tokens to {path} in {size} ({codec}, ratio {ratio:.2})"
                ));
                json!({
                    "tokens": tokens,
                    "codec": codec,
                    "raw_bytes": report.raw_bytes,
                    "file_bytes": report.file_bytes,
                    "ratio": ratio,
                })
            });
            json!({ "reused_tokens": reuse.tokens, "saved": saved })
        });
        let memory = self.memory_budget.map(|budget| {
            let (tokens, size) = session
                .spilling_cache()
                .map_or((0, 0), |x| (x.spilled_tokens(), x.spilled_bytes()));
            if tokens > 0 {
                let (budget, size) = (size::format(budget), bytes(size));
                lines.push(format!(
                    "spilled {tokens} tokens to disk in {size} ({codec}), to stay within {budget}"
                ));
            }
            json!({ "budget_bytes": budget, "spilled_tokens": tokens, "spilled_bytes": size })
        });
        (lines, [cache.into(), memory.into()])
    }

    fn codec(&self) -> Codec {
        self.kv_codec.unwrap_or_default()
    }
}

/// Starts the session from what `prompt` has in common with the saved text.
pub fn restore(
    session: &mut Session<'_>,
    saved: Option<SavedText>,
    prompt: &[u32],
) -> Result<Reuse> {
    let Some(saved) = saved else { return Ok(Reuse::default()) };
    let earlier = saved.tokens().to_vec();
    // The last token has to be fed, for its logits.
    let tokens = session.restore(saved, &prompt[..prompt.len() - 1]).map_err(about_cache)?;
    Ok(Reuse { tokens, earlier, saved: None })
}

fn about_cache(error: impl Into<Error>) -> Error {
    error.into().about("--prompt-cache")
}
