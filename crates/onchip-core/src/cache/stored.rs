//! Where a sequence's keys or values are, and reading them as f32.
#![allow(unsafe_code)]

use core::ops::Range;

use super::codec::{self, BLOCK, Codec, MOST_BYTES, with_codec};
use crate::lookahead::{Run, STREAMS};
use crate::simd::Simd;
use crate::stream::{self, Place, STREAMED_KEYS, Stream, is_streamed};
use crate::sweep::{GROUP, GroupRows, Sweep, is_swept};
use crate::tile::Tile;
use crate::{Format, Tensor, TensorMut};

/// One sequence's row of a page table.
#[derive(Clone, Copy, Debug)]
pub struct Pages {
    /// The number of its first page.
    pub table: *const i32,
    /// From one entry to the next, in entries.
    pub table_stride: isize,
    /// The pages in the cache. Kernels panic on any other number.
    pub count: usize,
    /// From one page to the next, in elements: of the codes, and of the scales.
    pub strides: [isize; 2],
}

/// A sequence's keys, or its values.
#[derive(Clone, Copy, Debug)]
pub struct Kv<'a> {
    /// When paged, these two are page 0.
    codes: Tensor<'a>,
    scales: Option<Tensor<'a>>,
    pages: Option<Pages>,
    tokens: usize,
    size: usize,
}

/// Consecutive tokens in one page.
pub(crate) struct Stretch<'a> {
    pub codes: Tensor<'a>,
    pub scales: Option<Tensor<'a>>,
    pub slots: Range<usize>,
    /// How many of the tokens that were asked for come before these.
    pub skipped: usize,
}

impl<'a> From<Tensor<'a>> for Kv<'a> {
    /// Floats of any width, `[tokens, kv_heads, size]`.
    #[inline]
    fn from(floats: Tensor<'a>) -> Self {
        let [tokens, _, size] = floats.shape();
        Self { codes: floats, scales: None, pages: None, tokens, size }
    }
}

impl<'a> Kv<'a> {
    /// Heads of `size` elements, padded to blocks of 32 codes. Each block has a bf16 scale, followed by an
    /// offset for [`Format::U4`]. That and [`Format::I8`] hold each block's Walsh-Hadamard transform.
    ///
    /// # Panics
    /// If the tensors do not fit that description.
    #[doc(hidden)]
    pub fn quantized(codes: Tensor<'a>, scales: Tensor<'a>, size: usize) -> Self {
        let (format, blocks) = (codes.format(), size.div_ceil(BLOCK));
        let [tokens, heads, columns] = codes.shape();
        assert!(
            format.is_coded() && columns * format.size() == blocks * codec::block_bytes(format)
        );
        let per_block = if format == Format::U4 { 2 } else { 1 };
        assert!(
            scales.format() == Format::BF16
                && scales.shape() == [tokens, heads, blocks * per_block]
        );
        Self { scales: Some(scales), size, ..codes.into() }
    }

    /// Takes the tensors to be page 0, of a power of two of slots, and the sequence to have `tokens` tokens.
    ///
    /// # Safety
    /// The table must have an entry for each of those tokens, and every page must be as valid as page 0.
    #[doc(hidden)]
    #[must_use]
    pub unsafe fn paged(self, pages: Pages, tokens: usize) -> Self {
        assert!(self.codes.shape()[0].is_power_of_two());
        Self { pages: Some(pages), tokens, ..self }
    }

    /// The number of tokens, heads and elements in a head.
    pub fn shape(&self) -> [usize; 3] {
        [self.tokens, self.codes.shape()[1], self.size]
    }

    pub(crate) fn format(&self) -> Format {
        self.codes.format()
    }

    /// The columns that kernels work with.
    pub(crate) fn width(&self) -> usize {
        self.format().padded(self.size)
    }

    pub(crate) fn is_rotated(&self) -> bool {
        codec::is_rotated(self.format())
    }

    pub(crate) fn has_heads_side_by_side(&self) -> bool {
        self.codes.has_heads_side_by_side()
    }

    /// The most tokens that [`run`](Self::run) can cover.
    fn longest_run(&self) -> usize {
        if self.pages.is_some() { STREAMS * self.codes.shape()[0] } else { usize::MAX }
    }

    /// Whether each row is dense and has no part that is to be ignored.
    fn has_whole_rows(&self, piece: usize) -> bool {
        self.codes.has_dense_rows()
            && ((self.scales.is_some() && self.is_rotated()) || self.size.is_multiple_of(piece))
    }

