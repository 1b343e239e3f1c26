//! Runs Llama, Mistral, Qwen2 and Qwen3 from Hugging Face safetensors, on nothing but onchip's public API.
//!
//! ```no_run
//! use onchip::Device;
//! use onchip_llm::{Model, Sampler, Session, SessionOptions, Tokenizer, WeightType};
//!
//! let model = Model::load(&Device::auto()?, "SmolLM2-135M", WeightType::Stored)?;
//! let tokenizer = Tokenizer::load("SmolLM2-135M")?;
//! let mut session = Session::new(&model, &SessionOptions::new(64))?;
//!
//! let logits = session.feed(&tokenizer.encode("The capital of France is")?)?;
//! println!("{}", tokenizer.decode(&[Sampler::greedy().sample(logits)?])?);
//! # Ok::<(), onchip_llm::Error>(())
//! ```
//!
//! To see how a transformer is put together from onchip's operations, read `src/session/pass.rs`.

mod config;
mod error;
mod files;
#[cfg(feature = "hub")]
mod hub;
mod model;
mod sample;
mod session;
mod text;
mod weights;

pub use config::Config;
pub use error::{Error, Result};
#[cfg(feature = "hub")]
pub use hub::{Hub, Progress};
pub use model::{Model, WeightType};
pub use sample::Sampler;
pub use session::{SavedText, Session, SessionOptions};
pub use text::{ChatTemplate, Message, TextStream, Tokenizer};
