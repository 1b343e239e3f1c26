//! Running the cases on a device.

mod append;
mod call;
mod invariance;
mod judge;
mod layer;
mod outcome;
mod placed;
mod quantised;
#[cfg(test)]
mod tests;
mod trial;
mod variant;
mod wide;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use onchip::{DeviceId, DeviceOptions, ErrorKind, Location, Result};
use rayon::prelude::*;

pub use outcome::{Event, Outcome, Status, Summary};

use crate::cases::{self, Case, Kind, Recipe};
use crate::expected::Expected;
use crate::random::Random;
use judge::Findings;
use trial::{Job, Pass, Settings, Trial};
use variant::Variant;

/// Cases whose right answers are held in memory at once, for each thread that works them out.
const CASES_PER_THREAD: usize = 8;

/// Few, since a GPU compiles kernels for nearly every one.
const USUAL_SEEDS: Range<u64> = 0..8;

/// The kinds of device, such as `cuda`, that `ONCHIP_REQUIRE` lists. Their absence is a failure, not a skip.
pub fn required_devices() -> Vec<String> {
    let list = std::env::var("ONCHIP_REQUIRE").unwrap_or_default().to_lowercase();
    list.split(',').map(str::trim).filter(|kind| !kind.is_empty()).map(Into::into).collect()
}

/// A choice of cases, and of how to run them. The default is all of them, in every kernel family.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Suite {
    /// Runs only this kernel family.
    pub family: Option<String>,
    /// Runs only the cases whose name contains one of these; all, if there are none.
    pub filters: Vec<String>,
    /// Runs a small subset that still touches every option, for use under a memory checker.
    pub quick: bool,
    /// Each draws one `random/` case of every kind. The default is `0..8`.
    pub seeds: Option<Range<u64>>,
    /// For an emulator: shortens each attention case to this much work, and leaves out any case that is still
    /// more. A case's work is its multiply-adds, plus 32 for each score and each element.
    pub max_work: Option<usize>,
    /// Starts no case but the first once this has passed. Those of `quick` go first, then the rest by their work.
    pub time_limit: Option<Duration>,
    /// Leaves out the backward pass.
    pub forward_only: bool,
    /// How many runs of each `same-bits/` case must agree, if more than the two that every case gets.
    pub repeat: usize,
    /// What the device is opened with, besides the family.
    pub device_options: DeviceOptions,
}

impl Suite {
    /// The names of the chosen cases.
    pub fn case_names(&self) -> Vec<String> {
        self.cases().into_iter().map(|case| case.name).collect()
    }

    /// Runs the chosen cases. It is an error only if the device cannot be opened.
    pub fn run(&self, device: DeviceId, tell: &mut dyn FnMut(Event<'_>)) -> Result<Summary> {
        let start = Instant::now();
        let variants = variant::open(device, &self.device_options, self.family.as_deref())?;
        let mut cases = self.cases();
        if self.time_limit.is_some() {
            cases.sort_by_cached_key(|case| (!case.quick, case.work()));
        }
        if variants.iter().any(|variant| variant.device.location() != Location::Host) {
            self.warm(&cases, &variants, tell);
        }
        let mut summary = Summary { cases_not_run: cases.len(), ..Summary::default() };
        for group in cases.chunks(CASES_PER_THREAD * rayon::current_num_threads()) {
            let solve = |case| {
                let trial = Trial::new(case, self.settings(case));
                (case, trial.solve(), trial)
            };
            for (case, expected, trial) in group.par_iter().map(solve).collect::<Vec<_>>() {
                summary.cases_not_run -= 1;
                if !self.run_case(case, &trial, expected.as_ref(), &variants, &mut summary, tell) {
                    return Ok(summary);
                }
                if self.time_limit.is_some_and(|limit| start.elapsed() > limit) {
                    summary.cases_out_of_time = std::mem::take(&mut summary.cases_not_run);
                    return Ok(summary);
                }
            }
        }
        Ok(summary)
    }

    fn cases(&self) -> Vec<Case> {
        let named = |case: &Case| self.filters.iter().any(|text| case.name.contains(text));
        let chosen =
            |case: &Case| (case.quick || !self.quick) && (self.filters.is_empty() || named(case));
        let fit = |case: Case| case.within(self.max_work.unwrap_or(usize::MAX));
        let drawn = cases::drawn(self.seeds.clone().unwrap_or(USUAL_SEEDS));
        cases::all().into_iter().chain(drawn).filter_map(fit).filter(chosen).collect()
    }

    fn settings(&self, case: &Case) -> Settings {
        let runs = if case.is_about_bits() { self.repeat.max(2) } else { 2 };
        Settings { backward: !self.forward_only, tight: self.quick, runs }
    }

    /// One job for each kernel. Families come one after another because they share some kernels,
    /// and a thread that asks for one that is being compiled only waits.
    ///
    /// A layer's kernels also depend on sizes in ways that only a back end knows. So once the cases that are
    /// likely to differ have had their turn, all the others have theirs.
    fn compile_jobs<'a>(
        &self,
        cases: &'a [Case],
        variants: &'a [Variant],
    ) -> Vec<(Job<'a>, &'a Variant)> {
        let (mut jobs, mut others) = (Vec::new(), Vec::new());
        for (variant, backward) in variants.iter().flat_map(|x| [(x, true), (x, false)]) {
            let mut seen = HashSet::new();
            for case in cases.iter().filter(|case| takes(variant, case)) {
                let has_pass = |x: &&Recipe| !backward || (x.backward && !self.forward_only);
                let recipes = case.attention_recipes().into_iter().filter(has_pass);
                let new = recipes.filter(|recipe| seen.insert(recipe.kernel_key()));
                jobs.extend(new.map(|recipe| (Job::Attention { recipe, backward }, variant)));
                match &case.kind {
                    Kind::Append(recipe) if !backward && seen.insert(recipe.kernel_key()) => {
                        jobs.push((Job::Append(recipe), variant));
                    }
                    Kind::Layer(recipe) if !backward => {
                        let list =
                            if seen.insert(recipe.kernel_key()) { &mut jobs } else { &mut others };
                        list.push((Job::Layer(recipe), variant));
                    }
                    _ => {}
                }
            }
        }
        // Neighbouring cases are the likeliest to share a kernel.
        let mut random = Random::new(0);
        others.sort_by_cached_key(|_| random.bits());
        jobs.extend(others);
        jobs
    }

