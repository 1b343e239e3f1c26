//! Chooses how a product is worked out and cut into tasks.
//!
//! The method and the depth decide the order of each sum, so neither depends on the number of threads.

use onchip_core::layer::{Blocking, CodeLayout, Method};

use crate::backend::cpu::{Engine, detect};
use crate::error::{Result, ensure};
use crate::spec::Tiles;

/// Assumed where the system does not tell.
const SMALL_L2: usize = 256 << 10;
/// Tasks are this many columns wide, or a multiple: the widest register tile.
const STRIP: usize = 64;
/// From this many rows on, turning codes into floats is a small part of a product.
const MANY_ROWS: usize = 64;
/// Multiply-adds that are worth handing to a thread: some 5 microseconds.
const WORK_PER_THREAD: usize = 300_000;
/// Reading an element of the right factor from memory takes at least as long as this many multiply-adds.
const WORK_PER_WEIGHT: usize = 4;
/// Work is cut finer than one task a thread only into tasks of at least this much.
const WORK_PER_SPARE_TASK: usize = 8_000_000;
/// Tasks a thread, so that one which is held up delays the call little.
const SPARE_TASKS: usize = 4;

/// What the right factor is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Right {
    /// Floats with no gaps along one of the axes.
    Dense,
    Strided,
    Codes,
    /// Codes of so many bits, to be multiplied by activations that are rounded to 8 bits.
    Integers {
        bits: usize,
    },
}

/// A product that is not empty, though its depth may be 0.
#[derive(Clone, Copy)]
pub(super) struct Problem {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub right: Right,
}

impl Problem {
    /// The blocking, and the threads that it keeps busy.
    pub fn plan(&self, engine: Engine, tiles: Tiles) -> Result<(Blocking, usize)> {
        self.check(tiles)?;
        let work =
            [self.batch, self.rows + WORK_PER_WEIGHT, self.columns, self.depth + WORK_PER_WEIGHT];
        let work = work.into_iter().fold(1, usize::saturating_mul);
        let threads = (work / WORK_PER_THREAD).clamp(1, engine.threads);
        let spare = (work / threads / WORK_PER_SPARE_TASK).clamp(1, SPARE_TASKS);
        let largest = self.largest(engine, tiles.depth);
        // Narrow tasks would read a factor that is stored by rows in short runs.
        let spare = if largest.method == Method::Streamed {
            spare.min(self.columns.div_ceil(threads * 2048))
        } else {
            spare
        };
        let wanted = if threads == 1 { 1 } else { (threads * spare).div_ceil(self.batch) };
        let [rows, columns] = self.share(&largest, wanted, threads);
        let blocking = Blocking {
            method: largest.method,
            rows: tiles.rows.map_or(rows, |rows| rows.min(self.rows)),
            columns: tiles.columns.map_or(columns, |columns| columns.min(self.columns)),
        };
        Ok((blocking, threads.min(self.tasks(&blocking))))
    }

    pub fn tasks(&self, blocking: &Blocking) -> usize {
        self.batch * self.rows.div_ceil(blocking.rows) * self.columns.div_ceil(blocking.columns)
    }

    fn check(&self, tiles: Tiles) -> Result<()> {
        ensure!(
            tiles.stages.is_none() && tiles.warps.is_none(),
            Unsupported,
            "a CPU has no stages or warps; leave them out of the tiles, or use a GPU"
        );
        ensure!(
            tiles.depth.is_none() || !matches!(self.right, Right::Integers { .. }),
            Unsupported,
            "with int8_activations a CPU chooses its own steps along K; leave depth out of the tiles"
        );
        let is_whole = |size: Option<usize>, unit| size.is_none_or(|size| size % unit == 0);
        let (panel, block) = (CodeLayout::PANEL, CodeLayout::BLOCK);
        ensure!(
            matches!(self.right, Right::Dense | Right::Strided)
                || is_whole(tiles.columns, panel) && is_whole(tiles.depth, block),
            Unsupported,
            "a CPU reads quantised weights {panel} columns by {block} deep; give tiles that are multiples of that"
        );
        Ok(())
    }

    /// The method, with the largest block that suits the caches.
    fn largest(&self, engine: Engine, depth: Option<usize>) -> Blocking {
        // Some systems report an L2 that a whole cluster of cores shares.
        let l2 = engine.machine.caches[1].unwrap_or(SMALL_L2).min(2 << 20);
        let few_rows = if self.right == Right::Dense { 6 } else { 2 };
        let dots = detect::integer_dots(engine.kernels);
        match self.right {
            Right::Integers { bits } if self.rows < MANY_ROWS || !dots.trails_floats(bits) => {
                Blocking {
                    method: Method::Integer(dots),
                    rows: (l2 / 2 / self.depth.max(1)).clamp(1, 32),
                    columns: self.columns,
                }
            }
            Right::Dense | Right::Codes if self.rows <= few_rows && depth.is_none() => {
                Blocking { method: Method::Streamed, rows: self.rows, columns: self.columns }
            }
            _ => {
                let depth = depth.unwrap_or_else(|| even(self.depth, 384, CodeLayout::BLOCK));
                let depth = depth.min(self.depth).max(1);
                Blocking {
                    method: Method::Packed {
                        depth,
                        rounded: matches!(self.right, Right::Integers { .. }),
                    },
                    rows: (l2 / 2048).clamp(96, 512),
                    columns: 1024,
                }
            }
        }
    }

    /// Cuts the largest block down until there are about `wanted`, in a multiple of `threads` if it can be.
    fn share(&self, largest: &Blocking, wanted: usize, threads: usize) -> [usize; 2] {
        let mut down = self.rows.div_ceil(largest.rows);
        let mut across = self.columns.div_ceil(largest.columns);
        let is_packed = matches!(largest.method, Method::Packed { .. });
        let is_uneven = |tasks: usize| {
            tasks < SPARE_TASKS * threads && !(tasks * self.batch).is_multiple_of(threads)
        };
        while down * across < wanted || is_uneven(down * across) {
            // Each packed task copies its rows and its columns, so a square one copies least.
            let (rows, columns) = (self.rows / down, self.columns / across);
            let can_narrow = columns > STRIP;
            if rows >= 12 && (!can_narrow || is_packed && rows > columns) {
                down += 1;
            } else if can_narrow {
                across += 1;
            } else {
                break;
            }
        }
        let (row_unit, column_unit) = if is_packed { (6, STRIP) } else { (1, CodeLayout::PANEL) };
        [
            self.rows.div_ceil(down).next_multiple_of(row_unit).min(self.rows),
            self.columns.div_ceil(across).next_multiple_of(column_unit).min(self.columns),
        ]
    }
}

/// The size, in whole `unit`s, of the fewest equal parts of `total` that are no more than `most`.
fn even(total: usize, most: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(most).max(1)).next_multiple_of(unit)
}
