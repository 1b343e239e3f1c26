//! Attention over keys and values in a file. Each piece is read while the one before is worked on.
#![allow(unsafe_code)]

pub(super) mod backward;
pub(super) mod forward;
mod gradients;

use std::ops::Range;
use std::{slice, thread};

use onchip_core::{Sequence, Tensor, TensorMut};

use super::Engine;
use super::budget::Layout;
use super::schedule::{Heads, Survey};
use super::tensors::{Place, Shared, format, head_major};
use super::tiles::{INT8_STEP, Tiles};
use crate::error::Result;
use crate::spec::call::{Inputs, Operand};
use crate::spec::{Progress, RawKvFile};

/// Larger pieces only leave the caches before they are used.
const PIECE_BYTES: usize = 4 << 20;
/// A smaller piece is read in less time than starting a thread takes.
const LEAST_BYTES_AHEAD: usize = 256 << 10;
/// A piece's keys are split until there are about this many tasks.
const TASKS: usize = 8;

/// The bytes of one token's keys, and of its values.
fn token_bytes(inputs: &Inputs) -> [usize; 2] {
    [&inputs.k, &inputs.v].map(|x| x.shape[2] * x.shape[3] * x.dtype.size())
}

/// The 32-bit words of the keys, and of the values, of a multiple of 16 tokens.
fn words(inputs: &Inputs, tokens: usize) -> [usize; 2] {
    token_bytes(inputs).map(|bytes| bytes.saturating_mul(tokens) / 4)
}

fn fastest(engine: Engine, inputs: &Inputs, survey: Survey) -> Layout {
    let largest = Tiles::largest(engine, &inputs.spec);
    let tiles = largest.fitted((survey.most_rows, survey.most_keys), largest.rows);
    let piece = (PIECE_BYTES / token_bytes(inputs).iter().sum::<usize>()).min(survey.most_keys);
    let piece = Some(piece.max(1).next_multiple_of(INT8_STEP));
    Layout { tiles, heads: Heads::SINGLY, threads: engine.threads, piece }
}

/// The shares of each KV head.
fn shares(inputs: &Inputs, rows: usize, layout: Layout) -> usize {
    let blocks = rows.div_ceil(layout.tiles.rows).saturating_mul(inputs.sizes.kv_heads);
    if layout.heads.split_keys { (TASKS / blocks.max(1)).max(1) } else { 1 }
}

/// Makes every share of a softmax one of no keys.
///
/// # Safety
/// As for [`head_major`], and no other thread may be using them.
unsafe fn empty_shares<'a>(first: *mut f32, shape @ [.., columns]: [usize; 3]) -> TensorMut<'a> {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        let floats = slice::from_raw_parts_mut(first, shape.iter().product());
        floats.fill(0.0);
        floats.chunks_mut(columns).for_each(|row| row[columns - 2] = f32::NEG_INFINITY);
        head_major(first, shape)
    }
}

/// One sequence's keys and values in their file.
#[derive(Clone, Copy)]
struct Source<'a> {
    inputs: &'a Inputs,
    place: &'a Place,
}

/// Some of a sequence's keys and values, or their gradients, and memory that has room for them.
#[derive(Clone)]
struct Piece {
    tokens: Range<usize>,
    memory: [*mut u8; 2],
}

impl Piece {
    /// The tokens of one of so many shares, each a multiple of `step`.
    fn share(&self, share: usize, shares: usize, step: usize) -> Range<usize> {
        let each = self.tokens.len().div_ceil(shares).next_multiple_of(step);
        let start_of = |share: usize| self.tokens.end.min(self.tokens.start + share * each);
        start_of(share)..start_of(share + 1)
    }
}

