//! From a program to the pairs of buffers that may be needed at the same time.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::Program;
use super::trace::{MAIN, Run, START, Trace, trips_needed};
use crate::sort::{SortByRank, pair};
use crate::spans::{ALWAYS, Span, merge};
use crate::{Buffer, Error, Result};

const MAX_USES: usize = 32_768;

pub(crate) struct Liveness {
    /// Whether two buffers may be needed at the same time, in any order of events that the program allows.
    pub conflicts: Vec<Vec<bool>>,
    /// Each buffer's lifetime in one such order, for drawing.
    pub spans: Vec<Vec<Span>>,
    /// The steps that start at each time of that order.
    pub labels: Vec<String>,
}

/// One buffer's uses in a trace.
#[derive(Clone, Default)]
struct Uses<'a> {
    reads: Vec<&'a Run<'a>>,
    /// Each with whether it overwrites all of the buffer.
    writes: Vec<(&'a Run<'a>, bool)>,
}

/// From one event to another, over which a buffer is needed.
type Stretch = (usize, usize);

/// What each name in a program stands for: buffers, and whether it is all of exactly one.
struct Names<'a>(HashMap<&'a str, (Vec<usize>, bool)>);

impl<'a> Names<'a> {
    fn new(program: &'a Program, buffers: &'a [Buffer]) -> Result<Self> {
        let whole = buffers
            .iter()
            .enumerate()
            .map(|(i, buffer)| (buffer.name.as_str(), (vec![i], buffer.stages == 1)));
        let mut names = Self(whole.collect());
        let mut aliases = BTreeMap::new();
        for (name, targets) in &program.aliases {
            if names.0.contains_key(name.as_str())
                || aliases.insert(name, targets).is_some_and(|other| other != targets)
            {
                return Err(Error::invalid(format!(
                    "the view or choice {name:?} has a name that is taken: rename it"
                )));
            }
        }
        if aliases.len() > crate::limits::MAX_PROGRAM_BUFFERS {
            return Err(Error::invalid(
                "the program has more views and choices than it may have buffers",
            ));
        }
        for &name in aliases.keys() {
            let (mut seen, mut waiting, mut found) = (BTreeSet::new(), vec![name], Vec::new());
            while let Some(next) = waiting.pop() {
                match aliases.get(next) {
                    _ if !seen.insert(next) => {}
                    Some(targets) => waiting.extend(*targets),
                    None => found.extend(
                        &names.get(next).map_err(|error| error.within(format_args!("{name:?}")))?.0,
                    ),
                }
            }
            if found.is_empty() {
                return Err(Error::invalid(format!(
                    "the view or choice {name:?} leads to no buffer"
                )));
            }
            names.0.insert(name, (found, false));
        }
        Ok(names)
    }

    fn get(&self, name: &str) -> Result<&(Vec<usize>, bool)> {
        self.0
            .get(name)
            .ok_or_else(|| Error::invalid(format!("no buffer, view or choice is named {name:?}")))
    }

    fn uses<'t>(&self, trace: &'t Trace, buffers: usize) -> Result<Vec<Uses<'t>>> {
        let mut uses = vec![Uses::default(); buffers];
        let mut count = 0;
        for run in &trace.runs {
            let reads = run.step.reads.iter().map(|name| (name, false));
            for (name, is_write) in reads.chain(run.step.writes.iter().map(|name| (name, true))) {
                let (targets, whole) = self
                    .get(name)
                    .map_err(|e| e.within(format_args!("step {:?}", run.step.name)))?;
                for &target in targets {
                    if is_write {
                        uses[target].writes.push((run, *whole))
                    } else {
                        uses[target].reads.push(run)
                    }
                }
                count += targets.len();
                if count > MAX_USES {
                    return Err(Error::invalid(format!(
                        "unrolled, the program is beyond the limit of {MAX_USES} uses of buffers"
                    )));
                }
            }
        }
        Ok(uses)
    }
}

/// Whether a write that comes before a read ends the life of what the buffer held before.
///
/// One in an earlier iteration carries its value across the loop, and one in a finished loop may never have run.
/// Between roles it is enough that barriers hand the value over.
fn in_scope(write: &Run, read: &Run) -> bool {
    let handed_over = write.role != read.role && write.role != MAIN && read.role != MAIN;
    write
        .iterations
        .iter()
        .all(|trip| read.iterations.contains(trip) || handed_over && trip.synchronised)
}

