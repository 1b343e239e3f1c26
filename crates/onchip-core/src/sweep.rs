//! The two products of decoding, over several heads of a cache of floats in the order in which it lies.
//!
//! A [`Stream`](crate::stream::Stream) takes one head of many keys, so its lines are first gathered in L2.
//! A sweep takes a few keys at a time in the order of memory, so it asks for each line only a little ahead.
//! Those keys are one from each quarter of the tile, so that the hardware sees four long runs and fetches too.
#![allow(unsafe_code)]
#![allow(clippy::needless_range_loop)] // The indices of register tiles are also offsets.

use core::marker::PhantomData;

use crate::Format;
use crate::cache::codec::{Codec, with_codec};
use crate::level::Level;
use crate::lookahead::{CACHE_LINE, STREAMS};
use crate::simd::{QUAD, Simd};
use crate::stream::{STREAMED_KEYS, is_streamed, panel, quads_of};

/// The keys that are read side by side. Scores and weights are kept group after group, not in the keys' order.
pub(crate) const GROUP: usize = STREAMS;
/// The most groups in a sweep. It looks ahead by no more.
const GROUPS: usize = STREAMED_KEYS / GROUP;

/// Where one head of each key of a group lies.
pub(crate) type GroupRows = [*const u8; GROUP];

/// Floats for each head of a sweep: the first head's come first, and the others' follow at a distance.
pub(crate) struct EachHead<'a> {
    pub data: &'a mut [f32],
    pub apart: usize,
    /// From one row to the next.
    pub pitch: usize,
}

impl EachHead<'_> {
    #[inline(always)]
    pub fn of(&mut self, head: usize) -> &mut [f32] {
        &mut self.data[head * self.apart..]
    }

    /// The first float, the distance and the pitch, once each head is known to have these rows.
    #[inline(always)]
    fn checked(&mut self, [heads, rows, columns]: [usize; 3]) -> (*mut f32, usize, usize) {
        assert!((heads - 1) * self.apart + (rows - 1) * self.pitch + columns <= self.data.len());
        (self.data.as_mut_ptr(), self.apart, self.pitch)
    }
}

/// Some heads of up to [`STREAMED_KEYS`] keys or values, in whole groups.
pub(crate) struct Sweep<'a> {
    format: Format,
    /// The first head of each group, and of the groups that come next.
    groups: [GroupRows; 2 * GROUPS],
    /// The bytes from one head to the next.
    head_step: isize,
    keys: usize,
    heads: usize,
    width: usize,
    /// Whether all of a head's keys come before the next head's, rather than all of a key's heads before the next key's.
    by_head: bool,
    /// The turns by which asking runs ahead of reading.
    lead: usize,
    level: Level,
    cache: PhantomData<&'a [u8]>,
}

/// Whether an instruction set sweeps this format. Codes take longer to convert than to read.
pub(crate) const fn is_swept<S: Simd>(format: Format) -> bool {
    is_streamed::<S>(format) && !format.is_coded()
}

/// Calls a method of a sweep with its codec, and with a register tile that holds `$rows` rows.
macro_rules! specialised {
    ($sweep:ident.$method:ident($($argument:expr),*), $rows:expr) => {
        with_codec!($sweep.format, C if const { is_swept::<S>(C::FORMAT) } => match $rows {
            QUAD => $sweep.$method::<S, C, QUAD>($($argument),*),
            3 => $sweep.$method::<S, C, 3>($($argument),*),
            _ => $sweep.$method::<S, C, 2>($($argument),*),
        })
    };
}

