//! The forward pass over keys and values in a file. Each piece is read while the one before is worked on.
//!
//! A sequence's rows keep their softmax in shares, as when keys are split between threads. Every piece
//! extends those, and they are joined at the end.
#![allow(unsafe_code)]

use std::ops::Range;
use std::{slice, thread};

use onchip_core::{Block, TensorMut};

use super::batch::Batch;
use super::budget::{Fitting, Layout};
use super::forward::{self, share_columns};
use super::schedule::{Heads, Survey};
use super::scratch::{Needs, Pieces};
use super::tasks::{Load, Tasks};
use super::tensors::{Place, Shared, head_major};
use super::tiles::{INT8_STEP, Tiles};
use super::{Engine, detect, report};
use crate::error::Result;
use crate::spec::call::{Action, Forward, Inputs, Operand};
use crate::spec::{Compute, KvFile, Progress, Report};

/// Larger pieces only leave the caches before they are used.
const PIECE_BYTES: usize = 4 << 20;
/// A smaller piece is read in less time than starting a thread takes.
const LEAST_BYTES_AHEAD: usize = 256 << 10;
/// A piece's keys are split until there are about this many tasks.
const TASKS: usize = 8;

/// The bytes of one token's keys, or values.
fn token_bytes(operand: &Operand) -> usize {
    operand.shape[2] * operand.shape[3] * operand.dtype.size()
}

/// The shares of each KV head.
fn shares(inputs: &Inputs, rows: usize, layout: Layout) -> usize {
    let blocks = rows.div_ceil(layout.tiles.rows).saturating_mul(inputs.sizes.kv_heads);
    if layout.heads.split_keys { (TASKS / blocks.max(1)).max(1) } else { 1 }
}

/// The shares, then two pieces of keys and of values.
fn needs(inputs: &Inputs, most_rows: usize, layout: Layout) -> Needs<5> {
    let rows = most_rows.saturating_mul(inputs.sizes.kv_heads * shares(inputs, most_rows, layout));
    let [k, v] = [&inputs.k, &inputs.v]
        .map(|x| token_bytes(x).saturating_mul(layout.piece.unwrap_or(0)) / 4);
    let shared = [rows.saturating_mul(share_columns(&inputs.spec)), k, v, k, v];
    Needs::new(layout.threads, layout.tiles.scratch_floats(&inputs.spec), shared)
}

pub(super) fn fitting(engine: Engine, call: &Forward) -> Fitting<'_, impl Fn(Layout) -> usize> {
    let (inputs, survey) = (&call.inputs, Survey::of(Batch::of(call)));
    let largest = Tiles::largest(engine, &inputs.spec);
    let tiles = largest.fitted((survey.most_rows, survey.most_keys), largest.rows);
    let piece =
        (PIECE_BYTES / (token_bytes(&inputs.k) + token_bytes(&inputs.v))).min(survey.most_keys);
    let piece = Some(piece.max(1).next_multiple_of(INT8_STEP));
    let fastest = Layout { tiles, heads: Heads::SINGLY, threads: engine.threads, piece };
    let bytes = move |layout| needs(inputs, survey.most_rows, layout).bytes();
    Fitting { fastest, spec: &inputs.spec, budget: inputs.control.budget, bytes }
}

pub(super) fn run(engine: Engine, call: &Forward, action: Action) -> Result<Report> {
    let (inputs, batch) = (&call.inputs, Batch::of(call));
    let (layout, most_rows) = (fitting(engine, call).layout()?, Survey::of(batch).most_rows);
    let needs = needs(inputs, most_rows, layout);
    needs.check(call.scratch)?;
    if action == Action::Run {
        let (progress, count) =
            (inputs.control.progress(), if call.out.count() > 0 { inputs.sizes.batch } else { 0 });
        let keys = || {
            (0..count)
                .map(|index| seen(inputs, &batch.place(index)).len())
                .fold(0, usize::saturating_add)
        };
        progress.inspect(|progress| progress.begin(keys()));
        // SAFETY: the call borrows the file.
        let file = unsafe { &*inputs.control.file.expect("the call has a file") };
        let (shares, mut result) = (shares(inputs, most_rows, layout), Ok(()));
        needs.provide(engine.manner, call.scratch, |scratch| {
            result = (0..count).try_for_each(|index| {
                let (place, [sums, ..]) = (batch.place(index), scratch.shared());
                let rows = place.queries.len() * (inputs.sizes.heads / inputs.sizes.kv_heads);
                let pass = Pass { engine, call, file, layout, place, rows, shares, sums };
                // SAFETY: the call's memory is on the host, and no thread outlives this function.
                sequence(&unsafe { Shared::new(pass) }, scratch)
            });
        })?;
        result?;
        progress.map(Progress::check).transpose()?;
        progress.inspect(|progress| progress.finish());
    }
    Ok(report::report(engine, &inputs.spec, layout.tiles, needs.bytes()))
}