impl Uses<'_> {
    fn stretches(&self, trace: &Trace) -> Vec<Stretch> {
        let mut stretches: Vec<Stretch> =
            self.writes.iter().map(|(run, _)| (run.start, run.end)).collect();
        for read in &self.reads {
            stretches.push((read.start, read.end));
            let is_done = |write: &Run| trace.precedes(write.end, read.start);
            let mut whole =
                self.writes.iter().rev().filter(|(_, whole)| *whole).map(|(run, _)| run);
            let latest = whole.find(|write| is_done(write) && in_scope(write, read));
            // The read may see any write that is neither after it nor overwritten. Each role's first covers the rest.
            let mut roles = BTreeSet::new();
            for (write, _) in &self.writes {
                let overwritten =
                    latest.is_some_and(|latest| trace.precedes(write.end, latest.start));
                if !overwritten
                    && !trace.precedes(read.end, write.start)
                    && roles.insert(write.role)
                {
                    stretches.push((write.start, read.end));
                }
            }
            // What nothing has written was there from the start.
            if !self.writes.iter().any(|(write, _)| trace.precedes(write.start, read.start)) {
                stretches.push((START, read.end));
            }
        }
        stretches.sort_by_rank(|&(from, to)| pair(from as u64, to as u64));
        stretches.dedup();
        stretches
    }
}

impl Liveness {
    pub fn new(program: &Program, buffers: &[Buffer]) -> Result<Self> {
        let names = Names::new(program, buffers)?;
        let mut liveness = Self {
            conflicts: vec![vec![false; buffers.len()]; buffers.len()],
            spans: Vec::new(),
            labels: Vec::new(),
        };
        // An order that holds in a long loop may fail in a short one, so every length counts.
        let most = trips_needed(&program.ops);
        for trips in (1..=most).rev() {
            let trace = match Trace::new(&program.ops, trips) {
                Ok(trace) => trace,
                Err(error) if trips == most => return Err(error),
                Err(_) => continue,
            };
            let stretches: Vec<_> = names
                .uses(&trace, buffers.len())?
                .iter()
                .map(|uses| uses.stretches(&trace))
                .collect();
            liveness.add_conflicts(&trace, &stretches);
            if trips >= 2 {
                liveness.draw(&trace, &stretches);
            }
        }
        Ok(liveness)
    }

    fn add_conflicts(&mut self, trace: &Trace, stretches: &[Vec<Stretch>]) {
        let apart = |a: &Stretch, b: &Stretch| trace.precedes(a.1, b.0) || trace.precedes(b.1, a.0);
        for (i, first) in stretches.iter().enumerate() {
            for (j, second) in stretches[..i].iter().enumerate() {
                let conflict = self.conflicts[i][j]
                    || first.is_empty()
                    || second.is_empty()
                    || !first.iter().all(|a| second.iter().all(|b| apart(a, b)));
                (self.conflicts[i][j], self.conflicts[j][i]) = (conflict, conflict);
            }
        }
    }

    /// Lays the trace out in time, each step taking one unit and starting as early as it may.
    fn draw(&mut self, trace: &Trace, stretches: &[Vec<Stretch>]) {
        let mut ends = vec![0u64; trace.causes.len()];
        trace.runs.iter().for_each(|run| ends[run.start] = 1);
        let mut starts = ends.clone();
        for &event in &trace.order {
            starts[event] = trace.causes[event].iter().map(|&cause| ends[cause]).max().unwrap_or(0);
            ends[event] += starts[event];
        }
        let horizon = ends.iter().copied().max().unwrap_or(0);
        let mut awaited = vec![horizon; ends.len()];
        for (causes, &start) in trace.causes.iter().zip(&starts) {
            causes.iter().for_each(|&cause| awaited[cause] = awaited[cause].min(start));
        }
        let mut labels = vec![Vec::new(); horizon as usize];
        for run in &trace.runs {
            labels[starts[run.start] as usize].push(run.step.name.as_str());
            if run.end != run.start {
                ends[run.end] = awaited[run.end];
            }
        }
        self.labels = labels.iter().map(|names| names.join(", ")).collect();
        let spans = stretches.iter().map(|stretches| {
            let mut spans: Vec<Span> =
                stretches.iter().map(|&(from, to)| starts[from]..ends[to]).collect();
            merge(&mut spans);
            if stretches.is_empty() { vec![ALWAYS] } else { spans }
        });
        self.spans = spans.collect();
    }
}
