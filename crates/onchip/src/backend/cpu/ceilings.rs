//! Measures the arithmetic rate and the memory bandwidth of all of a device's threads together.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::tasks::{Load, Tasks};
use super::{Engine, pool};
use crate::error::{Result, error};
use crate::spec::Ceilings;

/// Each figure is the best of the runs that fit in this time, and of at least `LEAST_RUNS`.
const DURATION: Duration = Duration::from_millis(200);
const LEAST_RUNS: usize = 3;
/// Small tasks keep one slow thread from holding the others up.
const TASKS_PER_THREAD: usize = 32;
const ROUNDS_PER_TASK: u64 = 25_000;

pub(super) fn measure(engine: Engine) -> Result<Ceilings> {
    let tasks = TASKS_PER_THREAD * engine.threads;
    let operations = engine.kernels.multiply_add_loop(ROUNDS_PER_TASK) as f64 * tasks as f64;
    let flops = operations
        / best_seconds(engine, tasks, &|_| _ = engine.kernels.multiply_add_loop(ROUNDS_PER_TASK));

    // Far more than the caches hold, also where each group of cores has an L3 of its own.
    let cache = engine.machine.caches.into_iter().flatten().max().unwrap_or(0);
    let bytes = (8 * cache).max(engine.threads * (16 << 20)).clamp(256 << 20, 2 << 30);
    let bytes = bytes.min(engine.machine.memory_bytes.map_or(bytes, |memory| memory / 8));
    let each = bytes / 4 / tasks;
    let mut data = Vec::new();
    data.try_reserve_exact(each * tasks).map_err(|_| {
        error!(OutOfMemory, "measuring the bandwidth takes {bytes} bytes of host memory; free some")
    })?;
    // Pages that were never written would all be the same page.
    data.resize(each * tasks, 1.0);
    let read = |task: usize| _ = black_box(engine.kernels.read_loop(&data[task * each..][..each]));
    let bytes_per_second = size_of_val(&*data) as f64 / best_seconds(engine, tasks, &read);
    Ok(Ceilings { flops, bytes_per_second })
}

fn best_seconds(engine: Engine, tasks: usize, work: &(dyn Fn(usize) + Sync)) -> f64 {
    let (first_start, mut best, mut runs) = (Instant::now(), f64::INFINITY, 0);
    while runs < LEAST_RUNS || first_start.elapsed() < DURATION {
        let (tasks, start) = (Tasks::one_by_one(Load { tasks, work: 0.0 }), Instant::now());
        pool::run(engine.manner, engine.threads, &|_| tasks.claim().for_each(work));
        (best, runs) = (best.min(start.elapsed().as_secs_f64()), runs + 1);
    }
    best
}