/// Some of a sequence's keys and values, and the memory that holds them.
#[derive(Clone)]
struct Piece {
    tokens: Range<usize>,
    memory: [*mut u8; 2],
}

/// The keys of a sequence that have to be read.
fn seen(inputs: &Inputs, place: &Place) -> Range<usize> {
    let (queries, keys) = (place.queries.len(), place.keys.len());
    let seen = inputs.band.keys_seen(0..queries, queries, keys);
    seen.start / INT8_STEP * INT8_STEP..seen.end.next_multiple_of(INT8_STEP).min(keys)
}

fn sequence(pass: &Shared<Pass<'_>>, scratch: &mut Pieces<5>) -> Result<()> {
    let (inputs, size) = (&pass.call.inputs, pass.layout.piece.unwrap_or(INT8_STEP));
    let (seen, progress) = (seen(inputs, &pass.place), inputs.control.progress());
    let [_, memory @ ..] = scratch.shared().map(|floats| floats.cast::<u8>());
    let mut pieces = seen.clone().step_by(size).enumerate().map(|(index, start)| {
        let memory = [memory[index % 2 * 2], memory[index % 2 * 2 + 1]];
        // SAFETY: the two pieces that are in use at a time have memory of their own.
        unsafe { Shared::new(Piece { tokens: start..seen.end.min(start + size), memory }) }
    });
    let reads_ahead = size * (token_bytes(&inputs.k) + token_bytes(&inputs.v)) >= LEAST_BYTES_AHEAD;

    pass.clear();
    let mut next = pieces.next();
    next.iter().try_for_each(|piece| pass.read(piece))?;
    while let Some(piece) = next {
        progress.map(Progress::check).transpose()?;
        next = pieces.next();
        let read_next = || next.iter().try_for_each(|piece| pass.read(piece));
        let (load, piece) = (pass.load(pass.shares, piece.tokens.len()), &piece);
        thread::scope(|scope| {
            let reader = reads_ahead.then(|| thread::Builder::new().spawn_scoped(scope, read_next));
            let tasks = Tasks::new(load);
            scratch.spread(load.threads(pass.layout.threads), &|floats| {
                pass.attend(piece, &tasks, floats)
            });
            match reader {
                Some(Ok(reader)) => {
                    reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                }
                _ => read_next(),
            }
        })?;
        progress.inspect(|progress| progress.advance(piece.tokens.len()));
    }
    let load = pass.load(1, INT8_STEP);
    let joins = Tasks::new(load);
    scratch.spread(load.threads(pass.layout.threads), &|floats| pass.join(&joins, floats));
    Ok(())
}

/// One sequence.
struct Pass<'a> {
    engine: Engine,
    call: &'a Forward,
    file: &'a KvFile,
    layout: Layout,
    place: Place,
    /// Of each KV head.
    rows: usize,
    shares: usize,
    sums: *mut f32,
}

