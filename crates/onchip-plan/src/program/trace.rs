//! A program with its loops unrolled: events, and which come before which.

use std::collections::{BTreeMap, BTreeSet};

use super::{Op, Step};
use crate::limits::MAX_DEPTH;
use crate::{Error, Result};

const MAX_EVENTS: usize = 16_384;
const MAX_ROLES: usize = 64;

/// The role of code that lies outside every role.
pub(super) const MAIN: usize = 0;
/// The event that all others follow.
pub(super) const START: usize = 0;

/// One trip round a loop.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Iteration {
    /// The trip's first event, which tells it from all others.
    start: usize,
    /// Whether the loop uses a barrier, and so is taken to run at least once.
    pub synchronised: bool,
}

/// One execution of a step.
pub(super) struct Run<'a> {
    pub step: &'a Step,
    pub role: usize,
    /// Of the loops around it, outermost first.
    pub iterations: Vec<Iteration>,
    pub start: usize,
    /// Another event than `start` if the step is asynchronous.
    pub end: usize,
}

pub(super) struct Trace<'a> {
    pub runs: Vec<Run<'a>>,
    /// The events that each directly follows.
    pub causes: Vec<Vec<usize>>,
    /// All events, each after its causes.
    pub order: Vec<usize>,
    /// For each event, the set of all that come before it.
    earlier: Vec<Vec<u64>>,
}

#[derive(Default)]
struct Barrier {
    /// Each role's signals so far. Those made outside every role count for all.
    signals: Vec<Vec<usize>>,
    /// How many of them each role has awaited.
    awaited: Vec<usize>,
    signalling_roles: BTreeSet<usize>,
    /// Each wait, and the number of the signal that it follows.
    waits: Vec<(usize, usize)>,
}

#[derive(Default)]
struct Unroller<'a> {
    trips: usize,
    roles: Vec<&'a str>,
    iterations: Vec<Iteration>,
    runs: Vec<Run<'a>>,
    causes: Vec<Vec<usize>>,
    barriers: BTreeMap<&'a str, Barrier>,
}

impl<'a> Unroller<'a> {
    fn event(&mut self, causes: Vec<usize>) -> Result<usize> {
        if self.causes.len() == MAX_EVENTS {
            return Err(Error::invalid(format!(
                "with its loops unrolled {} times the program is beyond the limit of {MAX_EVENTS} operations: simplify it",
                self.trips
            )));
        }
        self.causes.push(causes);
        Ok(self.causes.len() - 1)
    }

    fn barrier(&mut self, name: &'a str) -> &mut Barrier {
        self.barriers.entry(name).or_insert_with(|| Barrier {
            signals: vec![Vec::new(); MAX_ROLES + 1],
            awaited: vec![0; MAX_ROLES + 1],
            ..Barrier::default()
        })
    }

    fn signal(&mut self, name: &'a str, role: usize, event: usize) {
        let barrier = self.barrier(name);
        barrier.signals[acting_for(role)].iter_mut().for_each(|signals| signals.push(event));
        barrier.signalling_roles.extend((role != MAIN).then_some(role));
    }

    /// Adds the events of `ops` after the event `last`, and returns the last of them.
    fn unroll(&mut self, ops: &'a [Op], role: usize, mut last: usize) -> Result<usize> {
        for op in ops {
            last = self.event(vec![last])?;
            match op {
                Op::Step(step) => {
                    let mut end = last;
                    if let Some(barrier) = &step.completion {
                        end = self.event(vec![last])?;
                        self.signal(barrier, role, end);
                    }
                    self.runs.push(Run {
                        step,
                        role,
                        iterations: self.iterations.clone(),
                        start: last,
                        end,
                    });
                }
                Op::Signal(name) => self.signal(name, role, last),
                Op::Wait(name) => {
                    let barrier = self.barrier(name);
                    let nth = barrier.awaited[acting_for(role)].iter().copied().max().unwrap_or(0);
                    barrier.awaited[acting_for(role)].fill(nth + 1);
                    barrier.waits.push((last, nth));
                }
                Op::WaitAll(name) => {
                    let barrier = self.barrier(name);
                    let signals = &barrier.signals[acting_for(role)];
                    let started: Vec<usize> = signals.iter().flatten().copied().collect();
                    barrier.awaited[acting_for(role)]
                        .fill(signals.iter().map(Vec::len).max().unwrap_or(0));
                    self.causes[last].extend(started);
                }
                Op::Loop(body) => {
                    if self.iterations.len() == MAX_DEPTH {
                        return Err(Error::invalid(format!(
                            "loops nest beyond the limit of {MAX_DEPTH}"
                        )));
                    }
                    let synchronised = !barrier_uses(body).is_empty();
                    for _ in 0..self.trips {
                        self.iterations.push(Iteration { start: self.causes.len(), synchronised });
                        last = self.unroll(body, role, last)?;
                        self.iterations.pop();
                    }
                }
                Op::Roles(_) if role != MAIN => {
                    return Err(Error::invalid(format!(
                        "role {:?} has roles of its own: list them all together",
                        self.roles[role - 1]
                    )));
                }
                Op::Roles(roles) => last = self.unroll_roles(roles, last)?,
            }
        }
        Ok(last)
    }