impl Source<'_> {
    /// The keys that have to be read.
    fn seen(self) -> Range<usize> {
        let (queries, keys) = (self.place.queries.len(), self.place.keys.len());
        let seen = self.inputs.band.keys_seen(0..queries, queries, keys);
        seen.start / INT8_STEP * INT8_STEP..seen.end.next_multiple_of(INT8_STEP).min(keys)
    }

    /// Has `work` take each piece of `size` tokens in turn. `memory` has room for two.
    fn stream(
        self,
        (tokens, size): (Range<usize>, usize),
        memory: [*mut f32; 4],
        mut work: impl FnMut(&Shared<Piece>) -> Result<()>,
    ) -> Result<()> {
        let mut pieces = tokens.clone().step_by(size).enumerate().map(|(index, start)| {
            let memory = [0, 1].map(|side| memory[index % 2 * 2 + side].cast());
            // SAFETY: the two pieces that are in use at a time have memory of their own.
            unsafe { Shared::new(Piece { tokens: start..tokens.end.min(start + size), memory }) }
        });
        let reads_ahead =
            size * token_bytes(self.inputs).iter().sum::<usize>() >= LEAST_BYTES_AHEAD;
        // SAFETY: the call's memory is on the host, and no thread outlives this function.
        let (this, seen) = (unsafe { Shared::new(self) }, self.seen());
        let read = |piece: &Option<Shared<Piece>>| {
            let is_seen =
                |x: &&Shared<Piece>| x.tokens.start < seen.end && seen.start < x.tokens.end;
            piece.iter().filter(is_seen).try_for_each(|piece| Source::read(*this, piece))
        };

        let mut next = pieces.next();
        read(&next)?;
        while let Some(piece) = next {
            self.inputs.control.progress().map(Progress::check).transpose()?;
            next = pieces.next();
            thread::scope(|scope| {
                let reader = (reads_ahead && next.is_some())
                    .then(|| thread::Builder::new().spawn_scoped(scope, || read(&next)));
                let worked = work(&piece);
                worked.and(match reader {
                    Some(Ok(reader)) => {
                        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    }
                    _ => read(&next),
                })
            })?;
        }
        Ok(())
    }

    fn read(self, piece: &Piece) -> Result<()> {
        // SAFETY: the call borrows the file.
        let file = unsafe { &*self.inputs.control.file.expect("the call has a file") };
        self.transfer(piece, file, RawKvFile::read)
    }

    /// Has `between` move each side of a piece from or to its place in a file that is shaped as the inputs' is.
    fn transfer(
        self,
        piece: &Piece,
        file: &RawKvFile,
        between: fn(&RawKvFile, usize, u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let Self { inputs, place } = self;
        let earlier = if inputs.offsets.is_some() { 0 } else { place.index as u64 };
        let first =
            earlier * inputs.k.shape[1] as u64 + (place.keys.start + piece.tokens.start) as u64;
        token_bytes(inputs).into_iter().enumerate().try_for_each(|(side, bytes)| {
            // SAFETY: there is room for a whole piece, and no task has it until this returns.
            let memory = unsafe {
                slice::from_raw_parts_mut(piece.memory[side], piece.tokens.len() * bytes)
            };
            between(file, side, first * bytes as u64, memory)
        })
    }

    /// To the kernels `k` and `v` are whole.
    ///
    /// # Safety
    /// They must be asked for no token outside the piece, and it must have been read.
    unsafe fn lend(self, piece: &Piece, sequence: &mut Sequence<'_>) {
        [sequence.k, sequence.v] =
            [(0, &self.inputs.k), (1, &self.inputs.v)].map(|(side, like)| {
                let (first, shape, strides) = self.outline(piece, side, like);
                // SAFETY: the caller vouches for the tokens that are read.
                unsafe { Tensor::from_raw_parts(first, format(like.dtype), shape, strides) }.into()
            });
    }

    /// The start, shape and strides of a whole sequence whose tokens of `piece` lie in its memory.
    fn outline(
        self,
        piece: &Piece,
        side: usize,
        like: &Operand,
    ) -> (*mut u8, [usize; 3], [isize; 3]) {
        let [.., heads, size] = like.shape;
        let skipped = piece.tokens.start.wrapping_mul(heads * size * like.dtype.size());
        let strides = [heads * size, size, 1].map(|stride| stride as isize);
        (piece.memory[side].wrapping_sub(skipped), [self.place.keys.len(), heads, size], strides)
    }
}
