//! The two products for too few queries to fill a vector. Lanes run along the head instead, and each key
//! and value goes straight from the cache's format into a register.
#![allow(unsafe_code)]
#![allow(clippy::needless_range_loop)] // The indices of register tiles are also offsets.

use crate::Format;
use crate::cache::codec::{self, BLOCK, Codec, with_codec};
use crate::lookahead::Run;
use crate::simd::Simd;
use crate::tensor::Rows;
use crate::tile::Tile;

/// The most keys that are streamed at a time. So few stay cached from their prefetch to their use, even
/// if their stride sends them all to the same sets.
pub(crate) const STREAMED_KEYS: usize = 32;

/// The values that are read between two rounds of prefetches. Longer rounds stall the core.
const BURST_BYTES: usize = 512;

/// The keys in a tile whose rows have this many bytes. Long rows were measured to do best with fewer.
pub(crate) const fn tile_keys(row_bytes: usize) -> usize {
    if row_bytes >= 512 { STREAMED_KEYS / 2 } else { STREAMED_KEYS }
}

/// The bytes from a stream's start to one row's codes, and to its scales.
pub(crate) type Place = [isize; 2];

/// Rows of keys or values, wherever each lies.
#[derive(Clone, Copy)]
pub(crate) struct Stream<'a> {
    format: Format,
    codes: *const u8,
    /// With the bytes from one scale to the next.
    scales: (*const u8, isize),
    places: &'a [Place],
    width: usize,
}

/// Whether an instruction set streams this format. The portable one spares the compiler all but f32.
pub(crate) const fn is_streamed<S: Simd>(format: Format) -> bool {
    S::LANES * S::PANEL > 8 || matches!(format, Format::F32)
}

impl<'a> Stream<'a> {
    /// # Safety
    /// Each place must have `width` readable elements, dense, and whole blocks with their scales if the
    /// format is coded.
    pub unsafe fn new(
        format: Format,
        codes: *const u8,
        scales: (*const u8, isize),
        places: &'a [Place],
        width: usize,
    ) -> Self {
        Self { format, codes, scales, places, width }
    }

    /// As many of `rows` as there are `places`, which are overwritten.
    pub fn of_rows(rows: Rows<'a, f32>, width: usize, places: &'a mut [Place]) -> Self {
        let (first, pitch) = rows.checked(places.len(), width);
        for (row, place) in places.iter_mut().enumerate() {
            *place = [row as isize * pitch * size_of::<f32>() as isize, 0];
        }
        Self { format: Format::F32, codes: first.cast(), scales: (first.cast(), 0), places, width }
    }

