//! Turns onchip's errors into Python's.

use std::io;

use onchip::ErrorKind;
use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};

pyo3::import_exception!(onchip._errors, UnsupportedError);

pub type Result<T> = std::result::Result<T, Failure>;

/// An error of onchip's or of Python's, so that `?` takes both.
pub struct Failure(PyErr);

impl From<onchip::Error> for Failure {
    fn from(error: onchip::Error) -> Self {
        Self(exception(&error, error.to_string()))
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

/// The error, said of the tensor called `name`.
pub fn about(name: &str, error: onchip::Error) -> Failure {
    Failure(exception(&error, format!("{name}: {error}")))
}

fn exception(error: &onchip::Error, message: String) -> PyErr {
    match error.kind() {
        ErrorKind::InvalidInput => PyValueError::new_err(message),
        ErrorKind::WrongType => PyTypeError::new_err(message),
        ErrorKind::Unsupported => UnsupportedError::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        // This picks the subclass of OSError, such as FileNotFoundError.
        ErrorKind::Io => {
            io::Error::new(error.io_kind().unwrap_or(io::ErrorKind::Other), message).into()
        }
        _ => PyRuntimeError::new_err(message),
    }
}
