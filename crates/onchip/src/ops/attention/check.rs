//! Checks what forward and backward both read.

use onchip_core::Band;

use super::describe::{Attention, SeedSource};
use super::offsets;
use crate::error::{Result, ensure};
use crate::ops::operand::{Named, Shape};
use crate::spec::AttentionSpec;
use crate::spec::call::{Inputs, Operand, Seed, Sizes};
use crate::tensor::{DType, Location, View};

/// Keeps indices, and their sums with a window's side, within 32 bits.
const MAX_SIZE: usize = 1 << 29;

impl Attention<'_> {
    pub(super) fn check(&self, location: Location) -> Result<Inputs> {
        let (spec, mut sizes) = self.check_qkv()?;
        let packing = self
            .offsets
            .as_ref()
            .map(|(q, k)| offsets::check(q, k, &sizes, location))
            .transpose()?;
        if let Some(packing) = &packing {
            sizes.batch = packing.offsets.queries.shape[3] - 1;
        }
        let Sizes { batch, queries, keys, heads, .. } = sizes;
        for (size, what) in
            [(batch, "batch entries"), (queries, "queries"), (keys, "keys"), (heads, "heads")]
        {
            ensure!(
                size <= MAX_SIZE,
                InvalidInput,
                "{size} {what} are too many; the most in one call is {MAX_SIZE}"
            );
        }
        let scores = match &packing {
            Some(packing) => Scores {
                shape: [batch, heads, packing.longest[0], packing.longest[1]],
                packed: true,
            },
            None => Scores { shape: [batch, heads, queries, keys], packed: false },
        };
        let bias = self.bias.as_ref().map(|bias| scores.broadcast(Named("bias", bias), location));
        let mask = self.mask.as_ref().map(|mask| {
            scores.broadcast(
                Named("mask", mask).typed(DType::Bool, " (pass additive values as bias)")?,
                location,
            )
        });
        let sinks = self.sinks.as_ref().map(|sinks| {
            Named("sinks", sinks).float()?.shaped(&[heads], "one for each query head")?.at(location)
        });
        let alibi_slopes = self.alibi_slopes.as_ref().map(|slopes| {
            let shape = if slopes.shape().len() == 2 { &[batch, heads][..] } else { &[heads] };
            Named("alibi_slopes", slopes)
                .float()?
                .shaped(shape, "one for each query head")?
                .at(location)
        });
        let scale = self.checked_scale(spec.head_dim)?;
        let dropout = self.checked_dropout(location)?;
        Ok(Inputs {
            spec: AttentionSpec {
                dropout: dropout.is_some(),
                unusual_scale: !(1e-12..=1e12).contains(&self.softcap.unwrap_or(scale)),
                ..spec
            },
            sizes,
            q: Named("q", &self.q).at(location)?,
            k: Named("k", &self.k).at(location)?,
            v: Named("v", &self.v).at(location)?,
            band: self.band(),
            scale,
            softcap: self.checked_softcap()?,
            bias: bias.transpose()?,
            mask: mask.transpose()?,
            alibi_slopes: alibi_slopes.transpose()?,
            sinks: sinks.transpose()?,
            offsets: packing.map(|packing| packing.offsets),
            dropout,
        })
    }

    /// Checks an output, or its gradient.
    pub(super) fn check_out(&self, out: Named<'_, '_>, inputs: &Inputs) -> Result<Operand> {
        let shape = Shape::out(self.q.shape(), inputs.spec.value_dim);
        out.typed(inputs.spec.dtype, " like q")?
            .shaped(&shape, "that is q's with v's last axis")?
            .at(inputs.q.location)
    }

    fn check_qkv(&self) -> Result<(AttentionSpec, Sizes)> {
        let (rank, form) = match self.offsets {
            Some(_) => (3, "with cu_seqlens it must be [tokens, heads, head size]"),
            None => (
                4,
                "it must be [batch, tokens, heads, head size] (or give cu_seqlens for a packed batch)",
            ),
        };
        let axes = |name: &str, view: &View<'_>| {
            ensure!(
                view.shape().len() == rank,
                InvalidInput,
                "{name} has shape {:?}, but {form}",
                view.shape()
            );
            Ok(Operand::new(view).shape)
        };
        let [batch, queries, heads, head_dim] = axes("q", &self.q)?;
        let [k_batch, keys, kv_heads, k_dim] = axes("k", &self.k)?;
        let [v_batch, v_keys, v_heads, value_dim] = axes("v", &self.v)?;
        let spec = AttentionSpec::new(self.q.dtype(), head_dim)
            .value_dim(value_dim)
            .causal(self.causal)
            .window(self.window != (None, None))
            .softcap(self.softcap.is_some())
            .bias(self.bias.as_ref().map(View::dtype))
            .mask(self.mask.is_some())
            .alibi(self.alibi_slopes.is_some())
            .packed(self.offsets.is_some());
        spec.check()?;
        Named("k", &self.k).typed(spec.dtype, " like q")?;
        Named("v", &self.v).typed(spec.dtype, " like q")?;
        let (q, k, v) = (self.q.shape(), self.k.shape(), self.v.shape());
        ensure!(
            k_dim == head_dim,
            InvalidInput,
            "q {q:?} and k {k:?} differ in head size (the last axis); make them equal"
        );
        ensure!(
            k_batch == batch,
            InvalidInput,
            "q {q:?} and k {k:?} differ in batch size (the first axis); make them equal"
        );
        ensure!(
            [v_batch, v_keys, v_heads] == [batch, keys, kv_heads],
            InvalidInput,
            "k {k:?} and v {v:?} differ before the last axis; give v one row for each key and head of k"
        );
        ensure!(
            kv_heads > 0 && heads.is_multiple_of(kv_heads),
            InvalidInput,
            "q {q:?} has {heads} heads, which is no multiple of the {kv_heads} heads of k {k:?}; \
             heads are the second axis from the end, after tokens"
        );
        Ok((spec, Sizes { batch, queries, keys, heads, kv_heads }))
    }

    fn band(&self) -> Band {
        let side = |keys: Option<usize>| keys.map(|keys| keys.min(2 * MAX_SIZE));
        let right = if self.causal { Some(0) } else { side(self.window.1) };
        Band { left: side(self.window.0), right, align: self.align }
    }

    fn checked_scale(&self, head_dim: usize) -> Result<f32> {
        let scale = self.scale.unwrap_or_else(|| (head_dim as f64).sqrt().recip() as f32);
        ensure!(scale.is_finite(), InvalidInput, "scale is {scale}; give a finite number");
        Ok(scale)
    }

    fn checked_softcap(&self) -> Result<Option<f32>> {
        if let Some(softcap) = self.softcap {
            ensure!(
                softcap.is_normal() && softcap > 0.0,
                InvalidInput,
                "softcap is {softcap}; give a finite number above 0, or leave it out for no cap"
            );
        }
        Ok(self.softcap)
    }

    fn checked_dropout(&self, location: Location) -> Result<Option<(f32, Seed)>> {
        let Some((probability, source)) = &self.dropout else { return Ok(None) };
        ensure!(
            (0.0..1.0).contains(probability),
            InvalidInput,
            "dropout is {probability}; give a probability that is at least 0 and below 1"
        );
        let seed = match source {
            SeedSource::Value(seed) => Seed::Value(*seed),
            SeedSource::Stored(seed) => {
                let shape: &[usize] = if seed.shape().is_empty() { &[] } else { &[1] };
                let seed = Named("the dropout seed", seed).typed(DType::I64, "")?;
                Seed::Stored(seed.shaped(shape, "a single number")?.at(location)?)
            }
        };
        Ok((*probability > 0.0).then_some((*probability, seed)))
    }
}

/// The shape of the score matrix; when packed, with the longest sequence that the host knows of.
struct Scores {
    shape: [usize; 4],
    packed: bool,
}

impl Scores {
    fn broadcast(&self, tensor: Named<'_, '_>, location: Location) -> Result<Operand> {
        let Named(name, view) = tensor;
        let operand = tensor.at(location)?;
        let fits = |axis: usize| {
            let (size, needed) = (operand.shape[axis], self.shape[axis]);
            size == 1 || size == needed || (self.packed && axis >= 2 && size > needed)
        };
        ensure!(
            view.shape().len() <= 4 && (0..4).all(fits),
            InvalidInput,
            "{name} has shape {:?}, which does not broadcast to [batch, heads, queries, keys] = {:?}; \
             make each axis that size or 1",
            view.shape(),
            self.shape
        );
        Ok(operand)
    }
}