    /// Compiles on all cores.
    fn warm(&self, cases: &[Case], variants: &[Variant], tell: &mut dyn FnMut(Event<'_>)) {
        let (jobs, start) = (self.compile_jobs(cases, variants), Instant::now());
        let (count, threads) = (jobs.len(), rayon::current_num_threads());
        tell(Event::Progress(&format!("preparing {count} passes on {threads} threads")));
        let (finished, progress) = mpsc::channel();
        let compile = move |(job, variant): (Job<'_>, &Variant)| {
            // The case itself reports any error, with its name.
            let _ = job.compile(&variant.device);
            let _ = finished.send(());
        };
        std::thread::scope(|scope| {
            scope.spawn(|| jobs.into_iter().par_bridge().for_each(compile));
            let mut told = start;
            for (done, ()) in (1..).zip(progress) {
                if done == count || told.elapsed() > Duration::from_secs(5) {
                    told = Instant::now();
                    tell(Event::Progress(&format!(
                        "prepared {done} of {count} in {:.1?}",
                        told - start
                    )));
                }
            }
        });
    }

    /// Returns whether the device can still be used.
    fn run_case(
        &self,
        case: &Case,
        trial: &Trial<'_>,
        expected: Option<&Expected>,
        variants: &[Variant],
        summary: &mut Summary,
        tell: &mut dyn FnMut(Event<'_>),
    ) -> bool {
        let mut earlier: Vec<(&str, &str, Findings)> = Vec::new();
        for variant in variants.iter().filter(|variant| takes(variant, case)) {
            tell(Event::Starting { case: &case.name, family: &variant.label });
            let mut settings = self.settings(case);
            if variant.twin.is_some() {
                settings.runs = 2;
            }
            let mut usable = true;
            trial.run(&variant.device, expected, settings, &mut |pass| {
                usable &= !trial::breaks_device(&pass);
                let twin = earlier.iter().find(|(label, name, _)| {
                    Some(*label) == variant.twin.as_deref() && *name == pass.0
                });
                let outcome = Outcome {
                    case: case.name.clone(),
                    family: variant.label.clone(),
                    pass: pass.0,
                    kernel: pass.1.kernel.clone(),
                    status: status(&pass, case, variant, twin.map(|(.., findings)| findings)),
                    nearest: pass.1.nearest,
                };
                tell(Event::Finished(&outcome));
                summary.outcomes.push(outcome);
                earlier.push((&variant.label, pass.0, pass.1));
            });
            if !usable {
                return false;
            }
        }
        true
    }
}

fn takes(variant: &Variant, case: &Case) -> bool {
    match &case.kind {
        _ if variant.twin.is_some() => case.is_about_bits(),
        // Less memory only takes stages from a product, which is not worth compiling each one again for.
        Kind::Layer(recipe) if variant.is_small => case.quick || recipe.tiles.is_some(),
        _ => true,
    }
}

fn status(
    (_, findings, result): &Pass,
    case: &Case,
    variant: &Variant,
    twin: Option<&Findings>,
) -> Status {
    let is_elsewhere = case.is_for_a_cpu() && variant.device.location() != Location::Host;
    match (result, twin) {
        (Err(error), _) => match error.kind() {
            ErrorKind::Unsupported if !variant.serves_all || case.is_optional() || is_elsewhere => {
                Status::Skipped(error.to_string())
            }
            ErrorKind::OutOfMemory => Status::Skipped(error.to_string()),
            _ => Status::Failed(error.to_string()),
        },
        _ if !findings.faults.is_empty() => Status::Failed(findings.faults.join("; ")),
        (_, Some(twin)) if twin.images != findings.images => match twin.kernel == findings.kernel {
            true => Status::Failed("the bits differ with memory reuse on and off".into()),
            false => Status::Skipped(
                "within tolerance, but other tiles fit without reuse, so bits were not compared"
                    .into(),
            ),
        },
        _ => Status::Passed,
    }
}
