//! What `KvCache` promises about its memory, its steps and its errors.

mod common;
#[cfg(feature = "kv-files")]
mod kv_files;

use common::{assert_close, cpu, devices, fails, numbers, upload, zeros};
use onchip::DType::{F32, I32};
use onchip::ErrorKind::{InvalidInput, OutOfMemory, WrongType};
use onchip::{
    Attention, Buffer, Device, KvCache, KvCacheOptions, KvFormat, Result, Rope, SequenceId, View,
};
use onchip_check::Random;

/// One head of 4 in pages of 4.
fn small() -> KvCacheOptions {
    KvCacheOptions::new(KvFormat::F32, 1, 4).page_size(4)
}

/// Appends tokens whose keys and values are filled with `value`.
fn fill(
    device: &Device,
    cache: &mut KvCache,
    batch: &[SequenceId],
    tokens: usize,
    value: f32,
) -> Result<()> {
    let x = upload(device, &vec![value; batch.len() * tokens * 4], &[batch.len(), tokens, 1, 4]);
    cache.append(device, batch, &vec![(x.view(), x.view()); cache.layers()], None)
}

/// The mean value of each sequence of the step, which is what a query of zeros gets.
fn means(device: &Device, cache: &KvCache) -> Vec<f32> {
    let batch = cache.kv_lengths().unwrap().shape()[0];
    let q = Buffer::zeros(device, F32, &[batch, 1, 1, 4]).unwrap();
    let out = cache.attention(0, q.view()).unwrap().run(device).unwrap().out;
    out.to_f32().unwrap().into_iter().step_by(4).collect()
}

fn download(device: &Device, view: Result<View<'_>>) -> Vec<i32> {
    let view = view.unwrap();
    let mut copy = Buffer::zeros(device, I32, view.shape()).unwrap();
    device.copy(view, copy.view_mut()).unwrap();
    copy.to_vec().unwrap()
}

#[test]
fn every_format_is_near_plain_attention() {
    let (shape, mut random) = ([2, 37, 2, 100], Random::new(3));
    let data = [(); 3].map(|()| numbers(&mut random, shape.iter().product()));
    for device in devices("the formats of the KV cache") {
        let [q, k, v] = data.each_ref().map(|data| upload(&device, data, &shape));
        let run = |attention: Attention<'_>| {
            attention.causal(true).run(&device).unwrap().out.to_f32().unwrap()
        };
        let exact = run(Attention::new(q.view(), k.view(), v.view()));
        let bounds = [1e-5, 5e-4, 4e-3, 0.05, 0.1, 1e-4, 0.012, 0.15];
        for (&format, bound) in KvFormat::ALL.iter().zip(bounds) {
            let mut cache = KvCache::new(&device, &KvCacheOptions::new(format, 2, 100), 6).unwrap();
            let batch = [cache.add_sequence(), cache.add_sequence()];
            cache.append(&device, &batch, &[(k.view(), v.view())], None).unwrap();
            let found = run(cache.attention(0, q.view()).unwrap());
            let error: f32 = found.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (error / exact.iter().map(|x| x * x).sum::<f32>()).sqrt();
            assert!(error < bound, "{format}: {error}");
        }
    }
}

#[test]
fn a_full_page_table_is_an_error_that_changes_nothing() {
    for device in devices("a full page table") {
        let options = small().page_size(256);
        for (options, pages, kind, words) in [
            (options.max_length(256), 2, InvalidInput, "max_length of 256"),
            (options, 1, OutOfMemory, "out of pages"),
        ] {
            let mut cache = KvCache::new(&device, &options, pages).unwrap();
            let sequence = cache.add_sequence();
            fill(&device, &mut cache, &[sequence], 256, 7.0).unwrap();
            fails(fill(&device, &mut cache, &[sequence], 1, 1e3), kind, words);
            assert_eq!((cache.length(sequence).unwrap(), cache.used_pages()), (256, 1));
            assert_close(&means(&device, &cache), &[7.0], 1e-5);
        }
    }
}

#[test]
fn forks_copy_a_partial_page_only_while_another_holds_it() {
    for device in devices("forks") {
        let mut cache = KvCache::new(&device, &small(), 4).unwrap();
        let parent = cache.add_sequence();
        fill(&device, &mut cache, &[parent], 6, 1.0).unwrap();
        let family = [parent, cache.fork(parent).unwrap(), cache.fork(parent).unwrap()];
        assert_eq!(cache.used_pages(), 2);
        fails(cache.reserve(&device, &family, 3), OutOfMemory, "need 5, and 2 of 4 are free");

        // Two copies are enough for three writers.
        let x = upload(&device, &[[8.0; 4], [15.0; 4], [22.0; 4]].concat(), &[3, 1, 1, 4]);
        cache.append(&device, &family, &[(x.view(), x.view())], None).unwrap();
        assert_close(&means(&device, &cache), &[2.0, 3.0, 4.0], 1e-5);
        assert_eq!(family.map(|id| cache.page_numbers(id).unwrap()), [[0, 2], [0, 3], [0, 1]]);
    }
}

