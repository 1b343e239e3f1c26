//! The tasks of one sequence's backward pass.

use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicBool, AtomicU32};

use half::{bf16, f16};
use onchip_core::{Block, Format, Gradients, TensorMut, Turns};

use super::{Piece, Source, words};
use crate::backend::cpu::budget::Layout;
use crate::backend::cpu::forward::share_columns;
use crate::backend::cpu::tasks::{Load, Tasks};
use crate::backend::cpu::tensors::{format, head_major};
use crate::backend::cpu::terms::Terms;
use crate::backend::cpu::turns::Counted;
use crate::spec::AttentionSpec;
use crate::spec::call::{Backward, Inputs, Operand};
use crate::tensor::DType;

/// The queries' sums, the residuals and the turns; then, each for keys and for values, two pieces, a piece of
/// gradients, and its running sums.
pub(super) const PARTS: usize = 11;

/// Whether several blocks add to gradients of 16 bits.
pub(super) fn keeps_sums(spec: &AttentionSpec, rows: usize, layout: Layout) -> bool {
    spec.dtype != DType::F32 && rows > layout.tiles.rows
}

/// Beside the kernels' memory, a thread has a block's part of `d_q`, or a tile for the bias's gradient.
pub(super) fn own_floats(call: &Backward, Layout { tiles, .. }: Layout) -> usize {
    let tile = call.d_bias.map_or(0, |_| words(&call.inputs, tiles.keys).iter().sum());
    tile.max(tiles.rows * call.inputs.spec.head_dim).next_multiple_of(16)
}

/// One sequence.
pub(super) struct Pass<'a> {
    pub terms: &'a Terms<'a>,
    pub layout: Layout,
    pub source: Source<'a>,
    /// Of each KV head.
    pub rows: usize,
    pub shares: usize,
    pub memory: [*mut f32; PARTS],
}

