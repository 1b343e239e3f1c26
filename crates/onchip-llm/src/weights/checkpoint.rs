//! Memory-mapped safetensors files.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use onchip::DType;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::tensor::Bytes;
use super::{Source, Tensor};
use crate::error::{Error, Result, ensure, error};
use crate::files::{self, WEIGHTS, WEIGHTS_INDEX};

/// The tensors of a folder that have not been taken yet.
pub struct Checkpoint {
    folder: PathBuf,
    entries: BTreeMap<String, Entry>,
    files: Vec<File>,
}

struct Entry {
    file: Bytes,
    range: Range<usize>,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Checkpoint {
    /// Maps the folder's one file, or else all the shards that its index names.
    pub fn open(folder: &Path) -> Result<Self> {
        let index = folder.join(WEIGHTS_INDEX);
        let names = match folder.join(WEIGHTS).exists() {
            true => [WEIGHTS.into()].into(),
            false if index.exists() => files::shard_names(&index)?,
            false => {
                return Err(error!(
                    InvalidInput,
                    "{} has neither {WEIGHTS} nor {WEIGHTS_INDEX}; download the weights, or save them as safetensors",
                    folder.display()
                ));
            }
        };
        let mut checkpoint =
            Self { folder: folder.into(), entries: BTreeMap::new(), files: Vec::new() };
        names.iter().try_for_each(|name| checkpoint.add_file(&folder.join(name)))?;
        Ok(checkpoint)
    }

    /// A tensor that is left over means that the model computes something that its config does not tell.
    pub fn check_all_taken(&self) -> Result<()> {
        // Old checkpoints also store RoPE's frequencies.
        match self.entries.keys().find(|name| !name.ends_with(".rotary_emb.inv_freq")) {
            Some(name) => Err(error!(
                Unsupported,
                "{}: the tensor {name} has no place in the model that config.json describes; check that the two belong together",
                self.folder.display()
            )),
            None => Ok(()),
        }
    }

    /// In the order of their names.
    pub fn into_files(self) -> Vec<File> {
        self.files
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let name = path.display();
        ensure!(path.is_file(), Io, "{name} is missing; download it");
        let file = File::open(path).map_err(|cause| Error::unreadable(path, &cause))?;
        // SAFETY: nothing changes a model's files while it is in use, as `Model::load` requires. The Hub's
        // clients only ever rename finished files into place.
        let map = unsafe { Mmap::map(&file) }.map_err(|cause| Error::unreadable(path, &cause))?;
        self.files.push(file);
        files::refuse_lfs_pointer(path, &map)?;
        let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|cause| match cause {
            SafeTensorError::HeaderTooSmall
            | SafeTensorError::InvalidHeaderLength
            | SafeTensorError::MetadataIncompleteBuffer => error!(
                InvalidInput,
                "{name} is truncated or damaged: its {} bytes are not what its header lists; delete it and download it again",
                map.len()
            ),
            _ => error!(
                InvalidInput,
                "{name} is not a safetensors file ({cause}); delete it and download it again"
            ),
        })?;
        let (file, data): (Bytes, _) = (Arc::new(map), size_of::<u64>() + header);
        for (tensor, info) in metadata.tensors() {
            ensure!(
                !self.entries.contains_key(&tensor),
                InvalidInput,
                "{name} has the tensor {tensor}, and so has another shard; download the model again"
            );
            let range = data + info.data_offsets.0..data + info.data_offsets.1;
            let (dtype, shape) = (info.dtype, info.shape.clone());
            self.entries.insert(tensor, Entry { file: file.clone(), range, dtype, shape });
        }
        Ok(())
    }
}

impl Source for Checkpoint {
    fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (folder, mend) =
            (self.folder.display(), "check that the weights are whole and belong with config.json");
        let entry = self.entries.remove(name);
        let entry = entry.ok_or_else(|| {
            error!(InvalidInput, "{folder}: the tensor {name} is missing; {mend}")
        })?;
        let dtype = match entry.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => {
                return Err(error!(
                    WrongType,
                    "{folder}: the tensor {name} is {other}; use weights in f32, f16 or bf16"
                ));
            }
        };
        ensure!(
            entry.shape == shape,
            InvalidInput,
            "{folder}: the tensor {name} has shape {:?}, not {shape:?}; {mend}",
            entry.shape
        );
        Ok(Tensor {
            storage: entry.file,
            range: entry.range,
            dtype,
            columns: shape[shape.len() - 1],
        })
    }

    fn is_lasting(&self) -> bool {
        true
    }
}
