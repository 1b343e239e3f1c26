//! The forward pass over all threads.
#![allow(unsafe_code)]

use onchip_core::{Outputs, TensorMut};

use super::batch::Batch;
use super::budget::{Fitting, Layout};
use super::schedule::{Cut, Heads, Schedule, Survey};
use super::scratch::Needs;
use super::tasks::Tasks;
use super::tensors::{Place, Shared};
use super::tiles::{Tiles, widths};
use super::{Engine, detect, report};
use crate::error::Result;
use crate::spec::call::{Action, Forward, Step};
use crate::spec::{AttentionSpec, Compute, Progress, Report};

/// Blocks shrink until each thread has this many, so that none is left working alone at the end.
const BLOCKS_PER_THREAD: usize = 4;

/// Copying a block's keys takes about as long as multiplying them by this many rows.
const BLOCK_OVERHEAD_ROWS: usize = 24;

const PAGE: usize = 4096;

/// Given a step, it also returns where the next one starts, unless the call is done.
pub(super) fn run(
    engine: Engine,
    call: &Forward,
    action: Action,
    step: Option<Step>,
) -> Result<(Report, Option<usize>)> {
    let (spec, batch) = (&call.inputs.spec, Batch::of(call));
    let (tiles, schedule, threads) = match call.inputs.control.budget {
        None => {
            let (tiles, schedule) = plan(engine, batch);
            (tiles, schedule, engine.threads)
        }
        Some(_) => {
            let Layout { tiles, heads, threads, .. } = fitting(engine, batch).layout()?;
            (tiles, Schedule::new(batch, tiles, heads), threads)
        }
    };
    let threads = schedule.load().threads(threads);
    let needs = needs(spec, &schedule, tiles, threads);
    needs.check(call.scratch)?;
    let (progress, first, mut rest) =
        (call.inputs.control.progress(), step.map_or(0, |x| x.from), None);
    if action == Action::Run {
        progress.filter(|_| first == 0).inspect(|progress| progress.begin(schedule.totals.tasks));
        needs.provide(engine.manner, call.scratch, |pieces| {
            let [shares] = pieces.shared();
            // SAFETY: the call's memory is on the host, and no thread outlives this function.
            let pass = unsafe {
                Shared::new(Pass { engine, call, batch, tiles, schedule: &schedule, shares })
            };
            let (tasks, until) =
                (Tasks::new(schedule.load()).starting_at(first), step.map(|x| x.until));
            pieces.spread(threads, &|scratch| {
                pass.attend(tasks.claim_until(progress, until), scratch)
            });
            rest = tasks.unclaimed();
            if schedule.totals.joins > 0 && rest.is_none() {
                let joins = Tasks::new(schedule.join_load());
                pieces.spread(schedule.join_load().threads(threads), &|scratch| {
                    pass.join(&joins, scratch)
                });
            }
        })?;
        progress.map(Progress::check).transpose()?;
        progress.filter(|_| rest.is_none()).inspect(|progress| progress.finish());
    }
    Ok((report::report(engine, spec, tiles, needs.footprint()), rest))
}

fn needs(spec: &AttentionSpec, schedule: &Schedule<'_>, tiles: Tiles, threads: usize) -> Needs<1> {
    let share_floats = schedule.totals.share_rows.saturating_mul(share_columns(spec));
    Needs::new(schedule.load().threads(threads), tiles.scratch_floats(spec), [share_floats])
}

pub(super) fn fitting(engine: Engine, batch: Batch<'_>) -> Fitting<'_, impl Fn(Layout) -> usize> {
    let (spec, (tiles, schedule)) = (&batch.inputs.spec, plan(engine, batch));
    let fastest = Layout::new(tiles, schedule.heads, schedule.load().threads(engine.threads));
    let bytes = move |Layout { tiles, heads, threads, .. }| {
        needs(spec, &Schedule::new(batch, tiles, heads), tiles, threads).bytes()
    };
    Fitting { fastest, spec, budget: batch.inputs.control.budget, bytes }
}

/// The rows of the outputs that belong to one sequence.
///
/// # Safety
/// No two threads may touch one of them at a time.
pub(super) unsafe fn outputs<'a>(call: &'a Forward, place: &Place) -> Outputs<'a> {
    // SAFETY: these are outputs, and the caller vouches for the rest.
    unsafe {
        let lse = call.lse.as_ref().map(|lse| place.rows(lse).output());
        Outputs::new(place.queries(&call.out).output(), lse)
    }
}

