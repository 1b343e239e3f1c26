//! Tensors in safetensors files.

use std::path::Path;

use onchip::{Buffer, DType, Device, RawKvFile, View};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::results::Output;
use super::tensor_file::{CHUNK, TensorFile};
use crate::common::{Error, Result, file, warn};

const FLOATS: [(Dtype, DType); 3] =
    [(Dtype::F32, DType::F32), (Dtype::F16, DType::F16), (Dtype::BF16, DType::BF16)];

const FP8: [(Dtype, DType); 2] = [(Dtype::F8_E4M3, DType::F8E4M3), (Dtype::F8_E5M2, DType::F8E5M2)];

/// A tensor in a file.
pub struct Stored<'a> {
    pub name: &'static str,
    pub info: &'a TensorInfo,
    pub file: &'a TensorFile,
    /// Buffers are left as zeros, which take no memory until they are touched. That is enough to plan with.
    pub is_hollow: bool,
}

/// Offsets, lengths or a page table. They stay on the host for every device, so that a fault is an error.
pub struct Indices {
    pub values: Vec<i32>,
    shape: Vec<usize>,
}

impl Indices {
    pub fn view(&self) -> onchip::Result<View<'_>> {
        View::new(&self.values, &self.shape)
    }
}

impl Stored<'_> {
    /// Copies f32, f16 or bf16 data to the device as it is.
    pub fn floats(&self, device: &Device) -> Result<Buffer> {
        self.buffer(device, self.dtype_among(&FLOATS)?, <[u8]>::to_vec)
    }

    /// As [`floats`](Self::floats), but also takes f64, which NumPy makes unasked, and rounds it to f32.
    pub fn any_floats(&self, device: &Device) -> Result<Buffer> {
        if self.info.dtype != Dtype::F64 {
            return self.floats(device);
        }
        if !self.is_hollow {
            warn(format_args!("{} is f64, and is rounded to f32", self.name));
        }
        self.buffer(device, DType::F32, |bytes| {
            let numbers = bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes));
            numbers.flat_map(|number| (number as f32).to_ne_bytes()).collect()
        })
    }

    /// As [`floats`](Self::floats), but also takes FP8.
    pub fn floats_or_fp8(&self, device: &Device) -> Result<Buffer> {
        self.buffer(device, self.float_or_fp8_type()?, <[u8]>::to_vec)
    }

    /// Leaves these keys, and their values, in the file.
    pub fn in_file(&self, v: &Self) -> Result<RawKvFile> {
        let dtype = self.float_or_fp8_type()?;
        if v.info.dtype != self.info.dtype {
            return Err(v.wrong_type(&format!("convert it to {dtype} like k")));
        }
        let [k, v] = [self.info, v.info].map(|info| (self.file.offset(info), &info.shape[..]));
        Ok(RawKvFile::new(self.file.handle()?, dtype, k, v)?)
    }

    /// As [`any_floats`](Self::any_floats), always as f32.
    pub fn f32s(&self, device: &Device) -> Result<Buffer> {
        let values = self.any_floats(&Device::cpu()?)?.to_f32()?;
        self.named(Buffer::from_slice(device, &values, &self.info.shape))
    }

    /// Booleans, or integers of which all but 0 are true.
    pub fn mask(&self, device: &Device) -> Result<Buffer> {
        let mend = "convert it to bool, or name it bias if it is to be added";
        let signed = self.is_signed().ok_or_else(|| self.wrong_type(mend))?;
        self.buffer(device, DType::Bool, |bytes| {
            self.integers(bytes, signed).map(|x| u8::from(x != 0)).collect()
        })
    }

    /// Integers, of any type, that fit in i32.
    pub fn indices(&self) -> Result<Indices> {
        let signed = self.is_signed().filter(|_| self.info.dtype != Dtype::BOOL);
        let (name, signed) =
            (self.name, signed.ok_or_else(|| self.wrong_type("convert it to i32"))?);
        let mut values = Vec::new();
        self.file.read(self.info, |bytes| {
            for value in self.integers(bytes, signed) {
                values.push(i32::try_from(value).map_err(|_| {
                    Error::input(format!(
                        "{name} holds {value}, which does not fit in i32; give counts of tokens, or numbers of pages"
                    ))
                })?);
            }
            Ok(())
        })?;
        Ok(Indices { values, shape: self.info.shape.clone() })
    }

    /// `convert` makes the buffer's bytes from the file's.
    fn buffer(
        &self,
        device: &Device,
        dtype: DType,
        convert: impl Fn(&[u8]) -> Vec<u8>,
    ) -> Result<Buffer> {
        let (mut buffer, mut offset) =
            (self.named(Buffer::zeros(device, dtype, &self.info.shape))?, 0);
        if !self.is_hollow {
            self.file.read(self.info, |bytes| {
                let bytes = convert(bytes);
                buffer.write_bytes(offset, &bytes)?;
                offset += bytes.len();
                Ok(())
            })?;
        }
        Ok(buffer)
    }

    fn float_or_fp8_type(&self) -> Result<DType> {
        self.dtype_among(&FP8).or_else(|_| self.dtype_among(&FLOATS))
    }

    fn dtype_among(&self, types: &[(Dtype, DType)]) -> Result<DType> {
        let found = types.iter().find(|(stored, _)| *stored == self.info.dtype);
        found
            .map(|&(_, dtype)| dtype)
            .ok_or_else(|| self.wrong_type("convert it to f32, f16 or bf16"))
    }

    /// `None` if it holds no integers.
    fn is_signed(&self) -> Option<bool> {
        match self.info.dtype {
            Dtype::BOOL | Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => Some(false),
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Some(true),
            _ => None,
        }
    }

    fn integers(&self, bytes: &[u8], signed: bool) -> impl Iterator<Item = i128> {
        let size = self.info.dtype.bitsize() / 8;
        bytes.chunks_exact(size).map(move |bytes| {
            let mut wide = [if signed && bytes[size - 1] >= 0x80 { 0xff } else { 0 }; 16];
            wide[..size].copy_from_slice(bytes);
            i128::from_le_bytes(wide)
        })
    }

    fn wrong_type(&self, mend: &str) -> Error {
        let dtype = self.info.dtype.to_string().to_lowercase();
        Error::input(format!("{} is {dtype}; {mend}", self.name))
    }

    fn named(&self, buffer: onchip::Result<Buffer>) -> Result<Buffer> {
        buffer.map_err(|error| Error::from(error).about(self.name))
    }
}

