//! Tensors on a device, surrounded by NaN.

use onchip::{Buffer, DType, Device, Result, View, ViewMut, bf16, f16};

use crate::cases::Arrangement;
use crate::number::{decode, encode_fp8};
use crate::random::Random;
use crate::tensor::Tensor;

/// A byte that makes NaN in every float type.
const POISON: u8 = 0xff;

/// Where a tensor's elements lie in its image, which is its buffer less any stretches of unused memory.
#[derive(Clone, Debug)]
struct Geometry {
    shape: Vec<usize>,
    strides: Vec<isize>,
    first: usize,
    /// Elements in the image.
    length: usize,
}

impl Geometry {
    /// `flat` axes get stride 0, and `salt` varies the padding between tensors.
    fn new(
        shape: &[usize],
        arrangement: Arrangement,
        flat: &[usize],
        salt: usize,
        margin: usize,
    ) -> Self {
        let rank = shape.len();
        let mut fastest_first: Vec<_> =
            (0..rank).rev().filter(|axis| !flat.contains(axis)).collect();
        match arrangement {
            Arrangement::Permuted if rank >= 3 => fastest_first.swap(1, 2),
            _ if arrangement.is_columns() && rank >= 2 => fastest_first.swap(0, 1),
            Arrangement::Transposed => fastest_first.reverse(),
            _ => {}
        }
        let gap = if arrangement == Arrangement::Padded { 8 * (1 + salt % 3) } else { 0 };
        let mut step = if arrangement == Arrangement::Spread { 2 } else { 1 };
        let mut strides = vec![0; rank];
        let pitched = matches!(arrangement, Arrangement::Pitched | Arrangement::PitchedColumns);
        for axis in fastest_first {
            strides[axis] = step as isize;
            step = match step {
                1 if pitched => (shape[axis] + 1).next_multiple_of(16),
                _ => step * shape[axis] + gap,
            };
        }
        let mut first = margin + usize::from(arrangement == Arrangement::Shifted);
        let length = first + step + margin;
        if arrangement == Arrangement::Reversed && step > 0 {
            strides.iter_mut().for_each(|stride| *stride = -*stride);
            first += step - 1;
        }
        Self { shape: shape.to_vec(), strides, first, length }
    }

    /// Visits each element's place in the image, in row-major order.
    fn visit(&self, mut visit: impl FnMut(usize)) {
        fn walk(at: isize, shape: &[usize], strides: &[isize], visit: &mut impl FnMut(usize)) {
            match *shape {
                [] => visit(at as usize),
                [size] => (0..size as isize).for_each(|i| visit((at + i * strides[0]) as usize)),
                [size, ..] => (0..size as isize)
                    .for_each(|i| walk(at + i * strides[0], &shape[1..], &strides[1..], visit)),
            }
        }
        walk(self.first as isize, &self.shape, &self.strides, &mut visit);
    }
}

/// Puts tensors on a device.
#[derive(Clone, Copy)]
pub(super) struct Placer<'a> {
    pub device: &'a Device,
    pub arrangement: Arrangement,
    /// The tensors that are so arranged; all, if empty.
    pub only: &'a [&'a str],
    /// Elements of NaN before and after each tensor.
    pub margin: usize,
}

impl Placer<'_> {
    pub fn input(&self, name: &str, tensor: &Tensor) -> Result<Placed> {
        let constant = |&axis: &usize| {
            let run: usize = tensor.shape[axis + 1..].iter().product();
            let mut blocks = tensor.values.chunks((run * tensor.shape[axis]).max(1));
            blocks.all(|block| block[run..] == block[..block.len() - run])
        };
        let flat: Vec<_> = match self.arrangement {
            Arrangement::Collapsed => (0..tensor.shape.len()).filter(constant).collect(),
            _ => Vec::new(),
        };
        let values = &tensor.values;
        let mut placed = self.allocate(name, tensor.dtype, &tensor.shape, &flat)?;
        match tensor.dtype {
            DType::BF16 => placed.write(|at| bf16::from_f32(values[at]).to_ne_bytes()),
            DType::F16 => placed.write(|at| f16::from_f32(values[at]).to_ne_bytes()),
            DType::F8E4M3 | DType::F8E5M2 => {
                placed.write(|at| [encode_fp8(values[at], tensor.dtype)])
            }
            DType::I16 => placed.write(|at| (values[at] as i16).to_ne_bytes()),
            DType::I32 => placed.write(|at| (values[at] as i32).to_ne_bytes()),
            DType::I64 => placed.write(|at| (values[at] as i64).to_ne_bytes()),
            DType::I8 | DType::U8 => placed.write(|at| [values[at] as i16 as u8]),
            // Any byte but 0 is true.
            DType::Bool => placed.write(|at| [values[at] as u8 * [1, 2, 0x80][at % 3]]),
            _ => placed.write(|at| values[at].to_ne_bytes()),
        }?;
        Ok(placed)
    }

    pub fn indices(&self, name: &str, indices: &[i32], shape: &[usize]) -> Result<Placed> {
        let mut placed = self.allocate(name, DType::I32, shape, &[])?;
        placed.write(|at| indices[at].to_ne_bytes())?;
        Ok(placed)
    }

    /// Memory for a result, all NaN.
    pub fn output(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<Placed> {
        let mut placed = self.allocate(name, dtype, shape, &[])?;
        placed.poison()?;
        Ok(placed)
    }

    /// Scratch memory, all NaN, that starts at an odd address.
    pub fn scratch(&self, bytes: usize) -> Result<Placed> {
        let placer = Self { arrangement: Arrangement::Shifted, only: &[], ..*self };
        placer.output("scratch", DType::U8, &[bytes])
    }

    fn allocate(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        flat: &[usize],
    ) -> Result<Placed> {
        let salt = Random::named(name).below(1 << 16);
        let arrangement = match self.arrangement {
            _ if !self.only.is_empty() && !self.only.contains(&name) => Arrangement::Dense,
            Arrangement::Mixed => Arrangement::STRIDED[salt % Arrangement::STRIDED.len()],
            arrangement => arrangement,
        };
        let far =
            shape.iter().position(|&size| size > 1).filter(|_| arrangement == Arrangement::Far);
        let margin = if far.is_some() { 0 } else { self.margin };
        let geometry = Geometry::new(shape, arrangement, flat, salt, margin);
        let (mut strides, mut slabs) = (geometry.strides.clone(), (1, 0));
        if let Some(axis) = far {
            let reach = 1_usize << if dtype.bits() == 8 { 32 } else { 31 };
            slabs = (shape[axis], reach.div_ceil(shape[axis] - 1).next_multiple_of(64));
            strides[axis] = slabs.1 as isize;
        }
        let length = (slabs.0 - 1) * slabs.1 + geometry.length / slabs.0;
        let buffer = Buffer::zeros(self.device, dtype, &[length])?;
        Ok(Placed { name: name.into(), buffer, geometry, strides, slabs })
    }
}

