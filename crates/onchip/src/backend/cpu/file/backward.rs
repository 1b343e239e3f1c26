//! The backward pass. Every query meets one piece at a time, which completes that piece's gradients. They
//! then go to their file, and only the queries' gradients are kept, as sums in f32.

use std::slice;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, PoisonError};

use super::gradients::{PARTS, Pass, keeps_sums, own_floats};
use super::{Piece, Source, empty_shares, fastest, shares, words};
use crate::backend::cpu::batch::Batch;
use crate::backend::cpu::budget::{Fitting, Layout};
use crate::backend::cpu::forward::share_columns;
use crate::backend::cpu::schedule::Survey;
use crate::backend::cpu::scratch::{Needs, Pieces};
use crate::backend::cpu::tasks::{Load, Tasks};
use crate::backend::cpu::tensors::Shared;
use crate::backend::cpu::terms::Terms;
use crate::backend::cpu::{Engine, report};
use crate::error::Result;
use crate::spec::call::{Action, Backward, Inputs};
use crate::spec::{Progress, Report};

fn needs(call: &Backward, most_rows: usize, layout: Layout) -> Needs<PARTS> {
    let (inputs, tiles) = (&call.inputs, layout.tiles);
    let (Inputs { spec, sizes, .. }, piece) = (inputs, piece_size(inputs, layout));
    let rows = most_rows.saturating_mul(sizes.kv_heads * shares(inputs, most_rows, layout));
    let sums = rows.saturating_mul(spec.head_dim.max(share_columns(spec)));
    let [k, v] = words(inputs, piece);
    let [d_k, d_v] = [k, v].map(|words| if call.gradient_file.is_some() { words } else { 0 });
    let [k_sums, v_sums] =
        [k, v].map(|words| if keeps_sums(spec, most_rows, layout) { 2 * words } else { 0 });
    let turns = sizes.kv_heads * (piece / tiles.keys);
    let shared = [sums, call.lse.count(), turns, k, v, k, v, d_k, d_v, k_sums, v_sums];
    let kernels = tiles.scratch_floats(spec).max(tiles.scratch_floats(&spec.backward(false)));
    Needs::new(layout.threads, own_floats(call, layout) + kernels, shared)
}

fn piece_size(inputs: &Inputs, layout: Layout) -> usize {
    layout.piece_tokens(&inputs.spec).unwrap_or(layout.tiles.keys)
}

pub(in crate::backend::cpu) fn fitting(
    engine: Engine,
    call: &Backward,
) -> Fitting<'_, impl Fn(Layout) -> usize> {
    let (inputs, survey) =
        (&call.inputs, Survey::of(Batch { inputs: &call.inputs, serving: None }));
    let bytes = move |layout| needs(call, survey.most_rows, layout).bytes();
    let fastest = fastest(engine, inputs, survey);
    Fitting { fastest, spec: &inputs.spec, budget: inputs.control.budget, bytes }
}

pub(in crate::backend::cpu) fn run(
    engine: Engine,
    call: &Backward,
    action: Action,
) -> Result<Report> {
    let (inputs, batch) = (&call.inputs, Batch { inputs: &call.inputs, serving: None });
    let (layout, most_rows) = (fitting(engine, call).layout()?, Survey::of(batch).most_rows);
    let needs = needs(call, most_rows, layout);
    needs.check(call.scratch)?;
    if action == Action::Run {
        let (progress, keys) = (inputs.control.progress(), inputs.k.shape[0] * inputs.k.shape[1]);
        let bias_load = Terms::bias_load(call, layout.tiles, call.out.count() as f64 * keys as f64);
        progress.inspect(|progress| progress.begin(keys + bias_load.tasks));
        let (shares, mut result) = (shares(inputs, most_rows, layout), Ok(()));
        needs.provide(engine.manner, call.scratch, |scratch| {
            let memory = scratch.shared();
            // SAFETY: the call's memory is on the host, and no thread outlives this function.
            let terms = unsafe { Shared::new(Terms::new(engine, call, layout.tiles, memory[1])) };
            result = (0..inputs.sizes.batch).try_for_each(|index| {
                let place = batch.place(index);
                let rows = place.queries.len() * (inputs.sizes.heads / inputs.sizes.kv_heads);
                let source = Source { inputs, place: &place };
                let pass = Pass { terms: &terms, layout, source, rows, shares, memory };
                // SAFETY: as above.
                sequence(&unsafe { Shared::new(pass) }, scratch)
            });
            if result.is_ok() {
                result = bias_and_sinks(&terms, layout, bias_load, scratch);
            }
        })?;
        result?;
        progress.map(Progress::check).transpose()?;
        progress.inspect(|progress| progress.finish());
    }
    Ok(report::report(engine, &inputs.spec, layout.tiles, needs.footprint()))
}

