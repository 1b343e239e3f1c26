//! What every subcommand shares.

pub mod board;
pub mod device;
mod error;
pub mod file;
pub mod kv;
pub mod passes;
mod print;
pub mod scores;
pub mod size;
pub mod target;
pub mod variant;

pub use error::{Error, Result, Verdict, exit_code};
pub use print::{Printer, note, warn};
