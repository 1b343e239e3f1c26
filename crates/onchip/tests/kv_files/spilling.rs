use fastrand::Rng;
use onchip::ErrorKind::{InvalidInput, Io};
use onchip::{
    DType, Device, KvCache, KvFormat, Rope, SaveOptions, SavedKv, SpillOptions, SpillingKvCache,
};
use tempfile::TempDir;

use super::{HEADS, SIZES, codecs, options};
use crate::common::{assert_close, cpu, fails, upload, zeros};

fn least_budget(format: KvFormat) -> usize {
    let error = SpillingKvCache::new(&cpu(), &options(format), &SpillOptions::new(0)).unwrap_err();
    error.to_string().rsplit(' ').next().unwrap().parse().unwrap()
}

/// Takes both caches through a step, and holds the one that spills to the other.
fn step(
    device: &Device,
    (spilling, paged, sequence): (&mut SpillingKvCache, &mut KvCache, onchip::SequenceId),
    tokens: usize,
    random: &mut Rng,
) {
    let rope = Rope::new(32, 100.0).unwrap();
    paged.reserve(device, &[sequence], tokens).unwrap();
    for (layer, window) in [None, Some(random.usize(..30))].into_iter().enumerate() {
        let [q, k, v] =
            [(2 * HEADS, SIZES[0]), (HEADS, SIZES[0]), (HEADS, SIZES[1])].map(|(heads, size)| {
                let data: Vec<_> =
                    (0..tokens * heads * size).map(|_| 4.0 * random.f32() - 2.0).collect();
                upload(device, &data, &[1, tokens, heads, size])
            });
        paged.write(device, layer, k.view(), v.view(), Some(&rope)).unwrap();
        spilling.append(device, layer, k.view(), v.view(), Some(&rope)).unwrap();
        let call = paged.attention(layer, q.view()).unwrap().causal(true).window(window, None);
        let expected = call.rope(&rope).scale(0.3).softcap(5.0).run(device).unwrap();
        let call = spilling.attention(layer, q.view()).window(window);
        let found = call.rope(&rope).scale(0.3).softcap(5.0).run(device).unwrap();
        for (found, expected) in [(found.out, expected.out), (found.lse, expected.lse)] {
            assert_close(&found.to_f32().unwrap(), &expected.to_f32().unwrap(), 1e-5);
        }
    }
}

#[test]
fn every_query_sees_every_key_through_steps_truncation_and_a_file() {
    let (device, folder, mut random) = (cpu(), TempDir::new().unwrap(), Rng::with_seed(5));
    let path = folder.path().join("cache");
    for (index, (&format, codec)) in KvFormat::ALL.iter().zip(codecs().cycle()).enumerate() {
        // From the least up, so that a ring has one chunk or several.
        let budget = least_budget(format) * (2 + index) / 2;
        let spill = SpillOptions::new(budget).codec(codec).folder(folder.path());
        let mut spilling = SpillingKvCache::new(&device, &options(format), &spill).unwrap();
        let mut paged = KvCache::new(&device, &options(format), 200).unwrap();
        let mut sequence = paged.add_sequence();
        for round in 0..4 {
            for tokens in [70, 1, 1, 1 + random.usize(..20), 0] {
                step(&device, (&mut spilling, &mut paged, sequence), tokens, &mut random);
            }
            assert!(spilling.spilled_tokens() > 0 && spilling.bytes() <= budget, "{spilling:?}");
            let length = spilling.length() - random.usize(..60);
            spilling.truncate(&device, length).unwrap();
            paged.truncate(sequence, length).unwrap();
            if round == 1 {
                spilling.save(&device, &path, &SaveOptions::new()).unwrap();
                paged.free(sequence).unwrap();
                sequence = paged.restore(&device, &SavedKv::open(&path).unwrap()).unwrap()[0];
            } else if round == 2 {
                paged.save(&device, &[sequence], &path, &SaveOptions::new()).unwrap();
                spilling.restore(&device, &SavedKv::open(&path).unwrap()).unwrap();
            }
        }
        spilling.truncate(&device, 0).unwrap();
        assert_eq!(spilling.spilled_bytes(), 0);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn bad_input_is_refused_and_changes_nothing() {
    let (device, format) = (cpu(), KvFormat::F16);
    let (shape, least) = (options(format).max_length(50), least_budget(format));
    let new = |spill| SpillingKvCache::new(&device, &shape, &spill);
    fails(new(SpillOptions::new(least - 1)), InvalidInput, &least.to_string());
    fails(new(SpillOptions::new(least).folder("absent/folder")), Io, "absent/folder");

    let mut cache = new(SpillOptions::new(least)).unwrap();
    let x = |tokens, size| zeros(DType::F32, &[1, tokens, HEADS, size]);
    (0..2).for_each(|layer| cache.append(&device, layer, x(8, 36), x(8, 20), None).unwrap());
    fails(cache.append(&device, 0, x(43, 36), x(43, 20), None), InvalidInput, "max_length of 50");
    fails(cache.append(&device, 0, x(9, 36), x(8, 20), None), InvalidInput, "as many tokens");
    fails(cache.append(&device, 0, x(9, 36), x(9, 36), None), InvalidInput, "v has shape");
    fails(cache.append(&device, 2, x(1, 36), x(1, 20), None), InvalidInput, "no layer 2");
    fails(cache.attention(0, x(9, 36)).run(&device), InvalidInput, "the layer's 8 tokens");
    assert_eq!(cache.attention(0, x(8, 36)).run(&device).unwrap().out.shape(), [1, 8, HEADS, 20]);
}
