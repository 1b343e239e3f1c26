//! The two products for too few queries to fill a vector. Lanes run along the head instead, and each key
//! and value goes straight from the cache's format into a register.
#![allow(unsafe_code)]
#![allow(clippy::needless_range_loop)] // The indices of register tiles are also offsets.

use crate::Format;
use crate::cache::codec::{self, BLOCK, Codec, with_codec};
use crate::lookahead::Run;
use crate::simd::{QUAD, Simd};
use crate::tensor::Rows;
use crate::tile::Tile;

/// The most keys that are streamed at a time.
pub(crate) const STREAMED_KEYS: usize = 64;

/// The bytes that are read between two rounds of prefetches. Longer rounds stall the core.
const BURST_BYTES: usize = 512;

/// The keys in a tile whose rows have this many bytes. So few stay cached from their prefetch to their
/// use, even if their stride sends them all to the same sets. Wide vectors need more to be worth a call.
pub(crate) const fn tile_keys<S: Simd>(row_bytes: usize) -> usize {
    match row_bytes / S::LANES {
        64.. => STREAMED_KEYS / 4,
        32.. => STREAMED_KEYS / 2,
        _ => STREAMED_KEYS,
    }
}

/// The bytes from a stream's start to one row's codes, and to its scales.
pub(crate) type Place = [isize; 2];

/// Repeats the last of `count` places up to a whole quad, as a [`Stream`] needs.
#[inline]
pub(crate) fn pad(places: &mut [Place; STREAMED_KEYS], count: usize) {
    for index in count..count.next_multiple_of(QUAD) {
        places[index] = places[count - 1];
    }
}

/// Rows of keys or values, wherever each lies.
#[derive(Clone, Copy)]
pub(crate) struct Stream<'a> {
    format: Format,
    codes: *const u8,
    /// With the bytes from one scale to the next.
    scales: (*const u8, isize),
    places: &'a [Place; STREAMED_KEYS],
    count: usize,
    width: usize,
}

/// Whether an instruction set streams this format. The portable one spares the compiler all but f32.
pub(crate) const fn is_streamed<S: Simd>(format: Format) -> bool {
    S::LANES * S::PANEL > 8 || matches!(format, Format::F32)
}

/// Calls a method of a stream with its codec, and with a register tile that holds `$rows` rows.
macro_rules! specialised {
    ($stream:ident.$method:ident($($argument:expr),*), $rows:expr) => {
        with_codec!($stream.format, C if const { is_streamed::<S>(C::FORMAT) } => match $rows {
            QUAD => $stream.$method::<S, C, QUAD>($($argument),*),
            3 => $stream.$method::<S, C, 3>($($argument),*),
            _ => $stream.$method::<S, C, 2>($($argument),*),
        })
    };
}

