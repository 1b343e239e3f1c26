//! The crate as its users call it. `tests/test_models.py` holds its logits to those of transformers.

mod checkpoint;
mod config;
mod fuzzing;
#[cfg(feature = "hub")]
mod hub;
#[cfg(feature = "hub")]
mod mock_hub;
mod sample;
mod saved;
mod session;
mod support;
mod text;
