//! Reading a file. Nothing in it is trusted.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::index::{HEADER_BYTES, damaged};
use super::{Index, Packer, Record, Rows, TokenShape, checksum};
use crate::error::{Error, Result, ensure, error};
use crate::{KvCacheOptions, KvFormat, positional};

/// A file that [`KvCache::save`](crate::KvCache::save) wrote, opened to be restored.
///
/// Opening checks all but the chunks, which a restore checks. It goes on reading the same file if a later
/// save takes its name.
#[derive(Debug)]
pub struct SavedKv {
    path: PathBuf,
    file: File,
    index: Index,
    /// The bytes of the chunks, and the checksum that the first continues.
    chunks: (Range<u64>, u64),
    limit: usize,
}

impl SavedKv {
    /// Refuses, by its cause, a file that is damaged, truncated, of a later version or of another kind.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let open = || {
            // Opening a pipe would wait for its writer.
            let is_file = fs::metadata(path).map_err(unreadable)?.is_file();
            ensure!(is_file, InvalidInput, "it is not an ordinary file; name a KV cache file");
            let (mut file, mut header) = (File::open(path).map_err(unreadable)?, Vec::new());
            let length = file.metadata().map_err(unreadable)?.len();
            (&file).take(HEADER_BYTES as u64).read_to_end(&mut header).map_err(unreadable)?;
            let (index, sum) =
                Index::parse(&header, length, |bytes| file.read_exact(bytes).map_err(unreadable))?;
            let chunks = (file.stream_position().map_err(unreadable)?..length, sum);
            Ok(Self { path: path.into(), file, index, chunks, limit: usize::MAX })
        };
        open().map_err(|error| error.about(path.display()))
    }

    /// Keeps only the first `tokens` of each sequence. The file stays as it is.
    #[must_use]
    pub fn truncated(self, tokens: usize) -> Self {
        Self { limit: self.limit.min(tokens), ..self }
    }

    /// The options of a cache that can take it. Any page size will do.
    pub fn options(&self) -> KvCacheOptions {
        self.index.shape.options()
    }

    /// How the tokens are stored.
    pub fn format(&self) -> KvFormat {
        self.index.shape.format
    }

    /// How many layers it holds.
    pub fn layers(&self) -> usize {
        self.index.shape.layers
    }

    /// The heads of keys and values.
    pub fn kv_heads(&self) -> usize {
        self.index.shape.kv_heads
    }

    /// The size of a key head.
    pub fn head_dim(&self) -> usize {
        self.index.shape.sizes[0]
    }

    /// The size of a value head.
    pub fn value_dim(&self) -> usize {
        self.index.shape.sizes[1]
    }

    /// The tokens of each sequence, in the order in which they were saved.
    pub fn lengths(&self) -> Vec<usize> {
        let mut lengths = vec![0; self.index.records.len()];
        self.records().for_each(|record| lengths[record.place] = record.length);
        lengths
    }

    /// The free pages of this size that restoring it takes.
    pub fn pages(&self, page_size: usize) -> usize {
        let size = page_size.max(1);
        let own = self.records().filter(|record| record.shared < record.length);
        own.map(|x| x.length.div_ceil(size) - x.shared / size).fold(0, usize::saturating_add)
    }

    /// What [`SaveOptions::metadata`](crate::SaveOptions::metadata) was given.
    pub fn metadata(&self) -> &[u8] {
        &self.index.metadata
    }

    /// In the file's order, as far as they are wanted.
    pub(crate) fn records(&self) -> impl Iterator<Item = Record> {
        self.index.records.iter().map(|&record| Record {
            shared: record.shared.min(self.limit),
            length: record.length.min(self.limit),
            ..record
        })
    }

    /// Starts on the chunks, for a cache with these options.
    pub(crate) fn reader(&self, options: &KvCacheOptions) -> Result<Reader<'_>> {
        let (path, shape, wanted) =
            (self.path.display(), self.index.shape, TokenShape::of(options));
        ensure!(
            shape == wanted,
            InvalidInput,
            "{path} holds {shape}, but the cache is {wanted}; make the cache as the file is, or name another file"
        );
        let longest = self.records().map(|record| record.length).max().unwrap_or(0);
        ensure!(
            longest <= options.longest(),
            InvalidInput,
            "{path} has a sequence of {longest} tokens, which passes the max_length of {}; make a cache with a larger max_length, or restore fewer tokens",
            options.longest()
        );
        let (left, sum) = self.chunks.clone();
        Ok(Reader { saved: self, left, sum, rows: Rows::new(shape), packer: Packer::default() })
    }
}

pub(crate) struct Reader<'a> {
    saved: &'a SavedKv,
    /// The bytes that are still to be read.
    left: Range<u64>,
    sum: u64,
    rows: Rows,
    packer: Packer,
}

impl Reader<'_> {
    /// Gives `take` each layer and run of tokens that a record has of its own. Records come in their order.
    pub fn record(
        &mut self,
        number: usize,
        mut take: impl FnMut(usize, Range<usize>, &Rows) -> Result<()>,
    ) -> Result<()> {
        let SavedKv { path, index, limit, .. } = self.saved;
        for tokens in index.records[number].chunks(index.chunk_tokens) {
            let wanted = tokens.start..tokens.end.min(*limit);
            for layer in 0..index.shape.layers {
                self.chunk(tokens.len(), !wanted.is_empty())
                    .map_err(|error| error.about(path.display()))?;
                if !wanted.is_empty() {
                    take(layer, wanted.clone(), &self.rows)?;
                }
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        match self.left.is_empty() {
            true => Ok(()),
            false => {
                Err(damaged("it goes on after its last chunk").about(self.saved.path.display()))
            }
        }
    }

    fn chunk(&mut self, tokens: usize, unpack: bool) -> Result<()> {
        let start = self.left.start;
        let fault = |what: &str| damaged(&format!("the chunk at byte {start} {what}"));
        let mut read = |bytes: &mut [u8]| {
            let offset = self.left.start;
            self.left.start += bytes.len() as u64;
            match self.left.start <= self.left.end {
                true => positional::read(&self.saved.file, offset, bytes).map_err(unreadable),
                false => Err(fault("runs past the end")),
            }
        };
        let (mut length, mut sum) = ([0; 4], [0; 8]);
        read(&mut length)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > self.saved.index.shape.most_packed_bytes(tokens) {
            return Err(fault("is longer than its tokens"));
        }
        let packed = self.packer.room(length);
        read(packed).and_then(|()| read(&mut sum))?;
        self.sum = checksum(self.sum, packed);
        if self.sum != u64::from_le_bytes(sum) {
            return Err(fault("fails its checksum"));
        }
        if unpack && !self.packer.unpack(tokens, &mut self.rows)? {
            return Err(fault("does not unpack to its tokens"));
        }
        Ok(())
    }
}

fn unreadable(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => {
            error!(InvalidInput, "it was truncated while it was read; save the cache again")
        }
        _ => error!(Io, "cannot read it: {cause}; check the path").caused_by(&cause),
    }
}
