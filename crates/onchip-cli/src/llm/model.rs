//! The flags that choose a model, and how it is held.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use indicatif::DecimalBytes;
use onchip::{KvFormat, SpillOptions};
use onchip_llm::{Config, Hub, Model, Progress, Session, SessionOptions, WeightType};
use serde_json::{Value, json};

use super::progress;
use crate::common::device::DeviceArgs;
use crate::common::{Error, Result, note, warn};

/// For clap: `#[command(flatten)]`.
#[derive(clap::Args)]
pub struct ModelArgs {
    /// A model's folder, or its name on the Hugging Face Hub: owner/name or owner/name@revision
    pub model: PathBuf,
    /// stored, f32, int8 or int4. The last two take a group size and a zero point, as in int4-g128-zp
    #[arg(long, value_name = "TYPE", default_value = "stored")]
    pub weights: WeightType,
    /// f32, f16, bf16, fp8, fp8-e5m2, int16, int8 or int4 [default: the stored type; f32 with --weights f32]
    #[arg(long, value_name = "FORMAT")]
    kv_format: Option<KvFormat>,
    /// The most tokens that go through the layers together [default: 512]
    #[arg(long, value_name = "N")]
    chunk: Option<NonZeroUsize>,
    #[command(flatten)]
    pub device: DeviceArgs,
}

impl ModelArgs {
    /// The model's folder, once anything that it lacks is downloaded.
    pub fn folder(&self) -> Result<PathBuf> {
        match self.model.metadata() {
            Ok(found) if found.is_dir() => Ok(self.model.clone()),
            Ok(_) => Err(Error::input(format!(
                "{} is a file; give the folder that has config.json and the safetensors weights",
                self.model.display()
            ))),
            Err(_) => download(&self.model.to_string_lossy()),
        }
    }

    pub fn session<'m>(&self, model: &'m Model, capacity: usize) -> Result<Session<'m>> {
        Ok(Session::new(model, &self.options(capacity))?)
    }

    pub fn session_within<'m>(
        &self,
        model: &'m Model,
        capacity: usize,
        spill: &SpillOptions,
    ) -> Result<Session<'m>> {
        Session::with_budget(model, &self.options(capacity), spill)
            .map_err(|error| Error::from(error).about("--memory-budget"))
    }

    fn options(&self, capacity: usize) -> SessionOptions {
        let options = self
            .kv_format
            .into_iter()
            .fold(SessionOptions::new(capacity), SessionOptions::kv_format);
        self.chunk.map_or(options, |chunk| options.chunk(chunk.get()))
    }

    /// The type of the weights, by its own name if they are as stored.
    pub fn weights_name(&self, model: &Model) -> String {
        match self.weights {
            WeightType::Stored => model.dtype().to_string(),
            chosen => chosen.to_string(),
        }
    }

    /// A command's own keys, and then those that tell how the model ran.
    pub fn json(&self, model: &Model, session: &Session<'_>, mut own: Value) -> Value {
        own["device"] = json!(model.device().id().to_string());
        own["device_name"] = json!(model.device().info().name);
        own["power"] = json!(self.device.power.to_string());
        own["weights"] = json!(self.weights_name(model));
        own["activations"] = json!(model.activation_dtype().name());
        own["kv_format"] = json!(session.kv_format().name());
        own
    }
}

/// Reads a config or a folder's, with a warning for whatever has no effect.
pub fn config(path: &Path) -> Result<Config> {
    let config = Config::read(path)?;
    if !config.unknown_keys().is_empty() {
        warn(format_args!(
            "the config has keys that onchip does not know, and runs without: {}",
            config.unknown_keys().join(", ")
        ));
    }
    if path.join("adapter_config.json").exists() {
        warn("the folder has an adapter, which onchip does not apply; merge it into the weights");
    }
    Ok(config)
}

fn download(name: &str) -> Result<PathBuf> {
    let no_bars = std::env::var("HF_HUB_DISABLE_PROGRESS_BARS")
        .is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"));
    let (mut current, mut bar) = (String::new(), None);
    let folder = Hub::from_env()?.fetch(name, |progress| match progress {
        Progress::Downloading { file, done, total, .. } => {
            if current != file {
                (current, bar) = (file.into(), None);
                note(format_args!("downloading {file} ({})", DecimalBytes(total)));
                bar = (!no_bars).then(|| {
                    progress::bar(file, total, "{decimal_bytes}, {decimal_bytes_per_sec}")
                });
            }
            bar.iter().for_each(|bar| bar.set_position(done));
        }
        Progress::UsingCache(cause) => {
            warn(format_args!("using the cached copy of {name}: {cause}"))
        }
        _ => {}
    });
    Ok(folder?)
}