#[test]
fn tables_follow_the_batch_and_never_move() {
    for device in devices("the tables of the KV cache") {
        // Narrow rows are uploaded together and wide ones apart.
        for width in [40, 3000] {
            let mut cache = KvCache::new(&device, &small().max_length(4 * width), 3000).unwrap();
            let mut all = [(); 5].map(|()| cache.add_sequence());
            let mut places = Vec::new();
            for step in 0..12 {
                cache.reserve(&device, &all[..step % 6], 1).unwrap();
                all.rotate_left(step % 2);
                let (batch, counts) = (&all[..3], [step, 0, 2]);
                cache.reserve_ragged(&device, batch, &counts).unwrap();
                let (table, lengths) =
                    (download(&device, cache.page_table()), download(&device, cache.kv_lengths()));
                for ((&id, row), length) in batch.iter().zip(table.chunks(width)).zip(lengths) {
                    assert!(row.starts_with(cache.page_numbers(id).unwrap()));
                    assert_eq!(length as usize, cache.length(id).unwrap());
                }
                assert_eq!(
                    download(&device, cache.cu_seqlens()),
                    [0, step, step, step + 2].map(|x| x as i32)
                );
                let views = [cache.page_table(), cache.kv_lengths(), cache.cu_seqlens()]
                    .map(Result::unwrap);
                places.push(views.map(|view| (view.as_ptr(), view.shape().to_vec())));
            }
            assert!(places.iter().all(|place| *place == places[0]));
        }
    }
}

#[test]
fn pages_are_ordered_by_head_with_aligned_rows() {
    let options = KvCacheOptions::new(KvFormat::Int8, 3, 70).value_dim(20).layers(2).page_size(8);
    let mut cache = KvCache::new(&cpu(), &options, 5).unwrap();
    let keys = cache.keys(1).unwrap();
    let (codes, scales) = (keys.codes(), keys.scales().unwrap());
    assert_eq!(
        (codes.shape(), codes.strides()),
        (&[5, 8, 3, 96][..], &[3 * 8 * 96, 96, 8 * 96, 1][..])
    );
    assert_eq!(
        (scales.shape(), scales.strides()),
        (&[5, 8, 3, 3][..], &[3 * 8 * 4, 4, 8 * 4, 1][..])
    );
    let page = 2 * 3 * 8 * (96 + 8 + 32 + 4);
    assert_eq!((options.page_bytes().unwrap(), cache.bytes()), (page, 5 * page));
    let sequence = cache.add_sequence();
    cache.reserve(&cpu(), &[sequence], 1).unwrap();
    assert_eq!(cache.bytes(), 5 * page + 4 * (1 + 2 + 5));

    let cache = KvCache::new(&cpu(), &KvCacheOptions::new(KvFormat::BF16, 1, 100), 1).unwrap();
    let values = cache.values(0).unwrap();
    assert_eq!((values.codes().shape()[3], values.codes().strides()[1]), (100, 104));
    assert!(values.scales().is_none());
}

#[test]
fn bad_options_are_refused() {
    let new = |options: KvCacheOptions, pages| KvCache::new(&cpu(), &options, pages);
    for page_size in [0, 3, 512] {
        fails(new(small().page_size(page_size), 1), InvalidInput, "page_size");
    }
    fails(new(small(), 0), InvalidInput, "pages is 0");
    fails(new(small(), usize::MAX), InvalidInput, "pages is");
    fails(new(small().layers(0), 1), InvalidInput, "layers is 0");
    fails(new(small().max_length(0), 1), InvalidInput, "max_length is 0");
    fails(new(small().value_dim(usize::MAX), 1), InvalidInput, "value_dim");
    fails(new(KvCacheOptions::new(KvFormat::Int4, 0, 8), 1), InvalidInput, "kv_heads is 0");
    fails(new(KvCacheOptions::new(KvFormat::Int4, 1, 0), 1), InvalidInput, "head_dim is 0");
    fails(new(small().layers(1 << 24), 1 << 29), OutOfMemory, "memory");
    fails(new(small().layers(1 << 29), 1 << 29), InvalidInput, "too large");
}

