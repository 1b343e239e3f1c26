//! Caches on disk.

mod damage;
mod frozen;
mod saving;
mod spilling;

use onchip::{Codec, Device, KvCache, KvCacheOptions, KvFormat, SequenceId};

use crate::common::upload;

const HEADS: usize = 2;
/// Neither fills its blocks, or the padding of its rows.
const SIZES: [usize; 2] = [36, 20];

fn codecs() -> impl Iterator<Item = Codec> + Clone {
    Codec::ALL.iter().copied().filter(|&codec| cfg!(feature = "zstd") || codec != Codec::Zstd)
}

fn options(format: KvFormat) -> KvCacheOptions {
    KvCacheOptions::new(format, HEADS, SIZES[0]).value_dim(SIZES[1]).layers(2).page_size(4)
}

/// Eighths that repeat, so that every codec has something to find. The frozen files hold them.
fn pattern(seed: usize, tokens: usize, size: usize) -> Vec<f32> {
    let element = |at: usize| (seed + at / (HEADS * size) % 3 * 5 + at % (HEADS * size) * 7) % 17;
    (0..tokens * HEADS * size).map(|at| element(at) as f32 / 8.0 - 1.0).collect()
}

fn extend(device: &Device, cache: &mut KvCache, sequence: SequenceId, tokens: usize, seed: usize) {
    let tensor =
        |seed, size| upload(device, &pattern(seed, tokens, size), &[1, tokens, HEADS, size]);
    let layers = [seed, seed + 2].map(|seed| (tensor(seed, SIZES[0]), tensor(seed + 1, SIZES[1])));
    let layers = layers.each_ref().map(|(k, v)| (k.view(), v.view()));
    cache.append(device, &[sequence], &layers, None).unwrap();
}

/// A stem of 10 tokens, two branches of it, a part of it, an empty sequence and one apart.
fn family(device: &Device, format: KvFormat) -> (KvCache, Vec<SequenceId>) {
    let mut cache = KvCache::new(device, &options(format), 16).unwrap();
    let [stem, empty, apart] = [(); 3].map(|()| cache.add_sequence());
    extend(device, &mut cache, stem, 10, 0);
    let [short, long, part] = [(); 3].map(|()| cache.fork(stem).unwrap());
    extend(device, &mut cache, short, 1, 4);
    extend(device, &mut cache, long, 9, 8);
    extend(device, &mut cache, apart, 3, 12);
    cache.truncate(part, 6).unwrap();
    (cache, vec![part, stem, empty, short, long, apart])
}

/// What one query a sequence gets in each layer.
fn answers(device: &Device, cache: &mut KvCache, batch: &[SequenceId]) -> Vec<f32> {
    let q = upload(device, &pattern(3, batch.len(), SIZES[0]), &[batch.len(), 1, HEADS, SIZES[0]]);
    cache.reserve(device, batch, 0).unwrap();
    let layer = |layer| {
        let call = cache.attention(layer, q.view()).unwrap().batch_invariant(true);
        call.run(device).unwrap().out.to_f32().unwrap()
    };
    (0..2).flat_map(layer).collect()
}
