//! The arithmetic of attention's two products.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, error};

/// How attention multiplies. Reads and prints as `float` and `int8`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compute {
    /// In floating point, to the accuracy of the tensors' type.
    #[default]
    Float,
    /// Queries, keys, values and weights are rounded to 8 bits during the call, and multiplied as integers.
    /// Results are off by one or two percent. It runs on a CPU, and has no backward pass.
    Int8,
}

impl fmt::Display for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Float => "float",
            Self::Int8 => "int8",
        })
    }
}

impl FromStr for Compute {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "float" => Ok(Self::Float),
            "int8" => Ok(Self::Int8),
            _ => Err(error!(InvalidInput, "compute is {text:?}; use float or int8")),
        }
    }
}
