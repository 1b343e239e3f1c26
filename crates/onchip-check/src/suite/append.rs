//! Runs an append, and judges every byte of the cache.

use std::collections::BTreeMap;

use onchip::{Kv, KvAppend, Report, Result};

use super::call::{Action, Call, Views};
use super::judge::Findings;
use super::placed::{Placed, Placer};
use super::quantised;
use crate::cases::{AppendRecipe, Arrangement, Staging};
use crate::problem::Problem;
use crate::reference::rope;
use crate::serving::Serving;
use crate::tensor::Tensor;

/// The codes and the scales of the keys, and of the values.
const NAMES: [[&str; 2]; 2] = [["k", "k_blocks"], ["v", "v_blocks"]];

/// The cache, and the new keys and values.
type Tensors = (Problem, [Tensor; 2]);

/// An append on a device.
struct Append<'a> {
    call: Call<'a>,
    serving: &'a Serving,
    new: [Placed; 2],
    sizes: [usize; 2],
    /// The cache's tensors, and then any scratch memory.
    outputs: Vec<Placed>,
}

impl<'a> Append<'a> {
    fn new(placer: Placer<'a>, staging: Staging, (problem, new): &'a Tensors) -> Result<Self> {
        let mut call = Call::new(problem, staging, placer)?;
        Ok(Self {
            outputs: NAMES.as_flattened().iter().filter_map(|name| call.take(name)).collect(),
            serving: problem.serving.as_ref().expect("an append case has a cache"),
            sizes: new.each_ref().map(|tokens| tokens.axes()[3]),
            new: [call.placer.input("new_k", &new[0])?, call.placer.input("new_v", &new[1])?],
            call,
        })
    }

    fn launch(&mut self, action: Action) -> Result<Report> {
        let Self { call, serving, new, sizes, outputs } = self;
        let mut views = Views::new(outputs)?;
        let [k, v] =
            [0, 1].map(|side| match (views.require(NAMES[side][0]), views.take(NAMES[side][1])) {
                (codes, Some(scales)) => Kv::quantized(codes, scales, sizes[side]),
                (floats, None) => Kv::floats(floats),
            });
        let mut append = KvAppend::new(new[0].view()?, new[1].view()?);
        append = call.indices("kv_lengths")?.into_iter().fold(append, KvAppend::kv_lengths);
        append = call.indices("page_table")?.into_iter().fold(append, KvAppend::page_table);
        append = call.indices("cu_seqlens_q")?.into_iter().fold(append, KvAppend::packed);
        append = call.input("k_scale")?.into_iter().fold(append, KvAppend::k_scale);
        append = call.input("v_scale")?.into_iter().fold(append, KvAppend::v_scale);
        append = serving.rope.iter().fold(append, KvAppend::rope);
        append = views.take("scratch").into_iter().fold(append, KvAppend::scratch);
        match action {
            Action::Prepare => append.prepare(call.placer.device, &k.view(), &v.view()),
            Action::Run => append.run_into(call.placer.device, k, v),
        }
    }

    fn images(&self) -> Result<Vec<Vec<u8>>> {
        self.outputs.iter().map(Placed::image).collect()
    }
}

pub(super) fn compile(placer: Placer<'_>, recipe: &AppendRecipe, tensors: &Tensors) -> Result<()> {
    let staging = Staging { arrangement: Arrangement::Dense, ..recipe.cache.staging };
    Append::new(placer, staging, tensors)?.launch(Action::Prepare).map(drop)
}

pub(super) fn run(
    placer: Placer<'_>,
    recipe: &AppendRecipe,
    tensors: &Tensors,
    findings: &mut Findings,
) -> Result<()> {
    let mut append = Append::new(placer, recipe.cache.staging, tensors)?;
    let before = append.images()?;
    let mut wanted = [BTreeMap::new(), BTreeMap::new()];
    if recipe.cache.is_refused_on(placer.device.location()) {
        findings.require_refusal(append.launch(Action::Run))?;
    } else {
        let report = append.launch(Action::Prepare)?;
        findings.kernel = report.kernel().into();
        append.outputs.extend(append.call.scratch(report.scratch_bytes())?);
        append.launch(Action::Run)?;
        wanted = [0, 1].map(|side| exact_heads(tensors, append.serving, side));
    }
    let after = append.images()?;
    findings
        .faults
        .extend(append.outputs.iter().zip(&after).filter_map(|(x, image)| x.trespass(image)));

    let (problem, serving) = (&tensors.0, append.serving);
    for (side, codes) in [&problem.k, &problem.v].into_iter().enumerate() {
        let mut read = |name: &str, like: &Tensor| {
            let index = append.outputs.iter().position(|x| x.name == name).expect("it was placed");
            let placed = &append.outputs[index];
            let mut stray = placed.changed_lines(&before[index], &after[index]);
            stray.retain(|line| !wanted[side].contains_key(line));
            findings.faults.extend(stray.first().map(|&line| {
                format!(
                    "{} other heads of {name} changed, first {:?}",
                    stray.len(),
                    index_of(line, codes)
                )
            }));
            Tensor {
                dtype: like.dtype,
                shape: like.shape.clone(),
                values: placed.values(&after[index]),
            }
        };
        let [name, scales_name] = NAMES[side];
        let scales = serving.block_scales.as_ref().map(|scales| read(scales_name, &scales[side]));
        let codes = read(name, codes);
        let computed = scales.is_some()
            || serving.factors[1 + side].is_some()
            || (side == 0 && serving.rope.is_some());
        let mut faults = wanted[side].iter().filter_map(|(&line, exact)| {
            let fault = quantised::fault(&codes, scales.as_ref(), line, exact, computed)?;
            Some(format!("{name}{:?} {fault}", index_of(line, &codes)))
        });
        if let Some(first) = faults.next() {
            findings.faults.push(format!(
                "{first}, {} of {} heads bad",
                1 + faults.count(),
                wanted[side].len()
            ));
        }
    }
    Ok(())
}

/// What each head that is written should hold before it is quantised, by its line in the cache.
fn exact_heads(
    (problem, new): &Tensors,
    serving: &Serving,
    side: usize,
) -> BTreeMap<usize, Vec<f64>> {
    let (mut heads, kv_heads) = (BTreeMap::new(), problem.k.axes()[2]);
    for sequence in 0..problem.batch() {
        let tokens = problem.queries_of(sequence);
        let first =
            serving.kv_lengths.as_ref().map_or(0, |x| i64::from(x[sequence]) - tokens.len() as i64);
        for (position, token) in (first..).zip(tokens) {
            let slot = usize::try_from(position)
                .ok()
                .and_then(|at| serving.slot(&problem.k, sequence, at));
            let Some(slot) = slot else { continue };
            for head in 0..kv_heads {
                let factor = serving.factor(1 + side, sequence, head);
                let given = new[side].line(token * kv_heads + head);
                let mut line: Vec<_> = given.iter().map(|&x| f64::from(x) / factor).collect();
                serving
                    .rope
                    .iter()
                    .filter(|_| side == 0)
                    .for_each(|rope| rope::turn(&mut line, rope, position));
                heads.insert(slot * kv_heads + head, line);
            }
        }
    }
    heads
}

fn index_of(line: usize, cache: &Tensor) -> [usize; 3] {
    let [_, slots, heads, _] = cache.axes();
    [line / heads / slots, line / heads % slots, line % heads]
}
