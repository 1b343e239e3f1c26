//! How a command ends.

use std::fmt::Display;
use std::process::ExitCode;

use onchip::ErrorKind;

use super::print::note;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The answer of a command that ran to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Exit code 0.
    Success,
    /// Exit code 1: a check failed, or nothing was found. The command has already said so.
    Failure,
}

impl Verdict {
    pub fn of(success: bool) -> Self {
        if success { Self::Success } else { Self::Failure }
    }
}

/// One message that names the cause and the mend.
#[derive(Debug)]
pub struct Error {
    message: String,
    code: u8,
}

impl Error {
    /// Exit code 2: a file, tensor or flag is wrong, or asks for what this machine lacks.
    pub fn input(message: impl Display) -> Self {
        Self { message: message.to_string(), code: 2 }
    }

    /// Exit code 1: the input was sound, but the work failed.
    pub fn failed(message: impl Display) -> Self {
        Self { message: message.to_string(), code: 1 }
    }

    /// Puts a further hint after the message.
    pub fn noting(self, hint: impl Display) -> Self {
        Self { message: format!("{}; {hint}", self.message), ..self }
    }

    /// Puts the file or flag at fault before the message.
    pub fn about(self, subject: impl Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    fn of_kind(kind: ErrorKind, message: impl Display) -> Self {
        match kind {
            ErrorKind::Compile | ErrorKind::Driver => Self::failed(message),
            _ => Self::input(message),
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<onchip::Error> for Error {
    fn from(error: onchip::Error) -> Self {
        Self::of_kind(error.kind(), error)
    }
}

#[cfg(feature = "models")]
impl From<onchip_llm::Error> for Error {
    fn from(error: onchip_llm::Error) -> Self {
        Self::of_kind(error.kind(), error)
    }
}

/// Prints the error, if there is one.
pub fn exit_code(result: Result<Verdict>) -> ExitCode {
    match result {
        Ok(Verdict::Success) => ExitCode::SUCCESS,
        Ok(Verdict::Failure) => ExitCode::FAILURE,
        Err(Error { message, code }) => {
            note(format_args!("error: {message}"));
            ExitCode::from(code)
        }
    }
}
