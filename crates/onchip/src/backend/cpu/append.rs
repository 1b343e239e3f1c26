//! Appends to a cache over all threads.
#![allow(unsafe_code)]

use onchip_core::{KvMut, NewTokens};

use super::cache::{self, Side};
use super::tasks::{Load, Tasks};
use super::tensors::{Place, Shared};
use super::{Engine, pool};
use crate::spec::call::Action;
use crate::spec::serving::Append;

/// Enough for the largest head, and small enough for the stack.
const SCRATCH: usize = NewTokens::scratch(1024);
/// Storing an element takes about as long as this many floating-point operations.
const WORK_PER_FLOAT: f64 = 30.0;
const WORK_PER_CODE: f64 = 100.0;

/// Returns the threads that it takes. They split the heads and not the tokens, so even a table that gives two
/// tokens one slot makes no race.
pub(super) fn run(engine: Engine, call: &Append, action: Action) -> usize {
    // It asks for no scratch, so any that was lent will do.
    let _ = call.scratch;
    let kv_heads = call.new[0].shape[2];
    let elements = call.new[0].count() + call.new[1].count();
    if elements == 0 {
        return 1;
    }
    let work = elements as f64
        * if call.format.code_dtype().is_float() { WORK_PER_FLOAT } else { WORK_PER_CODE };
    let threads = Load { tasks: 2 * kv_heads, work }.threads(engine.threads);
    if action == Action::Prepare {
        return threads;
    }
    let together = kv_heads.div_ceil(threads);
    let tasks = Tasks::one_by_one(Load { tasks: 2 * kv_heads.div_ceil(together), work });
    // SAFETY: the call's memory is on the host, and no thread outlives this function.
    let call = unsafe { Shared::new(call) };
    pool::run(engine.manner, threads, &|_| {
        let mut scratch = [0.0; SCRATCH];
        for task in tasks.claim() {
            let (side, first) = (task % 2, task / 2 * together);
            for index in 0..call.batch {
                let (new, cache) = sequence(&call, side, index);
                engine.kernels.append(
                    &new,
                    first..kv_heads.min(first + together),
                    &cache,
                    &mut scratch,
                );
            }
        }
    });
    threads
}

/// `side` is 0 for the keys, and 1 for the values.
fn sequence(call: &Append, side: usize, index: usize) -> (NewTokens<'_>, KvMut<'_>) {
    let ([_, tokens, kv_heads, size], addressing) = (call.new[side].shape, &call.addressing);
    let tokens = addressing
        .token_offsets
        .as_ref()
        .map_or(0..tokens, |offsets| cache::tokens_of(offsets, index));
    let length =
        addressing.lengths.as_ref().map_or(tokens.len(), |lengths| cache::entry(lengths, index));
    let new = NewTokens {
        floats: Place { index, queries: 0..0, keys: tokens }.keys(&call.new[side]).input(),
        rope: call.rope.as_ref().filter(|_| side == 0).map(cache::rope),
        factors: call.factors[side]
            .as_ref()
            .map(|factors| cache::factors(factors, index, kv_heads)),
    };
    let stored = Side {
        codes: &call.codes[side],
        scales: call.block_scales.as_ref().map(|scales| &scales[side]),
        page_table: addressing.page_table.as_ref(),
        size,
    };
    // SAFETY: the cache is borrowed mutably, and each head of each side belongs to one task.
    (new, unsafe { KvMut::new(stored.sequence(index, 0..length)) })
}
