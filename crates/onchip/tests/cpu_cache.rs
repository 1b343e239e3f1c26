//! The CPU's ways of reading a cache must agree: streamed or copied, paged or not, alone or in a chunk.

use onchip::{
    Attention, Buffer, DType, Device, DeviceId, DeviceOptions, KvAppend, KvFormat, KvView,
    KvViewMut, Rope, View,
};

const TOKENS: usize = 1100;
const HEADS: usize = 6;
const KV_HEADS: usize = 2;

fn noise(device: &Device, seed: usize, shape: &[usize]) -> Buffer {
    let value = |index: usize| ((index + seed) as f64).powi(2).sin() as f32;
    let values: Vec<_> = (0..shape.iter().product()).map(value).collect();
    Buffer::from_slice(device, &values, shape).unwrap()
}

/// One sequence, in pages that are in reverse order. Every spare slot holds all ones, which is NaN.
struct Cache {
    format: KvFormat,
    size: usize,
    table: Vec<i32>,
    /// The codes and scales of the keys, then of the values.
    sides: [[Buffer; 2]; 2],
    rope: Rope,
}

impl Cache {
    fn new(device: &Device, format: KvFormat, size: usize, page_size: usize) -> Self {
        let pages = TOKENS.div_ceil(page_size);
        let dirty = |dtype: DType, columns: usize| {
            let shape = [pages, page_size, KV_HEADS, columns];
            let bytes = vec![0xff; shape.iter().product::<usize>() * dtype.bits() / 8];
            Buffer::from_bytes(device, &bytes, dtype, &shape).unwrap()
        };
        let mut sides = [(); 2].map(|()| {
            [
                dirty(format.code_dtype(), format.codes_per_head(size)),
                dirty(DType::BF16, format.scales_per_head(size)),
            ]
        });
        let (table, rope): (Vec<_>, _) =
            ((0..pages as i32).rev().collect(), Rope::new(32, 1e4).unwrap());
        let [k, v] = [1, 2].map(|seed| noise(device, seed, &[1, TOKENS, KV_HEADS, size]));
        let [k_cache, v_cache] =
            sides.each_mut().map(|[codes, scales]| match format.scales_per_head(size) {
                0 => KvViewMut::floats(codes.view_mut()),
                _ => KvViewMut::quantized(codes.view_mut(), scales.view_mut(), size),
            });
        KvAppend::new(k.view(), v.view())
            .kv_lengths(View::new(&[TOKENS as i32], &[1]).unwrap())
            .page_table(View::new(&table, &[1, pages]).unwrap())
            .rope(&rope)
            .run_into(device, k_cache, v_cache)
            .unwrap();
        Self { format, size, table, sides, rope }
    }

    /// The output of the last token, when it comes at the end of a chunk of `tokens`.
    fn last(&self, device: &Device, tokens: usize, batch_invariant: bool) -> Vec<f32> {
        let q = noise(device, 3, &[1, 100, HEADS, self.size]);
        let [k, v] = self.sides.each_ref().map(|[codes, scales]| {
            match self.format.scales_per_head(self.size) {
                0 => KvView::floats(codes.view()),
                _ => KvView::quantized(codes.view(), scales.view(), self.size),
            }
        });
        let result = Attention::over_cache(q.view().narrow(1, 100 - tokens..100).unwrap(), k, v)
            .kv_lengths(View::new(&[TOKENS as i32], &[1]).unwrap())
            .page_table(View::new(&self.table, &[1, self.table.len()]).unwrap())
            .rope(&self.rope)
            .causal(true)
            .batch_invariant(batch_invariant)
            .run(device);
        result.unwrap().out.to_f32().unwrap().split_off((tokens - 1) * HEADS * self.size)
    }
}

#[test]
fn every_way_of_reading_a_cache_agrees() {
    for family in Device::cpu().unwrap().info().families.clone() {
        let open = |threads| {
            Device::open(DeviceId::Cpu, &DeviceOptions::new().family(family).threads(threads))
        };
        let (one, three) = (open(1).unwrap(), open(3).unwrap());
        for (&format, size) in KvFormat::ALL.iter().flat_map(|format| [(format, 64), (format, 40)])
        {
            let case = format!("{family} {format} {size}");
            let (large, small) =
                (Cache::new(&one, format, size, 256), Cache::new(&three, format, size, 1));
            let in_a_chunk = large.last(&one, 100, true);
            for tokens in [1, 2, 5] {
                assert_eq!(small.last(&three, tokens, true), in_a_chunk, "{case}");
                let decoded = large.last(&one, tokens, false);
                assert_eq!(small.last(&three, tokens, false), decoded, "{case}");
                assert!(
                    decoded.iter().zip(&in_a_chunk).all(|(a, b)| (a - b).abs() < 1e-6),
                    "{case}"
                );
            }
        }
    }
}
