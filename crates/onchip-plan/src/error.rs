//! The planner's one error type.

use std::{fmt, io};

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
    /// The verifier rejected the solver's placement, which is a fault in the planner.
    Unsound,
    /// The description's file could not be read, for this reason.
    Io(io::ErrorKind),
}

/// The figures behind a failure to fit, in bytes or columns.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Shortage {
    pub shortfall: u64,
    pub capacity: u64,
    pub lower_bound: u64,
    pub best: u64,
    pub peak: Vec<(String, u64)>,
}

/// An error, with a message that names the cause and the mend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    pub(crate) shortage: Option<Box<Shortage>>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), shortage: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn with_shortage(self, shortage: Shortage) -> Self {
        Self { shortage: Some(Box::new(shortage)), ..self }
    }

    /// Says where the error is.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    pub(crate) fn in_buffer(self, name: &str) -> Self {
        self.within(format_args!("buffer {name:?}"))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The bytes or columns that are lacking: the least that is proven for [`ErrorKind::CannotFit`], and what
    /// the best placement found is over by for [`ErrorKind::NotFound`].
    pub fn shortfall(&self) -> Option<u64> {
        self.shortage.as_ref().map(|shortage| shortage.shortfall)
    }

    /// The buffers that are live when most memory is, largest first, with their sizes.
    pub fn peak(&self) -> &[(String, u64)] {
        self.shortage.as_ref().map_or(&[], |shortage| &shortage.peak)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