/// A row's values, its maximum and its total.
pub(super) fn share_columns(spec: &AttentionSpec) -> usize {
    widths(spec)[1] + 2
}

/// Nothing that is decided here by the number of threads changes a result.
fn plan(engine: Engine, batch: Batch<'_>) -> (Tiles, Schedule<'_>) {
    let inputs = batch.inputs;
    let blocks = |threads: usize| if threads > 1 { BLOCKS_PER_THREAD * threads } else { 1 };
    let (survey, largest) = (Survey::of(batch), Tiles::largest(engine, &inputs.spec));
    let fitted = |height: usize| largest.fitted((survey.most_rows, survey.most_keys), height);
    let tiles = fitted(survey.all_rows / blocks(engine.threads));
    // Slightly lower blocks are better than a last round in which some threads have none.
    let time = |tiles: &Tiles| {
        let count =
            survey.all_rows / survey.most_rows.max(1) * survey.most_rows.div_ceil(tiles.rows);
        count.div_ceil(engine.threads) * (tiles.rows + BLOCK_OVERHEAD_ROWS)
    };
    let lower =
        (1..=tiles.rows / tiles.strip / 2).map(|less| fitted(tiles.rows - less * tiles.strip));
    let tiles = std::iter::once(tiles).chain(lower).min_by_key(time).unwrap_or(tiles);
    let schedule = Schedule::new(batch, tiles, Heads::SINGLY);

    // With a single strip to a head, reading is the work, and it is fastest a page of heads at a time.
    let (load, kv_heads) = (schedule.load(), inputs.sizes.kv_heads);
    let in_page = PAGE.div_ceil(inputs.k.shape[3] * inputs.k.dtype.size());
    let spare = load.tasks / blocks(load.threads(engine.threads));
    let most = spare.min(in_page).min(largest.rows / tiles.strip);
    if survey.most_rows > tiles.strip
        || inputs.spec.compute == Compute::Int8
        || most.min(kv_heads) < 2
    {
        return (tiles, schedule);
    }
    let together = kv_heads.div_ceil(kv_heads.div_ceil(most));
    let tiles = Tiles { rows: together * tiles.strip, ..tiles };
    (tiles, Schedule::new(batch, tiles, Heads { together, ..Heads::SINGLY }))
}

struct Pass<'a> {
    engine: Engine,
    call: &'a Forward,
    batch: Batch<'a>,
    tiles: Tiles,
    schedule: &'a Schedule<'a>,
    shares: *mut f32,
}

impl Pass<'_> {
    fn attend(&self, tasks: impl Iterator<Item = usize>, scratch: &mut [f32]) {
        let (kernels, inputs) = (self.engine.kernels, &self.call.inputs);
        let (tiling, mut cursor) = (self.tiles.tiling(&inputs.spec), self.schedule.cursor());
        let int8 = (inputs.spec.compute == Compute::Int8).then(|| detect::integer_dots(kernels));
        for task in tasks {
            let (cut, block, share) = cursor.task(task);
            let mut sequence = self.batch.sequence(&cut.place);
            sequence.int8 = int8;
            if cut.shares == 1 {
                kernels.forward(&sequence, &tiling, &block, &self.outputs(cut), scratch);
            } else {
                let shares = self.shares(cut);
                kernels.forward_share(&sequence, &tiling, &block, (&shares, share), scratch);
            }
        }
    }

    fn join(&self, joins: &Tasks, scratch: &mut [f32]) {
        let (kernels, inputs) = (self.engine.kernels, &self.call.inputs);
        let (tiling, mut cursor) = (self.tiles.tiling(&inputs.spec), self.schedule.cursor());
        for join in joins.claim() {
            let (cut, block) = cursor.join(join);
            let (sequence, shares) = (self.batch.sequence(&cut.place), self.shares(cut));
            kernels.join_forward_shares(
                &sequence,
                &tiling,
                &block,
                &shares,
                &self.outputs(cut),
                scratch,
            );
        }
    }

    fn outputs(&self, cut: &Cut) -> Outputs<'_> {
        // SAFETY: each row belongs to one task.
        unsafe { outputs(self.call, &cut.place) }
    }

    fn shares(&self, cut: &Cut) -> TensorMut<'_> {
        // SAFETY: the scratch has every row of every share. One task writes each, and a later one reads it.
        unsafe { cut.shares(self.shares, share_columns(&self.call.inputs.spec)) }
    }
}
