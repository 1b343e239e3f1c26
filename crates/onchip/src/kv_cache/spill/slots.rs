//! Room on a device for some tokens of one layer.

use std::ops::Range;

use crate::error::Result;
use crate::kv_cache::files::{Rows, TokenShape};
use crate::kv_cache::pages::join;
use crate::{Buffer, Device, KvView, KvViewMut, ViewMut};

pub(super) struct Slots {
    shape: TokenShape,
    /// Laid out as [`Rows`] are: `[1, tokens, kv_heads, row]`. Floats have scales of no elements.
    parts: Vec<Buffer>,
}

impl Slots {
    pub fn new(device: &Device, shape: TokenShape, tokens: usize) -> Result<Self> {
        let parts = shape.parts().into_iter();
        let parts = parts.map(|row| {
            Buffer::zeros(device, row.dtype, &[1, tokens, shape.kv_heads, row.elements])
        });
        Ok(Self { shape, parts: parts.collect::<Result<_>>()? })
    }

    /// The keys and the values of some slots.
    pub fn views(&self, slots: &Range<usize>) -> Result<[KvView<'_>; 2]> {
        let part = |index: usize| self.parts[index].view().narrow(1, slots.clone());
        let side = |side: usize| -> Result<_> {
            let scales = self.has_scales().then(|| part(2 * side + 1)).transpose()?;
            Ok(join(part(2 * side)?, scales, self.shape.sizes[side]))
        };
        Ok([side(0)?, side(1)?])
    }

    /// All the keys and values, in pages of `size`.
    pub fn pages(&mut self, size: usize) -> Result<[KvViewMut<'_>; 2]> {
        fn paged(part: &mut Buffer, size: usize) -> Result<ViewMut<'_>> {
            let shape = [part.shape()[1] / size, size, part.shape()[2], part.shape()[3]];
            part.view_mut().reshape(&shape)
        }
        let (has_scales, mut parts) = (self.has_scales(), self.parts.iter_mut());
        let [keys, values] = self.shape.sizes.map(|head_size| -> Result<_> {
            let [codes, scales] = [(); 2].map(|()| parts.next().expect("there are four"));
            let scales = if has_scales { Some(paged(scales, size)?) } else { None };
            Ok(join(paged(codes, size)?, scales, head_size))
        });
        Ok([keys?, values?])
    }

    /// Makes `rows` the `count` tokens from `slot` on.
    pub fn read(&self, slot: usize, count: usize, rows: &mut Rows) -> Result<()> {
        rows.resize(count);
        self.sizes().try_for_each(|(index, bytes)| {
            self.parts[index].read_bytes(slot * bytes, rows.part_mut(index, &(0..count)))
        })
    }

    pub fn write(&mut self, slot: usize, rows: &Rows, tokens: &Range<usize>) -> Result<()> {
        self.sizes().try_for_each(|(index, bytes)| {
            self.parts[index].write_bytes(slot * bytes, rows.part(index, tokens))
        })
    }

    /// The parts that hold anything, with the bytes of a token in each.
    fn sizes(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        self.shape.part_bytes().into_iter().enumerate().filter(|&(_, bytes)| bytes > 0)
    }

    fn has_scales(&self) -> bool {
        self.parts[1].shape()[3] > 0
    }
}
