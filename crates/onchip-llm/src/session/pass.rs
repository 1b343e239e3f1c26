//! The transformer itself. Unless the cache spills, every call only launches kernels, so a GPU can record a
//! whole pass.

use std::ops::Range;

use onchip::{Buffer, Device, Elementwise, RmsNorm, View, ViewMut};

use super::activations::{Activations, Scratch};
use super::cache::Cache;
use super::profile::Profile;
use crate::config::Config;
use crate::error::Result;
use crate::model::{Layer, Model, Projection};

/// A model, and all that a pass through it changes.
pub(super) struct Pass<'m> {
    pub model: &'m Model,
    pub cache: Cache,
    pub x: Activations,
    pub scratch: Scratch,
    pub profile: Profile,
}

impl Pass<'_> {
    /// Takes the embeddings in the stream's first `tokens` rows through the layers, and adds their keys and
    /// values to the cache. The last `wanted` of those rows are then ready for [`logits`](Self::logits).
    pub fn layers(&mut self, tokens: usize, wanted: usize) -> Result<()> {
        let (model, mut rows) = (self.model, 0..tokens);
        for (index, layer) in model.layers.iter().enumerate() {
            self.norm(&layer.attention_norm, &rows, index > 0)?;
            self.queries_keys_values(layer, index, &rows)?;
            // Later tokens need nothing more from the last layer than its keys and values.
            if index + 1 == model.layers.len() {
                rows.start = tokens - wanted;
            }
            if rows.is_empty() {
                return Ok(());
            }
            self.attention(layer, index, &rows)?;
            self.norm(&layer.mlp_norm, &rows, true)?;
            self.mlp(layer, &rows)?;
        }
        self.norm(&model.norm, &rows, true)
    }

    /// Puts the logits of these rows in the first rows of their buffer.
    pub fn logits(&mut self, rows: &Range<usize>) -> Result<()> {
        let (Model { device, head, .. }, x) = (self.model, &mut self.x);
        project(
            device,
            &mut self.scratch,
            head,
            x.normed.get(rows)?,
            x.logits.get_mut(&(0..rows.len()))?,
        )?;
        self.charge("logits")
    }

    /// The one kernel also adds the last update to the stream, if there is one.
    fn norm(&mut self, weight: &Buffer, rows: &Range<usize>, add_update: bool) -> Result<()> {
        let (Model { device, config, .. }, x) = (self.model, &mut self.x);
        let out = x.normed.get_mut(rows)?;
        if add_update {
            let norm = RmsNorm::new(x.update.get(rows)?, weight.view()).eps(config.eps);
            norm.run_updating(device, out, x.stream.get_mut(rows)?)?;
        } else {
            RmsNorm::new(x.stream.get(rows)?, weight.view())
                .eps(config.eps)
                .run_into(device, out)?;
        }
        self.charge("norm")
    }

    fn queries_keys_values(
        &mut self,
        layer: &Layer,
        index: usize,
        rows: &Range<usize>,
    ) -> Result<()> {
        let (Model { device, config, .. }, x) = (self.model, &mut self.x);
        let Config { heads, kv_heads, head_dim, eps, .. } = *config;
        project(device, &mut self.scratch, &layer.qvk, x.normed.get(rows)?, x.qvk.get_mut(rows)?)?;
        self.profile.charge(device, "qkv")?;

        let v = x.qvk.heads(rows, heads..heads + kv_heads, head_dim)?;
        let mut k = x.qvk.heads(rows, heads + kv_heads..heads + 2 * kv_heads, head_dim)?;
        if let Some([q_weight, k_weight]) = &layer.head_norms {
            let q = x.qvk.heads(rows, 0..heads, head_dim)?;
            for (input, weight, out) in
                [(q, q_weight, &mut x.normed_q), (k, k_weight, &mut x.normed_k)]
            {
                RmsNorm::new(input, weight.view())
                    .eps(eps)
                    .run_into(device, out.heads_mut(rows, head_dim)?)?;
            }
            k = x.normed_k.heads(rows, 0..kv_heads, head_dim)?;
            self.profile.charge(device, "norm")?;
        }
        // The cache turns the keys as it stores them, and attention turns the queries as it reads them.
        self.cache.write(device, index, [k, v], &config.rope)?;
        self.charge("cache")
    }

    fn attention(&mut self, layer: &Layer, index: usize, rows: &Range<usize>) -> Result<()> {
        let (Model { device, config, .. }, x) = (self.model, &mut self.x);
        let queries = if layer.head_norms.is_some() { &x.normed_q } else { &x.qvk };
        let q = queries.heads(rows, 0..config.heads, config.head_dim)?;
        let earlier_keys = config.windows[index].map(|window| window - 1);
        let out = x.attended.heads_mut(rows, config.head_dim)?;
        self.cache.attend(
            device,
            index,
            (q, &config.rope, earlier_keys),
            out,
            &mut self.scratch,
        )?;
        self.profile.charge(device, "attention")?;

        project(
            device,
            &mut self.scratch,
            &layer.output,
            x.attended.get(rows)?,
            x.update.get_mut(rows)?,
        )?;
        self.charge("output")
    }

    fn mlp(&mut self, layer: &Layer, rows: &Range<usize>) -> Result<()> {
        let (Model { device, config, .. }, x) = (self.model, &mut self.x);
        project(
            device,
            &mut self.scratch,
            &layer.gate_up,
            x.normed.get(rows)?,
            x.gate_up.get_mut(rows)?,
        )?;
        self.profile.charge(device, "gate_up")?;

        let (both, size) = (x.gate_up.get(rows)?, config.intermediate);
        let (gate, up) = (both.narrow(1, 0..size)?, both.narrow(1, size..2 * size)?);
        Elementwise::swiglu(gate, up).run_into(device, x.gated.get_mut(rows)?)?;
        self.profile.charge(device, "swiglu")?;

        project(
            device,
            &mut self.scratch,
            &layer.down,
            x.gated.get(rows)?,
            x.update.get_mut(rows)?,
        )?;
        self.charge("down")
    }

    pub fn charge(&mut self, operation: &'static str) -> Result<()> {
        Ok(self.profile.charge(&self.model.device, operation)?)
    }
}

fn project(
    device: &Device,
    scratch: &mut Scratch,
    projection: &Projection,
    x: View<'_>,
    mut out: ViewMut<'_>,
) -> Result<()> {
    for product in projection.products(x) {
        let (linear, columns) = product?;
        let out = out.reborrow().narrow(1, columns)?;
        let scratch = scratch.lend(device, linear.prepare(device, out.view())?.scratch_bytes())?;
        linear.scratch(scratch).run_into(device, out)?;
    }
    Ok(())
}
