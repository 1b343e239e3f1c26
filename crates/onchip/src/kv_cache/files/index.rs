//! The start of a file: its header, its sequences and the caller's metadata.

use std::ops::Range;

use super::rows::{TokenShape, checksum};
use crate::KvFormat;
use crate::error::{Error, Result, ensure, error};
use crate::kv_cache::options::MAX_COUNT;

/// A copy as text, or in seven bits, spoils it.
pub(super) const MAGIC: [u8; 8] = *b"\x89ONCKV\r\n";
const VERSION: u32 = 1;
/// The header's magic and nine numbers. The file's length and a checksum follow.
const FIELD_BYTES: usize = 44;
pub(super) const HEADER_BYTES: usize = FIELD_BYTES + 16;
const RECORD_BYTES: usize = 16;
/// A format's number is its place here, so this list can only grow at its end.
const FORMATS: [KvFormat; 8] = [
    KvFormat::F32,
    KvFormat::F16,
    KvFormat::BF16,
    KvFormat::Fp8,
    KvFormat::Fp8E5m2,
    KvFormat::Int16,
    KvFormat::Int8,
    KvFormat::Int4,
];

const MOST_SEQUENCES: usize = 1 << 20;
const MOST_METADATA_BYTES: usize = 64 << 20;
const MOST_CHUNK_BYTES: usize = 64 << 20;

/// One sequence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    /// Where it stood among those that were saved.
    pub place: usize,
    /// The earlier record that has its first `shared` tokens; 0 if those are none.
    pub parent: usize,
    pub shared: usize,
    pub length: usize,
}

#[derive(Debug)]
pub(crate) struct Index {
    pub shape: TokenShape,
    /// Chunks end at the multiples of this.
    pub chunk_tokens: usize,
    pub records: Vec<Record>,
    pub metadata: Vec<u8>,
}

impl Record {
    /// The tokens of each of its chunks. Every layer has one for each.
    pub(super) fn chunks(self, size: usize) -> impl Iterator<Item = Range<usize>> {
        let Self { shared, length, .. } = self;
        let numbers = if shared < length { shared / size..length.div_ceil(size) } else { 0..0 };
        numbers.map(move |number| shared.max(number * size)..length.min((number + 1) * size))
    }
}

impl Index {
    /// The header of a file of `length` bytes.
    pub(super) fn header(&self, length: u64) -> Vec<u8> {
        let TokenShape { format, layers, kv_heads, sizes: [key, value] } = self.shape;
        let format = FORMATS.iter().position(|&known| known == format);
        let counts = [self.chunk_tokens, self.records.len(), self.metadata.len()];
        let fields =
            [VERSION as usize, format.expect("all are listed"), layers, kv_heads, key, value];
        let mut bytes = MAGIC.to_vec();
        bytes.extend(fields.into_iter().chain(counts).flat_map(word));
        bytes.extend(length.to_le_bytes());
        bytes.extend(checksum(0, &bytes).to_le_bytes());
        bytes
    }

    /// What follows the header, and its checksum.
    pub(super) fn body(&self) -> (Vec<u8>, u64) {
        let fields = |x: &Record| [x.place, x.parent, x.shared, x.length];
        let mut bytes: Vec<_> = self.records.iter().flat_map(fields).flat_map(word).collect();
        bytes.extend(&self.metadata);
        let sum = body_checksum(&self.header(0), &bytes);
        (bytes, sum)
    }

    pub(super) fn check_limits(&self) -> Result<()> {
        check_limits(self.shape, [self.chunk_tokens, self.records.len(), self.metadata.len()])
    }

