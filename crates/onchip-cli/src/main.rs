//! The `onchip` command.

mod check;
mod common;

use std::process::ExitCode;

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
    /// Run the conformance suite on this machine's devices
    Check(check::Args),
}

fn run(command: Command, printer: Printer) -> Result<Verdict> {
    match command {
        Command::Check(args) => check::run(&args, printer),
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    common::exit_code(run(cli.command, Printer::new(cli.json)))
}
