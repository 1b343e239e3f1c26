//! Merges partial results over all threads.
#![allow(unsafe_code)]

use onchip_core::{Outputs, Partial};

use super::tasks::{Load, Tasks};
use super::tensors::{Place, Shared};
use super::{Engine, pool};
use crate::spec::call::{Action, Merge};

/// A task merges about this many elements of each part.
const TASK_ELEMENTS: usize = 16 << 10;
/// Reading an element takes about as long as this many floating-point operations.
const WORK_PER_ELEMENT: f64 = 40.0;

/// Returns the threads that it takes.
pub(super) fn run(engine: Engine, call: &Merge, action: Action) -> usize {
    let [batch, queries, heads, columns] = call.merged.out.shape;
    if call.merged.lse.count() == 0 {
        return 1;
    }
    let step = TASK_ELEMENTS.div_ceil(heads * columns);
    let steps = queries.div_ceil(step);
    let work = call.merged.out.count() as f64 * call.parts.len() as f64 * WORK_PER_ELEMENT;
    let load = Load { tasks: batch * steps, work };
    let threads = load.threads(engine.threads);
    if action == Action::Prepare {
        return threads;
    }
    let tasks = Tasks::new(load);
    // SAFETY: the call's memory is on the host, and no thread outlives this function.
    let call = unsafe { Shared::new(call) };
    pool::run(engine.manner, threads, &|_| {
        let mut parts = Vec::new();
        for task in tasks.claim() {
            let place = Place { index: task / steps, queries: 0..queries, keys: 0..0 };
            parts.clear();
            parts.extend(call.parts.iter().map(|part| Partial {
                out: place.queries(&part.out).input(),
                lse: place.rows(&part.lse).input(),
            }));
            // SAFETY: these are outputs, and each row of them belongs to one task.
            let merged = unsafe {
                let lse = Some(place.rows(&call.merged.lse).output());
                Outputs::new(place.queries(&call.merged.out).output(), lse)
            };
            let first = task % steps * step;
            engine.kernels.merge(&parts, first..queries.min(first + step), &merged);
        }
    });
    threads
}
