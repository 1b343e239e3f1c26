//! The one error type.

use std::{fmt, io};

/// A result whose error is onchip's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong, for callers that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A shape, stride, value or option is wrong.
    InvalidInput,
    /// A tensor has the wrong element type.
    WrongType,
    /// The request makes sense, but this device or build cannot honour it.
    Unsupported,
    /// The device, its driver or its compiler is missing.
    DeviceUnavailable,
    /// Memory ran out. The device stays usable.
    OutOfMemory,
    /// A kernel did not compile.
    Compile,
    /// The driver reported a failure.
    Driver,
    /// A file or folder could not be read or written.
    Io,
    /// The caller stopped the call through its [`Progress`](crate::Progress).
    Cancelled,
}

/// A failure, with a message that names its cause and how to mend it.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    io_kind: Option<io::ErrorKind>,
    message: Box<str>,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, io_kind: None, message: message.into() }
    }

    pub(crate) fn caused_by(self, cause: &io::Error) -> Self {
        Self { io_kind: Some(cause.kind()), ..self }
    }

    /// Puts the file at fault before the message.
    #[cfg(feature = "kv-files")]
    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message).into(), ..self }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What the system said of the file, for an [`ErrorKind::Io`] that came from it.
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        self.io_kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// An [`Error`] of the given kind with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error::error!($($error)+)),
        }
    };
}

pub(crate) use {ensure, error};
