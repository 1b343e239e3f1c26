//! Writing a file.

use std::io::{self, BufWriter, Seek, Write};
use std::ops::Range;
use std::path::Path;

use super::draft::Draft;
use super::{Codec, Index, Packer, Rows, checksum};
use crate::error::{Error, Result, error};

/// How a cache is saved.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct SaveOptions<'a> {
    pub(crate) codec: Codec,
    pub(crate) metadata: &'a [u8],
}

impl<'a> SaveOptions<'a> {
    /// LZ4, and no metadata.
    pub fn new() -> Self {
        Self::default()
    }

    /// How the chunks are packed.
    pub fn codec(self, codec: Codec) -> Self {
        Self { codec, ..self }
    }

    /// Up to 64 MiB of the caller's own, such as the tokens and the model that they went through.
    pub fn metadata(self, metadata: &'a [u8]) -> Self {
        Self { metadata, ..self }
    }

    /// Fails if a save to `path` would be refused, so that a program can say so before it does long work.
    pub fn check(&self, path: impl AsRef<Path>) -> Result<()> {
        self.codec.check()?;
        Draft::beside(path.as_ref()).map(drop).map_err(|cause| cannot_write(path.as_ref(), &cause))
    }
}

/// What a save wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SaveReport {
    /// The keys and values before they were packed. Shared tokens count once.
    pub raw_bytes: u64,
    /// The whole file.
    pub file_bytes: u64,
}

impl SaveReport {
    /// The raw bytes over the file's.
    pub fn ratio(&self) -> f64 {
        self.raw_bytes as f64 / self.file_bytes as f64
    }
}

/// `fill` is given a record's place, a layer and tokens, and rows that are of the size for those.
pub(crate) fn write(
    path: &Path,
    index: &Index,
    codec: Codec,
    mut fill: impl FnMut(usize, usize, Range<usize>, &mut Rows) -> Result<()>,
) -> Result<SaveReport> {
    let failed = |cause: io::Error| cannot_write(path, &cause);
    codec.check()?;
    index.check_limits()?;
    let draft = Draft::beside(path).map_err(failed)?;
    let (mut out, mut file_bytes) = (BufWriter::new(draft.file()), 0);
    let mut put = |parts: [&[u8]; 3]| {
        file_bytes += parts.iter().map(|part| part.len() as u64).sum::<u64>();
        parts.iter().try_for_each(|part| out.write_all(part)).map_err(failed)
    };
    let (body, mut sum) = index.body();
    put([&index.header(0), &body, &sum.to_le_bytes()])?;

    let (mut rows, mut packer, mut raw_bytes) = (Rows::new(index.shape), Packer::default(), 0);
    for record in &index.records {
        for tokens in record.chunks(index.chunk_tokens) {
            for layer in 0..index.shape.layers {
                rows.resize(tokens.len());
                fill(record.place, layer, tokens.clone(), &mut rows)?;
                let packed = packer.pack(&rows, codec);
                sum = checksum(sum, packed);
                put([&(packed.len() as u32).to_le_bytes(), packed, &sum.to_le_bytes()])?;
                raw_bytes += (tokens.len() * index.shape.bytes()) as u64;
            }
        }
    }
    out.rewind()
        .and_then(|()| out.write_all(&index.header(file_bytes)))
        .and_then(|()| out.flush())
        .map_err(failed)?;
    drop(out);
    draft.finish().map_err(failed)?;
    Ok(SaveReport { raw_bytes, file_bytes })
}

fn cannot_write(path: &Path, cause: &io::Error) -> Error {
    let path = path.display();
    match cause.kind() {
        io::ErrorKind::AlreadyExists => error!(
            InvalidInput,
            "{path} is not a KV cache file, so it is not replaced; name another file, or delete it"
        ),
        _ => error!(
            Io,
            "cannot write {path}: {cause}; any earlier file is as it was; name a file in a folder that exists, has room and may be written to"
        )
        .caused_by(cause),
    }
}
