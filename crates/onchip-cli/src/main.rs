//! The `onchip` command.

mod attention;
mod bench;
mod cache;
mod check;
mod common;
mod devices;
mod explain;
#[cfg(feature = "models")]
mod llm;
mod plan;
mod tune;

use std::error::Error;
use std::num::{IntErrorKind, ParseIntError};
use std::process::ExitCode;

use clap::error::ContextKind;
use clap::{Parser, Subcommand};

use common::{Printer, Result, Verdict};

/// Exact FlashAttention, fitted to the chip in hand.
#[derive(Parser)]
#[command(name = "onchip", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run attention on the tensors of a safetensors file
    Attention(attention::Args),
    /// Stream text from a language model
    #[cfg(feature = "models")]
    Generate(llm::generate::Args),
    /// Measure how well a language model predicts a text
    #[cfg(feature = "models")]
    Perplexity(llm::perplexity::Args),
    /// Place buffers in shared memory and tensor memory
    Plan(plan::Args),
    /// Measure speed beside the device's ceilings
    #[command(subcommand)]
    Bench(bench::Command),
    /// Time every kernel that fits an NVIDIA card, and remember the quickest
    Tune(tune::Args),
    /// Show what was detected, and which kernels it gets
    Devices,
    /// Run the conformance suite on this machine's devices
    Check(check::Args),
    /// Show which kernels a chip would get, their memory, and why others lost
    #[command(subcommand)]
    Explain(explain::Command),
    /// List, warm or clear the compiled kernels
    Cache(cache::Args),
}

fn run(command: Command, printer: Printer) -> Result<Verdict> {
    match command {
        Command::Attention(args) => attention::run(&args, printer),
        #[cfg(feature = "models")]
        Command::Generate(args) => llm::generate::run(&args, printer),
        #[cfg(feature = "models")]
        Command::Perplexity(args) => llm::perplexity::run(&args, printer),
        Command::Plan(args) => plan::run(&args, printer),
        Command::Bench(command) => bench::run(&command, printer),
        Command::Tune(args) => tune::run(&args, printer),
        Command::Devices => devices::run(printer),
        Command::Check(args) => check::run(&args, printer),
        Command::Explain(command) => explain::run(&command, printer),
        Command::Cache(args) => cache::run(&args, printer),
    }
}

/// The standard library words a count of 0 in terms of its own types.
fn reword_zero(error: clap::Error) -> clap::Error {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<ParseIntError>());
    match (cause.map(ParseIntError::kind), error.get(ContextKind::InvalidArg)) {
        (Some(IntErrorKind::Zero), Some(flag)) => {
            clap::Error::raw(error.kind(), format!("{flag} is 0; give at least 1\n"))
        }
        _ => error,
    }
}

fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| reword_zero(error).exit());
    common::exit_code(run(cli.command, Printer::new(cli.json)))
}
