//! `onchip bench`: speed beside the device's measured ceilings.

pub mod attention;
pub mod data;
pub mod decode;
mod linear;
mod matrices;
#[cfg(feature = "models")]
mod model;
mod norm;
mod pool;
mod sampled;
pub mod shape;
pub mod timing;
pub mod verify;
pub mod workload;

use crate::common::{Printer, Result, Verdict};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time attention on one shape, or on a grid of them
    Attention(attention::Args),
    /// Time one step of decoding over a KV cache, beside the memory's bandwidth
    Decode(decode::Args),
    /// Time a linear layer, with dense or quantised weights
    Linear(linear::Args),
    /// Time norms, softmax and elementwise operations, beside the memory's bandwidth
    Norm(norm::Args),
    /// Time a language model on a prompt, and on new tokens
    #[cfg(feature = "models")]
    Model(model::Args),
}

pub fn run(command: &Command, printer: Printer) -> Result<Verdict> {
    match command {
        Command::Attention(args) => attention::run(args, printer),
        Command::Decode(args) => decode::run(args, printer),
        Command::Linear(args) => linear::run(args, printer),
        Command::Norm(args) => norm::run(args, printer),
        #[cfg(feature = "models")]
        Command::Model(args) => model::run(args, printer),
    }
}
