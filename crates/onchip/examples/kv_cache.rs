//! A prompt in an INT8 cache, then several continuations that share its pages.
//!
//! `cargo run --release -p onchip --example kv_cache`

use onchip::{Buffer, DType, Device, KvCache, KvCacheOptions, KvFormat, Result, Rope};

const LAYERS: usize = 4;
const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const HEAD_DIM: usize = 64;

fn main() -> Result<()> {
    let device = Device::auto()?;
    let rope = Rope::new(HEAD_DIM, 10_000.0)?;
    let options =
        KvCacheOptions::new(KvFormat::Int8, KV_HEADS, HEAD_DIM).layers(LAYERS).max_length(512);
    let mut cache = KvCache::new(&device, &options, 64)?;

    let prompt = cache.add_sequence();
    cache.reserve(&device, &[prompt], 200)?;
    run_layers(&device, &mut cache, &rope, [1, 200])?;
    println!("after the prompt: {cache:?}");

    let batch = [prompt, cache.fork(prompt)?, cache.fork(prompt)?];
    for _ in 0..20 {
        cache.reserve(&device, &batch, 1)?;
        run_layers(&device, &mut cache, &rope, [batch.len(), 1])?;
    }
    println!("three sequences of {} tokens: {cache:?}", cache.length(prompt)?);

    for sequence in batch {
        cache.free(sequence)?;
    }
    println!("after freeing them: {cache:?}");
    Ok(())
}

/// Stands in for a model, which would compute each layer's q, k and v from the layer before.
fn run_layers(
    device: &Device,
    cache: &mut KvCache,
    rope: &Rope,
    [batch, tokens]: [usize; 2],
) -> Result<()> {
    for layer in 0..LAYERS {
        let tensor = |heads: usize, step: f32| {
            let count = batch * tokens * heads * HEAD_DIM;
            let data: Vec<f32> =
                (layer..layer + count).map(|index| (index as f32 * step).cos()).collect();
            Buffer::from_f32(device, &data, DType::BF16, &[batch, tokens, heads, HEAD_DIM])
        };
        let (q, k, v) = (tensor(HEADS, 0.7)?, tensor(KV_HEADS, 1.1)?, tensor(KV_HEADS, 1.3)?);
        cache.write(device, layer, k.view(), v.view(), Some(rope))?;
        let result = cache.attention(layer, q.view())?.causal(true).rope(rope).run(device)?;
        assert_eq!(result.out.shape(), q.shape());
    }
    Ok(())
}
