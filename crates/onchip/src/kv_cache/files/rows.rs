//! Some tokens of one layer in host memory, and packed.

use std::fmt;
use std::ops::Range;

use twox_hash::XxHash64;

use super::Codec;
use crate::KvFormat;
use crate::error::Result;
use crate::kv_cache::options::{KvCacheOptions, Row};

/// A plane's codec and length.
const PLANE_HEADER: usize = 5;
/// Those of f32, or of int16 with its scales.
const MOST_PLANES: usize = 8;

pub(crate) fn checksum(seed: u64, bytes: &[u8]) -> u64 {
    XxHash64::oneshot(seed, bytes)
}

/// What a cache holds for each token, however it lays that out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TokenShape {
    pub format: KvFormat,
    pub layers: usize,
    pub kv_heads: usize,
    /// Of a key, then of a value.
    pub sizes: [usize; 2],
}

impl TokenShape {
    pub fn of(&KvCacheOptions { format, layers, kv_heads, sizes, .. }: &KvCacheOptions) -> Self {
        Self { format, layers, kv_heads, sizes }
    }

    pub fn options(self) -> KvCacheOptions {
        let options = KvCacheOptions::new(self.format, self.kv_heads, self.sizes[0]);
        options.value_dim(self.sizes[1]).layers(self.layers)
    }

    /// A head's row in each part: the keys' codes and scales, then the values'.
    pub fn parts(self) -> [Row; 4] {
        let [[a, b], [c, d]] = self.sizes.map(|size| self.options().rows(size));
        [a, b, c, d]
    }

    /// Of one token in one layer.
    pub fn part_bytes(self) -> [usize; 4] {
        self.parts().map(|row| self.kv_heads.saturating_mul(row.elements * row.dtype.size()))
    }

    /// Of one token in one layer.
    pub fn bytes(self) -> usize {
        self.part_bytes().into_iter().fold(0, usize::saturating_add)
    }

    /// No plane is longer for being packed.
    pub fn most_packed_bytes(self, tokens: usize) -> usize {
        tokens * self.bytes() + MOST_PLANES * PLANE_HEADER
    }
}

impl fmt::Display for TokenShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { format, layers, kv_heads, sizes: [key, value] } = self;
        write!(
            f,
            "{format} with {layers} layers, {kv_heads} KV heads and head sizes {key} and {value}"
        )
    }
}

/// Each part is `[tokens, kv_heads, row]`, with no padding.
pub(crate) struct Rows {
    shape: TokenShape,
    parts: [Vec<u8>; 4],
}

impl Rows {
    pub fn new(shape: TokenShape) -> Self {
        Self { shape, parts: Default::default() }
    }

    pub fn resize(&mut self, tokens: usize) {
        for (part, bytes) in self.parts.iter_mut().zip(self.shape.part_bytes()) {
            resize_exactly(part, tokens * bytes);
        }
    }

    pub fn part(&self, index: usize, tokens: &Range<usize>) -> &[u8] {
        let bytes = self.shape.part_bytes()[index];
        &self.parts[index][tokens.start * bytes..tokens.end * bytes]
    }

    pub fn part_mut(&mut self, index: usize, tokens: &Range<usize>) -> &mut [u8] {
        let bytes = self.shape.part_bytes()[index];
        &mut self.parts[index][tokens.start * bytes..tokens.end * bytes]
    }
}

/// A vector's own growth could double what a budget has counted.
fn resize_exactly(bytes: &mut Vec<u8>, length: usize) {
    bytes.reserve_exact(length.saturating_sub(bytes.len()));
    bytes.resize(length, 0);
}

/// Packs each byte of the elements in a *plane* of its own. The high bytes, which hold the exponents, then
/// pack well, and the low ones are left as they are.
#[derive(Default)]
pub(crate) struct Packer {
    packed: Vec<u8>,
    plane: Vec<u8>,
}

impl Packer {
    pub fn pack(&mut self, rows: &Rows, codec: Codec) -> &[u8] {
        let Self { packed, plane } = self;
        packed.clear();
        for (part, row) in rows.parts.iter().zip(rows.shape.parts()) {
            for byte in planes(row) {
                resize_exactly(plane, part.len() / row.dtype.size());
                match row.dtype.size() {
                    4 => gather::<4>(part, byte, plane),
                    2 => gather::<2>(part, byte, plane),
                    _ => plane.copy_from_slice(part),
                }
                let start = packed.len() + PLANE_HEADER;
                resize_exactly(packed, start);
                let used = if codec.pack(plane, packed) { codec } else { Codec::None };
                if used == Codec::None {
                    packed.reserve_exact(plane.len());
                    packed.extend_from_slice(plane);
                }
                let length = (packed.len() - start) as u32;
                packed[start - PLANE_HEADER] = used.code();
                packed[start - 4..start].copy_from_slice(&length.to_le_bytes());
            }
        }
        packed
    }

    /// Room to read so many packed bytes into.
    pub fn room(&mut self, bytes: usize) -> &mut [u8] {
        resize_exactly(&mut self.packed, bytes);
        &mut self.packed
    }

    /// Fills `rows` with so many tokens from what was read, and tells whether that was sound.
    pub fn unpack(&mut self, tokens: usize, rows: &mut Rows) -> Result<bool> {
        let (mut rest, plane) = (&self.packed[..], &mut self.plane);
        rows.resize(tokens);
        for (part, row) in rows.parts.iter_mut().zip(rows.shape.parts()) {
            for byte in planes(row) {
                let Some((codec, packed)) = next_plane(&mut rest) else { return Ok(false) };
                resize_exactly(plane, part.len() / row.dtype.size());
                if !codec.check()?.unpack(packed, plane) {
                    return Ok(false);
                }
                match row.dtype.size() {
                    4 => scatter::<4>(plane, byte, part),
                    2 => scatter::<2>(plane, byte, part),
                    _ => part.copy_from_slice(plane),
                }
            }
        }
        Ok(rest.is_empty())
    }
}

/// Where each byte lies in an element, from the lowest up.
fn planes(row: Row) -> impl Iterator<Item = usize> {
    let size = if row.elements == 0 { 0 } else { row.dtype.size() };
    (0..size).map(move |byte| if cfg!(target_endian = "big") { size - 1 - byte } else { byte })
}

fn next_plane<'a>(rest: &mut &'a [u8]) -> Option<(Codec, &'a [u8])> {
    let (&[code, length @ ..], after) = rest.split_first_chunk::<PLANE_HEADER>()?;
    let (packed, after) = after.split_at_checked(u32::from_le_bytes(length) as usize)?;
    *rest = after;
    Some((*Codec::ALL.iter().find(|codec| codec.code() == code)?, packed))
}

fn gather<const SIZE: usize>(elements: &[u8], byte: usize, plane: &mut [u8]) {
    for (to, element) in plane.iter_mut().zip(elements.as_chunks::<SIZE>().0) {
        *to = element[byte];
    }
}

fn scatter<const SIZE: usize>(plane: &[u8], byte: usize, elements: &mut [u8]) {
    for (&from, element) in plane.iter().zip(elements.as_chunks_mut::<SIZE>().0) {
        element[byte] = from;
    }
}
