//! The planner's one error type.

use std::fmt;

/// The result of a planner call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The description is wrong or beyond a stated limit.
    Invalid,
    /// It is proven that no placement fits the capacity.
    CannotFit,
    /// The search stopped at its limit. A placement may exist.
    NotFound,
    /// The verifier rejected a placement.
    Unsound,
}

/// An error, with a message that names the cause and the mend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    shortfall: Option<u64>,
}

impl Error {
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Invalid, message: message.into(), shortfall: None }
    }

    pub(crate) fn cannot_fit(message: String, shortfall: u64) -> Self {
        Self { kind: ErrorKind::CannotFit, message, shortfall: Some(shortfall) }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// How much more capacity the best placement found needs, in bytes or columns.
    pub fn shortfall(&self) -> Option<u64> {
        self.shortfall
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