/// Writes floats, whole or not at all.
pub fn save(path: &Path, tensors: &[Output<'_>]) -> Result<()> {
    // With the widest types first, every tensor is aligned.
    let (mut tensors, mut end) = (Vec::from_iter(tensors), 0);
    tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype.bits()));
    let infos = tensors.iter().map(|tensor| {
        let found = FLOATS.iter().find(|(_, dtype)| *dtype == tensor.dtype);
        let (&(dtype, _), start) = (found.expect("results are floats"), end);
        end += tensor.bytes();
        (
            tensor.name.into(),
            TensorInfo { dtype, shape: tensor.shape.to_vec(), data_offsets: (start, end) },
        )
    });
    let header = Metadata::new(None, infos.collect())
        .map_err(|error| Error::failed(error).about(path.display()))?;
    file::write_whole_with(path, |writer| {
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        writer.write_all(&(header.len() as u64).to_le_bytes())?;
        writer.write_all(&header)?;
        let mut chunk = vec![0; CHUNK];
        for tensor in &tensors {
            for done in (0..tensor.bytes()).step_by(CHUNK) {
                let chunk = &mut chunk[..CHUNK.min(tensor.bytes() - done)];
                tensor.read(done, chunk)?;
                writer.write_all(chunk)?;
            }
        }
        Ok(())
    })
}