#[test]
fn stale_and_foreign_sequences_are_refused() {
    let device = cpu();
    let [mut cache, mut other] = [(); 2].map(|()| KvCache::new(&device, &small(), 4).unwrap());
    let (stale, foreign) = (cache.add_sequence(), other.add_sequence());
    cache.free(stale).unwrap();
    let live = cache.add_sequence();
    for id in [stale, foreign] {
        let words = format!("{id} is not in this cache");
        fails(cache.length(id), InvalidInput, &words);
        fails(cache.page_numbers(id), InvalidInput, &words);
        fails(cache.fork(id), InvalidInput, &words);
        fails(cache.truncate(id, 0), InvalidInput, &words);
        fails(cache.free(id), InvalidInput, &words);
        fails(cache.reserve(&device, &[live, id], 1), InvalidInput, &words);
    }
    fails(cache.reserve(&device, &[live, live], 1), InvalidInput, "twice");
    fails(cache.reserve(&device, &[live], usize::MAX), InvalidInput, "max_length");
    fails(cache.reserve_ragged(&device, &[live], &[1, 1]), InvalidInput, "2 counts");
    fails(cache.truncate(live, 1), InvalidInput, "only 0");
    assert_eq!((cache.length(live).unwrap(), cache.used_pages()), (0, 0));
}

#[test]
fn a_step_ends_when_its_pages_may_change_hands() {
    let (device, x) = (cpu(), zeros(F32, &[1, 2, 1, 4]));
    let mut cache = KvCache::new(&device, &small(), 4).unwrap();
    fails(cache.attention(0, x), InvalidInput, "no step");
    let changes: [fn(&mut KvCache, SequenceId) -> Result<()>; 3] =
        [|cache, id| cache.fork(id).map(drop), |cache, id| cache.truncate(id, 0), KvCache::free];
    for change in changes {
        let (inside, outside) = (cache.add_sequence(), cache.add_sequence());
        cache.reserve(&device, &[inside], 2).unwrap();
        change(&mut cache, outside).unwrap();
        cache.write(&device, 0, x, x, None).unwrap();
        change(&mut cache, inside).unwrap();
        fails(cache.write(&device, 0, x, x, None), InvalidInput, "no step");
        fails(cache.attention(0, x), InvalidInput, "no step");
    }
}

#[test]
fn tensors_must_match_the_step() {
    let device = cpu();
    let mut cache = KvCache::new(&device, &small(), 8).unwrap();
    let batch = [cache.add_sequence(), cache.add_sequence()];
    let write = |cache: &mut KvCache, layer, shape: &[usize]| {
        cache.write(&device, layer, zeros(F32, shape), zeros(F32, shape), None)
    };
    cache.reserve(&device, &batch, 2).unwrap();
    write(&mut cache, 0, &[2, 2, 1, 4]).unwrap();
    write(&mut cache, 0, &[4, 1, 4]).unwrap();
    fails(write(&mut cache, 1, &[2, 2, 1, 4]), InvalidInput, "no layer 1");
    fails(write(&mut cache, 0, &[2, 1, 1, 4]), InvalidInput, "reserved 4 tokens");
    for shape in [&[][..], &[3, 1, 4], &[1, 4, 1, 4]] {
        fails(write(&mut cache, 0, shape), InvalidInput, "2 sequences with 4 new tokens");
        fails(cache.attention(0, zeros(F32, shape)), InvalidInput, "q has shape");
    }
    fails(cache.attention(1, zeros(F32, &[4, 1, 4])), InvalidInput, "no layer 1");
    cache.reserve_ragged(&device, &batch, &[1, 3]).unwrap();
    fails(write(&mut cache, 0, &[2, 2, 1, 4]), InvalidInput, "unevenly");
}

#[test]
fn a_bad_append_changes_nothing() {
    let device = cpu();
    let mut cache = KvCache::new(&device, &small().layers(2), 4).unwrap();
    let sequence = cache.add_sequence();
    fill(&device, &mut cache, &[sequence], 3, 7.0).unwrap();
    let x = zeros(F32, &[1, 2, 1, 4]);
    let mut append = |layers: &[_], rope| cache.append(&device, &[sequence], layers, rope);
    fails(append(&[], None), InvalidInput, "has 2 layers");
    fails(append(&[(x, x), (zeros(F32, &[]), x)], None), InvalidInput, "k has shape []");
    fails(append(&[(x, x), (zeros(F32, &[1, 3, 1, 4]), x)], None), InvalidInput, "every layer");
    fails(append(&[(x, x), (x, zeros(F32, &[1, 2, 1, 5]))], None), InvalidInput, "v has shape");
    fails(append(&[(x, x), (x, zeros(I32, &[1, 2, 1, 4]))], None), WrongType, "v is i32");
    fails(append(&[(x, x); 2], Some(&Rope::new(6, 1e4).unwrap())), InvalidInput, "RoPE");
    assert_eq!((cache.length(sequence).unwrap(), cache.used_pages()), (3, 1));
    assert_close(&means(&device, &cache), &[7.0], 1e-5);

    fill(&device, &mut cache, &[], 2, 0.0).unwrap();
    assert!(means(&device, &cache).is_empty());
}

#[test]
fn a_cache_stays_on_its_device() {
    if let [host, gpu] = &devices("a cache on the wrong device")[..] {
        let mut cache = KvCache::new(gpu, &small(), 1).unwrap();
        let sequence = cache.add_sequence();
        fails(cache.reserve(host, &[sequence], 1), InvalidInput, "the cache is on cuda:0");
    }
}
