//! The backward pass over all threads. It gives the same bits for any number of them.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU32};

use onchip_core::{Gradients, InOrder, TensorMut, Turns};

use super::batch::Batch;
use super::budget::{Fitting, Layout};
use super::schedule::{Cut, Heads, Schedule, Survey};
use super::scratch::Needs;
use super::tasks::{Load, Tasks};
use super::tensors::{Shared, head_major};
use super::terms::Terms;
use super::tiles::Tiles;
use super::turns::Counted;
use super::{Engine, report};
use crate::error::Result;
use crate::spec::call::{Action, Backward, Operand};
use crate::spec::{Progress, Report};
use crate::tensor::DType;

/// Blocks shrink until there are this many. Their size decides how sums round, so it must not follow
/// the number of threads.
const LEAST_BLOCKS: usize = 16;

/// What a call needs under one layout.
struct Plan<'a> {
    schedule: Schedule<'a>,
    bias_load: Load,
    threads: usize,
    /// The counters of turns. Only where a head has several blocks is there anything to take turns at.
    turns: usize,
    keeps_sums: bool,
    needs: Needs<5>,
}

impl<'a> Plan<'a> {
    fn new(call: &'a Backward, survey: Survey, layout: Layout) -> Self {
        let (inputs, spec, sizes) = (&call.inputs, &call.inputs.spec, call.inputs.sizes);
        let Layout { tiles, heads, threads, .. } = layout;
        let schedule = Schedule::new(Batch { inputs, serving: None }, tiles, heads);
        let bias_load = Terms::bias_load(call, tiles, schedule.totals.work);
        let threads = schedule.load().threads(threads).max(bias_load.threads(threads));

        let takes_turns = survey.most_rows > tiles.rows;
        let all_keys = if inputs.offsets.is_some() { sizes.keys } else { sizes.batch * sizes.keys };
        let turns =
            if takes_turns { (all_keys / tiles.keys + sizes.batch) * sizes.kv_heads } else { 0 };
        let keeps_sums = takes_turns && spec.dtype != DType::F32;
        let sums = |gradient: &Operand| if keeps_sums { gradient.count() } else { 0 };
        let share_floats = schedule.totals.share_rows.saturating_mul(spec.head_dim);
        let shared = [turns, sums(&call.d_k), sums(&call.d_v), share_floats, call.lse.count()];
        let needs = Needs::new(threads, tiles.scratch_floats(spec), shared);
        Self { schedule, bias_load, threads, turns, keeps_sums, needs }
    }
}

pub(super) fn fitting(engine: Engine, call: &Backward) -> Fitting<'_, impl Fn(Layout) -> usize> {
    let (inputs, spec) = (&call.inputs, &call.inputs.spec);
    let (survey, largest) =
        (Survey::of(Batch { inputs, serving: None }), Tiles::largest(engine, spec));
    let tiles = match spec.batch_invariant {
        true => {
            largest.fitted((survey.most_rows.min(largest.rows), survey.most_keys), largest.rows)
        }
        false => {
            largest.fitted((survey.most_rows, survey.most_keys), survey.all_rows / LEAST_BLOCKS)
        }
    };
    // Threads on different heads never wait for each other.
    let heads = Heads { interleave: engine.threads, ..Heads::SINGLY };
    let bytes = move |layout| Plan::new(call, survey, layout).needs.bytes();
    Fitting {
        fastest: Layout::new(tiles, heads, engine.threads),
        spec,
        budget: inputs.control.budget,
        bytes,
    }
}

pub(super) fn run(engine: Engine, call: &Backward, action: Action) -> Result<Report> {
    let (inputs, spec) = (&call.inputs, &call.inputs.spec);
    let (batch, layout) = (Batch { inputs, serving: None }, fitting(engine, call).layout()?);
    let Plan { schedule, bias_load, threads, turns, keeps_sums, needs } =
        Plan::new(call, Survey::of(batch), layout);
    let (tiles, takes_turns) = (layout.tiles, turns > 0);
    needs.check(call.scratch)?;

    let progress = inputs.control.progress();
    if action == Action::Run {
        let steps = schedule.totals.tasks + bias_load.tasks;
        progress.inspect(|progress| progress.begin(steps));
        needs.provide(engine.manner, call.scratch, |pieces| {
            let [counters, k_sums, v_sums, shares, residuals] = pieces.shared();
            // SAFETY: this piece has room for that many counters, and nothing else uses it.
            let counters = unsafe {
                counters.write_bytes(0, turns);
                std::slice::from_raw_parts(counters.cast::<AtomicU32>(), turns)
            };
            let (sums, schedule) = (keeps_sums.then_some([k_sums, v_sums]), &schedule);
            let failed = AtomicBool::new(false);
            let terms = Terms::new(engine, call, tiles, residuals);
            let pass = Pass {
                engine,
                call,
                batch,
                tiles,
                schedule,
                counters,
                failed,
                sums,
                shares,
                terms,
            };
            // SAFETY: the call's memory is on the host, and no thread outlives this function.
            let pass = unsafe { Shared::new(pass) };

            let load = schedule.load();
            if pass.terms.residuals.is_some() {
                let tasks = Tasks::new(load);
                pieces.spread(load.threads(threads), &|scratch| pass.residuals(&tasks, scratch));
            }
            let tasks = if takes_turns { Tasks::one_by_one(load) } else { Tasks::new(load) };
            pieces.spread(load.threads(threads), &|scratch| pass.blocks(&tasks, scratch));
            if progress.is_some_and(Progress::is_cancelled) {
                return;
            }
            let mut phase = |load: Load, work: fn(&Pass<'_>, &Tasks, &mut [f32])| {
                if load.tasks > 0 {
                    let tasks = Tasks::new(load);
                    pieces.spread(load.threads(threads), &|scratch| work(&pass, &tasks, scratch));
                }
            };
            phase(schedule.join_load(), |pass, tasks, scratch| pass.join(tasks, scratch));
            phase(bias_load, |pass, tasks, scratch| pass.terms.bias(tasks, scratch, &|_, _, _| {}));
            phase(pass.terms.sink_load(), |pass, tasks, scratch| pass.terms.sinks(tasks, scratch));
        })?;
        progress.map(Progress::check).transpose()?;
        progress.inspect(|progress| progress.finish());
    }
    Ok(report::report(engine, spec, tiles, needs.footprint()))
}

