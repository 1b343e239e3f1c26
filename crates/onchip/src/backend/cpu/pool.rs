//! The process's worker threads.
//!
//! A caller always works on its own job and offers seats beside it. It never waits for a worker that has
//! not taken one, so a job finishes even if the workers are busy, descheduled or could not be started.
//! A forked child has none of its parent's threads, and starts a pool of its own.
#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use super::manner::Manner;

/// Calls `work(0)` here, and `work(seat)` on whichever workers arrive before that returns, each with
/// its own seat below `threads`. Returns when all of those calls have.
pub(super) fn run(manner: Manner, threads: usize, work: &(dyn Fn(usize) + Sync)) {
    let Some(pool) = (threads > 1).then(Pool::get).flatten() else {
        return manner.confine(|| work(0));
    };
    let job =
        Job { work, manner, caller: thread::current(), helpers: 0.into(), panic: Mutex::new(None) };
    let posted = pool.post(&job, threads - 1);
    manner.confine(|| work(0));
    drop(posted);
    if let Some(payload) = lock(&job.panic).take() {
        panic::resume_unwind(payload);
    }
}

/// Waits briefly for `ready` without sleeping, and tells whether it came true.
pub(super) fn spin_until(spin: Duration, ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() >= spin {
            return false;
        }
    }
}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    manner: Manner,
    caller: Thread,
    /// Workers that have taken a seat and not yet left it.
    helpers: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// A job with free seats.
struct Offer {
    job: *const Job<'static>,
    seats: usize,
}

// SAFETY: a `Job` is `Sync`, and `Posted` keeps it alive for as long as it is on offer or in use.
unsafe impl Send for Offer {}

#[derive(Default)]
struct State {
    offers: Vec<Offer>,
    workers: usize,
    sleeping: usize,
}

#[derive(Default)]
struct Pool {
    state: Mutex<State>,
    wake: Condvar,
    /// The number of offers, for workers to watch without the lock.
    offers: AtomicUsize,
}

static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());

/// Tells whether it could arrange that. Asking for the process's id instead would cost each job a system call.
#[cfg(unix)]
fn forget_pool_in_forked_children() -> bool {
    type Handler = Option<extern "C" fn()>;
    unsafe extern "C" {
        fn pthread_atfork(before: Handler, in_parent: Handler, in_child: Handler) -> i32;
    }
    extern "C" fn forget() {
        POOL.store(ptr::null_mut(), Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, which a forked child may do.
    unsafe { pthread_atfork(None, None, Some(forget)) == 0 }
}

#[cfg(not(unix))]
fn forget_pool_in_forked_children() -> bool {
    true
}

impl Pool {
    /// Takes no lock, which a thread of the parent could have held at the moment of a fork.
    fn get() -> Option<&'static Self> {
        loop {
            let current = POOL.load(Acquire);
            // SAFETY: a pool that has been published is never freed.
            if let Some(pool) = unsafe { current.as_ref() } {
                return Some(pool);
            }
            if !forget_pool_in_forked_children() {
                return None;
            }
            let fresh = Box::into_raw(Box::default());
            if POOL.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    fn post<'j>(&'static self, job: &'j Job<'_>, seats: usize) -> Posted<'j> {
        let mut state = lock(&self.state);
        while state.workers < seats {
            let builder = thread::Builder::new().name(format!("onchip-{}", state.workers + 1));
            if builder.spawn(|| self.serve()).is_err() {
                break;
            }
            state.workers += 1;
        }
        state.offers.push(Offer { job: ptr::from_ref(job).cast(), seats });
        self.offers.store(state.offers.len(), Relaxed);
        let sleeping = state.sleeping;
        drop(state);
        if sleeping > seats {
            (0..seats).for_each(|_| self.wake.notify_one());
        } else if sleeping > 0 {
            self.wake.notify_all();
        }
        Posted { pool: self, job }
    }

    fn serve(&self) {
        let mut spin = Manner::BALANCED.spin;
        loop {
            let (job, seat) = self.take_seat(spin);
            // SAFETY: its caller stays until `helpers`, which counts this thread, is back at zero.
            let job = unsafe { &*job };
            spin = job.manner.spin;
            let work = || job.manner.confine(|| (job.work)(seat));
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(work)) {
                *lock(&job.panic) = Some(payload);
            }
            // The job may be gone as soon as the count falls.
            let caller = job.caller.clone();
            if job.helpers.fetch_sub(1, Release) == 1 {
                caller.unpark();
            }
        }
    }

    fn take_seat(&self, spin: Duration) -> (*const Job<'static>, usize) {
        loop {
            let offered = spin_until(spin, || self.offers.load(Relaxed) > 0);
            let mut state = lock(&self.state);
            if !offered && state.offers.is_empty() {
                state.sleeping += 1;
                state = self.wake.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.sleeping -= 1;
            }
            let Some(offer) = state.offers.first_mut() else { continue };
            let (job, seat) = (offer.job, offer.seats);
            offer.seats -= 1;
            // SAFETY: a job is alive while it is on offer, and withdrawing it takes this lock.
            unsafe { &*job }.helpers.fetch_add(1, Relaxed);
            if seat == 1 {
                state.offers.remove(0);
                self.offers.store(state.offers.len(), Relaxed);
            }
            return (job, seat);
        }
    }
}

/// Dropping this, in a panic too, withdraws the job and waits for its helpers to leave.
struct Posted<'j> {
    pool: &'static Pool,
    job: &'j Job<'j>,
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        state.offers.retain(|offer| !ptr::addr_eq(offer.job, self.job));
        self.pool.offers.store(state.offers.len(), Relaxed);
        drop(state);
        while !spin_until(self.job.manner.spin, || self.job.helpers.load(Acquire) == 0) {
            thread::park();
        }
    }
}

/// No code that can panic runs under these locks.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_seat_is_taken_once() {
        let (all_here, seats) = (Barrier::new(5), Mutex::new(Vec::new()));
        run(Manner::BALANCED, 5, &|seat| {
            all_here.wait();
            lock(&seats).push(seat);
        });
        lock(&seats).sort_unstable();
        assert_eq!(*lock(&seats), [0, 1, 2, 3, 4]);

        // In the same test, since two that each hold workers at a barrier could wait for each other.
        let both_here = Barrier::new(2);
        let failed = panic::catch_unwind(|| {
            run(Manner::BALANCED, 2, &|seat| {
                both_here.wait();
                assert_eq!(seat, 0, "a worker's panic must reach the caller");
            });
        });
        assert!(failed.is_err());
        run(Manner::BALANCED, 5, &|_| _ = all_here.wait());
    }
}