impl<'a> Stream<'a> {
    /// # Safety
    /// The first `count` places must be [padded](pad). Each must have `width` readable elements, dense,
    /// and whole blocks with their scales if the format is coded.
    pub unsafe fn new(
        format: Format,
        codes: *const u8,
        scales: (*const u8, isize),
        (places, count): (&'a [Place; STREAMED_KEYS], usize),
        width: usize,
    ) -> Self {
        Self { format, codes, scales, places, count, width }
    }

    /// The first `count` of `rows`. `places` is overwritten.
    pub fn of_rows(
        rows: Rows<'a, f32>,
        width: usize,
        (places, count): (&'a mut [Place; STREAMED_KEYS], usize),
    ) -> Self {
        let (first, pitch) = rows.checked(count, width);
        for (row, place) in places[..count].iter_mut().enumerate() {
            *place = [row as isize * pitch * size_of::<f32>() as isize, 0];
        }
        pad(places, count);
        let (codes, scales) = (first.cast(), (first.cast(), 0));
        Self { format: Format::F32, codes, scales, places, count, width }
    }

    /// Writes one row of `out` for each key: `scale` times its dot product with each of `count` queries,
    /// then filler to a whole vector. `ahead` keeps pace with the reading.
    pub fn score<S: Simd>(
        &self,
        s: S,
        (queries, count): (Rows<'_, f32>, usize),
        scale: f32,
        out: &mut Tile<'_>,
        ahead: &mut Run,
    ) {
        let mut quads = [[0.0; QUAD]; STREAMED_KEYS];
        for first in (0..count).step_by(QUAD) {
            let rows = first..count.min(first + QUAD);
            self.score_quads(s, (queries, rows), scale, quads.as_flattened_mut(), ahead);
            for (key, quad) in quads[..self.count].iter().enumerate() {
                let row = &mut out.row_mut(key)[first..];
                if first.is_multiple_of(S::LANES) {
                    row[..S::LANES].fill(0.0);
                }
                row[..QUAD].copy_from_slice(quad);
            }
        }
    }

    /// As [`score`](Self::score) for up to four of the queries, with one quad of `out` for each key. It
    /// writes on up to a multiple of four keys.
    #[inline(never)]
    pub fn score_quads<S: Simd>(
        &self,
        s: S,
        (queries, rows): (Rows<'_, f32>, core::ops::Range<usize>),
        scale: f32,
        out: &mut [f32],
        ahead: &mut Run,
    ) {
        assert!(self.width.is_multiple_of(S::LANES) && (1..=QUAD).contains(&rows.len()));
        assert!(
            self.count <= STREAMED_KEYS && QUAD * self.count.next_multiple_of(QUAD) <= out.len()
        );
        let (first, pitch) = queries.checked(rows.end, self.width);
        let queries = core::array::from_fn(|row| {
            first.wrapping_offset((rows.start + row).min(rows.end - 1) as isize * pitch)
        });
        // SAFETY: the queries and the output were checked above.
        unsafe { specialised!(self.dots(s, (queries, scale), out.as_mut_ptr(), ahead), rows.len()) }
    }

    /// Multiplies each of `out`'s rows by its decay, and adds the values by its column of `weights`.
    #[inline(never)]
    pub fn add_weighted<S: Simd>(
        &self,
        s: S,
        weights: Rows<'_, f32>,
        decays: &[f32],
        out: &mut Tile<'_>,
        ahead: &mut Run,
    ) {
        assert!(self.width.is_multiple_of(S::LANES) && self.width <= out.pitch);
        assert!(decays.len() * out.pitch <= out.data.len());
        let (weights, pitch) = weights.checked(self.count, decays.len().next_multiple_of(QUAD));
        for (index, decays) in decays.chunks(QUAD).enumerate() {
            let weights = (weights.wrapping_add(index * QUAD), pitch);
            let out = (out.data.as_mut_ptr().wrapping_add(index * QUAD * out.pitch), out.pitch);
            // SAFETY: the weights and the output were checked above.
            unsafe { specialised!(self.sums(s, (weights, decays), out, ahead), decays.len()) }
        }
    }

    /// The vector that starts at `column` of a row, in the block of that number.
    ///
    /// # Safety
    /// It must lie within the width.
    #[inline(always)]
    unsafe fn read<S: Simd, C: Codec>(
        &self,
        s: S,
        [codes, scales]: Place,
        (block, column): (usize, usize),
    ) -> S::Vector {
        // SAFETY: each place has its whole row, and its blocks' scales.
        unsafe {
            let scales = self.scales.0.wrapping_offset(scales);
            let fit = codec::read_fit::<S, C>(s, scales, self.scales.1, block);
            C::read(s, self.codes.wrapping_offset(codes), column, fit)
        }
    }

    /// `R` queries by a few keys at a time.
    ///
    /// # Safety
    /// As checked by [`score_quads`](Self::score_quads).
    #[inline(always)]
    unsafe fn dots<S: Simd, C: Codec, const R: usize>(
        &self,
        s: S,
        (queries, scale): ([*const f32; QUAD], f32),
        out: *mut f32,
        ahead: &mut Run,
    ) {
        s.enter(
            #[inline(always)]
            move || {
                let (this, mut run, keys) = (*self, *ahead, const { panel::<S>(R) });
                let piece = if const { C::FORMAT.is_coded() } { BLOCK } else { S::LANES };
                let bytes = keys * piece * C::FORMAT.bits() / 8;
                let round = (BURST_BYTES / bytes).min(64 / piece);
                for first in (0..this.count.div_ceil(keys)).map(|index| index * keys) {
                    let (places, mut sums) = (&this.places[first..][..keys], [[s.zero(); 4]; R]);
                    // SAFETY: every vector lies within the width, or within `out`.
                    unsafe {
                        for index in 0..this.width / piece {
                            if index % round == 0 {
                                run.keep_pace(s, round * bytes);
                            }
                            for step in 0..piece / S::LANES {
                                let (at, mut key) =
                                    (index * piece + step * S::LANES, [s.zero(); 4]);
                                for k in 0..keys {
                                    key[k] = this.read::<S, C>(s, places[k], (index, at));
                                }
                                for r in 0..R {
                                    let query = s.read_f32(queries[r].wrapping_add(at));
                                    for k in 0..keys {
                                        sums[r][k] = s.mul_add(key[k], query, sums[r][k]);
                                    }
                                }
                            }
                        }
                        for at in (0..keys * QUAD / S::LANES).map(|index| index * S::LANES) {
                            let scores = s.mul(quads_of(s, &sums, at / QUAD), s.splat(scale));
                            s.write_f32(out.wrapping_add(first * QUAD + at), scores);
                        }
                    }
                }
                *ahead = run;
            },
        );
    }

    /// `R` rows by as many vectors as the registers hold, then by fewer.
    ///
    /// # Safety
    /// As checked by [`add_weighted`](Self::add_weighted).
    #[inline(always)]
    unsafe fn sums<S: Simd, C: Codec, const R: usize>(
        &self,
        s: S,
        factors: ((*const f32, isize), &[f32]),
        out: (*mut f32, usize),
        ahead: &mut Run,
    ) {
        s.enter(
            #[inline(always)]
            move || {
                let (this, mut run, mut column) = (*self, *ahead, 0);
                let widest = const { panel::<S>(R) };
                let narrowest = if const { C::FORMAT.is_coded() } { BLOCK / S::LANES } else { 1 };
                // SAFETY: each panel lies within the width.
                unsafe {
                    while column + widest * S::LANES <= this.width {
                        this.panel::<S, C, R>(s, (column, widest), factors, out, &mut run);
                        column += widest * S::LANES;
                    }
                    while narrowest < widest && column < this.width {
                        this.panel::<S, C, R>(s, (column, narrowest), factors, out, &mut run);
                        column += narrowest * S::LANES;
                    }
                }
                *ahead = run;
            },
        );
    }

    /// # Safety
    /// As for [`sums`](Self::sums), and the vectors from `column` on must lie within the width.
    #[inline(always)]
    unsafe fn panel<S: Simd, C: Codec, const R: usize>(
        &self,
        s: S,
        (column, vectors): (usize, usize),
        ((mut weights, weight_pitch), decays): ((*const f32, isize), &[f32]),
        (out, out_pitch): (*mut f32, usize),
        ahead: &mut Run,
    ) {
        let (bytes, mut sums) = (vectors * S::LANES * C::FORMAT.bits() / 8, [[s.zero(); 4]; R]);
        let round = (BURST_BYTES / bytes).min(16);
        // SAFETY: every vector lies within the width, and the weights within their rows.
        unsafe {
            for (key, &place) in self.places[..self.count].iter().enumerate() {
                if key % round == 0 {
                    ahead.keep_pace(s, round * bytes);
                }
                for n in 0..vectors {
                    let at = (column / BLOCK + n * S::LANES / BLOCK, column + n * S::LANES);
                    let value = self.read::<S, C>(s, place, at);
                    for r in 0..R {
                        let weight = s.splat(weights.wrapping_add(r).read());
                        sums[r][n] = s.mul_add(weight, value, sums[r][n]);
                    }
                }
                weights = weights.wrapping_offset(weight_pitch);
            }
            for r in 0..R {
                let Some(&decay) = decays.get(r) else { continue };
                for n in 0..vectors {
                    let at = out.wrapping_add(r * out_pitch + column + n * S::LANES);
                    s.write_f32(at, s.mul_add(s.read_f32(at), s.splat(decay), sums[r][n]));
                }
            }
        }
    }
}

/// Adds up the lanes of `sums[row][key]`, to a quad of rows for each key from `first` on that fits a vector.
#[inline(always)]
pub(crate) fn quads_of<S: Simd, const R: usize>(
    s: S,
    sums: &[[S::Vector; 4]; R],
    first: usize,
) -> S::Vector {
    let mut folded = [s.zero(); QUAD];
    for r in 0..R {
        folded[r] = s.fold_quads(&sums[r][first..]);
    }
    s.sum_quads(folded)
}

/// The vectors that are summed at once for each of `rows` rows.
pub(crate) const fn panel<S: Simd>(rows: usize) -> usize {
    if rows <= 2 { 4 } else { S::PANEL }
}
