//! One case with its data and right answers, ready for any device.

use onchip::{Device, ErrorKind, Merge, Report, Result};

use super::call::{Action, Call};
use super::judge::{Findings, Judge};
use super::placed::{Placed, Placer};
use super::{append, invariance, layer, wide};
use crate::cases::{
    AppendRecipe, Arrangement, BadOffsets, Case, Kind, LayerData, LayerRecipe, MergeRecipe,
    QuantiseRecipe, Recipe,
};
use crate::expected::Expected;
use crate::problem::Problem;
use crate::random::Random;
use crate::tensor::Tensor;

/// Elements of NaN on each side of a tensor: a whole number of any alignment that a kernel may want.
const MARGIN: usize = 512;

/// What a run of the suite asks of each case.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub backward: bool,
    /// Tensors fill their buffers, so that a memory checker sees any step outside them.
    pub tight: bool,
    /// How many runs must give the same bits.
    pub runs: usize,
}

/// A pass's name, what was found in it, and whether it ran to its end.
pub(super) type Pass = (&'static str, Findings, Result<()>);

/// After a driver error, every later call on the device would fail too.
pub(super) fn breaks_device((.., result): &Pass) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Driver)
}

/// A kernel to compile ahead.
pub(super) enum Job<'c> {
    Attention { recipe: &'c Recipe, backward: bool },
    Append(&'c AppendRecipe),
    Layer(&'c LayerRecipe),
}

impl Job<'_> {
    /// Any error will come again when the case runs.
    pub fn compile(&self, device: &Device) -> Result<()> {
        let placer = Placer { device, arrangement: Arrangement::Dense, only: &[], margin: 0 };
        let mut random = Random::new(0);
        match *self {
            Self::Attention { recipe, .. } if recipe.staging.arrangement == Arrangement::Far => {
                Ok(())
            }
            Self::Attention { recipe, backward } => {
                let problem = recipe.problem(&mut random);
                let call = Call::new(&problem, recipe.staging, placer)?;
                let mut saved = call.forward_outputs()?;
                match backward {
                    false => call.forward(&mut saved, Action::Prepare),
                    true => call.backward(&saved, &mut call.backward_outputs()?, Action::Prepare),
                }
                .map(drop)
            }
            Self::Append(recipe) => append::compile(placer, recipe, &recipe.tensors(&mut random)),
            Self::Layer(recipe) if recipe.arrangements.iter().any(|x| x.1 == Arrangement::Far) => {
                Ok(())
            }
            Self::Layer(recipe) => layer::compile(placer, recipe, &recipe.data(&mut random)),
        }
    }
}

pub(super) enum Trial<'c> {
    Attention { recipe: &'c Recipe, problem: Box<Problem> },
    Merge { recipe: &'c MergeRecipe, parts: Vec<[Tensor; 2]> },
    Append { recipe: &'c AppendRecipe, tensors: Box<(Problem, [Tensor; 2])> },
    Invariance(Vec<invariance::Step<'c>>),
    WideBatch,
    Layer { recipe: &'c LayerRecipe, data: Box<LayerData> },
    Quantise { recipe: &'c QuantiseRecipe, weights: Tensor },
}

impl<'c> Trial<'c> {
    pub fn new(case: &'c Case, settings: Settings) -> Self {
        let mut random = Random::named(&case.name);
        match &case.kind {
            Kind::Attention(recipe) => {
                let mut problem = Box::new(recipe.problem(&mut random));
                if !settings.backward {
                    (problem.d_out, problem.d_lse) = (None, None);
                }
                Self::Attention { recipe, problem }
            }
            Kind::Merge(recipe) => Self::Merge { recipe, parts: recipe.parts(&mut random) },
            Kind::Append(recipe) => {
                Self::Append { recipe, tensors: Box::new(recipe.tensors(&mut random)) }
            }
            // Each call starts from the same seed, so a token has the same data in all.
            Kind::Invariance(calls) => Self::Invariance(
                calls
                    .iter()
                    .map(|(name, recipe)| (*name, recipe, recipe.problem(&mut random.clone())))
                    .collect(),
            ),
            Kind::WideBatch => Self::WideBatch,
            Kind::Layer(recipe) => Self::Layer { recipe, data: Box::new(recipe.data(&mut random)) },
            Kind::Quantise(recipe) => {
                Self::Quantise { recipe, weights: recipe.weights(&mut random) }
            }
        }
    }

    /// The reference's results, where it has any.
    pub fn solve(&self) -> Option<Expected> {
        match self {
            Self::Attention { recipe, problem } => (recipe.bad_offsets
                != Some(BadOffsets::Senseless))
            .then(|| Expected::against(problem, recipe.yardstick())),
            Self::Merge { parts, .. } => Some(Expected::of_merge(parts)),
            Self::Invariance(steps) => Some(Expected::of(&steps[0].2)),
            Self::Layer { recipe, data } => {
                Some(Expected::of_layer_case(&data.layer, recipe.exact))
            }
            Self::Append { .. } | Self::WideBatch | Self::Quantise { .. } => None,
        }
    }

    /// Runs each pass in turn, and hands it to `report` at once.
    pub fn run(
        &self,
        device: &Device,
        expected: Option<&Expected>,
        settings: Settings,
        report: &mut dyn FnMut(Pass),
    ) {
        let placer = placer(device, settings);
        let judge = |answers| Judge { expected, answers, runs: settings.runs };
        match self {
            Self::Attention { recipe, problem } => match Call::new(problem, recipe.staging, placer)
            {
                Ok(call) if recipe.is_refused_on(device.location()) => {
                    report(pass("forward", |findings| refuses_offsets(&call, findings)));
                }
                Ok(call) => attention(&call, recipe, problem, judge(&recipe.answers), report),
                Err(error) => report(("forward", Findings::default(), Err(error))),
            },
            Self::Merge { recipe, parts } => report(pass("merge", |findings| {
                let placer = Placer { arrangement: recipe.arrangement, ..placer };
                merge(placer, parts, judge(&recipe.answers), findings)
            })),
            Self::Append { recipe, tensors } => {
                report(pass("append", |findings| append::run(placer, recipe, tensors, findings)));
            }
            Self::Invariance(steps) => report(pass("forward", |findings| {
                invariance::run(placer, steps, judge(&[]), findings)
            })),
            Self::WideBatch => {
                let name = if settings.backward { "backward" } else { "forward" };
                report(pass(name, |findings| wide::run(device, settings.backward, findings)));
            }
            Self::Layer { recipe, data } => report(pass(recipe.operation.name(), |findings| {
                layer::run(placer, recipe, data, judge(&recipe.answers), findings)
            })),
            Self::Quantise { recipe, weights } => report(pass("quantise", |findings| {
                layer::quantise(placer, recipe, weights, findings)
            })),
        }
    }
}

fn placer(device: &Device, settings: Settings) -> Placer<'_> {
    let margin = if settings.tight { 0 } else { MARGIN };
    Placer { device, arrangement: Arrangement::Dense, only: &[], margin }
}

fn pass(name: &'static str, run: impl FnOnce(&mut Findings) -> Result<()>) -> Pass {
    let mut findings = Findings::default();
    let result = run(&mut findings);
    (name, findings, result)
}

fn attention(
    call: &Call<'_>,
    recipe: &Recipe,
    problem: &Problem,
    mut judge: Judge<'_>,
    report: &mut dyn FnMut(Pass),
) {
    if judge.expected.is_none() {
        judge.runs = 1;
    }
    let mut saved = Vec::new();
    let forward = pass("forward", |findings| {
        saved = call.forward_outputs()?;
        judged(call, judge, &mut saved, findings, |outputs, action| call.forward(outputs, action))
    });
    let sound = forward.1.faults.is_empty() && forward.2.is_ok();
    let broken = breaks_device(&forward);
    report(forward);
    if problem.d_out.is_none() || broken || saved.is_empty() {
        return;
    }
    if !recipe.options.deterministic {
        judge.runs = 1;
    }
    report(pass("backward", |findings| {
        // A fault in the forward pass is not to hide whether the backward pass has one of its own.
        if let Some(expected) = judge.expected.filter(|_| !sound) {
            let results = ["out", "lse"].into_iter().filter_map(|name| expected.tensor(name));
            saved =
                results.map(|x| call.placer.input(x.name, &x.rounded())).collect::<Result<_>>()?;
        }
        let launch = |outputs: &mut [Placed], action| call.backward(&saved, outputs, action);
        judged(call, judge, &mut call.backward_outputs()?, findings, launch)
    }));
}

fn judged(
    call: &Call<'_>,
    judge: Judge<'_>,
    outputs: &mut Vec<Placed>,
    findings: &mut Findings,
    launch: impl Fn(&mut [Placed], Action) -> Result<Report>,
) -> Result<()> {
    let report = launch(outputs, Action::Prepare)?;
    findings.kernel = report.kernel().into();
    outputs.extend(call.scratch(report.scratch_bytes())?);
    judge.run(outputs, findings, |outputs| launch(outputs, Action::Run).map(drop))
}

fn refuses_offsets(call: &Call<'_>, findings: &mut Findings) -> Result<()> {
    findings.require_refusal(call.forward(&mut call.forward_outputs()?, Action::Run))
}

fn merge(
    placer: Placer<'_>,
    parts: &[[Tensor; 2]],
    judge: Judge<'_>,
    findings: &mut Findings,
) -> Result<()> {
    let place = |(index, [out, lse]): (usize, &[Tensor; 2])| {
        Ok((
            placer.input(&format!("outs[{index}]"), out)?,
            placer.input(&format!("lses[{index}]"), lse)?,
        ))
    };
    let placed = parts.iter().enumerate().map(place).collect::<Result<Vec<_>>>()?;
    let views = placed.iter().map(|(out, lse)| Ok((out.view()?, lse.view()?)));
    let merge = Merge::new(views.collect::<Result<Vec<_>>>()?);
    let [out, lse] = &parts[0];
    let mut outputs = [
        placer.output("out", out.dtype, &out.shape)?,
        placer.output("lse", lse.dtype, &lse.shape)?,
    ];
    findings.kernel =
        merge.prepare(placer.device, outputs[0].view()?, outputs[1].view()?)?.kernel().into();
    judge.run(&mut outputs, findings, |outputs| {
        let (out, lse) = outputs.split_at_mut(1);
        merge.run_into(placer.device, out[0].view_mut()?, lse[0].view_mut()?).map(drop)
    })
}
