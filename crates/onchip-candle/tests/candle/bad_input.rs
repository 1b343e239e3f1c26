//! Each mistake is an error that names its cause.

use candle_core::{DType, Device, Result, Tensor, Var};
use onchip_candle::*;

use crate::support::{SCALE, devices, totals};

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn wrong_tensors_and_options() -> Result<()> {
    for device in devices() {
        let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, &device).unwrap();
        let x = zeros(&[1, 8, 4, 64], DType::F16);
        let with = |k: &Tensor| flash_attn(&x, k, k, SCALE, false);
        let wide = zeros(x.dims(), DType::F64);
        assert_refused(flash_attn(&wide, &x, &x, SCALE, false), "q is f64; convert it to f32 or");
        assert_refused(with(&zeros(x.dims(), DType::F32)), "k is f32; convert it to f16");
        assert_refused(with(&zeros(&[1, 8, 3, 64], DType::F16)), "no multiple of the 3 heads");
        assert_refused(with(&zeros(&[8, 4, 64], DType::F16)), "k has shape [8, 4, 64]");
        assert_refused(flash_attn(&x, &x, &x, f32::NAN, false), "scale is NaN");
        let slopes = zeros(&[3], DType::F32);
        assert_refused(
            flash_attn_alibi(&x, &x, &x, &slopes, SCALE, true),
            "alibi_slopes has shape",
        );
        let capped = flash_attn_alibi_windowed_softcap(&x, &x, &x, None, SCALE, None, None, -1.0);
        assert_refused(capped, "softcap is -1");
        if device.is_cuda() {
            assert_refused(with(&x.to_device(&Device::Cpu)?), "k is on Cpu, but q is on Cuda");
        }
    }
    Ok(())
}

#[test]
fn wrong_totals() -> Result<()> {
    let x = Tensor::zeros((8, 2, 16), DType::F32, &Device::Cpu)?;
    let good = totals(&[0, 3, 8], &Device::Cpu);
    let with = |keys: &Tensor| flash_attn_varlen(&x, &x, &x, &good, keys, 8, 8, SCALE, true);
    assert_refused(with(&good.to_dtype(DType::I64)?), "seqlens_k is i64; convert it to u32");
    assert_refused(with(&totals(&[0, 8], &Device::Cpu)), "both must be [sequences + 1]");
    assert_refused(with(&totals(&[0, 9, 8], &Device::Cpu)), "falls from 9 to 8");
    assert_refused(with(&totals(&[0, 3, 9], &Device::Cpu)), "ends at 9, but k has 8 tokens");
    Ok(())
}

#[test]
fn wrong_pages_and_ranges() -> Result<()> {
    let cpu = &Device::Cpu;
    let q = Var::zeros((2, 2, 16), DType::F32, cpu)?;
    let cache = Tensor::zeros((2, 32, 2, 16), DType::F32, cpu)?;
    let with = |keys: [i32; 2], block: u32, size, ranges: Option<Tensor>| {
        let (queries, keys) = (totals(&[0, 2], cpu), totals(&keys, cpu));
        let (table, ranges) = (Tensor::new(&[[block]], cpu)?, ranges.as_ref());
        flash_attn_varlen_paged_windowed(
            &q,
            &cache,
            &cache,
            &queries,
            &keys,
            &table,
            ranges,
            2,
            32,
            SCALE,
            None,
            Some(0),
            size,
            None,
        )
    };
    assert_refused(with([0, 9], 0, 64, None), "page_block_size of 64");
    assert_refused(with([0, 9], 2, 32, None), "is 2, but the cache has 2 pages");
    assert_refused(with([0, 33], 0, 32, None), "room for 0 to 32 tokens");
    assert_refused(with([9, 0], 0, 32, None), "seqlens_k falls from 9 to 0");
    let flat = Tensor::new(&[[0_i32, 4]], cpu)?;
    assert_refused(with([0, 9], 0, 32, Some(flat.clone())), "must be I32 [1, ranges, 2]");
    assert_refused(with([0, i32::MAX], 0, 32, Some(flat.unsqueeze(0)?)), "needs a mask of");
    assert_refused(with([0, 9], 1, 32, None)?.backward(), "a paged cache has no gradients");
    Ok(())
}

#[test]
fn a_gradient_that_is_not_computed_is_refused() -> Result<()> {
    let x = Var::ones((1, 4, 2, 16), DType::F32, &Device::Cpu)?;
    let slopes = Var::ones(2, DType::F32, &Device::Cpu)?;
    let out = flash_attn_alibi(&x, &x, &x, &slopes, SCALE, true)?;
    assert_refused(out.backward(), "alibi_slopes have no gradient");

    let gradients = flash_attn(&x, &x, &x, SCALE, true)?.backward()?;
    assert_refused(gradients.get(&x).unwrap().backward(), "onchip-attention-backward");
    Ok(())
}
