//! How a CPU call was fitted into its memory.

use std::fmt;

/// The ways to fit a call into a budget, from the fastest down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryStrategy {
    /// The tiles that it would have with no budget.
    Full,
    /// The largest tiles that fit.
    Fitted,
    /// The smallest tiles there are, written straight to the output.
    Smallest,
    /// Keys and values come from a file, a piece at a time.
    Streamed,
}

impl MemoryStrategy {
    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Fitted => "fitted",
            Self::Smallest => "smallest",
            Self::Streamed => "streamed",
        }
    }
}

/// The tiles, threads and working memory of a CPU call. It prints as the choice and its reason.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// What was chosen.
    pub strategy: MemoryStrategy,
    /// The most threads that compute.
    pub threads: usize,
    /// The rows of queries in a block, and the keys in a tile.
    pub tile: (usize, usize),
    /// When streamed, the tokens in a piece.
    pub piece_tokens: Option<usize>,
    /// The working memory that it takes, beside its inputs and results.
    pub bytes: usize,
    /// What it would take with no budget.
    pub full_bytes: usize,
    /// The smallest budget that would do.
    pub least_bytes: usize,
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { threads, tile: (rows, keys), bytes, full_bytes, least_bytes, .. } = *self;
        let plural = if threads == 1 { "" } else { "s" };
        write!(f, "tiles of {rows}x{keys} on {threads} thread{plural} in {bytes} bytes: ")?;
        match (self.piece_tokens, self.strategy) {
            (Some(tokens), _) => {
                write!(f, "k and v are read from the file {tokens} tokens at a time")
            }
            (_, MemoryStrategy::Full) => write!(f, "the fastest choice fits"),
            (_, MemoryStrategy::Smallest) => write!(f, "only the smallest tiles fit"),
            _ => write!(f, "the largest tiles that fit, as the fastest need {full_bytes}"),
        }?;
        write!(f, " (the least that would do is {least_bytes})")
    }
}