fn sequence(pass: &Shared<Pass<'_>>, scratch: &mut Pieces<PARTS>) -> Result<()> {
    let ([sums, _, turns, k, v, next_k, next_v, d_k, d_v, ..], call) =
        (pass.memory, pass.terms.call);
    let (source, size, threads) =
        (pass.source, piece_size(&call.inputs, pass.layout), pass.layout.threads);
    let (memory, kv_heads) = ([k, v, next_k, next_v], call.inputs.sizes.kv_heads);
    if let Some(residuals) = &pass.terms.residuals {
        let shape = [pass.rows, kv_heads * pass.shares, share_columns(&call.inputs.spec)];
        // SAFETY: there is room for the longest sequence's, and each row of a share belongs to one task.
        let softmax = unsafe { Shared::new(empty_shares(sums, shape)) };
        source.stream((source.seen(), size), memory, |piece| {
            let load = pass.load(pass.shares, piece.tokens.len());
            let tasks = Tasks::new(load);
            scratch.spread(load.threads(threads), &|floats| {
                pass.weigh(piece, &softmax, &tasks, floats)
            });
            Ok(())
        })?;
        pass.set_residuals(residuals);
    }

    // SAFETY: there is room for the longest sequence's, and no task is running.
    unsafe { sums.write_bytes(0, pass.shape_of_sums().iter().product()) };
    source.stream((0..source.place.keys.len(), size), memory, |piece| {
        let count = kv_heads * (size / pass.layout.tiles.keys);
        // SAFETY: this part has room for that many counters, and nothing else uses it.
        let counters = unsafe {
            turns.write_bytes(0, count);
            slice::from_raw_parts(turns.cast::<AtomicU32>(), count)
        };
        let (load, failed) = (pass.load(pass.shares, piece.tokens.len()), AtomicBool::new(false));
        let tasks = Tasks::one_by_one(load);
        scratch.spread(load.threads(threads), &|floats| {
            pass.meet(piece, (counters, &failed), &tasks, floats)
        });
        call.inputs.control.progress().inspect(|progress| progress.advance(piece.tokens.len()));
        let Some(file) = call.gradient_file else { return Ok(()) };
        let gradients = Piece { tokens: piece.tokens.clone(), memory: [d_k.cast(), d_v.cast()] };
        // SAFETY: the call borrows the file.
        source.transfer(&gradients, unsafe { &*file }, |file, side, at, x| file.write(side, at, x))
    })?;
    let load = pass.load(1, 16);
    let joins = Tasks::new(load);
    scratch.spread(load.threads(threads), &|floats| pass.join(&joins, floats));
    Ok(())
}

/// A patch of the bias may be summed over every sequence, so each reads the tile that it needs by itself.
fn bias_and_sinks(
    terms: &Shared<Terms<'_>>,
    layout: Layout,
    load: Load,
    scratch: &mut Pieces<PARTS>,
) -> Result<()> {
    let (tasks, outcome) = (Tasks::new(load), Mutex::new(Ok(())));
    scratch.spread(load.threads(layout.threads), &|floats| {
        let (inputs, (own, floats)) =
            (&terms.call.inputs, floats.split_at_mut(own_floats(terms.call, layout)));
        let (own, [keys, _]) = (own.as_mut_ptr(), words(inputs, layout.tiles.keys));
        terms.bias(&tasks, floats, &|place, tile, sequence| {
            let tokens = tile.start.min(place.keys.len())..tile.end.min(place.keys.len());
            let piece = Piece { tokens, memory: [own.cast(), own.wrapping_add(keys).cast()] };
            let source = Source { inputs, place };
            if let Err(error) = source.read(&piece) {
                *outcome.lock().unwrap_or_else(PoisonError::into_inner) = Err(error);
            }
            // SAFETY: the kernel reads only the patch's keys, and is done with them before it asks for more.
            unsafe { source.lend(&piece, sequence) };
        });
    });
    let load = terms.sink_load();
    let heads = Tasks::new(load);
    scratch.spread(load.threads(layout.threads), &|floats| terms.sinks(&heads, floats));
    outcome.into_inner().unwrap_or_else(PoisonError::into_inner)
}
