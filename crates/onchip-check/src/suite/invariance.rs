//! Compares the bits that a token gets in different calls.

use std::collections::HashMap;

use onchip::Result;

use super::call::{Action, Call};
use super::judge::{Findings, Judge};
use super::placed::Placer;
use crate::cases::{Lengths, Recipe};
use crate::problem::Problem;

/// One named call.
pub(super) type Step<'c> = (&'static str, &'c Recipe, Problem);

/// `judge` is for the first call. Any token that comes again must get the bits that it got before.
pub(super) fn run(
    placer: Placer<'_>,
    steps: &[Step<'_>],
    mut judge: Judge<'_>,
    findings: &mut Findings,
) -> Result<()> {
    let mut seen: HashMap<(usize, i64), (&str, Vec<f32>)> = HashMap::new();
    for (name, recipe, problem) in steps {
        let Lengths::Cached(cache) = &recipe.lengths else { continue };
        let call = Call::new(problem, recipe.staging, placer)?;
        let mut outputs = call.forward_outputs()?;
        let kernel = call.forward(&mut outputs, Action::Prepare)?.kernel().to_owned();
        judge
            .run(&mut outputs, findings, |outputs| call.forward(outputs, Action::Run).map(drop))?;
        judge = Judge { expected: None, runs: 1, ..judge };
        let [out, lse] =
            [&outputs[0], &outputs[1]].map(|x| x.image().map(|image| x.values(&image)));
        let (out, lse, heads) = (out?, lse?, problem.heads());
        let (width, mut changes) = (heads * problem.value_dim(), Vec::new());
        for (index, sequence) in cache.sequences.iter().enumerate() {
            for (position, token) in
                (sequence.length as i64 - sequence.new as i64..).zip(problem.queries_of(index))
            {
                let mut row = out[token * width..][..width].to_vec();
                row.extend((0..heads).map(|head| lse[problem.lse_position(token, head)]));
                let (earlier, first) =
                    seen.entry((sequence.text, position)).or_insert((name, row.clone()));
                let at = (0..row.len()).find(|&at| row[at].to_bits() != first[at].to_bits());
                changes.extend(at.map(|at| {
                    let tensor = if at < width { "out" } else { "lse" };
                    format!(
                        "{tensor} at position {position} is {}, but was {} in \"{earlier}\"",
                        row[at], first[at]
                    )
                }));
            }
        }
        if let Some(change) = changes.first() {
            findings.faults.push(format!(
                "{} tokens changed in \"{name}\" ({kernel}): {change}",
                changes.len()
            ));
        }
        if findings.kernel.is_empty() {
            findings.kernel = kernel;
        }
    }
    Ok(())
}
