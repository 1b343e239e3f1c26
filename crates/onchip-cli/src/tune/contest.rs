//! Compiles, checks and times the choices for each kernel of one variant.

use std::time::Duration;

use onchip::{AttentionSpec, Device, DeviceOptions, cuda};
use onchip_plan::Target;
use rayon::prelude::*;

use super::ranking::{self, Timed};
use crate::bench::data::Data;
use crate::bench::shape::Shape;
use crate::bench::verify::Sample;
use crate::bench::workload::{Task, Workload};
use crate::common::{Error, Result};

/// So many of the quickest meet the default again.
const FINALISTS: usize = 4;
/// Each heat, and each final, gets about this long on each shape, and at least so many runs.
const HEAT: (Duration, usize) = (Duration::from_millis(1), 2);
const FINAL: (Duration, usize) = (Duration::from_millis(500), 18);
const MOST_RUNS: usize = 100;

pub struct Contest<'a> {
    device: &'a Device,
    target: &'a Target,
    spec: AttentionSpec,
    timed: Vec<Workload<'a>>,
    checked: (Workload<'a>, Sample),
}

pub struct Outcome {
    pub computes: String,
    pub default: String,
    pub winner: String,
    /// Quickest first, as are the others, which were timed only briefly.
    pub finalists: Vec<Timed>,
    pub others: Vec<Timed>,
    /// Labels, with the reason that they were not timed.
    pub failures: Vec<(String, String)>,
}

impl<'a> Contest<'a> {
    pub fn new(
        device: &'a Device,
        target: &'a Target,
        spec: AttentionSpec,
        task: Task,
        shapes: &[Shape],
        data: &'a Data,
    ) -> Result<Self> {
        let workload = |&shape: &Shape| Workload::new(device, shape, task, data);
        let mut checked = workload(&awkward(shapes[0]))?;
        if checked.spec(device)? != spec {
            checked = workload(&shapes[0])?;
        }
        let (sample, timed) =
            (checked.sample()?, shapes.iter().map(workload).collect::<Result<_>>()?);
        Ok(Self { device, target, spec, timed, checked: (checked, sample) })
    }

    /// Tunes the kernels one after another, each beside the best so far of the rest.
    pub fn run(&self, limits: &DeviceOptions) -> Result<Vec<Outcome>> {
        let explanation = cuda::explain(&self.spec, self.target, limits)?;
        let kernels = explanation.kernels().iter().filter(|kernel| kernel.choices().len() > 1);
        // What an earlier tuning picked must win again.
        let default = |all: DeviceOptions, kernel: &cuda::Kernel| {
            all.pick(kernel.computes(), &kernel.choices()[0])
        };
        let mut options = kernels.clone().fold(limits.clone(), default);
        let tune = |kernel: &cuda::Kernel| {
            let outcome = self.tune(kernel, &options)?;
            options = options.clone().pick(&outcome.computes, &outcome.winner);
            Ok(outcome)
        };
        kernels.map(tune).collect()
    }

    fn tune(&self, kernel: &cuda::Kernel, options: &DeviceOptions) -> Result<Outcome> {
        let (computes, default) = (kernel.computes(), &kernel.choices()[0]);
        let (id, spec) = (self.device.id(), self.spec);
        let open = |label: &String| {
            let device = Device::open(id, &options.clone().pick(computes, label))?;
            device.warm(&spec).map(|_| device)
        };
        let opened: Vec<_> = kernel.choices().par_iter().map(open).collect();

        let (mut entrants, mut heats, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for (label, device) in kernel.choices().iter().zip(opened) {
            let (workload, sample) = &self.checked;
            let checked = device
                .map_err(Error::from)
                .and_then(|device| workload.check(&device, sample).map(|()| device));
            match checked {
                Ok(device) => {
                    heats.extend(self.race(&[(label, &device)], HEAT)?);
                    entrants.push((label, device));
                }
                Err(cause) if label == default => return Err(cause),
                Err(cause) => failures.push((label.clone(), cause.to_string())),
            }
        }
        ranking::quickest_first(&mut heats);
        let mut others = heats.split_off(FINALISTS.min(heats.len()));
        others.retain(|timed| timed.label != *default);
        let in_final =
            entrants.iter().filter(|(label, _)| others.iter().all(|timed| timed.label != **label));
        let mut finalists = self
            .race(&in_final.map(|(label, device)| (*label, device)).collect::<Vec<_>>(), FINAL)?;
        ranking::quickest_first(&mut finalists);
        let winner = ranking::winner(&finalists, default).into();
        Ok(Outcome {
            computes: computes.into(),
            default: default.clone(),
            winner,
            finalists,
            others,
            failures,
        })
    }

    /// The entrants take turns, there and back, so that a card that slows as it warms favours none.
    fn race(
        &self,
        entrants: &[(&String, &Device)],
        (length, least_runs): (Duration, usize),
    ) -> Result<Vec<Timed>> {
        let mut results: Vec<_> = entrants
            .iter()
            .map(|&(label, _)| Timed { label: label.clone(), times: Vec::new() })
            .collect();
        for workload in &self.timed {
            let passes =
                entrants.iter().map(|(_, device)| Ok(workload.passes(device)?.swap_remove(0)));
            let mut passes = passes.collect::<Result<Vec<_>>>()?;
            let (mut times, mut spent) = (vec![Vec::new(); entrants.len()], Duration::ZERO);
            while times[0].len() < least_runs || (spent < length && times[0].len() < MOST_RUNS) {
                for index in (0..entrants.len()).chain((0..entrants.len()).rev()) {
                    let time = entrants[index].1.time(|| passes[index].run())?;
                    times[index].push(time);
                    spent += time;
                }
            }
            results
                .iter_mut()
                .zip(times)
                .for_each(|(result, times)| result.times.push(ranking::settled(times)));
        }
        Ok(results)
    }
}

/// A small shape of the same variant, which no tile divides, with more tiles than a card has multiprocessors.
fn awkward(shape: Shape) -> Shape {
    const TOKENS: usize = 421;
    let group = shape.heads / shape.kv_heads;
    let kv_heads = 16_usize.div_ceil(group);
    let (queries, keys) =
        if shape.queries < TOKENS { (shape.queries, 1999) } else { (TOKENS, TOKENS) };
    Shape { batch: 3, queries, keys, heads: kv_heads * group, kv_heads, ..shape }
}