    /// Writes one row of `out` for each key: `scale` times its dot product with each of `count` queries,
    /// then zeros to a whole vector. `ahead` keeps pace with the reading.
    #[inline(never)]
    pub fn score<S: Simd>(
        &self,
        s: S,
        (queries, count): (Rows<'_, f32>, usize),
        scale: f32,
        out: &mut Tile<'_>,
        ahead: &mut Run,
    ) {
        assert!(
            self.width.is_multiple_of(S::LANES) && count.next_multiple_of(S::LANES) <= out.pitch
        );
        assert!(self.places.len() * out.pitch <= out.data.len());
        let (queries, out) =
            (queries.checked(count, self.width), (out.data.as_mut_ptr(), out.pitch));
        let mut idle = Run::EMPTY;
        for first in (0..count).step_by(4) {
            let group = Group { first, count: (count - first).min(4) };
            let ahead = if first == 0 { &mut *ahead } else { &mut idle };
            // SAFETY: the queries and the output were checked above.
            with_codec!(self.format, C if const { is_streamed::<S>(C::FORMAT) } => unsafe {
                match group.count {
                    3.. => self.dots::<S, C, 4, 2>(s, group, (queries, scale), out, ahead),
                    _ => self.dots::<S, C, 2, 4>(s, group, (queries, scale), out, ahead),
                }
            });
        }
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
        let count = decays.len();
        assert!(self.width.is_multiple_of(S::LANES) && self.width <= out.pitch);
        assert!(count * out.pitch <= out.data.len());
        let weights = weights.checked(self.places.len(), count.next_multiple_of(4));
        let (out, mut idle) = ((out.data.as_mut_ptr(), out.pitch), Run::EMPTY);
        for first in (0..count).step_by(4) {
            let group = Group { first, count: (count - first).min(4) };
            let ahead = if first == 0 { &mut *ahead } else { &mut idle };
            // SAFETY: the weights and the output were checked above.
            with_codec!(self.format, C if const { is_streamed::<S>(C::FORMAT) } => unsafe {
                match group.count {
                    3.. => self.sums::<S, C, 4>(s, group, (weights, decays), out, ahead),
                    _ => self.sums::<S, C, 2>(s, group, (weights, decays), out, ahead),
                }
            });
        }
    }

    /// # Safety
    /// The block must lie within the width.
    #[inline(always)]
    unsafe fn fit<S: Simd, C: Codec>(&self, s: S, place: Place, block: usize) -> [S::Vector; 2] {
        // SAFETY: each place has its blocks' scales.
        unsafe {
            codec::read_fit::<S, C>(
                s,
                self.scales.0.wrapping_offset(place[1]),
                self.scales.1,
                block,
            )
        }
    }

    /// `R` queries by `K` keys at a time, where the last of each stands in for any that are missing.
    ///
    /// # Safety
    /// As checked by [`score`](Self::score).
    #[inline(always)]
    unsafe fn dots<S: Simd, C: Codec, const R: usize, const K: usize>(
        &self,
        s: S,
        group: Group,
        ((queries, query_pitch), scale): ((*const f32, isize), f32),
        (out, out_pitch): (*mut f32, usize),
        ahead: &mut Run,
    ) {
        s.enter(
            #[inline(always)]
            || {
                let (this, keys) = (*self, self.places.len());
                let (mut rows, mut scales) = ([queries; R], [0.0; R]);
                for r in 0..R {
                    rows[r] = queries.wrapping_offset(
                        (group.first + r.min(group.count - 1)) as isize * query_pitch,
                    );
                    scales[r] = if r < group.count { scale } else { 0.0 };
                }
                let piece = if const { C::FORMAT.is_coded() } { BLOCK } else { S::LANES };
                for first in (0..keys.div_ceil(K)).map(|index| index * K) {
                    ahead.keep_pace(s, K * this.width * C::FORMAT.bits() / 8);
                    let (mut places, mut to) = ([[0; 2]; K], [out; K]);
                    for k in 0..K {
                        let key = (first + k).min(keys - 1);
                        (places[k], to[k]) =
                            (this.places[key], out.wrapping_add(key * out_pitch + group.first));
                    }
                    let mut sums = [[s.zero(); R]; K];
                    // SAFETY: every vector lies within the width, or within a row of `out`.
                    unsafe {
                        for index in 0..this.width / piece {
                            let mut fits = [[s.zero(); 2]; K];
                            for k in 0..K {
                                fits[k] = this.fit::<S, C>(s, places[k], index);
                            }
                            for at in 0..piece / S::LANES {
                                let at = index * piece + at * S::LANES;
                                for k in 0..K {
                                    let key = C::read(
                                        s,
                                        this.codes.wrapping_offset(places[k][0]),
                                        at,
                                        fits[k],
                                    );
                                    for r in 0..R {
                                        sums[k][r] = s.mul_add(
                                            key,
                                            s.read_f32(rows[r].wrapping_add(at)),
                                            sums[k][r],
                                        );
                                    }
                                }
                            }
                        }
                        if group.first.is_multiple_of(S::LANES) {
                            for to in to {
                                s.write_f32(to, s.zero());
                            }
                        }
                        for (index, &four) in sums.as_flattened().as_chunks().0.iter().enumerate() {
                            for (at, dot) in (4 * index..).zip(s.sum_lanes(four)) {
                                to[at / R].wrapping_add(at % R).write(dot * scales[at % R]);
                            }
                        }
                    }
                }
            },
        );
    }

    /// `R` rows by as many vectors of one block as the registers hold.
    ///
    /// # Safety
    /// As checked by [`add_weighted`](Self::add_weighted).
    #[inline(always)]
    unsafe fn sums<S: Simd, C: Codec, const R: usize>(
        &self,
        s: S,
        group: Group,
        ((weights, weight_pitch), decays): ((*const f32, isize), &[f32]),
        (out, out_pitch): (*mut f32, usize),
        ahead: &mut Run,
    ) {
        s.enter(
            #[inline(always)]
            || {
                let (this, mut column) = (*self, 0);
                macro_rules! panels {
                    ($vectors:expr) => {
                        while column + $vectors * S::LANES <= this.width {
                            let (mut sums, mut weights) = ([[s.zero(); 4]; R], weights.wrapping_add(group.first));
                            // SAFETY: every vector lies within the width, and the weights within their rows.
                            unsafe {
                                let bytes = $vectors * S::LANES * C::FORMAT.bits() / 8;
for places in this.places.chunks(BURST_BYTES / bytes) {
ahead.keep_pace(s, places.len() * bytes);
for &place in places {
                                        let (row, fit) = (this.codes.wrapping_offset(place[0]), this.fit::<S, C>(s, place, column / BLOCK));
                                        for n in 0..$vectors {
                                            let value = C::read(s, row, column + n * S::LANES, fit);
                                            for r in 0..R {
                                                sums[r][n] = s.mul_add(s.splat(weights.wrapping_add(r).read()), value, sums[r][n]);
                                            }
                                        }
                                        weights = weights.wrapping_offset(weight_pitch);
                                    }
                                }
                                for r in 0..R {
                                    if r < group.count {
                                        let (row, decay) = (group.first + r, s.splat(decays[group.first + r]));
                                        for n in 0..$vectors {
                                            let at = out.wrapping_add(row * out_pitch + column + n * S::LANES);
                                            s.write_f32(at, s.mul_add(s.read_f32(at), decay, sums[r][n]));
                                        }
                                    }
                                }
                            }
                            column += $vectors * S::LANES;
                        }
                    };
                }
                panels!(const { panel::<S>(R) });
                if const { !C::FORMAT.is_coded() } {
                    panels!(1);
                }
            },
        );
    }
}

/// Up to four consecutive rows.
#[derive(Clone, Copy)]
struct Group {
    first: usize,
    count: usize,
}

/// The vectors that are summed at once for each of `rows` rows.
const fn panel<S: Simd>(rows: usize) -> usize {
    let most = if rows <= 2 { 4 } else { S::PANEL };
    if most * S::LANES <= BLOCK { most } else { BLOCK / S::LANES }
}
