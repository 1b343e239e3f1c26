//! Descriptions in files: CSV for plain intervals, TOML or JSON for everything.

mod csv;
mod description;
mod number;
mod program;
mod types;

use std::borrow::Cow;
use std::io::Read;
use std::path::Path;

use crate::limits::MAX_INPUT_BYTES;
use crate::{Error, ErrorKind, Planner, Result};
use description::{Description, Versioned};

/// Parsing TOML takes about a hundred times its size in memory.
const MAX_TOML_BYTES: u64 = 8 << 20;

fn check_size(bytes: u64, limit: u64) -> Result<()> {
    if bytes > limit {
        return Err(Error::invalid(format!(
            "the input is beyond the limit of {} MiB: split the problem",
            limit >> 20
        )));
    }
    Ok(())
}

/// Reads UTF-8 or UTF-16, with or without a byte-order mark, and anything else as Windows-1252.
fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    check_size(bytes.len() as u64, MAX_INPUT_BYTES)?;
    let guess = match bytes {
        [1..=255, 0, 1..=255, 0, ..] => encoding_rs::UTF_16LE,
        [0, 1..=255, 0, 1..=255, ..] => encoding_rs::UTF_16BE,
        _ if std::str::from_utf8(bytes).is_ok() => encoding_rs::UTF_8,
        _ => encoding_rs::WINDOWS_1252,
    };
    let text = guess.decode(bytes).0;
    if text.contains('\0') {
        return Err(Error::invalid("this is not a text file: save it as CSV or TOML"));
    }
    Ok(if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n").into()
    } else {
        text
    })
}

impl Planner {
    /// Reads a CSV, TOML or JSON description, told apart by the extension or else by the contents.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || {
            let file = std::fs::File::open(path).map_err(unreadable)?;
            check_size(file.metadata().map_err(unreadable)?.len(), MAX_INPUT_BYTES)?;
            let bytes = read_within_limit(file)?;
            match path
                .extension()
                .map(|extension| extension.to_string_lossy().to_ascii_lowercase())
                .as_deref()
            {
                Some("csv" | "tsv") => Self::from_csv(bytes),
                Some("toml") => Self::from_toml(bytes),
                Some("json") => Self::from_json(bytes),
                _ => Self::from_reader(&bytes[..]),
            }
        };
        read().map_err(|error| error.within(path.display()))
    }

    /// Reads a CSV, TOML or JSON description, told apart by the contents.
    pub fn from_reader(reader: impl Read) -> Result<Self> {
        let bytes = read_within_limit(reader)?;
        let text = decode(&bytes)?;
        let is_toml = |line: &str| {
            line.starts_with("[[")
                || line.split_once('=').is_some_and(|(key, _)| key.trim() == "buffer")
        };
        if text.trim_start().starts_with('{') {
            Self::from_json(&bytes)
        } else if text.lines().map(str::trim_start).any(is_toml) {
            Self::from_toml(&bytes)
        } else {
            csv::parse(&text)
        }
    }

    /// Reads the columns `id`, `lower`, `upper` and `size`, and optionally `alignment`, `offset` and `gaps`.
    ///
    /// The planner has no capacity until it is given one.
    pub fn from_csv(bytes: impl AsRef<[u8]>) -> Result<Self> {
        csv::parse(&decode(bytes.as_ref())?)
    }

    /// Whether it was read from CSV, so that [`Plan::to_csv`](crate::Plan::to_csv) gives the same table back.
    pub fn is_from_csv(&self) -> bool {
        self.notes.is_csv
    }

    /// Whether that table lacks some of the file's text: a title, a comment or a column with no name.
    #[doc(hidden)]
    pub fn csv_leaves_text_out(&self) -> bool {
        self.notes.leaves_text_out
    }

    /// Reads a TOML description of format version 1.
    pub fn from_toml(bytes: impl AsRef<[u8]>) -> Result<Self> {
        let text = decode(bytes.as_ref())?;
        check_size(text.len() as u64, MAX_TOML_BYTES)?;
        if text.trim().is_empty() {
            return Err(Error::invalid("the file is empty: describe a [[buffer]]"));
        }
        let parsed = toml::from_str(&text).map_err(|error: toml::de::Error| {
            let line = error.span().map_or(1, |span| {
                text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1
            });
            Error::invalid(format!("line {line}: {}", error.message().trim_end()))
        });
        Description::build(parsed, || toml::from_str::<Versioned>(&text).ok())
    }

    /// Reads a JSON description, which has the same keys as a TOML one.
    pub fn from_json(bytes: impl AsRef<[u8]>) -> Result<Self> {
        let text = decode(bytes.as_ref())?;
        let mut reader = serde_json::Deserializer::from_str(&text);
        let parsed = serde_path_to_error::deserialize(&mut reader)
            .map_err(|error| Error::invalid(error.to_string()));
        let parsed = parsed.and_then(|description| {
            reader.end().map(|()| description).map_err(|error| Error::invalid(error.to_string()))
        });
        Description::build(parsed, || serde_json::from_str::<Versioned>(&text).ok())
    }
}

fn unreadable(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Io(error.kind()), format!("cannot read it: {error}"))
}

fn read_within_limit(reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    check_size(bytes.len() as u64, MAX_INPUT_BYTES)?;
    Ok(bytes)
}
