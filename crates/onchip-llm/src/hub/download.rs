//! Fetching one file: resumed if it breaks off, and given its name only when it is whole.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use ring::digest::{Context, SHA256};

use super::cache::{create, is_hash, unwritable};
use super::client::{Client, Listing};
use crate::error::{Error, Result, ensure, error};

/// How many tries may end no further than an earlier one.
const MOST_FAILURES: usize = 3;
const PIECE: usize = 256 << 10;

/// Tells `progress` how many bytes there are so far. The caller holds the blob's lock.
pub(super) fn download(
    client: &Client<'_>,
    listing: &Listing,
    blob: &Path,
    progress: &mut dyn FnMut(u64),
) -> Result<()> {
    let path = blob.with_extension("incomplete");
    let mut draft = create(&path, |path| File::options().create(true).append(true).open(path))?;
    let unwritable = |cause| unwritable(&path, &cause);
    let mut have = draft.metadata().map_err(unwritable)?.len();
    let (mut furthest, mut failures) = (have, 0);
    while have != listing.size {
        let cause = match client.get(&listing.url, if have < listing.size { have } else { 0 }) {
            Ok((body, start)) => {
                draft.set_len(start).map_err(unwritable)?;
                have = start;
                // One byte more than was listed shows that the file is another.
                let body = body.take((listing.size - start).saturating_add(1));
                let broken = for_each_piece(body, |piece| {
                    draft.write_all(piece)?;
                    have += piece.len() as u64;
                    progress(have);
                    Ok(())
                });
                broken
                    .map_err(unwritable)?
                    .map_or("its length is wrong".into(), |cause| cause.to_string())
            }
            Err(error) if error.kind() == onchip::ErrorKind::Io => error.to_string(),
            Err(refusal) => return Err(refusal),
        };
        failures += usize::from(have <= furthest && have != listing.size);
        furthest = furthest.max(have);
        ensure!(
            failures < MOST_FAILURES,
            Io,
            "the download is truncated at {have} of {} bytes ({cause}); run again to resume it",
            listing.size
        );
    }
    draft.sync_all().map_err(unwritable)?;
    drop(draft);
    if is_hash(&listing.hash, 64) && !sha256(&path)?.eq_ignore_ascii_case(&listing.hash) {
        fs::remove_file(&path).map_err(unwritable)?;
        return Err(error!(
            Io,
            "the download is damaged: its SHA-256 is not the listed one; run again to fetch it anew"
        ));
    }
    fs::rename(&path, blob).map_err(unwritable)
}

/// Fails if `take` does. If reading does, it gives that error as its value.
fn for_each_piece(
    mut reader: impl Read,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<Option<io::Error>> {
    let mut piece = vec![0; PIECE];
    loop {
        match reader.read(&mut piece) {
            Ok(0) => return Ok(None),
            Ok(count) => take(&piece[..count])?,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Ok(Some(cause)),
        }
    }
}

fn sha256(path: &Path) -> Result<String> {
    let mut context = Context::new(&SHA256);
    let update = |piece: &[u8]| {
        context.update(piece);
        Ok(())
    };
    match File::open(path).and_then(|file| for_each_piece(file, update)) {
        Ok(None) => {
            Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
        }
        Ok(Some(cause)) | Err(cause) => Err(Error::unreadable(path, &cause)),
    }
}
