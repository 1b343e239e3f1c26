//! Cuts a call into tasks: a block of rows of one KV head of one sequence, with all its keys or a share.
#![allow(unsafe_code)]

use std::ops::Range;

use onchip_core::{Block, TensorMut};

use super::batch::Batch;
use super::tasks::Load;
use super::tensors::{Place, head_major};
use super::tiles::Tiles;
use crate::spec::call::Inputs;

/// With no more rows than this to a KV head, its keys are cut into shares so that threads have enough
/// to do. Only the sequence's own shape decides, so results depend on neither the threads nor the batch.
const MOST_SHARED_ROWS: usize = 256;
const MOST_SHARES: usize = 256;
const LEAST_SHARE_KEYS: usize = 512;
/// Keeps the shares' results, and the time to join them, small beside the keys.
const SHARE_KEYS_PER_ROW: usize = 16;
/// Reading a key takes about as long as multiplying it by this many rows.
const LEAST_ROWS_OF_WORK: usize = 16;

/// The sizes in a call that its tiles are fitted to.
#[derive(Clone, Copy, Default)]
pub(super) struct Survey {
    /// The most rows of one KV head in any sequence.
    pub most_rows: usize,
    pub most_keys: usize,
    /// The rows of all KV heads of all sequences.
    pub all_rows: usize,
}

impl Survey {
    pub fn of(batch: Batch<'_>) -> Self {
        let sizes = batch.inputs.sizes;
        let (mut queries, mut most_keys) = (sizes.queries, sizes.keys);
        if batch.is_ragged() {
            (queries, most_keys) = (0, 0);
            for place in (0..sizes.batch).map(|index| batch.place(index)) {
                (queries, most_keys) =
                    (queries.max(place.queries.len()), most_keys.max(place.keys.len()));
            }
        }
        let all_rows = batch.inputs.q.shape[..3].iter().product();
        Self {
            most_rows: queries.saturating_mul(sizes.heads / sizes.kv_heads),
            most_keys,
            all_rows,
        }
    }
}

/// Running totals over the sequences.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub tasks: usize,
    /// Blocks whose shares are to be joined.
    pub joins: usize,
    /// Rows in all the shares.
    pub share_rows: usize,
    pub work: f64,
}

impl Totals {
    fn plus(self, other: Self, times: usize) -> Self {
        let add = |a: usize, b: usize| a.saturating_add(b.saturating_mul(times));
        Self {
            tasks: add(self.tasks, other.tasks),
            joins: add(self.joins, other.joins),
            share_rows: add(self.share_rows, other.share_rows),
            work: self.work + other.work * times as f64,
        }
    }
}

/// How one sequence is cut.
#[derive(Clone)]
pub(super) struct Cut {
    pub place: Place,
    /// Of each KV head.
    pub rows: usize,
    blocks: usize,
    pub shares: usize,
    share_keys: usize,
    /// Shares start at multiples of `share_keys`; this many lie wholly before the band.
    skipped_shares: usize,
    own: Totals,
    before: Totals,
}

impl Cut {
    /// The sequence's part of the shares, which start at `first` and have `columns` floats to a row.
    ///
    /// # Safety
    /// There must be room for [`Totals::share_rows`] rows, and no two threads may touch one at a time.
    pub unsafe fn shares<'a>(&self, first: *mut f32, columns: usize) -> TensorMut<'a> {
        let shape = [self.rows, self.own.share_rows / self.rows, columns];
        // SAFETY: the caller vouches for the rows of all sequences, and these are this one's.
        unsafe { head_major(first.add(self.before.share_rows * columns), shape) }
    }
}

/// How the KV heads of a sequence are dealt out.
#[derive(Clone, Copy)]
pub(super) struct Heads {
    /// Each task has this many.
    pub together: usize,
    /// Neighbouring tasks are of this many different groups.
    pub interleave: usize,
    /// Whether a head with few rows may have its keys cut into shares.
    pub split_keys: bool,
}

impl Heads {
    pub const SINGLY: Self = Self { together: 1, interleave: 1, split_keys: true };
}

pub(super) struct Schedule<'a> {
    batch: Batch<'a>,
    tiles: Tiles,
    pub heads: Heads,
    pub totals: Totals,
}

impl<'a> Schedule<'a> {
    pub fn new(batch: Batch<'a>, tiles: Tiles, heads: Heads) -> Self {
        let mut schedule = Self { batch, tiles, heads, totals: Totals::default() };
        let count = batch.inputs.sizes.batch;
        let (distinct, times) = if batch.is_ragged() { (count, 1) } else { (count.min(1), count) };
        for index in 0..distinct {
            schedule.totals =
                schedule.totals.plus(schedule.cut(index, Totals::default()).own, times);
        }
        schedule
    }

    pub fn load(&self) -> Load {
        Load { tasks: self.totals.tasks, work: self.totals.work }
    }

    pub fn join_load(&self) -> Load {
        let work =
            self.totals.share_rows as f64 * self.work_per_score() * LEAST_ROWS_OF_WORK as f64;
        Load { tasks: self.totals.joins, work: work / 2.0 }
    }