    /// One head of `tokens` where it lies, if its layout allows.
    ///
    /// # Safety
    /// `places` must have been used for no other `Kv`.
    #[inline(always)]
    pub(crate) unsafe fn stream<'p, S: Simd>(
        &self,
        tokens: Range<usize>,
        head: usize,
        places: &'p mut Places,
    ) -> Option<Stream<'p>>
    where
        'a: 'p,
    {
        let format = self.format();
        if !is_streamed::<S>(format)
            || !self.has_whole_rows(if format.is_coded() { BLOCK } else { S::LANES })
        {
            return None;
        }
        if places.of.as_ref() != Some(&tokens) {
            self.find(tokens.clone(), places);
        }
        let codes = self.codes.address((0, head), 0..0);
        // SAFETY: the rows are whole, and `find` has checked the place of each.
        Some(unsafe {
            Stream::new(
                format,
                codes,
                scales_of(self.scales.as_ref(), (0, head)),
                (&places.rows, tokens.len()),
                self.width(),
            )
        })
    }

    /// Whether its format and layout allow a [`sweep`](Self::sweep).
    #[inline(always)]
    pub(crate) fn can_sweep<S: Simd>(&self) -> bool {
        is_swept::<S>(self.format()) && self.has_whole_rows(S::LANES)
    }

    /// Some heads of `tokens`, which make whole [`GROUP`]s, where they lie. `next` is the tensor, the token
    /// and the head at which the sweep after this one starts.
    #[inline(never)]
    pub(crate) fn sweep<S: Simd>(
        &self,
        (tokens, heads): (&Range<usize>, &Range<usize>),
        next: (&Self, usize, usize),
    ) -> Sweep<'a> {
        assert!(self.can_sweep::<S>());
        assert!(tokens.end <= self.tokens && heads.end <= self.codes.shape()[1]);
        let apart = tokens.len() / GROUP;
        let find = |own: &mut [_], later: &mut [_]| {
            self.find_groups((tokens.start, heads.start), apart, own);
            next.0.find_groups((next.1, next.2), apart, later);
        };
        let shape = [tokens.len(), heads.len(), self.size];
        let head_step = self.codes.head_step();
        let by_head = head_step.unsigned_abs() > self.codes.token_step().unsigned_abs();
        // SAFETY: these tokens and heads exist, and their rows are whole.
        unsafe { Sweep::new(self.format(), shape, (head_step, by_head), find) }
    }

    /// Where one head lies in groups whose tokens are so far `apart`. Rows beyond the last token are guesses.
    #[inline(always)]
    fn find_groups(&self, (first, head): (usize, usize), apart: usize, groups: &mut [GroupRows]) {
        let origin = self.codes.address((0, head), 0..0).cast_const();
        let slot_mask = self.pages.map_or(usize::MAX, |_| self.codes.shape()[0] - 1);
        for key in 0..GROUP {
            let mut row = origin;
            for (index, group) in groups.iter_mut().enumerate() {
                let token = first + key * apart + index;
                if (index == 0 || token & slot_mask == 0) && token < self.tokens {
                    row = origin.wrapping_offset(self.place(token)[0]);
                }
                group[key] = row;
                row = row.wrapping_offset(self.codes.token_step());
            }
        }
    }

    fn find(&self, tokens: Range<usize>, places: &mut Places) {
        let (steps, mut rest) = (self.token_steps(), &mut places.rows[..tokens.len()]);
        while !rest.is_empty() {
            let token = tokens.end - rest.len();
            let (mut next, in_page) = (self.place(token), self.page_of(token).1.len());
            for place in rest.split_off_mut(..in_page.min(rest.len())).into_iter().flatten() {
                *place = next;
                next = [next[0].wrapping_add(steps[0]), next[1].wrapping_add(steps[1])];
            }
        }
        stream::pad(&mut places.rows, tokens.len());
        places.of = Some(tokens);
    }

    /// The bytes from one slot to the next: of the codes, and of the scales.
    #[inline(always)]
    fn token_steps(&self) -> [isize; 2] {
        [self.codes.token_step(), self.scales.as_ref().map_or(0, Tensor::token_step)]
    }

    /// Where a token lies, from the first slot of page 0.
    #[inline(always)]
    fn place(&self, token: usize) -> Place {
        let (([codes, scales], slots), steps) = (self.page_of(token), self.token_steps());
        let slot = slots.start as isize;
        let scales = if self.scales.is_some() { scales * Format::BF16.size() as isize } else { 0 };
        [codes * self.format().size() as isize + slot * steps[0], scales + slot * steps[1]]
    }

    /// The elements from page 0 to a token's page, of codes and of scales, and its slots from the token's on.
    #[inline(always)]
    fn page_of(&self, token: usize) -> ([isize; 2], Range<usize>) {
        assert!(token < self.tokens);
        let size = self.codes.shape()[0];
        let Some(Pages { table, table_stride, count, strides }) = self.pages else {
            return ([0; 2], token..size);
        };
        // SAFETY: the table has an entry for every token.
        let page =
            unsafe { *table.offset((token >> size.trailing_zeros()) as isize * table_stride) };
        let page = page as isize;
        assert!((0..count as isize).contains(&page));
        ([page * strides[0], page * strides[1]], token & (size - 1)..size)
    }

    /// The page that holds `token`, from its slot on.
    #[inline(always)]
    fn stretch(&self, token: usize) -> Stretch<'a> {
        let (moves, slots) = self.page_of(token);
        // SAFETY: `page_of` gives only pages that are as valid as page 0.
        let (codes, scales) = unsafe {
            (self.codes.moved(moves[0]), self.scales.map(|scales| scales.moved(moves[1])))
        };
        Stretch { codes, scales, slots, skipped: 0 }
    }

    /// `tokens`, page by page.
    #[inline(always)]
    pub(crate) fn stretches(&self, tokens: Range<usize>) -> impl Iterator<Item = Stretch<'a>> {
        assert!(tokens.end <= self.tokens);
        let mut skipped = 0;
        core::iter::from_fn(
            #[inline(always)]
            move || {
                let left = tokens.len().checked_sub(skipped).filter(|&left| left > 0)?;
                let mut stretch = Stretch { skipped, ..self.stretch(tokens.start + skipped) };
                stretch.slots.end = stretch.slots.end.min(stretch.slots.start + left);
                skipped += stretch.slots.len();
                Some(stretch)
            },
        )
    }

    /// The codes of some rows, for prefetching. Their scales are few, and are asked for at once.
    pub(crate) fn run<S: Simd>(&self, s: S, tokens: Range<usize>, heads: Range<usize>) -> Run {
        let each = tokens.len().div_ceil(STREAMS);
        if tokens.is_empty() || tokens.len() > self.longest_run() {
            return Run::EMPTY;
        }
        let row = (0, heads.start);
        let origins =
            [self.codes.address(row, 0..0).cast_const(), scales_of(self.scales.as_ref(), row).0];
        let mut firsts = [[core::ptr::null(); STREAMS]; 2];
        for stream in 0..STREAMS {
            let place = self.place((tokens.start + stream * each).min(tokens.end - 1));
            for (side, firsts) in firsts.iter_mut().enumerate() {
                firsts[stream] = origins[side].wrapping_offset(place[side]);
            }
        }
        if let Some(scales) = &self.scales {
            scales.run_from(firsts[1], each, heads.len()).finish(s);
        }
        self.codes.run_from(firsts[0], each, heads.len())
    }

    /// Copies one head of `tokens` into `tile`, each row padded with zeros to whole vectors.
    pub(crate) fn load<S: Simd>(
        &self,
        s: S,
        tokens: Range<usize>,
        head: usize,
        tile: &mut Tile<'_>,
    ) {
        for stretch in self.stretches(tokens) {
            let tile = &mut tile.below(stretch.skipped);
            if self.format().is_coded() {
                with_codec!(self.format(), C if const { C::FORMAT.is_coded() } => s.enter(#[inline(always)] || self.decode::<S, C>(s, &stretch, head, tile)));
            } else {
                tile.load(s, &stretch.codes, stretch.slots.map(|slot| (slot, head)));
            }
        }
    }

    #[inline(always)]
    fn decode<S: Simd, C: Codec>(
        &self,
        s: S,
        stretch: &Stretch<'_>,
        head: usize,
        tile: &mut Tile<'_>,
    ) {
        let (codes, width, is_whole) = (stretch.codes, self.width(), self.has_whole_rows(BLOCK));
        for (index, row) in stretch.slots.clone().map(|slot| (slot, head)).enumerate() {
            let (first, values) =
                (codes.address(row, 0..codes.shape()[2]), &mut tile.row_mut(index)[..width]);
            let (scales, step) = scales_of(stretch.scales.as_ref(), row);
            for (block, to) in values.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
                let gathered;
                let from = if is_whole {
                    first.wrapping_add(block * codec::block_bytes(C::FORMAT)).cast_const()
                } else {
                    gathered = gather(&codes, row, block);
                    gathered.as_ptr().cast()
                };
                // SAFETY: `address` has checked both rows, and `quantized` that they have every block.
                unsafe {
                    let fit = codec::read_fit::<S, C>(s, scales, step, block);
                    for at in s.steps(BLOCK) {
                        s.store(to, at, C::read(s, from, at, fit));
                    }
                }
            }
            if self.size < width && !self.is_rotated() {
                values[self.size..].fill(0.0);
            }
        }
    }
}

