//! Text files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::common::{Error, Result};

/// A tokenizer needs about a hundred times as much memory.
const MOST_BYTES: u64 = 16 << 20;

/// Reads UTF-8, or UTF-16 with its byte-order mark. The mark is dropped, and CRLF becomes a newline.
pub fn read(path: &Path) -> Result<String> {
    let (name, mut bytes) = (path.display(), Vec::new());
    File::open(path)
        .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::input(format!("cannot read {name}: {error}; check the path")))?;
    if bytes.len() as u64 > MOST_BYTES {
        return Err(Error::input(format!(
            "{name} is over {} MiB; use a part of it",
            MOST_BYTES >> 20
        )));
    }
    let utf16 = |unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => {
            char::decode_utf16(pairs.iter().copied().map(unit)).map(|next| next.ok()).collect()
        }
        _ => None,
    };
    let text: Option<String> = match bytes[..] {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    // UTF-32, and UTF-16 with no mark, would pass for text with NULs between its letters.
    let text = text
        .filter(|text| !text.contains('\0'))
        .ok_or_else(|| Error::input(format!("{name} is not UTF-8 text; save it as that")))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).replace("\r\n", "\n"))
}