struct Pass<'a> {
    engine: Engine,
    call: &'a Backward,
    batch: Batch<'a>,
    tiles: Tiles,
    schedule: &'a Schedule<'a>,
    /// For each KV head and tile of keys, the blocks that have had their turn.
    counters: &'a [AtomicU32],
    /// A thread has panicked, so its turns will never be passed on.
    failed: AtomicBool,
    sums: Option<[*mut f32; 2]>,
    shares: *mut f32,
    terms: Terms<'a>,
}

impl Pass<'_> {
    fn residuals(&self, tasks: &Tasks, scratch: &mut [f32]) {
        let (Some(residuals), inputs) = (&self.terms.residuals, &self.call.inputs) else { return };
        let (tiling, mut cursor) = (self.tiles.tiling(&inputs.spec), self.schedule.cursor());
        for task in tasks.claim() {
            let (Cut { place, .. }, block, 0) = cursor.task(task) else { continue };
            let (sequence, lse) = (self.batch.sequence(place), place.rows(&self.call.lse).input());
            // SAFETY: it is scratch, and each row of it belongs to the first share of one block.
            let residuals = unsafe { place.rows(residuals).output() };
            self.engine.kernels.residuals((&sequence, &lse), &tiling, &block, &residuals, scratch);
        }
    }

    fn blocks(&self, tasks: &Tasks, scratch: &mut [f32]) {
        let (call, sizes) = (self.call, self.call.inputs.sizes);
        let (tiling, mut cursor) = (self.tiles.tiling(&call.inputs.spec), self.schedule.cursor());
        for task in tasks.claim_until(call.inputs.control.progress(), None) {
            let (cut, block, share) = cursor.task(task);
            let place = &cut.place;
            let first_key = match call.inputs.offsets {
                Some(_) => place.keys.start,
                None => place.index * sizes.keys,
            };
            // SAFETY: each row of `d_q` belongs to one task, and the rows of the others are touched in turns.
            // The running sums have the size of `d_k` and `d_v`, and this is the sequence's part of them.
            let gradients = unsafe {
                let sums = |first: *mut f32, columns: usize| {
                    let first = first.add(first_key * sizes.kv_heads * columns);
                    head_major(first, [place.keys.len(), sizes.kv_heads, columns])
                };
                Gradients {
                    d_q: place.queries(&call.d_q).output(),
                    d_k: place.keys(&call.d_k).output(),
                    d_v: place.keys(&call.d_v).output(),
                    running_sums: self
                        .sums
                        .map(|[k, v]| [sums(k, call.d_k.shape[3]), sums(v, call.d_v.shape[3])]),
                    share: (cut.shares > 1).then(|| (self.shares(cut), share)),
                }
            };
            let counted;
            let turns: &dyn Turns = if self.counters.is_empty() {
                &InOrder
            } else {
                // One spare tile for each sequence covers those that end within a tile.
                let first_tile = first_key / self.tiles.keys + place.index;
                let first =
                    block.kv_heads.start * (self.counters.len() / sizes.kv_heads) + first_tile;
                counted = Counted { counters: &self.counters[first..], failed: &self.failed };
                &counted
            };
            let (sequence, upstream) = self.terms.inputs(place);
            self.engine.kernels.backward(
                (&sequence, &upstream),
                &tiling,
                &block,
                &gradients,
                turns,
                scratch,
            );
        }
    }

    fn join(&self, joins: &Tasks, scratch: &mut [f32]) {
        let (kernels, inputs) = (self.engine.kernels, &self.call.inputs);
        let (tiling, mut cursor) = (self.tiles.tiling(&inputs.spec), self.schedule.cursor());
        for join in joins.claim() {
            let (cut, block) = cursor.join(join);
            let (sequence, shares) = (self.batch.sequence(&cut.place), self.shares(cut));
            // SAFETY: it is an output, and each row of it belongs to one task.
            let d_q = unsafe { cut.place.queries(&self.call.d_q).output() };
            kernels.join_backward_shares(&sequence, &tiling, &block, &shares, &d_q, scratch);
        }
    }

    fn shares(&self, cut: &Cut) -> TensorMut<'_> {
        // SAFETY: the scratch has every row of every share. One task writes each, and a later one reads it.
        unsafe { cut.shares(self.shares, self.call.inputs.spec.head_dim) }
    }
}
