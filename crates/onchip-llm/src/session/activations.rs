//! The memory that a pass works in, allocated once.

use std::ops::Range;

use onchip::{Buffer, DType, Device, Result, View, ViewMut};

use crate::config::Config;
use crate::model::Model;

/// The most rows of logits that are made at a time. A row can be half a megabyte.
pub(super) const LOGIT_ROWS: usize = 64;

/// A row for each token of a chunk.
pub(super) struct Rows(Buffer);

impl Rows {
    pub fn get(&self, rows: &Range<usize>) -> Result<View<'_>> {
        self.0.view().narrow(0, rows.clone())
    }

    pub fn get_mut(&mut self, rows: &Range<usize>) -> Result<ViewMut<'_>> {
        self.0.view_mut().narrow(0, rows.clone())
    }

    /// Some of the columns, as attention takes them: `[1, tokens, heads, head_dim]`.
    pub fn heads(
        &self,
        rows: &Range<usize>,
        heads: Range<usize>,
        head_dim: usize,
    ) -> Result<View<'_>> {
        let shape = self.shape_in_heads(head_dim);
        self.0.view().reshape(&shape)?.narrow(1, rows.clone())?.narrow(2, heads)
    }

    /// As [`heads`](Self::heads), with all the columns.
    pub fn heads_mut(&mut self, rows: &Range<usize>, head_dim: usize) -> Result<ViewMut<'_>> {
        let shape = self.shape_in_heads(head_dim);
        self.0.view_mut().reshape(&shape)?.narrow(1, rows.clone())
    }

    /// Copies the first rows to the host, once the device has made them.
    pub fn read(&self, to: &mut [f32]) -> Result<()> {
        self.0.read_bytes(0, bytemuck::cast_slice_mut(to))
    }

    fn shape_in_heads(&self, head_dim: usize) -> [usize; 4] {
        [1, self.0.shape()[0], self.0.shape()[1] / head_dim, head_dim]
    }
}

pub(super) struct Activations {
    /// The residual stream.
    pub stream: Rows,
    /// What the last attention or MLP gave. The next norm adds it to the stream.
    pub update: Rows,
    pub normed: Rows,
    pub qvk: Rows,
    /// Queries and keys after their heads' norms, in models that have those.
    pub normed_q: Rows,
    pub normed_k: Rows,
    pub attended: Rows,
    pub gate_up: Rows,
    pub gated: Rows,
    /// In f32, whatever the type of the rest.
    pub logits: Rows,
}

impl Activations {
    pub fn new(model: &Model, tokens: usize) -> Result<Self> {
        let Config {
            hidden, intermediate, heads, kv_heads, head_dim, head_norms, vocabulary, ..
        } = model.config;
        let (device, dtype) = (&model.device, model.activation_dtype());
        let rows = |columns| Buffer::zeros(device, dtype, &[tokens, columns]).map(Rows);
        let normed_size = if head_norms { head_dim } else { 0 };
        Ok(Self {
            stream: rows(hidden)?,
            update: rows(hidden)?,
            normed: rows(hidden)?,
            qvk: rows((heads + 2 * kv_heads) * head_dim)?,
            normed_q: rows(heads * normed_size)?,
            normed_k: rows(kv_heads * normed_size)?,
            attended: rows(heads * head_dim)?,
            gate_up: rows(2 * intermediate)?,
            gated: rows(intermediate)?,
            logits: Rows(Buffer::zeros(device, DType::F32, &[tokens.min(LOGIT_ROWS), vocabulary])?),
        })
    }
}

/// Memory that every operation borrows in turn. It grows to the most that any has asked for.
pub(super) struct Scratch(Buffer);

impl Scratch {
    pub fn new(device: &Device) -> Result<Self> {
        Buffer::zeros(device, DType::U8, &[0]).map(Self)
    }

    pub fn lend(&mut self, device: &Device, bytes: usize) -> Result<ViewMut<'_>> {
        if bytes > self.0.shape()[0] {
            self.0 = Buffer::zeros(device, DType::U8, &[bytes.next_power_of_two()])?;
        }
        Ok(self.0.view_mut())
    }
}
