//! Tensors in safetensors files.

use std::path::Path;

use onchip::{Buffer, DType, Device, View};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::common::{Error, Result, file, warn};

const FLOATS: [(Dtype, DType); 3] =
    [(Dtype::F32, DType::F32), (Dtype::F16, DType::F16), (Dtype::BF16, DType::BF16)];

const FP8: [(Dtype, DType); 2] = [(Dtype::F8_E4M3, DType::F8E4M3), (Dtype::F8_E5M2, DType::F8E5M2)];

/// Reads the header, and checks it against the length of the data.
pub fn parse(bytes: &[u8]) -> Result<SafeTensors<'_>> {
    use SafeTensorError::{InvalidHeaderLength, MetadataIncompleteBuffer};
    const SAVE: &str = "save the tensors with safetensors' save_file";
    let length = bytes.len();
    SafeTensors::deserialize(bytes).map_err(|error| {
        Error::input(match error {
            _ if bytes.is_empty() => format!("the file is empty; {SAVE}"),
            _ if bytes.starts_with(b"PK\x03\x04") => {
                format!("this is a zip archive, as torch.save and numpy.savez write; {SAVE}")
            }
            _ if bytes.starts_with(b"version https://git-lfs") => {
                "this is a Git LFS pointer; fetch the file itself with `git lfs pull`".into()
            }
            InvalidHeaderLength | MetadataIncompleteBuffer if bytes.get(8) == Some(&b'{') => format!(
                "its header does not match its {length} bytes, so the file is truncated or damaged; \
                 copy or save it again"
            ),
            error => format!("this is not a whole safetensors file ({error}); {SAVE}"),
        })
    })
}

/// A tensor in a file. Its bytes may have any alignment.
pub struct Stored<'a> {
    pub name: &'static str,
    pub view: TensorView<'a>,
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
        let found = FLOATS.iter().find(|(stored, _)| *stored == self.view.dtype());
        let &(_, dtype) = found.ok_or_else(|| self.wrong_type("convert it to f32, f16 or bf16"))?;
        self.named(Buffer::from_bytes(device, self.view.data(), dtype, self.view.shape()))
    }

    /// As [`floats`](Self::floats), but also takes f64, which NumPy makes unasked, and rounds it to f32.
    pub fn any_floats(&self, device: &Device) -> Result<Buffer> {
        if self.view.dtype() != Dtype::F64 {
            return self.floats(device);
        }
        warn(format_args!("{} is f64, and is rounded to f32", self.name));
        let numbers = self.view.data().as_chunks().0.iter();
        let rounded: Vec<_> = numbers.map(|&bytes| f64::from_le_bytes(bytes) as f32).collect();
        self.named(Buffer::from_slice(device, &rounded, self.view.shape()))
    }

    /// As [`floats`](Self::floats), but also takes FP8.
    pub fn floats_or_fp8(&self, device: &Device) -> Result<Buffer> {
        let Some(&(_, dtype)) = FP8.iter().find(|(stored, _)| *stored == self.view.dtype()) else {
            return self.floats(device);
        };
        self.named(Buffer::from_bytes(device, self.view.data(), dtype, self.view.shape()))
    }

    /// As [`any_floats`](Self::any_floats), always as f32.
    pub fn f32s(&self, device: &Device) -> Result<Buffer> {
        let values = self.any_floats(&Device::cpu()?)?.to_f32()?;
        self.named(Buffer::from_slice(device, &values, self.view.shape()))
    }

    /// Booleans, or integers of which all but 0 are true.
    pub fn mask(&self, device: &Device) -> Result<Buffer> {
        let integers = self.integers();
        let integers = integers.ok_or_else(|| {
            self.wrong_type("convert it to bool, or name it bias if it is to be added")
        })?;
        let keep: Vec<_> = integers.map(|value| value != 0).collect();
        self.named(Buffer::from_slice(device, &keep, self.view.shape()))
    }

    /// Integers, of any type, that fit in i32.
    pub fn indices(&self) -> Result<Indices> {
        let (name, shape) = (self.name, self.view.shape());
        let integers = self.integers().filter(|_| self.view.dtype() != Dtype::BOOL);
        let integers = integers.ok_or_else(|| self.wrong_type("convert it to i32"))?;
        let narrow = |value| {
            i32::try_from(value).map_err(|_| {
                Error::input(format!(
                    "{name} holds {value}, which does not fit in i32; give counts of tokens, or numbers of pages"
                ))
            })
        };
        Ok(Indices { values: integers.map(narrow).collect::<Result<_>>()?, shape: shape.to_vec() })
    }

    fn integers(&self) -> Option<impl Iterator<Item = i128>> {
        let signed = match self.view.dtype() {
            Dtype::BOOL | Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => false,
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => true,
            _ => return None,
        };
        let size = self.view.dtype().bitsize() / 8;
        Some(self.view.data().chunks_exact(size).map(move |bytes| {
            let mut wide = [if signed && bytes[size - 1] >= 0x80 { 0xff } else { 0 }; 16];
            wide[..size].copy_from_slice(bytes);
            i128::from_le_bytes(wide)
        }))
    }

    fn wrong_type(&self, mend: &str) -> Error {
        let dtype = self.view.dtype().to_string().to_lowercase();
        Error::input(format!("{} is {dtype}; {mend}", self.name))
    }

    fn named(&self, buffer: onchip::Result<Buffer>) -> Result<Buffer> {
        buffer.map_err(|error| Error::from(error).about(self.name))
    }
}

/// Writes float buffers, whole or not at all.
pub fn save(path: &Path, tensors: &[(&str, &Buffer)]) -> Result<()> {
    let data =
        tensors.iter().map(|(_, buffer)| buffer.to_bytes()).collect::<onchip::Result<Vec<_>>>()?;
    let views = tensors.iter().zip(&data).map(|(&(name, buffer), data)| {
        let found = FLOATS.iter().find(|(_, dtype)| *dtype == buffer.dtype());
        let &(dtype, _) = found.expect("results are floats");
        Ok((name, TensorView::new(dtype, buffer.shape().to_vec(), data)?))
    });
    let bytes = views
        .collect::<Result<Vec<_>, SafeTensorError>>()
        .and_then(|views| safetensors::serialize(views, None))
        .map_err(|error| Error::failed(error).about(path.display()))?;
    file::write_whole(path, &[&bytes])
}