/// Where a row's scales start, and the bytes from one to the next.
#[inline(always)]
fn scales_of(scales: Option<&Tensor<'_>>, row: (usize, usize)) -> (*const u8, isize) {
    match scales {
        Some(scales) => (scales.address(row, 0..0), scales.column_step()),
        None => (core::ptr::from_ref(&codec::UNIT_SCALE).cast(), 0),
    }
}

/// Where some tokens lie, kept so that all their heads need only one look at the page table.
pub(crate) struct Places {
    of: Option<Range<usize>>,
    rows: [Place; STREAMED_KEYS],
}

impl Places {
    pub const NONE: Self = Self { of: None, rows: [[0; 2]; STREAMED_KEYS] };

    /// Forgets them all, and lends their room.
    pub fn clear(&mut self) -> &mut [Place; STREAMED_KEYS] {
        self.of = None;
        &mut self.rows
    }
}

/// Where each code of a block is, and where it goes among the block's bytes.
fn places(
    codes: &Tensor<'_>,
    row: (usize, usize),
    block: usize,
) -> impl Iterator<Item = (*mut u8, usize)> {
    let size = codes.format().size();
    let count = codec::block_bytes(codes.format()) / size;
    let columns = block * count..codes.shape()[2].min((block + 1) * count);
    columns
        .enumerate()
        .map(move |(index, column)| (codes.address(row, column..column + 1), index * size))
}

