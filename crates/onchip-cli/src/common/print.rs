//! Results go to standard output and all else to standard error. Unlike `println!`, nothing here panics.

use std::fmt::Display;
use std::io::{self, Write};

use serde_json::Value;

/// Prints a command's result as text or, with `--json`, as one object.
#[derive(Clone, Copy, Debug)]
pub struct Printer {
    json: bool,
}

impl Printer {
    pub fn new(json: bool) -> Self {
        Self { json }
    }

    pub fn is_json(self) -> bool {
        self.json
    }

    /// Prints the whole result, or its last part, in the form that was asked for.
    pub fn result(self, text: impl Display, json: &Value) -> super::Result<()> {
        if self.json { write(format_args!("{json:#}")) } else { write(text) }
    }

    /// Prints a part of the text at once. With `--json` it counts as progress.
    pub fn line(self, text: impl Display) -> super::Result<()> {
        if self.json {
            note(text);
            return Ok(());
        }
        write(text)
    }

    /// Prints a part of a line at once, or nothing with `--json`. It gives false if the reader has gone away.
    #[cfg(feature = "models")]
    pub fn piece(self, text: &str) -> super::Result<bool> {
        if self.json { Ok(true) } else { send(text) }
    }
}

/// Ends the text with one newline. A reader that has gone away, such as `head`, is no fault.
fn write(text: impl Display) -> super::Result<()> {
    let text = text.to_string();
    let text = text.trim_end_matches('\n');
    if text.is_empty() {
        return Ok(());
    }
    send(&format!("{text}\n")).map(drop)
}

/// Whether anything still reads standard output.
fn send(text: &str) -> super::Result<bool> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(super::Error::failed(format!("cannot write to standard output: {error}")))
        }
        sent => Ok(sent.is_ok()),
    }
}

/// Tells of progress on standard error.
pub fn note(text: impl Display) {
    // There is nowhere left to report a failure to.
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Warns on standard error.
pub fn warn(text: impl Display) {
    note(format_args!("warning: {text}"));
}
