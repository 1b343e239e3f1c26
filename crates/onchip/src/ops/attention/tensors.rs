//! Checks q, k and v against each other, and works out the sizes.

use super::describe::Attention;
use crate::error::{Result, ensure};
use crate::ops::operand::{MAX_SIZE, Named};
use crate::ops::stored::{self, Axes, Stored};
use crate::ops::{addressing, offsets};
use crate::spec::call::{Offsets, Operand, Sizes};
use crate::spec::serving::{Addressing, Serving};
use crate::tensor::{DType, Location};

const BATCHED: Axes =
    (4, "it must be [batch, tokens, heads, head size] (or give cu_seqlens for a packed batch)");
const PACKED: Axes = (3, "with cu_seqlens it must be [tokens, heads, head size]");

pub(super) struct Tensors {
    pub q: Operand,
    pub kv: Stored,
    /// The type of the output.
    pub dtype: DType,
    pub sizes: Sizes,
    pub offsets: Option<Offsets>,
    pub addressing: Addressing,
    /// The queries and keys that a bias or mask must cover, and whether it may cover more.
    pub covered: [(usize, bool); 2],
}

impl Attention<'_> {
    pub(super) fn check_tensors(&self, device: Location) -> Result<Tensors> {
        let addressed = self.addressing.is_used();
        ensure!(
            self.offsets.is_none() || !addressed,
            InvalidInput,
            "cu_seqlens_k cannot go with kv_lengths or a page_table; give cu_seqlens_q alone to pack the queries"
        );
        let query_offsets = self
            .offsets
            .as_ref()
            .map(|(queries, _)| queries)
            .or(self.addressing.token_offsets.as_ref());
        let (rank, axes) = if query_offsets.is_some() { PACKED } else { BATCHED };
        ensure!(
            self.q.shape().len() == rank,
            InvalidInput,
            "q has shape {:?}, but {axes}",
            self.q.shape()
        );
        let dtype = self.check_types()?;
        let kv_axes = if addressed { stored::CACHE_AXES } else { (rank, axes) };
        let kv = stored::check([("k", &self.k), ("v", &self.v)], kv_axes, device)?;
        let q = Named("q", &self.q).at(device)?;
        let ([batch, queries, heads, head_dim], [k_batch, keys, kv_heads, _]) =
            (q.shape, kv.codes[0].shape);
        let (q_shape, k_shape) = (self.q.shape(), self.k.codes.shape());
        ensure!(
            kv.sizes[0] == head_dim,
            InvalidInput,
            "q {q_shape:?} and k {k_shape:?} differ in head size (the last axis); make them equal"
        );
        ensure!(
            addressed || k_batch == batch,
            InvalidInput,
            "q {q_shape:?} and k {k_shape:?} differ in batch size (the first axis); make them equal"
        );
        ensure!(
            kv_heads > 0 && heads.is_multiple_of(kv_heads),
            InvalidInput,
            "q {q_shape:?} has {heads} heads, which is no multiple of the {kv_heads} heads of k {k_shape:?}; \
             heads are the second axis from the end, after tokens"
        );

        let mut sizes = Sizes { batch, queries, keys, heads, kv_heads };
        let mut covered = [(queries, false), (keys, false)];
        let mut pack = |side: usize, offsets, tensor| {
            let (operand, longest) = offsets::check(offsets, tensor, covered[side].0, device)?;
            covered[side] = (longest, true);
            Ok::<_, crate::Error>(operand)
        };
        let packed_queries =
            query_offsets.map(|view| pack(0, Named("cu_seqlens_q", view), "q")).transpose()?;
        let packed_keys = self.offsets.as_ref().map(|(queries, keys)| {
            pack(1, Named("cu_seqlens_k", keys).like(Named("cu_seqlens_q", queries))?, "k")
        });
        let offsets = packed_queries
            .zip(packed_keys.transpose()?)
            .map(|(queries, keys)| Offsets { queries, keys });
        sizes.batch = packed_queries.map_or(batch, |offsets| offsets.shape[3] - 1);
        let mut addressing = Addressing::default();
        if addressed {
            (addressing, sizes.keys) =
                self.addressing.check(sizes.batch, packed_queries, k_shape, device)?;
            covered[1] = addressing
                .lengths
                .map_or((sizes.keys, false), |lengths| (longest(&lengths, sizes.keys), true));
        }
        for (size, what) in [
            (sizes.batch, "batch entries"),
            (queries, "queries"),
            (sizes.keys, "keys"),
            (heads, "heads"),
        ] {
            ensure!(
                size <= MAX_SIZE,
                InvalidInput,
                "{size} {what} are too many; the most in one call is {MAX_SIZE}"
            );
        }
        Ok(Tensors { q, kv, dtype, sizes, offsets, addressing, covered })
    }

    /// The type of the output.
    fn check_types(&self) -> Result<DType> {
        let q = self.q.dtype();
        ensure!(
            q.is_float() || q == DType::F8E4M3,
            WrongType,
            "q is {q}; convert it to f32, f16 or bf16"
        );
        // A float of another width is more likely a slip than a cache, unless the caller has said so.
        let is_cache = self.stated_cache || (q.is_float() && self.k.codes.dtype().is_fp8());
        if !is_cache {
            Named("k", &self.k.codes).typed(q, " like q")?;
            Named("v", &self.v.codes).typed(q, " like q")?;
        }
        let out = self.out_dtype.unwrap_or(if q.is_float() { q } else { DType::BF16 });
        ensure!(
            out == q && q.is_float() || q.is_fp8() && matches!(out, DType::F16 | DType::BF16),
            WrongType,
            "the output cannot be {out} when q is {q}; only FP8 queries have a choice, of f16 or bf16"
        );
        Ok(out)
    }

    pub(super) fn check_serving(
        &self,
        tensors: &Tensors,
        device: Location,
    ) -> Result<Option<Serving>> {
        let Tensors { kv, sizes, addressing, .. } = tensors;
        let plain = kv.codes[0].dtype == tensors.dtype && self.q.dtype() == tensors.dtype;
        if plain
            && !self.addressing.is_used()
            && self.rope.is_none()
            && self.factors.iter().all(Option::is_none)
        {
            return Ok(None);
        }
        let factor = |name, index: usize| {
            addressing::factors(
                name,
                self.factors[index].as_ref(),
                [sizes.batch, sizes.kv_heads],
                device,
            )
        };
        Ok(Some(Serving {
            format: kv.format,
            block_scales: kv.block_scales,
            addressing: *addressing,
            factors: [factor("q_scale", 0)?, factor("k_scale", 1)?, factor("v_scale", 2)?],
            rope: self.rope.map(|rope| rope.check(kv.sizes[0])).transpose()?,
        }))
    }
}

/// The longest of some lengths; those that the host cannot see count as 1 (or 0).
fn longest(lengths: &Operand, capacity: usize) -> usize {
    lengths.host_i32s().max().map_or(capacity.min(1), |length| length as usize)
}