/// A block whose codes are strided, or cut short by the end of the head.
#[inline(never)]
fn gather(codes: &Tensor<'_>, row: (usize, usize), block: usize) -> [u16; MOST_BYTES / 2] {
    let mut gathered = [0; MOST_BYTES / 2];
    for (code, at) in places(codes, row, block) {
        // SAFETY: `address` has checked the code, and its place is within a block.
        unsafe {
            code.copy_to_nonoverlapping(
                gathered.as_mut_ptr().cast::<u8>().add(at),
                codes.format().size(),
            )
        };
    }
    gathered
}

/// A [`Kv`] that can be written.
#[derive(Clone, Copy, Debug)]
pub struct KvMut<'a>(Kv<'a>);

impl<'a> KvMut<'a> {
    /// # Safety
    /// All its tensors must be writable, on the terms of [`TensorMut::from_raw_parts`].
    pub unsafe fn new(kv: Kv<'a>) -> Self {
        Self(kv)
    }

    pub(crate) fn kv(&self) -> &Kv<'a> {
        &self.0
    }

    /// Stores one head of one token. `values` has the kernels' width, and is overwritten.
    #[inline(always)]
    pub(crate) fn write<S: Simd>(&self, s: S, (token, head): (usize, usize), values: &mut [f32]) {
        let (Stretch { codes, scales, slots, .. }, format) =
            (self.0.stretch(token), self.0.format());
        let row = (slots.start, head);
        // SAFETY: whoever made `self` vouched for writing.
        let (floats, scales) =
            unsafe { (TensorMut::over(codes), scales.map(|scales| TensorMut::over(scales))) };
        if !format.is_coded() {
            return floats.write(s, row, 0, values);
        }
        if codec::is_rotated(format) {
            codec::rotate(values);
        }
        for (index, block) in values.as_chunks().0.iter().enumerate() {
            let fit = if scales.is_some() { codec::fit(format, block) } else { (1.0, 0.0) };
            match scales {
                Some(scales) if format == Format::U4 => {
                    scales.write(s, row, 2 * index, &[fit.0, fit.1])
                }
                Some(scales) => scales.set(row, index, fit.0),
                None => {}
            }
            let (bytes, count) =
                (codec::encode(format, block, fit), codec::block_bytes(format) / format.size());
            // SAFETY: `address` has checked the codes, and their places are within a block.
            unsafe {
                if codes.has_dense_rows() {
                    let columns = index * count..codes.shape()[2].min((index + 1) * count);
                    let length = columns.len() * format.size();
                    codes.address(row, columns).copy_from_nonoverlapping(bytes.as_ptr(), length);
                } else {
                    for (code, at) in places(&codes, row, index) {
                        code.copy_from_nonoverlapping(bytes.as_ptr().add(at), format.size());
                    }
                }
            }
        }
    }
}