impl Pass<'_> {
    fn shape_of_shares(&self) -> [usize; 3] {
        let inputs = &self.call.inputs;
        [self.rows, inputs.sizes.kv_heads * self.shares, share_columns(&inputs.spec)]
    }

    fn shares(&self) -> TensorMut<'_> {
        // SAFETY: there is room for the longest sequence's, and each row of a share belongs to one task.
        unsafe { head_major(self.sums, self.shape_of_shares()) }
    }

    /// Makes every share one of no keys.
    fn clear(&self) {
        let shape @ [.., columns] = self.shape_of_shares();
        // SAFETY: as above, and no task is running.
        let sums = unsafe { slice::from_raw_parts_mut(self.sums, shape.iter().product()) };
        sums.fill(0.0);
        sums.chunks_mut(columns).for_each(|row| row[columns - 2] = f32::NEG_INFINITY);
    }

    fn read(&self, piece: &Piece) -> Result<()> {
        let inputs = &self.call.inputs;
        let earlier = if inputs.offsets.is_some() {
            0
        } else {
            self.place.index as u64 * inputs.k.shape[1] as u64
        };
        let first = earlier + (self.place.keys.start + piece.tokens.start) as u64;
        for (side, bytes) in
            [token_bytes(&inputs.k), token_bytes(&inputs.v)].into_iter().enumerate()
        {
            // SAFETY: there is room for a whole piece, and no task is given it until this returns.
            let memory = unsafe {
                slice::from_raw_parts_mut(piece.memory[side], piece.tokens.len() * bytes)
            };
            self.file.read(side, first * bytes as u64, memory)?;
        }
        Ok(())
    }

    fn load(&self, tasks_per_block: usize, keys: usize) -> Load {
        let Inputs { sizes, spec, .. } = &self.call.inputs;
        let scores = (sizes.kv_heads * self.rows.max(16)) as f64 * keys as f64;
        Load {
            tasks: self.rows.div_ceil(self.layout.tiles.rows) * sizes.kv_heads * tasks_per_block,
            work: 2.0 * scores * (spec.head_dim + spec.value_dim) as f64,
        }
    }

    fn block(&self, index: usize, keys: Range<usize>) -> Block {
        let (kv_heads, height) = (self.call.inputs.sizes.kv_heads, self.layout.tiles.rows);
        let (head, first) = (index % kv_heads, index / kv_heads * height);
        Block { kv_heads: head..head + 1, rows: first..self.rows.min(first + height), keys }
    }

    fn attend(&self, piece: &Piece, tasks: &Tasks, scratch: &mut [f32]) {
        // To the kernels `k` and `v` are whole. They read only a block's tokens, and those are in the piece.
        let mut inputs = self.call.inputs;
        for (operand, memory) in [&mut inputs.k, &mut inputs.v].into_iter().zip(piece.memory) {
            let [.., heads, size] = operand.shape.map(|size| size as isize);
            let skipped =
                (self.place.keys.start + piece.tokens.start).wrapping_mul(token_bytes(operand));
            (operand.first, operand.strides) =
                (memory.wrapping_sub(skipped), [0, heads * size, size, 1]);
        }
        let mut sequence = Batch { inputs: &inputs, ..Batch::of(self.call) }.sequence(&self.place);
        let (kernels, tiling) = (self.engine.kernels, self.layout.tiles.tiling(&inputs.spec));
        sequence.int8 =
            (inputs.spec.compute == Compute::Int8).then(|| detect::integer_dots(kernels));
        let each = piece.tokens.len().div_ceil(self.shares).next_multiple_of(INT8_STEP);
        let start_of = |share: usize| piece.tokens.end.min(piece.tokens.start + share * each);
        for (block, share) in tasks.claim().map(|task| (task / self.shares, task % self.shares)) {
            let block = self.block(block, start_of(share)..start_of(share + 1));
            if !block.keys.is_empty() {
                kernels.extend_share(&sequence, &tiling, &block, (&self.shares(), share), scratch);
            }
        }
    }

    fn join(&self, joins: &Tasks, scratch: &mut [f32]) {
        let sequence = Batch::of(self.call).sequence(&self.place);
        let (kernels, tiling) =
            (self.engine.kernels, self.layout.tiles.tiling(&self.call.inputs.spec));
        // SAFETY: each row belongs to one task.
        let outputs = unsafe { forward::outputs(self.call, &self.place) };
        for block in joins.claim().map(|index| self.block(index, 0..0)) {
            kernels.join_forward_shares(
                &sequence,
                &tiling,
                &block,
                &self.shares(),
                &outputs,
                scratch,
            );
        }
    }
}
