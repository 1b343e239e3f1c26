//! How a CPU trades speed for energy.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, error};

/// Which cores a CPU's calls use, and how their threads wait. Reads and prints in lower case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PowerMode {
    /// The little cores if there are two kinds, and otherwise half of all. Idle threads sleep at once.
    Saver,
    /// Every core. Idle threads spin for 100 microseconds.
    #[default]
    Balanced,
    /// Every core. Idle threads spin for 5 milliseconds, so that few calls have to wake them.
    Performance,
}

impl fmt::Display for PowerMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Saver => "saver",
            Self::Balanced => "balanced",
            Self::Performance => "performance",
        })
    }
}

impl FromStr for PowerMode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut all = [Self::Saver, Self::Balanced, Self::Performance].into_iter();
        all.find(|mode| mode.to_string().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            error!(InvalidInput, "unknown power mode {text:?}; use saver, balanced or performance")
        })
    }
}