    fn unroll_roles(&mut self, roles: &'a [(String, Vec<Op>)], fork: usize) -> Result<usize> {
        let mut ends = vec![fork];
        for (nth, (name, ops)) in roles.iter().enumerate() {
            if roles[..nth].iter().any(|(other, _)| other == name) {
                return Err(Error::invalid(format!(
                    "two roles that run at once are named {name:?}: rename one"
                )));
            }
            let known =
                self.roles.iter().position(|other| other == name).unwrap_or(self.roles.len());
            if known == MAX_ROLES {
                return Err(Error::invalid(format!(
                    "the program has more than the limit of {MAX_ROLES} roles"
                )));
            }
            if known == self.roles.len() {
                self.roles.push(name);
            }
            ends.push(self.unroll(ops, known + 1, fork)?);
        }
        self.event(ends)
    }

    /// Makes each wait follow its signals.
    fn connect_barriers(&mut self) -> Result<()> {
        for (name, barrier) in &mut self.barriers {
            if barrier.signalling_roles.is_empty() {
                barrier.signalling_roles.insert(MAIN);
            }
            if barrier.signals.iter().all(Vec::is_empty) {
                return Err(Error::invalid(format!(
                    "nothing signals the barrier {name:?}: check its name"
                )));
            }
            for &(wait, nth) in &barrier.waits {
                for &role in &barrier.signalling_roles {
                    let signal = barrier.signals[role].get(nth).ok_or_else(|| {
                        Error::invalid(format!(
                            "the barrier {name:?} is awaited more often than it is signalled"
                        ))
                    })?;
                    self.causes[wait].push(*signal);
                }
            }
        }
        Ok(())
    }
}

/// The roles whose counts a signal or a wait in this role advances.
fn acting_for(role: usize) -> std::ops::RangeInclusive<usize> {
    role..=if role == MAIN { MAX_ROLES } else { role }
}

impl<'a> Trace<'a> {
    /// Runs every loop `trips` times.
    pub fn new(ops: &'a [Op], trips: usize) -> Result<Self> {
        let mut unroller = Unroller { trips, causes: vec![Vec::new()], ..Unroller::default() };
        unroller.unroll(ops, MAIN, START)?;
        unroller.connect_barriers()?;
        let Unroller { runs, causes, barriers, .. } = unroller;

        let mut effects = vec![Vec::new(); causes.len()];
        for (event, causes) in causes.iter().enumerate() {
            causes.iter().for_each(|&cause| effects[cause].push(event));
        }
        let mut pending: Vec<usize> = causes.iter().map(Vec::len).collect();
        let mut earlier = vec![vec![0u64; causes.len().div_ceil(64)]; causes.len()];
        let mut order = vec![START];
        let mut done = 0;
        while let Some(&event) = order.get(done) {
            done += 1;
            let mut known = earlier[event].clone();
            known[event / 64] |= 1 << (event % 64);
            for &effect in &effects[event] {
                earlier[effect].iter_mut().zip(&known).for_each(|(word, known)| *word |= known);
                pending[effect] -= 1;
                order.extend((pending[effect] == 0).then_some(effect));
            }
        }
        let waits = barriers
            .iter()
            .flat_map(|(name, barrier)| barrier.waits.iter().map(move |wait| (wait.0, name)));
        if let Some((_, name)) = waits.filter(|&(wait, _)| pending[wait] > 0).min() {
            return Err(Error::invalid(format!(
                "the program deadlocks at the barrier {name:?}: if it starts out open, signal it once before the loop"
            )));
        }
        Ok(Self { runs, causes, order, earlier })
    }

    pub fn precedes(&self, first: usize, second: usize) -> bool {
        self.earlier[second][first / 64] >> (first % 64) & 1 == 1
    }
}

/// For each barrier, the depths in loops of its signals and of its waits.
fn barrier_uses(ops: &[Op]) -> BTreeMap<&str, [Vec<usize>; 2]> {
    let mut uses: BTreeMap<&str, [Vec<usize>; 2]> = BTreeMap::new();
    let mut pending = vec![(ops, 0)];
    while let Some((ops, depth)) = pending.pop() {
        for op in ops {
            match op {
                Op::Step(Step { completion: None, .. }) | Op::WaitAll(_) => {}
                Op::Step(Step { completion: Some(name), .. }) | Op::Signal(name) => {
                    uses.entry(name).or_default()[0].push(depth)
                }
                Op::Wait(name) => uses.entry(name).or_default()[1].push(depth),
                Op::Loop(body) => pending.push((body, depth + 1)),
                Op::Roles(roles) => pending.extend(roles.iter().map(|(_, ops)| (&ops[..], depth))),
            }
        }
    }
    uses
}

/// Enough trips to show every way in which iterations can overlap.
///
/// Each signal or wait outside its barrier's innermost loop can shift one role by an iteration against another.
pub(super) fn trips_needed(ops: &[Op]) -> usize {
    let uses = barrier_uses(ops);
    let shifts = uses.values().filter_map(|sides| {
        let deepest = sides.iter().flatten().max()?;
        sides.iter().map(|depths| depths.iter().filter(|&depth| depth < deepest).count()).max()
    });
    2 + usize::from(!uses.is_empty()) + shifts.sum::<usize>()
}
