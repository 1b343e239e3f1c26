//! A call's results, in memory or in a temporary file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use onchip::{Buffer, DType, Device, RawKvFile};

use super::tensor_file::TensorFile;
use crate::common::{Error, Result};

pub struct Output<'a> {
    pub name: &'static str,
    pub dtype: DType,
    pub shape: &'a [usize],
    held: Held<'a>,
}

enum Held<'a> {
    Memory(&'a Buffer),
    /// From this byte on.
    File(&'a File, u64),
}

impl<'a> Output<'a> {
    pub fn of((name, buffer): (&'static str, &'a Buffer)) -> Self {
        Self { name, dtype: buffer.dtype(), shape: buffer.shape(), held: Held::Memory(buffer) }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * (self.dtype.bits() / 8)
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        match self.held {
            Held::Memory(buffer) => buffer.read_bytes(offset, bytes).map_err(io::Error::other),
            Held::File(mut file, start) => file
                .seek(SeekFrom::Start(start + offset as u64))
                .and_then(|_| file.read_exact(bytes)),
        }
    }

    pub fn to_f32(&self) -> Result<Vec<f32>> {
        if let Held::Memory(buffer) = self.held {
            return Ok(buffer.to_f32()?);
        }
        let mut bytes = vec![0; self.bytes()];
        self.read(0, &mut bytes).map_err(|error| Error::failed(error).about(self.name))?;
        Ok(Buffer::from_bytes(&Device::cpu()?, &bytes, self.dtype, self.shape)?.to_f32()?)
    }
}

/// Where the gradients of keys and values that are streamed wait to be saved. It has no name.
pub struct GradientFile {
    pub tensors: RawKvFile,
    file: File,
    dtype: DType,
    /// The offset and shape of each.
    places: [(u64, Vec<usize>); 2],
}

impl GradientFile {
    /// It lies beside the output, whose disk has to have room anyway.
    pub fn new(input: &TensorFile, dtype: DType, output: Option<&Path>) -> Result<Self> {
        let [k, v] = ["k", "v"].map(|name| input.info(name).expect("k and v are being streamed"));
        let [k_bytes, v_bytes] =
            [k, v].map(|x| x.shape.iter().product::<usize>() as u64 * dtype.bits() as u64 / 8);
        let beside = output.filter(|path| path.is_file() || !path.exists()).and_then(Path::parent);
        let folder =
            beside.map_or_else(std::env::temp_dir, |folder| PathBuf::from(".").join(folder));
        let create = || {
            let file = tempfile::tempfile_in(&folder)?;
            file.set_len(k_bytes + v_bytes)?;
            Ok((file.try_clone()?, file))
        };
        let (handle, file) = create().map_err(|error: io::Error| {
            let folder = folder.display();
            Error::input(format!(
                "cannot hold d_k and d_v in {folder}: {error}; give -o a folder that has room"
            ))
        })?;
        let tensors = RawKvFile::new(handle, dtype, (0, &k.shape), (k_bytes, &v.shape))?;
        Ok(Self {
            tensors,
            file,
            dtype,
            places: [(0, k.shape.clone()), (k_bytes, v.shape.clone())],
        })
    }

    pub fn outputs(&self) -> impl Iterator<Item = Output<'_>> {
        ["d_k", "d_v"].into_iter().zip(&self.places).map(|(name, (offset, shape))| Output {
            name,
            dtype: self.dtype,
            shape,
            held: Held::File(&self.file, *offset),
        })
    }
}
