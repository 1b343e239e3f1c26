//! Files that are not as they were written.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use onchip::ErrorKind::{InvalidInput, Io, Unsupported};
use onchip::{KvCache, KvFormat, Result, SavedKv, SpillOptions, SpillingKvCache};
use onchip_check::fuzz;
use tempfile::TempDir;
use twox_hash::XxHash64;

use super::frozen::samples;
use super::{answers, options};
use crate::common::{cpu, fails};

/// Restores into a cache of the samples' shape, which a refusal must leave empty.
fn restore(path: &Path, format: KvFormat, bytes: &[u8]) -> Result<()> {
    // Some file systems would wait for the disk if it were written over.
    let _ = fs::remove_file(path);
    fs::write(path, bytes).unwrap();
    let (device, saved) = (cpu(), SavedKv::open(path)?);
    let mut cache = KvCache::new(&device, &options(format), 16).unwrap();
    let batch =
        cache.restore(&device, &saved).inspect_err(|_| assert_eq!(cache.used_pages(), 0))?;
    let lengths: Vec<_> = batch.iter().map(|&id| cache.length(id).unwrap()).collect();
    assert_eq!((lengths, cache.used_pages()), (saved.lengths(), saved.pages(4)));
    answers(&device, &mut cache, &batch);
    Ok(())
}

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// Makes the length and the checksums fit again as far as it can, as a faulty writer would have.
fn reseal(bytes: &mut [u8]) -> Option<()> {
    fn seal(bytes: &mut [u8], seed: u64, start: usize, length: usize) -> Option<u64> {
        let (covered, rest) = bytes.get_mut(start..)?.split_at_mut_checked(length)?;
        let sum = XxHash64::oneshot(seed, covered);
        *rest.first_chunk_mut()? = sum.to_le_bytes();
        Some(sum)
    }
    let length = bytes.len() as u64;
    bytes.get_mut(44..52)?.copy_from_slice(&length.to_le_bytes());
    seal(bytes, 0, 0, 52)?;
    let (mut start, mut length) = (60, 16 * word(bytes, 36)? + word(bytes, 40)?);
    let mut sum = XxHash64::oneshot(0, &bytes[..44]);
    loop {
        sum = seal(bytes, sum, start, length)?;
        (start, length) = (start + length + 12, word(bytes, start + length + 8)?);
    }
}

#[test]
fn each_fault_is_named() {
    let (folder, (format, sample, _)) = (TempDir::new().unwrap(), samples().last().unwrap());
    let (path, whole) = (folder.path().join("cache"), fs::read(sample).unwrap());
    let set = |at: usize, value: u32, is_resealed: bool| {
        let mut bytes = whole.clone();
        bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
        is_resealed.then(|| reseal(&mut bytes));
        bytes
    };
    let chunks = 60 + 6 * 16 + 6 + 8;
    for (bytes, kind, words) in [
        (Vec::new(), InvalidInput, "empty"),
        (b"{\"q\": 1}".into(), InvalidInput, "not a KV cache file"),
        (whole[..30].into(), InvalidInput, "truncated within its header"),
        (whole[..500].into(), InvalidInput, "truncated to 500 of"),
        ([&whole[..], b"\n"].concat(), InvalidInput, "but ends after"),
        (set(8, 2, false), Unsupported, "version 2"),
        (set(12, 8, true), Unsupported, "format number 8"),
        (set(16, 3, false), InvalidInput, "header fails its checksum"),
        (set(24, 0, true), InvalidInput, "no cache is"),
        (set(32, u32::MAX, true), InvalidInput, "bytes in a chunk are beyond"),
        (set(36, 1 << 21, true), InvalidInput, "limit of 1048576"),
        (set(40, 1 << 20, true), InvalidInput, "does not agree with its length"),
        (set(72, 18, false), InvalidInput, "list of sequences fails its checksum"),
        (set(80, 1, true), InvalidInput, "contradicts itself"),
        (set(72, 18, true), InvalidInput, "does not unpack"),
        (set(chunks, 1 << 30, false), InvalidInput, "longer than its tokens"),
        (set(whole.len() - 20, 7, false), InvalidInput, "fails its checksum"),
    ] {
        fails(restore(&path, format, &bytes), kind, words);
    }
    fails(SavedKv::open(folder.path()), InvalidInput, "not an ordinary file");
    fails(SavedKv::open(folder.path().join("absent")), Io, "cannot read");

    fs::write(&path, &whole).unwrap();
    let (device, saved) = (cpu(), SavedKv::open(&path).unwrap());
    let mut one =
        SpillingKvCache::new(&device, &options(format), &SpillOptions::new(1 << 16)).unwrap();
    fails(one.restore(&device, &saved), InvalidInput, "has 6 sequences");
    fs::File::options().write(true).open(&path).unwrap().set_len(500).unwrap();
    let mut cache = KvCache::new(&device, &options(format), 16).unwrap();
    fails(cache.restore(&device, &saved), InvalidInput, "truncated while it was read");
}

#[test]
fn the_reader_survives_fuzzing() {
    let (folder, mut outcomes) = (TempDir::new().unwrap(), BTreeSet::new());
    let path = folder.path().join("cache");
    for (format, sample, _) in samples() {
        let whole = fs::read(sample).unwrap();
        fuzz(&[&whole], 300, |bytes| {
            assert_eq!(restore(&path, format, bytes).is_ok(), bytes == whole);
            let mut resealed = bytes.to_vec();
            reseal(&mut resealed);
            let outcome = restore(&path, format, &resealed);
            let text = match &outcome {
                Ok(()) => if resealed == whole { "whole" } else { "restored" }.into(),
                Err(error) => error.to_string(),
            };
            let known = ["restored", "does not unpack", "contradicts"];
            outcomes.extend(known.into_iter().filter(|words| text.contains(words)));
            outcome.is_ok()
        });
    }
    assert_eq!(outcomes.len(), 3, "the changes must get past the checksums");
}
