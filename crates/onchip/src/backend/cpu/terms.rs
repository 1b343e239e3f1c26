//! What every backward pass has: its sequences' inputs, and the gradients of the bias and the sinks.
#![allow(unsafe_code)]

use std::ops::Range;

use onchip_core::{BiasPatch, Sequence, Upstream, needs_residuals};

use super::Engine;
use super::batch::Batch;
use super::tasks::{Load, Tasks};
use super::tensors::{Part, Place, format};
use super::tiles::Tiles;
use crate::spec::call::{Backward, Operand};

pub(super) struct Terms<'a> {
    pub engine: Engine,
    pub call: &'a Backward,
    batch: Batch<'a>,
    tiles: Tiles,
    /// The caller works them out, if there are any.
    pub residuals: Option<Operand>,
}

impl<'a> Terms<'a> {
    /// `residuals` is room for as many floats as `lse` has.
    pub fn new(engine: Engine, call: &'a Backward, tiles: Tiles, residuals: *mut f32) -> Self {
        let batch = Batch { inputs: &call.inputs, serving: None };
        Self { engine, call, batch, tiles, residuals: residuals_at(residuals, call) }
    }

    /// `work` is that of the other gradients.
    pub fn bias_load(call: &Backward, tiles: Tiles, work: f64) -> Load {
        Load {
            tasks: call.d_bias.map_or(0, |d_bias| patches(&d_bias, tiles).iter().product()),
            work: work / 2.0 + call.d_bias.map_or(0.0, |d_bias| d_bias.count() as f64 * 50.0),
        }
    }

    pub fn sink_load(&self) -> Load {
        let heads = self.call.d_sinks.map_or(0, |_| self.call.inputs.sizes.heads);
        Load { tasks: heads, work: self.call.out.count() as f64 * 50.0 }
    }

    /// `lend` is given each sequence, with the keys of the patch, just before the kernel is.
    pub fn bias(
        &self,
        tasks: &Tasks,
        scratch: &mut [f32],
        lend: &dyn Fn(&Place, &Range<usize>, &mut Sequence<'_>),
    ) {
        let Some(d_bias) = &self.call.d_bias else { return };
        let (inputs, [_, _, queries, keys]) = (&self.call.inputs, d_bias.shape);
        let (tiling, counts) = (self.tiles.tiling(&inputs.spec), patches(d_bias, self.tiles));
        for task in tasks.claim_until(inputs.control.progress(), None) {
            let [batch, head, block, tile] = [0, 1, 2, 3]
                .map(|axis| task / counts[axis + 1..].iter().product::<usize>() % counts[axis]);
            let summed =
                |axis: usize, own, all| if counts[axis] == 1 { 0..all } else { own..own + 1 };
            let piece =
                |index: usize, size: usize, all: usize| index * size..all.min((index + 1) * size);
            let matrix = Part::new(d_bias, [batch, head, 0, 0], [queries, 1, keys], [2, 1, 3]);
            let patch = BiasPatch {
                // SAFETY: it is an output, and each patch of it belongs to one task.
                d_bias: unsafe { matrix.output() },
                queries: piece(block, self.tiles.rows, queries),
                keys: piece(tile, self.tiles.keys, keys),
                heads: summed(1, head, inputs.sizes.heads),
            };
            let mut sequences = self.places(summed(0, batch, inputs.sizes.batch)).map(|place| {
                let (mut sequence, upstream) = self.inputs(&place);
                lend(&place, &patch.keys, &mut sequence);
                (sequence, upstream)
            });
            self.engine.kernels.bias_gradient(&mut sequences, &tiling, &patch, scratch);
        }
    }

    pub fn sinks(&self, heads: &Tasks, scratch: &mut [f32]) {
        let (Some(d_sinks), sizes) = (&self.call.d_sinks, self.call.inputs.sizes) else { return };
        // SAFETY: it is an output, and each element of it belongs to one task.
        let d_sinks =
            unsafe { Part::new(d_sinks, [0; 4], [1, sizes.heads, 1], [0, 3, 0]).output() };
        for head in heads.claim() {
            self.engine.kernels.sink_gradient(
                &mut self.places(0..sizes.batch).map(|place| self.inputs(&place)),
                head,
                &d_sinks,
                scratch,
            );
        }
    }

    fn places(&self, indices: Range<usize>) -> impl Iterator<Item = Place> {
        let indices = if self.call.out.count() == 0 { 0..0 } else { indices };
        indices.map(|index| self.batch.place(index))
    }

    pub fn inputs(&self, place: &Place) -> (Sequence<'_>, Upstream<'_>) {
        let upstream = Upstream {
            out: place.queries(&self.call.out).input(),
            lse: place.rows(&self.call.lse).input(),
            d_out: place.queries(&self.call.d_out).input(),
            residuals: self.residuals.as_ref().map(|residuals| place.rows(residuals).input()),
            d_lse: self.call.d_lse.as_ref().map(|d_lse| place.rows(d_lse).input()),
        };
        (self.batch.sequence(place), upstream)
    }
}

/// A dense tensor at `first` that is shaped as `lse` is, if this call needs residuals.
fn residuals_at(first: *mut f32, call: &Backward) -> Option<Operand> {
    let [_, batch, heads, queries] = call.lse.shape;
    let lse = Part::new(&call.lse, [0; 4], [batch, heads, queries], [1, 2, 3]).input();
    needs_residuals(&lse, format(call.inputs.spec.dtype)).then(|| {
        let strides = [0, if batch > 1 { heads * queries } else { 0 }, queries, 1];
        Operand { first: first.cast(), strides: strides.map(|stride| stride as isize), ..call.lse }
    })
}

/// How many patches `d_bias` has along each axis.
fn patches(d_bias: &Operand, tiles: Tiles) -> [usize; 4] {
    let [batch, heads, queries, keys] = d_bias.shape;
    [batch, heads, queries.div_ceil(tiles.rows), keys.div_ceil(tiles.keys)]
}
