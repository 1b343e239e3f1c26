//! Keys and values that stay in a file.

use std::fs::File;

use crate::error::{Result, ensure, error};
use crate::positional;
use crate::tensor::{DType, View};

/// The keys and values of [`Attention::over_file`](crate::Attention::over_file): two row-major tensors,
/// anywhere in one file and in this machine's byte order. A safetensors file holds them so.
///
/// Their gradients can [go to one](crate::GradientsMut::with_file) too, which must not be in append mode.
#[derive(Debug)]
pub struct RawKvFile {
    file: File,
    offsets: [u64; 2],
    /// They have the tensors' types and shapes, for the checks, and one element between them.
    pub(crate) outlines: [View<'static>; 2],
}

impl RawKvFile {
    /// Each tensor is given as the offset of its first byte, and its shape.
    pub fn new(file: File, dtype: DType, k: (u64, &[usize]), v: (u64, &[usize])) -> Result<Self> {
        static ZERO: u32 = 0;
        ensure!(
            dtype.is_float() || dtype.is_fp8(),
            WrongType,
            "k and v in a file cannot be {dtype}; store them as f32, f16, bf16 or FP8"
        );
        let length = file
            .metadata()
            .map_err(|error| {
                error!(Io, "cannot read the file of k and v: {error}").caused_by(&error)
            })?
            .len();
        let outline = |name: &str, (offset, shape): (u64, &[usize])| {
            let bytes = shape
                .iter()
                .try_fold(dtype.size() as u64, |bytes, &size| bytes.checked_mul(size as u64));
            ensure!(
                bytes.and_then(|bytes| bytes.checked_add(offset)).is_some_and(|end| end <= length),
                InvalidInput,
                "{name}, {dtype} {shape:?} at offset {offset}, does not fit in a file of {length} bytes; check the shape and the offset"
            );
            let one = View::from_bytes(&bytemuck::bytes_of(&ZERO)[..dtype.size()], dtype, &[1])?;
            one.as_strided(0, shape, &vec![0; shape.len()])
        };
        Ok(Self { outlines: [outline("k", k)?, outline("v", v)?], offsets: [k.0, v.0], file })
    }

    /// Whether the two tensors share any byte.
    pub(crate) fn overlaps(&self) -> bool {
        let [k, v] = [0, 1].map(|side| {
            let (outline, start) = (self.outlines[side], self.offsets[side]);
            let sizes = outline.shape().iter().map(|&size| size as u64);
            start..start + sizes.product::<u64>() * outline.dtype().size() as u64
        });
        k.start.max(v.start) < k.end.min(v.end)
    }

    /// As [`read`](Self::read), the other way.
    pub(crate) fn write(&self, side: usize, skipped: u64, bytes: &[u8]) -> Result<()> {
        let start = self.offsets[side] + skipped;
        positional::write(&self.file, start, bytes).map_err(|error| {
            let name = ["d_k", "d_v"][side];
            error!(Io, "cannot write {name} at byte {start} of its file: {error}; open it for writing, on a disk that has room").caused_by(&error)
        })
    }

    /// Fills `bytes` from so many bytes into `k` (side 0) or `v`.
    pub(crate) fn read(&self, side: usize, skipped: u64, bytes: &mut [u8]) -> Result<()> {
        let start = self.offsets[side] + skipped;
        positional::read(&self.file, start, bytes).map_err(|error| {
            let name = ["k", "v"][side];
            error!(Io, "cannot read {name} from byte {start} of its file: {error}; keep the file whole and readable during the call").caused_by(&error)
        })
    }
}