    /// `header` is as much of one as a file of `length` bytes has, and `read` fills its argument with what
    /// follows. Also gives the checksum that the first chunk continues.
    pub(super) fn parse(
        header: &[u8],
        length: u64,
        mut read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<(Self, u64)> {
        check_header(header, length)?;
        let [format, layers, kv_heads, key, value, counts @ ..] = words::<8>(&header[12..]);
        let format = *FORMATS.get(format).ok_or_else(|| {
            error!(
                Unsupported,
                "it has KV format number {format}, which this release does not know; update onchip"
            )
        })?;
        let shape = TokenShape { format, layers, kv_heads, sizes: [key, value] };
        shape.options().check().map_err(|_| damaged(&format!("no cache is {shape}")))?;
        check_limits(shape, counts)?;

        let [chunk_tokens, sequences, metadata] = counts;
        let (bytes, mut sum) = (sequences * RECORD_BYTES + metadata, [0; 8]);
        if chunk_tokens == 0 || (HEADER_BYTES + bytes + sum.len()) as u64 > length {
            return Err(damaged("its header does not agree with its length"));
        }
        let mut body = vec![0; bytes];
        read(&mut body).and_then(|()| read(&mut sum))?;
        let sum = u64::from_le_bytes(sum);
        if sum != body_checksum(header, &body) {
            return Err(damaged("its list of sequences fails its checksum"));
        }
        let records = body.chunks(RECORD_BYTES).take(sequences).map(words);
        let records: Vec<_> = records
            .map(|[place, parent, shared, length]| Record { place, parent, shared, length })
            .collect();
        if !are_consistent(&records) {
            return Err(damaged("its list of sequences contradicts itself"));
        }
        body.drain(..sequences * RECORD_BYTES);
        Ok((Self { shape, chunk_tokens, records, metadata: body }, sum))
    }
}

pub(super) fn damaged(cause: &str) -> Error {
    error!(InvalidInput, "it is damaged: {cause}; delete it, and save the cache again")
}

fn check_header(header: &[u8], length: u64) -> Result<()> {
    ensure!(length > 0, InvalidInput, "it is empty, so it is no KV cache file; save a cache to it");
    ensure!(
        MAGIC.starts_with(&header[..header.len().min(MAGIC.len())]),
        InvalidInput,
        "it is not a KV cache file of onchip's; name another file"
    );
    let version = header.get(8..12).map_or(VERSION as usize, |bytes| words::<1>(bytes)[0]);
    ensure!(
        version == VERSION as usize,
        Unsupported,
        "it has format version {version}, and this release reads only {VERSION}; update onchip, or save the cache again"
    );
    let mend = "copy it again, or delete it and save the cache again";
    ensure!(
        header.len() == HEADER_BYTES,
        InvalidInput,
        "it is truncated within its header; {mend}"
    );
    let [stated, sum] =
        [0, 1].map(|at| u64::from_le_bytes(header[FIELD_BYTES..].as_chunks().0[at]));
    if sum != checksum(0, &header[..HEADER_BYTES - 8]) {
        return Err(damaged("its header fails its checksum"));
    }
    ensure!(
        length >= stated,
        InvalidInput,
        "it is truncated to {length} of its {stated} bytes; {mend}"
    );
    if length > stated {
        return Err(damaged(&format!("it has {length} bytes, but ends after {stated}")));
    }
    Ok(())
}

fn check_limits(shape: TokenShape, [chunk_tokens, sequences, metadata]: [usize; 3]) -> Result<()> {
    for (count, most, what) in [
        (sequences, MOST_SEQUENCES, "sequences"),
        (metadata, MOST_METADATA_BYTES, "bytes of metadata"),
        (chunk_tokens.saturating_mul(shape.bytes()), MOST_CHUNK_BYTES, "bytes in a chunk"),
    ] {
        ensure!(
            count <= most,
            InvalidInput,
            "{count} {what} are beyond a KV cache file's limit of {most}; save less in one file"
        );
    }
    Ok(())
}

fn are_consistent(records: &[Record]) -> bool {
    let mut taken = vec![false; records.len()];
    records.iter().enumerate().all(|(number, &Record { place, parent, shared, length })| {
        let is_shared = match shared {
            0 => parent == 0,
            _ => parent < number && shared <= records[parent].length.min(length),
        };
        let is_new = taken.get_mut(place).is_some_and(|taken| !std::mem::replace(taken, true));
        is_shared && is_new && length <= MAX_COUNT
    })
}

fn body_checksum(header: &[u8], body: &[u8]) -> u64 {
    checksum(checksum(0, &header[..FIELD_BYTES]), body)
}

fn word(number: usize) -> [u8; 4] {
    (number as u32).to_le_bytes()
}

fn words<const N: usize>(bytes: &[u8]) -> [usize; N] {
    std::array::from_fn(|at| u32::from_le_bytes(bytes.as_chunks().0[at]) as usize)
}
