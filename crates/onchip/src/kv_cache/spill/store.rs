//! The nameless file that chunks spill to.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process;

use crate::error::{Error, Result, ensure, error};
use crate::kv_cache::files::{Codec, Packer, Rows, checksum};
use crate::positional;

/// Where one chunk lies.
pub(super) struct Extent {
    offset: u64,
    bytes: usize,
    checksum: u64,
}

pub(super) struct Store {
    file: File,
    folder: PathBuf,
    owner: u32,
    end: u64,
    codec: Codec,
    packer: Packer,
}

impl Store {
    pub fn new(folder: Option<&Path>, codec: Codec) -> Result<Self> {
        let (folder, codec) =
            (folder.map_or_else(std::env::temp_dir, Path::to_owned), codec.check()?);
        let file = tempfile::tempfile_in(&folder).map_err(|cause| failure(&folder, &cause))?;
        Ok(Self { file, folder, owner: process::id(), end: 0, codec, packer: Packer::default() })
    }

    /// A forked child shares the file, so each process would write over the other's chunks.
    pub fn check_owner(&self) -> Result<()> {
        ensure!(
            self.owner == process::id(),
            Unsupported,
            "a spilling cache serves only the process that made it; save it there, and restore that into a new one"
        );
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.end
    }

    pub fn write(&mut self, rows: &Rows) -> Result<Extent> {
        let (offset, packed) = (self.end, self.packer.pack(rows, self.codec));
        positional::write(&self.file, offset, packed)
            .map_err(|cause| failure(&self.folder, &cause))?;
        self.end += packed.len() as u64;
        Ok(Extent { offset, bytes: packed.len(), checksum: checksum(0, packed) })
    }

    pub fn read(&mut self, extent: &Extent, tokens: usize, rows: &mut Rows) -> Result<()> {
        let packed = self.packer.room(extent.bytes);
        positional::read(&self.file, extent.offset, packed)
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
