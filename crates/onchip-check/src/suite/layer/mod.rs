//! Runs the layer's cases.

mod call;
mod quantise;
#[cfg(test)]
mod tests;

use onchip::Result;

pub(super) use quantise::run as quantise;

use super::call::Action;
use super::judge::{Findings, Judge};
use super::placed::Placer;
use crate::cases::{LayerData, LayerRecipe};
use call::Call;

/// Compiles the case's kernels, and launches nothing.
pub(super) fn compile(placer: Placer<'_>, recipe: &LayerRecipe, data: &LayerData) -> Result<()> {
    let call = Call::new(placer, recipe, data, &mut Findings::default())?;
    call.launch(&mut call.outputs()?, Action::Prepare).map(drop)
}

pub(super) fn run(
    placer: Placer<'_>,
    recipe: &LayerRecipe,
    data: &LayerData,
    judge: Judge<'_>,
    findings: &mut Findings,
) -> Result<()> {
    let call = Call::new(placer, recipe, data, findings)?;
    let mut outputs = call.outputs()?;
    // Results that are changed in place must start each run as they did the first.
    let starts = outputs
        .iter()
        .map(|output| call.start_of(&output.name).map(|_| output.image()).transpose());
    let starts = starts.collect::<Result<Vec<_>>>()?;
    let report = call.launch(&mut outputs, Action::Prepare)?;
    findings.kernel = report.kernel().into();
    if recipe.scratch {
        outputs.push(placer.scratch(report.scratch_bytes())?);
    }
    judge.run(&mut outputs, findings, |outputs| {
        for (output, start) in outputs.iter_mut().zip(&starts) {
            start.iter().try_for_each(|image| output.upload(image))?;
        }
        call.launch(outputs, Action::Run).map(drop)
    })
}
