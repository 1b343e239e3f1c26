//! Random tensors of any size that need little host memory.

use onchip::{Buffer, DType, Device, Result};
use onchip_check::{Random, Tensor};

/// A prime, so that no two rows of a tensor are alike until there are this many.
const PERIOD: usize = 1_000_003;

/// An endless tensor: normal numbers that repeat.
pub struct Noise {
    period: Tensor,
    bytes: Vec<u8>,
    dtype: DType,
}

impl Noise {
    pub fn new(dtype: DType, seed: u64) -> Result<Self> {
        let period = Random::new(seed).normal(dtype, &[PERIOD]);
        let bytes =
            Buffer::from_f32(&Device::cpu()?, period.values(), dtype, &[PERIOD])?.to_bytes()?;
        Ok(Self { period, bytes, dtype })
    }

    /// The value at a row-major position.
    pub fn at(&self, position: usize) -> f32 {
        self.period.values()[position % PERIOD]
    }

    pub fn upload(&self, device: &Device, shape: &[usize]) -> Result<Buffer> {
        let mut buffer = Buffer::zeros(device, self.dtype, shape)?;
        self.write(&mut buffer, 0, shape.iter().product())?;
        Ok(buffer)
    }

    /// Gives `count` elements of a buffer, from position `first` on, their values.
    pub fn write(&self, buffer: &mut Buffer, first: usize, count: usize) -> Result<()> {
        let size = self.dtype.bits() / 8;
        let (mut at, end) = (first * size, (first + count) * size);
        while at < end {
            let rest = &self.bytes[at % self.bytes.len()..];
            buffer.write_bytes(at, &rest[..rest.len().min(end - at)])?;
            at += rest.len();
        }
        Ok(())
    }
}

/// What every shape's tensors are cut from.
pub struct Data {
    pub q: Noise,
    pub k: Noise,
    pub v: Noise,
    pub d_out: Noise,
}

impl Data {
    pub fn new(dtype: DType) -> Result<Self> {
        let noise = |seed| Noise::new(dtype, seed);
        Ok(Self { q: noise(1)?, k: noise(2)?, v: noise(3)?, d_out: noise(4)? })
    }
}