impl Sweep<'_> {
    /// `find` writes the first head of each of the sweep's groups to one slice, and those of the groups that
    /// will be read after them to the other, as far as there are any.
    ///
    /// # Safety
    /// From each row of the sweep's own groups, `head_step` must lead to `width` readable floats for each head.
    #[inline(always)]
    pub unsafe fn new(
        format: Format,
        [keys, heads, width]: [usize; 3],
        (head_step, by_head): (isize, bool),
        find: impl FnOnce(&mut [GroupRows], &mut [GroupRows]),
    ) -> Self {
        assert!((1..=STREAMED_KEYS).contains(&keys) && keys.is_multiple_of(GROUP) && heads > 0);
        let level = Level::for_runs();
        // How far ahead each key of a group is asked for. In L1, more would push lines out unread.
        let bytes: usize = if level == Level::L1 { 1024 } else { 2048 };
        let lead = bytes >> (width * format.size()).clamp(2 * CACHE_LINE, bytes).ilog2();
        let mut groups = [[core::ptr::null(); GROUP]; 2 * GROUPS];
        let (own, next) = groups.split_at_mut(keys / GROUP);
        find(own, &mut next[..if by_head { lead } else { lead.div_ceil(heads) }]);
        Self {
            format,
            groups,
            head_step,
            keys,
            heads,
            width,
            by_head,
            lead,
            level,
            cache: PhantomData,
        }
    }

    /// Writes a quad of each head's `scores` for each key: `scale` times its dot products with up to four
    /// `rows` of that head's queries.
    #[inline(never)]
    pub fn score<S: Simd>(
        &self,
        s: S,
        (queries, rows): (&mut EachHead<'_>, usize),
        scale: f32,
        scores: &mut EachHead<'_>,
    ) {
        assert!(self.width.is_multiple_of(S::LANES) && (1..=QUAD).contains(&rows));
        let (first, apart, pitch) = queries.checked([self.heads, rows, self.width]);
        let queries = (first, apart, if rows == 1 { 0 } else { pitch });
        let scores = scores.checked([self.heads, 1, QUAD * self.keys]);
        // SAFETY: the queries and the scores were checked above.
        unsafe { specialised!(self.dots(s, queries, scale, scores), rows) }
    }

    /// Writes `rows` rows of each head's `sums`, but at least two: the values by that lane of its weights.
    #[inline(never)]
    pub fn weigh<S: Simd>(
        &self,
        s: S,
        (weights, rows): (&mut EachHead<'_>, usize),
        sums: &mut EachHead<'_>,
    ) {
        assert!(self.width.is_multiple_of(S::LANES) && (1..=QUAD).contains(&rows));
        let weights = weights.checked([self.heads, 1, QUAD * self.keys]);
        let sums = sums.checked([self.heads, rows.max(2), self.width]);
        // SAFETY: the weights and the sums were checked above.
        unsafe { specialised!(self.sums(s, weights, sums), rows) }
    }

    /// Gives `take` each head of each group.
    #[inline(always)]
    fn for_each(&self, mut take: impl FnMut(Group<'_>)) {
        let Self { keys, heads, head_step, by_head, lead, level, .. } = *self;
        let groups = keys / GROUP;
        // From a group and a head to the next. After the last come those of the next sweep.
        let after = |(group, head): (usize, usize)| match by_head {
            true if group + 1 != groups => (group + 1, head),
            _ if head + 1 == heads => (group + 1, 0),
            true => (0, head + 1),
            false => (group, head + 1),
        };
        let rows = |(group, head): (usize, usize)| HeadRows {
            firsts: &self.groups[group % (2 * GROUPS)],
            offset: head as isize * head_step,
        };
        let (mut now, mut ahead) = ((0, 0), (0..lead).fold((0, 0), |place, _| after(place)));
        // In one flat loop, the compiler does not keep more running addresses than it has registers for.
        while now.0 < groups {
            let (first_key, head) = (now.0 * GROUP, now.1);
            take(Group { first_key, head, rows: rows(now), ahead: rows(ahead), level });
            (now, ahead) = (after(now), after(ahead));
        }
    }

    /// # Safety
    /// As checked by [`score`](Self::score).
    #[inline(always)]
    unsafe fn dots<S: Simd, C: Codec, const R: usize>(
        &self,
        s: S,
        (queries, queries_apart, pitch): (*mut f32, usize, usize),
        scale: f32,
        (scores, scores_apart, _): (*mut f32, usize, usize),
    ) {
        let width = self.width;
        s.enter(
            #[inline(always)]
            move || {
                self.for_each(
                    #[inline(always)]
                    move |group| {
                        let queries = (queries.wrapping_add(group.head * queries_apart), pitch);
                        let scores =
                            scores.wrapping_add(group.head * scores_apart + group.first_key * QUAD);
                        // SAFETY: these are the head's queries, and the group's scores.
                        unsafe { group.dots::<S, C, R>(s, width, (queries, scale), scores) }
                    },
                );
            },
        );
    }

    /// `R` rows by as many vectors as the registers hold, then by one.
    ///
    /// # Safety
    /// As checked by [`weigh`](Self::weigh).
    #[inline(always)]
    unsafe fn sums<S: Simd, C: Codec, const R: usize>(
        &self,
        s: S,
        (weights, weights_apart, _): (*mut f32, usize, usize),
        (sums, sums_apart, pitch): (*mut f32, usize, usize),
    ) {
        let width = self.width;
        s.enter(
            #[inline(always)]
            move || {
                self.for_each(
                    #[inline(always)]
                    move |group| {
                        let weights = weights
                            .wrapping_add(group.head * weights_apart + group.first_key * QUAD);
                        let sums = (sums.wrapping_add(group.head * sums_apart), pitch);
                        let (widest, mut column) = (const { panel::<S>(R) }, 0);
                        // SAFETY: each panel lies within the width.
                        unsafe {
                            while column + widest * S::LANES <= width {
                                group.add::<S, C, R>(s, (column, widest), weights, sums);
                                column += widest * S::LANES;
                            }
                            while column < width {
                                group.add::<S, C, R>(s, (column, 1), weights, sums);
                                column += S::LANES;
                            }
                        }
                    },
                );
            },
        );
    }
}

/// The rows of a group, so many bytes after those of its first head.
#[derive(Clone, Copy)]
struct HeadRows<'a> {
    firsts: &'a GroupRows,
    offset: isize,
}

impl HeadRows<'_> {
    #[inline(always)]
    fn at(self, key: usize, byte: usize) -> *const u8 {
        self.firsts[key].wrapping_offset(self.offset).wrapping_add(byte)
    }
}

