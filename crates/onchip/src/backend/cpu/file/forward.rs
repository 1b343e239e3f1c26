//! The forward pass. A sequence's rows keep their softmax in shares, as when keys are split between threads.
//! Every piece extends those, and they are joined at the end.

use std::ops::Range;

use onchip_core::{Block, TensorMut};

use super::{Piece, Source, empty_shares, fastest, shares, words};
use crate::backend::cpu::batch::Batch;
use crate::backend::cpu::budget::{Fitting, Layout};
use crate::backend::cpu::forward::{self, share_columns};
use crate::backend::cpu::schedule::Survey;
use crate::backend::cpu::scratch::{Needs, Pieces};
use crate::backend::cpu::tasks::{Load, Tasks};
use crate::backend::cpu::tensors::Shared;
use crate::backend::cpu::tiles::INT8_STEP;
use crate::backend::cpu::{Engine, detect, report};
use crate::error::Result;
use crate::spec::call::{Action, Forward, Inputs};
use crate::spec::{Compute, Progress, Report};

/// The shares, then two pieces of keys and of values.
fn needs(inputs: &Inputs, most_rows: usize, layout: Layout) -> Needs<5> {
    let rows = most_rows.saturating_mul(inputs.sizes.kv_heads * shares(inputs, most_rows, layout));
    let [k, v] = words(inputs, layout.piece.unwrap_or(0));
    let shared = [rows.saturating_mul(share_columns(&inputs.spec)), k, v, k, v];
    Needs::new(layout.threads, layout.tiles.scratch_floats(&inputs.spec), shared)
}

pub(in crate::backend::cpu) fn fitting(
    engine: Engine,
    call: &Forward,
) -> Fitting<'_, impl Fn(Layout) -> usize> {
    let (inputs, survey) = (&call.inputs, Survey::of(Batch::of(call)));
    let bytes = move |layout| needs(inputs, survey.most_rows, layout).bytes();
    let fastest = fastest(engine, inputs, survey);
    Fitting { fastest, spec: &inputs.spec, budget: inputs.control.budget, bytes }
}

pub(in crate::backend::cpu) fn run(
    engine: Engine,
    call: &Forward,
    action: Action,
) -> Result<Report> {
    let (inputs, batch) = (&call.inputs, Batch::of(call));
    let (layout, most_rows) = (fitting(engine, call).layout()?, Survey::of(batch).most_rows);
    let needs = needs(inputs, most_rows, layout);
    needs.check(call.scratch)?;
    if action == Action::Run {
        let (progress, count) =
            (inputs.control.progress(), if call.out.count() > 0 { inputs.sizes.batch } else { 0 });
        let seen = |index| Source { inputs, place: &batch.place(index) }.seen().len();
        progress.inspect(|x| x.begin((0..count).map(seen).fold(0, usize::saturating_add)));
        let (shares, mut result) = (shares(inputs, most_rows, layout), Ok(()));
        needs.provide(engine.manner, call.scratch, |scratch| {
            result = (0..count).try_for_each(|index| {
                let (place, [sums, ..]) = (batch.place(index), scratch.shared());
                let rows = place.queries.len() * (inputs.sizes.heads / inputs.sizes.kv_heads);
                let shape = [rows, inputs.sizes.kv_heads * shares, share_columns(&inputs.spec)];
                // SAFETY: there is room for the longest sequence's, and each row of a share belongs to one task.
                let sums = unsafe { empty_shares(sums, shape) };
                let source = Source { inputs, place: &place };
                let pass = Pass { engine, call, layout, source, rows, shares, sums };
                // SAFETY: the call's memory is on the host, and no thread outlives this function.
                sequence(&unsafe { Shared::new(pass) }, scratch)
            });
        })?;
        result?;
        progress.map(Progress::check).transpose()?;
        progress.inspect(|progress| progress.finish());
    }
    Ok(report::report(engine, &inputs.spec, layout.tiles, needs.footprint()))
}

fn sequence(pass: &Shared<Pass<'_>>, scratch: &mut Pieces<5>) -> Result<()> {
    let ([_, memory @ ..], size) = (scratch.shared(), pass.layout.piece.unwrap_or(INT8_STEP));
    pass.source.stream((pass.source.seen(), size), memory, |piece| {
        let load = pass.load(pass.shares, piece.tokens.len());
        let tasks = Tasks::new(load);
        scratch.spread(load.threads(pass.layout.threads), &|floats| {
            pass.attend(piece, &tasks, floats)
        });
        pass.call
            .inputs
            .control
            .progress()
            .inspect(|progress| progress.advance(piece.tokens.len()));
        Ok(())
    })?;
    let load = pass.load(1, INT8_STEP);
    let joins = Tasks::new(load);
    scratch.spread(load.threads(pass.layout.threads), &|floats| pass.join(&joins, floats));
    Ok(())
}

/// One sequence.
struct Pass<'a> {
    engine: Engine,
    call: &'a Forward,
    layout: Layout,
    source: Source<'a>,
    /// Of each KV head.
    rows: usize,
    shares: usize,
    sums: TensorMut<'a>,
}

impl Pass<'_> {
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
        Block::new(head..head + 1, first..self.rows.min(first + height), keys)
    }

    fn attend(&self, piece: &Piece, tasks: &Tasks, scratch: &mut [f32]) {
        let (kernels, spec) = (self.engine.kernels, &self.call.inputs.spec);
        let mut sequence = Batch::of(self.call).sequence(self.source.place);
        // SAFETY: every block's keys are in the piece.
        unsafe { self.source.lend(piece, &mut sequence) };
        sequence.int8 = (spec.compute == Compute::Int8).then(|| detect::integer_dots(kernels));
        let tiling = self.layout.tiles.tiling(spec);
        for (block, share) in tasks.claim().map(|task| (task / self.shares, task % self.shares)) {
            let block = self.block(block, piece.share(share, self.shares, INT8_STEP));
            if !block.keys.is_empty() {
                kernels.extend_share(&sequence, &tiling, &block, (&self.sums, share), scratch);
            }
        }
    }

    fn join(&self, joins: &Tasks, scratch: &mut [f32]) {
        let sequence = Batch::of(self.call).sequence(self.source.place);
        let (kernels, tiling) =
            (self.engine.kernels, self.layout.tiles.tiling(&self.call.inputs.spec));
        // SAFETY: each row belongs to one task.
        let outputs = unsafe { forward::outputs(self.call, self.source.place) };
        for block in joins.claim().map(|index| self.block(index, 0..0)) {
            kernels.join_forward_shares(&sequence, &tiling, &block, &self.sums, &outputs, scratch);
        }
    }
}