impl Pass<'_> {
    /// Even with no query, a task has to zero the gradients of the keys.
    fn blocks(&self) -> usize {
        self.rows.div_ceil(self.layout.tiles.rows).max(1)
    }

    pub fn load(&self, tasks_per_block: usize, keys: usize) -> Load {
        let Inputs { sizes, spec, .. } = self.source.inputs;
        let scores = (sizes.kv_heads * self.rows.max(16)) as f64 * keys as f64;
        Load {
            tasks: self.blocks() * sizes.kv_heads * tasks_per_block,
            work: 5.0 * scores * (spec.head_dim + spec.value_dim) as f64,
        }
    }

    /// A head's blocks come last to first, which is the order of their turns.
    fn block(&self, index: usize, keys: Range<usize>) -> Block {
        let (kv_heads, height) = (self.source.inputs.sizes.kv_heads, self.layout.tiles.rows);
        let (head, first) = (index % kv_heads, (self.blocks() - 1 - index / kv_heads) * height);
        Block::new(head..head + 1, first..self.rows.min(first + height), keys)
    }

    /// Each task's block and share, unless that has no keys.
    fn claim(&self, piece: &Piece, tasks: &Tasks) -> impl Iterator<Item = (Block, usize)> {
        let tasks = tasks.claim().map(|task| {
            let (index, share) = (task / self.shares, task % self.shares);
            (self.block(index, piece.share(share, self.shares, self.layout.tiles.keys)), share)
        });
        tasks.filter(|(block, _)| !block.keys.is_empty())
    }

    pub fn shape_of_sums(&self) -> [usize; 3] {
        let Inputs { sizes, spec, .. } = self.source.inputs;
        [self.rows, sizes.kv_heads * self.shares, spec.head_dim]
    }

    /// Adds up the weights once more, as the forward pass did.
    pub fn weigh(
        &self,
        piece: &Piece,
        softmax: &TensorMut<'_>,
        tasks: &Tasks,
        scratch: &mut [f32],
    ) {
        let (mut sequence, _) = self.terms.inputs(self.source.place);
        // SAFETY: every block's keys are in the piece.
        unsafe { self.source.lend(piece, &mut sequence) };
        let tiling = self.layout.tiles.tiling(&self.source.inputs.spec);
        for (block, share) in self.claim(piece, tasks).filter(|(block, _)| !block.rows.is_empty()) {
            let kernels = self.terms.engine.kernels;
            kernels.extend_share(&sequence, &tiling, &block, (softmax, share), scratch);
        }
    }

    /// What rounding took from `lse`, given each share's largest score and total.
    pub fn set_residuals(&self, residuals: &Operand) {
        let (Source { inputs, place }, lse) = (self.source, &self.terms.call.lse);
        let (group, columns) =
            (inputs.sizes.heads / inputs.sizes.kv_heads, share_columns(&inputs.spec));
        for (head, query) in
            (0..inputs.sizes.heads).flat_map(|h| (0..place.queries.len()).map(move |q| (h, q)))
        {
            let at = [0, place.index, head, place.queries.start + query];
            let (row, base) = (query * group + head % group, float(lse, at));
            let weight = |share: usize| {
                let end = ((head / group * self.shares + share) * self.rows + row + 1) * columns;
                // SAFETY: these are the last two floats of a row of a share, and no task is running.
                let [largest, total] =
                    unsafe { self.memory[0].add(end - 2).cast::<[f32; 2]>().read() };
                f64::from(total) * (f64::from(largest) - base).exp()
            };
            let sink =
                inputs.sinks.map_or(0.0, |sinks| (float(&sinks, [0, 0, 0, head]) - base).exp());
            let residual = ((0..self.shares).map(weight).sum::<f64>() + sink).ln();
            // More than rounding can explain means that `lse` was merged over other keys too, as is allowed.
            let is_rounding =
                base.is_finite() && residual.abs() <= base.abs() * f64::from(f32::EPSILON);
            // SAFETY: it is scratch that is shaped as `lse` is.
            unsafe {
                residuals.at(at).cast::<f32>().write(if is_rounding {
                    residual as f32
                } else {
                    0.0
                })
            };
        }
    }

    pub fn meet(
        &self,
        piece: &Piece,
        (counters, failed): (&[AtomicU32], &AtomicBool),
        tasks: &Tasks,
        scratch: &mut [f32],
    ) {
        let (Terms { engine, call, .. }, Source { inputs, place }) = (self.terms, self.source);
        let (tiles, head_dim, kv_heads) =
            (self.layout.tiles, inputs.spec.head_dim, inputs.sizes.kv_heads);
        let (own, scratch) = scratch.split_at_mut(own_floats(call, self.layout));
        let ((mut sequence, upstream), tiling) =
            (self.terms.inputs(place), tiles.tiling(&inputs.spec));
        let [sums, .., d_k, d_v, k_sums, v_sums] = self.memory;
        let held = |memory: [*mut f32; 2], dtype| {
            let piece =
                Piece { tokens: piece.tokens.clone(), memory: memory.map(<*mut f32>::cast) };
            [(0, inputs.k), (1, inputs.v)].map(|(side, like)| {
                let (first, shape, strides) =
                    self.source.outline(&piece, side, &Operand { dtype, ..like });
                // SAFETY: only the piece's tokens are touched, and those in turns.
                unsafe { TensorMut::from_raw_parts(first, format(dtype), shape, strides) }
            })
        };
        let [d_k, d_v] = match call.gradient_file {
            Some(_) => held([d_k, d_v], inputs.spec.dtype),
            // SAFETY: these are outputs, and their rows are touched in turns.
            None => [&call.d_k, &call.d_v].map(|x| unsafe { place.keys(x).output() }),
        };
        let running_sums = keeps_sums(&inputs.spec, self.rows, self.layout)
            .then(|| held([k_sums, v_sums], DType::F32));
        // SAFETY: every block's keys are in the piece.
        unsafe { self.source.lend(piece, &mut sequence) };

        for (block, share) in self.claim(piece, tasks) {
            let (head, skipped) = (block.kv_heads.start, block.rows.start * head_dim);
            // SAFETY: the kernel writes the block's rows of one head, which are this thread's own floats, in
            // place of `d_q`.
            let (part, d_q) = unsafe {
                let first = own.as_mut_ptr().wrapping_sub(skipped).cast();
                let (shape, strides) = ([self.rows, kv_heads, head_dim], [head_dim as isize, 0, 1]);
                (
                    TensorMut::from_raw_parts(first, Format::F32, shape, strides),
                    place.queries(&call.d_q).output(),
                )
            };
            let gradients = Gradients { d_q, d_k, d_v, running_sums, share: Some((part, 0)) };
            let counted =
                Counted { counters: &counters[head * (counters.len() / kv_heads)..], failed };
            let turns = FromTile(piece.tokens.start / tiles.keys, counted);
            engine.kernels.backward(
                (&sequence, &upstream),
                &tiling,
                &block,
                &gradients,
                &turns,
                scratch,
            );

            let first = (head * self.shares + share) * self.rows * head_dim + skipped;
            // SAFETY: each row of a share belongs to one task.
            let sums =
                unsafe { slice::from_raw_parts_mut(sums.add(first), block.rows.len() * head_dim) };
            sums.iter_mut().zip(&*own).for_each(|(sum, part)| *sum += part);
        }
    }

    pub fn join(&self, joins: &Tasks, scratch: &mut [f32]) {
        let (Terms { engine, call, .. }, place) = (self.terms, self.source.place);
        let (sequence, tiling) =
            (self.terms.inputs(place).0, self.layout.tiles.tiling(&call.inputs.spec));
        // SAFETY: the sums are complete, and each row of the output belongs to one task.
        let (sums, d_q) = unsafe {
            (head_major(self.memory[0], self.shape_of_sums()), place.queries(&call.d_q).output())
        };
        for block in
            joins.claim().map(|index| self.block(index, 0..0)).filter(|x| !x.rows.is_empty())
        {
            engine.kernels.join_backward_shares(&sequence, &tiling, &block, &sums, &d_q, scratch);
        }
    }
}

/// Turns whose first counter is that of this tile.
struct FromTile<'a>(usize, Counted<'a>);

impl Turns for FromTile<'_> {
    fn take(&self, tile: usize, earlier: usize) {
        self.1.take(tile - self.0, earlier);
    }

    fn pass(&self, tile: usize) {
        self.1.pass(tile - self.0);
    }
}

/// One element of an input of floats.
fn float(operand: &Operand, index: [usize; 4]) -> f64 {
    let at = operand.at(index);
    // SAFETY: it is an element of a view on the host that is alive for the whole call.
    unsafe {
        match operand.dtype {
            DType::F16 => at.cast::<f16>().read().to_f64(),
            DType::BF16 => at.cast::<bf16>().read().to_f64(),
            _ => f64::from(at.cast::<f32>().read()),
        }
    }
}
