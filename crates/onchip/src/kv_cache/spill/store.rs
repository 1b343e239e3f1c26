//! The nameless file that chunks spill to.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, ensure, error};
use crate::kv_cache::files::{Codec, Packer, Rows, checksum};

/// Where one chunk lies.
pub(super) struct Extent {
    offset: u64,
    bytes: usize,
    checksum: u64,
}

pub(super) struct Store {
    file: File,
    folder: PathBuf,
    end: u64,
    codec: Codec,
    packer: Packer,
}

impl Store {
    pub fn new(folder: Option<&Path>, codec: Codec) -> Result<Self> {
        let (folder, codec) =
            (folder.map_or_else(std::env::temp_dir, Path::to_owned), codec.check()?);
        let file = tempfile::tempfile_in(&folder).map_err(|cause| failure(&folder, &cause))?;
        Ok(Self { file, folder, end: 0, codec, packer: Packer::default() })
    }

    pub fn bytes(&self) -> u64 {
        self.end
    }

    pub fn write(&mut self, rows: &Rows) -> Result<Extent> {
        let (offset, packed) = (self.end, self.packer.pack(rows, self.codec));
        (self.file.seek(SeekFrom::Start(offset)))
            .and_then(|_| self.file.write_all(packed))
            .map_err(|cause| failure(&self.folder, &cause))?;
        self.end += packed.len() as u64;
        Ok(Extent { offset, bytes: packed.len(), checksum: checksum(0, packed) })
    }

    pub fn read(&mut self, extent: &Extent, tokens: usize, rows: &mut Rows) -> Result<()> {
        let packed = self.packer.room(extent.bytes);
        (self.file.seek(SeekFrom::Start(extent.offset)))
            .and_then(|_| self.file.read_exact(packed))
            .map_err(|cause| failure(&self.folder, &cause))?;
        ensure!(
            checksum(0, packed) == extent.checksum && self.packer.unpack(tokens, rows)?,
            Io,
            "a chunk that was spilled to {} came back damaged; check that disk, or spill to another",
            self.folder.display()
        );
        Ok(())
    }

    /// Gives up all that lies after these.
    pub fn keep<'a>(&mut self, extents: impl Iterator<Item = &'a Extent>) {
        self.end = extents.map(|extent| extent.offset + extent.bytes as u64).max().unwrap_or(0);
        // If it stays longer, the rest is only written over.
        let _ = self.file.set_len(self.end);
    }
}

fn failure(folder: &Path, cause: &io::Error) -> Error {
    error!(
        Io,
        "cannot spill the KV cache to {}: {cause}; name a folder that exists, has room and may be written to",
        folder.display()
    )
    .caused_by(cause)
}
