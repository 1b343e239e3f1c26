//! A safetensors file that is read a little at a time.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{SafeTensorError, SafeTensors};

use crate::common::{Error, Result, file};

/// The most bytes that are on their way between a file and a buffer. Every element's size divides it.
pub const CHUNK: usize = 256 << 10;
/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;

pub struct TensorFile {
    file: File,
    /// All of a pipe, which can be read only once.
    piped: Option<Vec<u8>>,
    header: Metadata,
    names: Vec<String>,
    /// Where the tensors start.
    start: u64,
}

impl TensorFile {
    /// Reads the header, and checks it against the length of the data.
    pub fn open(path: &Path) -> Result<Self> {
        let read = || {
            let (file, mut head) = (File::open(path)?, Vec::new());
            let found = file.metadata()?;
            let is_pipe = !found.is_file();
            (&file).take(if is_pipe { u64::MAX } else { 64 }).read_to_end(&mut head)?;
            (&file).take(header_end(&head).saturating_sub(64)).read_to_end(&mut head)?;
            let length = if is_pipe { head.len() as u64 } else { found.len() };
            Ok((file, head, length, is_pipe))
        };
        let (file, head, length, is_pipe) =
            read().map_err(|error| file::cannot_read(path, &error))?;
        let start = header_end(&head);
        let header = head
            .get(8..start as usize)
            .and_then(|text| serde_json::from_slice::<Metadata>(text).ok());
        match header.filter(|header| length.checked_sub(start) == Some(header.data_len() as u64)) {
            Some(header) => Ok(Self {
                file,
                piped: is_pipe.then_some(head),
                names: header.offset_keys(),
                header,
                start,
            }),
            None => Err(fault(&head, length).about(path.display())),
        }
    }

    pub fn names(&self) -> Vec<&str> {
        self.names.iter().map(String::as_str).collect()
    }

    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.header.info(name)
    }

    pub fn is_pipe(&self) -> bool {
        self.piped.is_some()
    }

    /// Where a tensor's first byte is.
    pub fn offset(&self, tensor: &TensorInfo) -> u64 {
        self.start + tensor.data_offsets.0 as u64
    }

    /// Another handle on the file.
    pub fn handle(&self) -> Result<File> {
        self.file.try_clone().map_err(unreadable)
    }

    /// Hands a tensor's bytes to `each`, in order and in whole elements.
    pub fn read(
        &self,
        tensor: &TensorInfo,
        mut each: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (start, length) = (self.offset(tensor), tensor.data_offsets.1 - tensor.data_offsets.0);
        if let Some(bytes) = &self.piped {
            return bytes[start as usize..][..length].chunks(CHUNK).try_for_each(each);
        }
        (&self.file).seek(SeekFrom::Start(start)).map_err(unreadable)?;
        let mut chunk = vec![0; length.min(CHUNK)];
        (0..length).step_by(CHUNK).try_for_each(|done| {
            let chunk = &mut chunk[..CHUNK.min(length - done)];
            (&self.file).read_exact(chunk).map_err(unreadable)?;
            each(chunk)
        })
    }
}

/// Where the header ends, or 0 if these bytes start none.
fn header_end(head: &[u8]) -> u64 {
    let length = head.first_chunk().map(|&bytes| u64::from_le_bytes(bytes));
    length.filter(|&length| length <= MOST_HEADER_BYTES).map_or(0, |length| 8 + length)
}

fn unreadable(error: io::Error) -> Error {
    Error::input(format!(
        "cannot read it: {error}; keep the file whole and readable while the command runs"
    ))
}

/// What is wrong with a file of `length` bytes that starts with `head`.
fn fault(head: &[u8], length: u64) -> Error {
    use SafeTensorError::{InvalidHeaderLength, MetadataIncompleteBuffer};
    const SAVE: &str = "save the tensors with safetensors' save_file";
    Error::input(match SafeTensors::read_metadata(head).err().unwrap_or(MetadataIncompleteBuffer) {
        _ if head.is_empty() => format!("the file is empty; {SAVE}"),
        _ if head.starts_with(b"PK\x03\x04") => {
            format!("this is a zip archive, as torch.save and numpy.savez write; {SAVE}")
        }
        _ if head.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer; fetch the file itself with `git lfs pull`".into()
        }
        InvalidHeaderLength | MetadataIncompleteBuffer if head.get(8) == Some(&b'{') => format!(
            "its header does not match its {length} bytes, so the file is truncated or damaged; \
             copy or save it again"
        ),
        error => format!("this is not a whole safetensors file ({error}); {SAVE}"),
    })
}