    pub fn cursor(&self) -> Cursor<'_> {
        Cursor { schedule: self, cut: None }
    }

    fn work_per_score(&self) -> f64 {
        let spec = self.batch.inputs.spec;
        (spec.head_dim + spec.value_dim) as f64 * if spec.backward { 5.0 } else { 2.0 }
    }

    fn cut(&self, index: usize, before: Totals) -> Cut {
        let (Inputs { sizes, band, spec, .. }, place) =
            (self.batch.inputs, self.batch.place(index));
        let (queries, keys) = (place.queries.len(), place.keys.len());
        let rows = queries * (sizes.heads / sizes.kv_heads);
        // Even with no query, a backward task has to zero the gradients of the keys.
        let blocks = rows.div_ceil(self.tiles.rows).max(usize::from(spec.backward && keys > 0));

        let seen = band.keys_seen(0..queries, queries, keys);
        let (mut shares, mut share_keys, mut skipped_shares) = (1, 0, 0);
        // A token that may also come in a long chunk must be summed as it would be there.
        if (1..=MOST_SHARED_ROWS).contains(&rows) && self.heads.split_keys && !spec.batch_invariant
        {
            let least =
                LEAST_SHARE_KEYS.max(SHARE_KEYS_PER_ROW * rows).max(seen.len() / MOST_SHARES);
            if seen.len() >= 2 * least {
                share_keys = least.next_multiple_of(self.tiles.keys);
                skipped_shares = seen.start / share_keys;
                shares = seen.end.div_ceil(share_keys) - skipped_shares;
            }
        }

        let typical_keys = band.keys_seen(queries / 2..queries / 2 + 1, queries, keys).len();
        let scores =
            rows.max(LEAST_ROWS_OF_WORK) as f64 * (typical_keys + LEAST_ROWS_OF_WORK) as f64;
        let each_head = Totals {
            tasks: 0,
            joins: if shares > 1 { blocks } else { 0 },
            share_rows: if shares > 1 { shares * rows } else { 0 },
            work: if blocks > 0 { scores * self.work_per_score() } else { 0.0 },
        };
        let tasks = (blocks * shares).saturating_mul(sizes.kv_heads.div_ceil(self.heads.together));
        let own = Totals { tasks, ..Totals::default().plus(each_head, sizes.kv_heads) };
        Cut { place, rows, blocks, shares, share_keys, skipped_shares, own, before }
    }

    fn block(&self, cut: &Cut, kv_heads: Range<usize>, index: usize) -> Block {
        let rows = index * self.tiles.rows..cut.rows.min((index + 1) * self.tiles.rows);
        Block::new(kv_heads, rows, 0..cut.place.keys.len())
    }
}

/// Finds tasks by their numbers, which must not fall from one call to the next.
pub(super) struct Cursor<'a> {
    schedule: &'a Schedule<'a>,
    cut: Option<Cut>,
}

impl Cursor<'_> {
    /// A task's sequence, block and share. The blocks of a head come last to first: under a causal mask
    /// that puts the longest first, and it is the order of the backward pass's turns.
    pub fn task(&mut self, task: usize) -> (&Cut, Block, usize) {
        let schedule = self.schedule;
        let (cut, task) = self.seek(task, |totals| totals.tasks);
        let (kv_heads, Heads { together, interleave, .. }) =
            (schedule.batch.inputs.sizes.kv_heads, schedule.heads);
        let (groups, per_group) = (kv_heads.div_ceil(together), cut.blocks * cut.shares);
        // The shares of neighbouring heads usually lie side by side in memory.
        let interleave = if cut.shares > 1 { groups } else { interleave };
        let first_group = task / (interleave * per_group) * interleave;
        let (task, width) = (task - first_group * per_group, interleave.min(groups - first_group));
        let (step, first_head) = (task / width, (first_group + task % width) * together);
        let (index, share) = (cut.blocks - 1 - step / cut.shares, step % cut.shares);

        let mut block = schedule.block(cut, first_head..kv_heads.min(first_head + together), index);
        let start_of = |share: usize| (cut.skipped_shares + share) * cut.share_keys;
        if share > 0 {
            block.keys.start = start_of(share);
        }
        if share + 1 < cut.shares {
            block.keys.end = start_of(share + 1);
        }
        (cut, block, share)
    }

    /// The sequence and block of a task that joins shares.
    pub fn join(&mut self, join: usize) -> (&Cut, Block) {
        let schedule = self.schedule;
        let (cut, join) = self.seek(join, |totals| totals.joins);
        let kv_head = join / cut.blocks;
        (cut, schedule.block(cut, kv_head..kv_head + 1, join % cut.blocks))
    }

    /// The sequence that has item `number` of those that `count` counts, and its number there.
    fn seek(&mut self, number: usize, count: impl Fn(Totals) -> usize) -> (&Cut, usize) {
        let schedule = self.schedule;
        let cut = self.cut.get_or_insert_with(|| schedule.cut(0, Totals::default()));
        while number - count(cut.before) >= count(cut.own) {
            if schedule.batch.is_ragged() {
                *cut = schedule.cut(cut.place.index + 1, cut.before.plus(cut.own, 1));
            } else {
                cut.place.index = number / count(cut.own);
                cut.before = Totals::default().plus(cut.own, cut.place.index);
            }
        }
        (cut, number - count(cut.before))
    }
}
