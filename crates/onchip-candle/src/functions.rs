//! The public functions, and the checks that candle's types call for.
#![expect(clippy::too_many_arguments, reason = "the signatures are candle-flash-attn's")]

use candle_core::{DType, Result, Tensor, bail};

use crate::call::{Call, Sequences};
use crate::{pages, passes, prefix};

/// Attention of `q [batch, queries, heads, size]` over `k` and `v [batch, keys, kv_heads, size]`.
///
/// The three have one type: f32, f16 or bf16. Each run of `heads / kv_heads` query heads shares one KV head, and
/// `v` may have a head size of its own. The result is shaped like `q`, with that size.
///
/// The last query lines up with the last key. `causal` hides the keys after a query's own, and a query that sees
/// no key gives zeros.
pub fn flash_attn(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`] over a query's own key and so many to each side. `None` is all, so `None, Some(0)` is causal.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(
        q,
        k,
        v,
        None,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn`] with each score lowered by a slope, `[heads]` or `[batch, heads]`, times the key's distance.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, alibi_slopes, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn_alibi`] with the window of [`flash_attn_windowed`].
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi_slopes),
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_alibi_windowed`] with each scaled score `s` first made `softcap * tanh(s / softcap)`. 0 is no cap.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let call = Call {
        scale: softmax_scale,
        window: (window_size_left, window_size_right),
        softcap: Some(softcap),
        slopes: alibi_slopes.cloned(),
        ..Call::default()
    };
    attend([q, k, v], call)
}

/// [`flash_attn`] over sequences laid end to end, so that `q`, `k`, `v` and the result have no batch axis.
///
/// `seqlens_q` and `seqlens_k` are u32 `[sequences + 1]`: 0, then the running total of the lengths. The longest
/// lengths are not needed, so wrong ones do no harm.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_windowed(
        q,
        k,
        v,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        None,
        causal.then_some(0),
    )
}

/// [`flash_attn_windowed`] over the sequences of [`flash_attn_varlen`].
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        None,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_alibi`] over the sequences of [`flash_attn_varlen`].
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed(
        q,
        k,
        v,
        alibi_slopes,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        None,
        causal.then_some(0),
    )
}

/// [`flash_attn_alibi_windowed`] over the sequences of [`flash_attn_varlen`].
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi_slopes),
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_alibi_windowed_softcap`] over the sequences of [`flash_attn_varlen`].
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    check_totals(q, seqlens_q, seqlens_k)?;
    let call = Call {
        scale: softmax_scale,
        window: (window_size_left, window_size_right),
        softcap: Some(softcap),
        slopes: alibi_slopes.cloned(),
        mask: None,
        sequences: Sequences::Packed { seqlens_q: seqlens_q.clone(), seqlens_k: seqlens_k.clone() },
    };
    attend([q, k, v], call)
}

/// [`flash_attn_varlen_windowed`] over a cache: `k` and `v` are `[blocks, page_block_size, kv_heads, size]`, and
/// `block_table`, u32 or i32 `[sequences, blocks a sequence]`, lists each sequence's blocks. It has no gradients.
///
/// `mm_prefix_ranges`, i32 `[sequences, ranges, 2]`, holds half-open ranges of positions whose tokens see each
/// other whatever the window. They are read on the host and become a mask, of a byte for each sequence, query
/// and key and under 2 GiB. The table is read on the host too, unless `page_block_size` is a power of two up
/// to 256.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    check_totals(q, seqlens_q, seqlens_k)?;
    check("block_table", block_table, &[DType::U32, DType::I32], q)?;
    let (totals, window) = ([seqlens_q, seqlens_k], (window_size_left, window_size_right));
    let mask = mm_prefix_ranges.map_or(Ok(None), |ranges| prefix::mask(ranges, totals, window))?;
    let call = Call {
        scale: softmax_scale,
        window: if mask.is_some() { (None, None) } else { window },
        softcap,
        slopes: None,
        mask,
        sequences: pages::paged(k, totals, block_table, page_block_size)?,
    };
    attend([q, k, v], call)
}

fn attend([q, k, v]: [&Tensor; 3], call: Call) -> Result<Tensor> {
    const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
    check("q", q, &FLOATS, q)?;
    check("k", k, &[q.dtype()], q)?;
    check("v", v, &[q.dtype()], q)?;
    if let Some(slopes) = &call.slopes {
        check("alibi_slopes", slopes, &FLOATS, q)?;
    }
    passes::forward([q, k, v], call)
}

fn check_totals(q: &Tensor, seqlens_q: &Tensor, seqlens_k: &Tensor) -> Result<()> {
    check("seqlens_q", seqlens_q, &[DType::U32], q)?;
    check("seqlens_k", seqlens_k, &[DType::U32], q)?;
    if !matches!(seqlens_q.dims(), [count] if *count > 0) || seqlens_k.dims() != seqlens_q.dims() {
        bail!(
            "seqlens_q has shape {:?} and seqlens_k {:?}, but both must be [sequences + 1]",
            seqlens_q.dims(),
            seqlens_k.dims()
        );
    }
    Ok(())
}

fn check(name: &str, tensor: &Tensor, dtypes: &[DType], q: &Tensor) -> Result<()> {
    if !dtypes.contains(&tensor.dtype()) {
        let names: Vec<_> = dtypes.iter().map(DType::as_str).collect();
        bail!("{name} is {}; convert it to {}", tensor.dtype().as_str(), names.join(" or "));
    }
    if !tensor.device().same_device(q.device()) {
        bail!("{name} is on {:?}, but q is on {:?}; move it there", tensor.device(), q.device());
    }
    Ok(())
}
