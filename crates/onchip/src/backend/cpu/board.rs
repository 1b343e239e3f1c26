//! This machine as a [`Board`], and the plan for a long call on any board.

use super::budget::{Fitting, Layout};
use super::detect::{self, Machine};
use super::schedule::Heads;
use super::scratch::Needs;
use super::system::System;
use super::tiles::Tiles;
use super::{MOST_THREADS, report};
use crate::error::{Result, ensure};
use crate::spec::{AttentionSpec, Board, Compute, Instructions, MemoryPlan};
use crate::tensor::Location;

/// This machine as it is now. Free memory and the power source are read afresh each time.
pub fn detect() -> Board {
    let (machine, system) = (Machine::get(), System::real());
    let kernels = machine.kernels[0];
    Board {
        name: machine.name.clone(),
        instructions: Instructions::of(
            kernels.family().name(),
            detect::integer_dots(kernels).name(),
        ),
        threads: machine.cores,
        cores: system.cores(),
        caches: machine.caches,
        memory_bytes: machine.memory_bytes,
        free_bytes: system.free_memory(),
        power: system.power_source(),
    }
}

/// The kernel that a board would get, and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The kernel's name, as a [`Report`](crate::Report) gives it.
    pub kernel: String,
    /// Its tiles and threads. The bytes leave out what grows with a call's lengths.
    pub memory: MemoryPlan,
    /// The budget that it was fitted to.
    pub budget: Option<usize>,
    /// The faster choices, each with the reason that it lost.
    pub rejected: Vec<(String, String)>,
}

/// Plans a long call of `spec` for a board that need not be here, within a budget for its working memory.
/// That is by default the board's free memory, or else half of its memory, where either is known.
pub fn explain(spec: &AttentionSpec, board: &Board, budget: Option<usize>) -> Result<Explanation> {
    spec.check_on(Location::Host)?;
    let Board { threads, instructions, .. } = *board;
    ensure!(threads > 0, InvalidInput, "the board has 0 threads; give at least 1");
    let budget = budget.or(board.free_bytes).or(board.memory_bytes.map(|bytes| bytes / 2));
    let tiles = Tiles::for_chip(board.caches, instructions.register_width(), spec);
    let fastest =
        Layout::new(tiles, Heads { split_keys: false, ..Heads::SINGLY }, threads.min(MOST_THREADS));
    let bytes =
        |layout: Layout| Needs::new(layout.threads, layout.tiles.scratch_floats(spec), []).bytes();
    let fitting = Fitting { fastest, spec, budget, bytes };
    let (memory, tiles) = (fitting.plan()?, fitting.layout()?.tiles);
    let chosen = memory.bytes;
    let too_large = fastest.shrinking(spec).take_while(|&layout| bytes(layout) > chosen);
    let rejected = too_large.map(|layout| {
        let Layout { tiles: Tiles { rows, keys, .. }, threads, .. } = layout;
        (format!("{rows}x{keys} on {threads}"), format!("needs {} bytes", bytes(layout)))
    });
    let int8 = (spec.compute == Compute::Int8).then(|| instructions.integer_dots());
    let kernel = report::name(instructions.family(), int8, spec, tiles);
    Ok(Explanation { kernel, memory, budget, rejected: rejected.collect() })
}