/// A strided tensor on a device. Whatever else its image holds is NaN.
pub(super) struct Placed {
    pub name: String,
    buffer: Buffer,
    geometry: Geometry,
    /// The strides in the buffer.
    strides: Vec<isize>,
    /// The image is cut into this many equal slabs, which start this many elements apart in the buffer.
    slabs: (usize, usize),
}

impl Placed {
    pub fn view(&self) -> Result<View<'_>> {
        self.buffer.view().as_strided(self.geometry.first, &self.geometry.shape, &self.strides)
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        self.buffer.view_mut().as_strided(self.geometry.first, &self.geometry.shape, &self.strides)
    }

    pub fn poison(&mut self) -> Result<()> {
        self.upload(&self.blank())
    }

    /// The bytes of the elements and of the gaps around them.
    pub fn image(&self) -> Result<Vec<u8>> {
        let mut image = self.blank();
        let (slab, pitch) = self.slab_bytes();
        for (index, bytes) in image.chunks_mut(slab).enumerate() {
            self.buffer.read_bytes(index * pitch, bytes)?;
        }
        Ok(image)
    }

    /// The elements of an image, in row-major order.
    pub fn values(&self, image: &[u8]) -> Vec<f32> {
        let (dtype, size) = (self.buffer.dtype(), self.element_bytes());
        let mut values = Vec::with_capacity(self.geometry.shape.iter().product());
        self.geometry.visit(|at| values.push(decode(&image[at * size..][..size], dtype)));
        values
    }

    /// The runs of the last axis in which two images differ, counting through all the other axes.
    pub fn changed_lines(&self, before: &[u8], after: &[u8]) -> Vec<usize> {
        let (size, width) = (self.element_bytes(), *self.geometry.shape.last().unwrap_or(&1));
        let (mut lines, mut position) = (Vec::new(), 0);
        self.geometry.visit(|at| {
            if before[at * size..][..size] != after[at * size..][..size] {
                lines.push(position / width);
            }
            position += 1;
        });
        lines.dedup();
        lines
    }

    /// Says so if anything was written around the elements.
    pub fn trespass(&self, image: &[u8]) -> Option<String> {
        let size = self.element_bytes();
        let mut changed: Vec<_> =
            image.chunks(size).map(|bytes| bytes != &[POISON; 8][..size]).collect();
        self.geometry.visit(|at| changed[at] = false);
        let first =
            changed.iter().position(|&changed| changed)? as isize - self.geometry.first as isize;
        let count = changed.iter().filter(|&&changed| changed).count();
        let Geometry { shape, strides, .. } = &self.geometry;
        Some(format!(
            "{} (shape {shape:?}, strides {strides:?}): {count} elements outside it were written, first at offset {first}",
            self.name
        ))
    }

    fn write<const N: usize>(&mut self, element: impl Fn(usize) -> [u8; N]) -> Result<()> {
        let mut image = self.blank();
        let (slots, mut position) = (image.as_chunks_mut().0, 0);
        self.geometry.visit(|at| {
            slots[at] = element(position);
            position += 1;
        });
        self.upload(&image)
    }

    pub fn upload(&mut self, image: &[u8]) -> Result<()> {
        let (slab, pitch) = self.slab_bytes();
        let mut slabs = image.chunks(slab).enumerate();
        slabs.try_for_each(|(index, bytes)| self.buffer.write_bytes(index * pitch, bytes))
    }

    fn blank(&self) -> Vec<u8> {
        vec![POISON; self.geometry.length * self.element_bytes()]
    }

    /// The length of a slab, and the distance from one to the next.
    fn slab_bytes(&self) -> (usize, usize) {
        let size = self.element_bytes();
        ((self.geometry.length / self.slabs.0 * size).max(1), self.slabs.1 * size)
    }

    fn element_bytes(&self) -> usize {
        self.buffer.dtype().bits() / 8
    }
}