/// One head of a group of keys or values.
#[derive(Clone, Copy)]
struct Group<'a> {
    /// Counted in the sweep, as is `head`.
    first_key: usize,
    head: usize,
    /// The rows to read, and those to ask for.
    rows: HeadRows<'a>,
    ahead: HeadRows<'a>,
    level: Level,
}

impl Group<'_> {
    /// `R` queries by a few keys at a time.
    ///
    /// # Safety
    /// The keys and the queries must have this width, and `scores` a quad for each key.
    #[inline(always)]
    unsafe fn dots<S: Simd, C: Codec, const R: usize>(
        self,
        s: S,
        width: usize,
        ((queries, pitch), scale): ((*mut f32, usize), f32),
        scores: *mut f32,
    ) {
        let (together, line) = (const { panel::<S>(R) }, CACHE_LINE / C::FORMAT.size());
        for first in (0..GROUP / together).map(|index| index * together) {
            let (mut query, mut byte, mut sums) = (queries, 0, [[s.zero(); 4]; R]);
            macro_rules! multiply {
                () => {
                    let mut keys = [s.zero(); 4];
                    for k in 0..together {
                        keys[k] = C::read(s, self.rows.at(first + k, byte), 0, [s.zero(); 2]);
                    }
                    for r in 0..R {
                        let query = s.read_f32(query.wrapping_add(r * pitch));
                        for k in 0..together {
                            sums[r][k] = s.mul_add(keys[k], query, sums[r][k]);
                        }
                    }
                    byte += S::LANES * C::FORMAT.size();
                    query = query.wrapping_add(S::LANES);
                };
            }
            // SAFETY: every vector lies within the width, or within the scores.
            unsafe {
                for _ in 0..width / line {
                    for k in 0..together {
                        self.level.prefetch(s, self.ahead.at(first + k, byte));
                    }
                    for _ in 0..line / S::LANES {
                        multiply!();
                    }
                }
                for _ in 0..width % line / S::LANES {
                    multiply!();
                }
                for at in s.steps(together * QUAD) {
                    let quads = s.mul(quads_of(s, &sums, at / QUAD), s.splat(scale));
                    s.write_f32(scores.wrapping_add(first * QUAD + at), quads);
                }
            }
        }
    }

    /// Adds some vectors of the values to `R` rows of sums, which a sweep's first group overwrites.
    ///
    /// # Safety
    /// The vectors must lie within each value and each row of sums, and each key have a quad of weights.
    #[inline(always)]
    unsafe fn add<S: Simd, C: Codec, const R: usize>(
        self,
        s: S,
        (column, vectors): (usize, usize),
        weights: *const f32,
        (to, pitch): (*mut f32, usize),
    ) {
        let sum = |r: usize, n: usize| to.wrapping_add(r * pitch + column + n * S::LANES);
        let (byte, mut sums) = (column * C::FORMAT.size(), [[s.zero(); 4]; R]);
        // SAFETY: the caller vouches for all of this memory.
        unsafe {
            if self.first_key > 0 {
                for r in 0..R {
                    for n in 0..vectors {
                        sums[r][n] = s.read_f32(sum(r, n));
                    }
                }
            }
            for key in 0..GROUP {
                for line in 0..(vectors * S::LANES * C::FORMAT.size()).div_ceil(CACHE_LINE) {
                    self.level.prefetch(s, self.ahead.at(key, byte + line * CACHE_LINE));
                }
                for n in 0..vectors {
                    let value = C::read(s, self.rows.at(key, byte), n * S::LANES, [s.zero(); 2]);
                    for r in 0..R {
                        let weight = s.splat(weights.wrapping_add(key * QUAD + r).read());
                        sums[r][n] = s.mul_add(weight, value, sums[r][n]);
                    }
                }
            }
            for r in 0..R {
                for n in 0..vectors {
                    s.write_f32(sum(r, n), sums[r][n]);
                }
            }
        }
    }
}
