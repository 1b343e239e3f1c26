//! Checks what forward and backward both read.

use onchip_core::Band;

use super::describe::{Attention, SeedSource};
use super::tensors::Tensors;
use crate::error::{Result, ensure};
use crate::ops::operand::{MAX_SIZE, Named, Shape};
use crate::spec::AttentionSpec;
use crate::spec::call::{Control, Inputs, Operand, Seed, Sizes};
use crate::spec::serving::Serving;
use crate::tensor::{DType, Location, View};

impl Attention<'_> {
    pub(super) fn check(&self, location: Location) -> Result<(Inputs, Option<Serving>)> {
        let control = self.check_control(location)?;
        let tensors = self.check_tensors(location)?;
        let serving = self.check_serving(&tensors, location)?;
        let scale = self.checked_scale(tensors.kv.sizes[0].max(1))?;
        let dropout = self.checked_dropout(location)?;
        let spec = AttentionSpec {
            dropout: dropout.is_some(),
            unusual_scale: !(1e-12..=1e12).contains(&self.softcap.unwrap_or(scale)),
            kv_format: serving.as_ref().map(|serving| serving.format),
            ..self.spec_of(&tensors)
        };
        spec.check_on(location)?;
        let Tensors { q, kv, sizes, offsets, covered: [queries, keys], .. } = tensors;
        let Sizes { batch, heads, .. } = sizes;
        let scores = Scores([(batch, false), (heads, false), queries, keys]);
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
        let inputs = Inputs {
            spec,
            sizes,
            q,
            k: kv.codes[0],
            v: kv.codes[1],
            band: self.band(),
            scale,
            softcap: self.checked_softcap()?,
            bias: bias.transpose()?,
            mask: mask.transpose()?,
            alibi_slopes: alibi_slopes.transpose()?,
            sinks: sinks.transpose()?,
            offsets,
            dropout,
            control,
        };
        Ok((inputs, serving))
    }

    fn check_control(&self, location: Location) -> Result<Control> {
        let asked = [
            ("a memory budget", self.memory_budget.is_some()),
            ("reading k and v from a file", self.file.is_some()),
            ("progress", self.progress.is_some()),
        ];
        for (what, is_asked) in asked {
            ensure!(
                !is_asked || location == Location::Host,
                Unsupported,
                "{what} is only for a CPU, not {location}; leave it out, or use the cpu device"
            );
        }
        ensure!(
            self.file.is_none() || (self.addressing.page_table.is_none() && !self.batch_invariant),
            Unsupported,
            "k and v are read from a file in order, in pieces that follow the budget; leave page_table and batch_invariant out, or hold them in memory"
        );
        Ok(Control {
            budget: self.memory_budget,
            file: self.file.map(std::ptr::from_ref),
            progress: self.progress.map(std::ptr::from_ref),
        })
    }

    /// Checks an output, or its gradient.
    pub(super) fn check_out(&self, out: Named<'_, '_>, inputs: &Inputs) -> Result<Operand> {
        let shape = Shape::out(self.q.shape(), inputs.spec.value_dim);
        out.typed(inputs.spec.dtype, if inputs.spec.fp8_queries { "" } else { " like q" })?
            .shaped(&shape, "that is q's with v's last axis")?
            .at(inputs.q.location)
    }

    fn spec_of(&self, Tensors { kv, dtype, sizes, covered, .. }: &Tensors) -> AttentionSpec {
        let spec = AttentionSpec::new(self.q.dtype(), kv.sizes[0])
            .value_dim(kv.sizes[1])
            .causal(self.causal)
            .window(self.window != (None, None))
            .softcap(self.softcap.is_some())
            .bias(self.bias.as_ref().map(View::dtype))
            .mask(self.mask.is_some())
            .alibi(self.alibi_slopes.is_some())
            .packed(self.offsets.is_some())
            .rope(self.rope.is_some())
            .compute(self.compute)
            .batch_invariant(self.batch_invariant);
        let cached = self.addressing.is_used() || self.rope.is_some();
        let spec = AttentionSpec {
            dtype: *dtype,
            block_scales: kv.block_scales.is_some(),
            cached,
            ..spec
        };
        // Packed queries are judged by their mean, since the host may not see their offsets.
        let packed_queries = covered[0].1;
        let tokens =
            if packed_queries { sizes.queries.div_ceil(sizes.batch.max(1)) } else { sizes.queries };
        spec.decode(tokens, sizes.heads / sizes.kv_heads)
    }

    fn band(&self) -> Band {
        let side = |keys: Option<usize>| keys.map(|keys| keys.min(2 * MAX_SIZE));
        let right = if self.causal { Some(0) } else { side(self.window.1) };
        Band::new(side(self.window.0), right, self.align)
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

/// For each axis of the score matrix, its size, and whether a tensor may be larger than that.
struct Scores([(usize, bool); 4]);

impl Scores {
    fn broadcast(&self, tensor: Named<'_, '_>, location: Location) -> Result<Operand> {
        let Named(name, view) = tensor;
        let operand = tensor.at(location)?;
        let fits = |axis: usize| {
            let (size, (needed, or_more)) = (operand.shape[axis], self.0[axis]);
            size == 1 || size == needed || (or_more && size > needed)
        };
        ensure!(
            view.shape().len() <= 4 && (0..4).all(fits),
            InvalidInput,
            "{name} has shape {:?}, which does not broadcast to [batch, heads, queries, keys] = {:?}; \
             make each axis that size or 1",
            view.shape(),
            self.0.map(|(size, _)| size)
        );
        Ok(operand)
    }
}
