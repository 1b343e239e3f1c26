//! Runs one pass and judges what it wrote.

use onchip::{DType, ErrorKind, Result};

use super::placed::Placed;
use crate::cases::Answer;
use crate::expected::{Expected, distance};
use crate::number::ulp;

/// What was found in one pass of one case.
#[derive(Default)]
pub(super) struct Findings {
    pub kernel: String,
    pub faults: Vec<String>,
    /// The tensor that came nearest to its tolerance, and the share of it that it used.
    pub nearest: Option<(&'static str, f64)>,
    /// The bytes of each result, if the pass promises the same ones every time.
    pub images: Vec<Vec<u8>>,
}

impl Findings {
    /// Takes the result of a call with bad indices in host memory.
    pub fn require_refusal<T>(&mut self, result: Result<T>) -> Result<()> {
        match result {
            Ok(_) => self.faults.push("bad indices in host memory were accepted".into()),
            Err(error) if error.kind() == ErrorKind::InvalidInput => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// What a pass is held to.
#[derive(Clone, Copy)]
pub(super) struct Judge<'a> {
    /// `None` where any values will do, so long as they stay inside the outputs.
    pub expected: Option<&'a Expected>,
    pub answers: &'a [Answer],
    /// How many runs must give the same bits.
    pub runs: usize,
}

impl Judge<'_> {
    /// `launch` fills `outputs`, which are all NaN before each run.
    pub fn run(
        &self,
        outputs: &mut [Placed],
        findings: &mut Findings,
        mut launch: impl FnMut(&mut [Placed]) -> Result<()>,
    ) -> Result<()> {
        launch(outputs)?;
        let mut images = Vec::new();
        for output in outputs.iter() {
            let image = output.image()?;
            findings.faults.extend(output.trespass(&image));
            if output.name != "scratch" {
                self.compare(&output.name, &output.values(&image), findings);
                images.push(image);
            }
        }
        for run in 2..=self.runs {
            if !findings.faults.is_empty() {
                break;
            }
            outputs.iter_mut().try_for_each(Placed::poison)?;
            launch(outputs)?;
            for (output, first) in outputs.iter().zip(&images) {
                let image = output.image()?;
                if image != *first {
                    let change = difference(&output.values(first), &output.values(&image));
                    findings.faults.push(format!("{} changed in run {run}: {change}", output.name));
                }
            }
        }
        if self.runs > 1 {
            findings.images = images;
        }
        Ok(())
    }

    fn compare(&self, name: &str, values: &[f32], findings: &mut Findings) {
        let Some(expected) = self.expected.and_then(|expected| expected.tensor(name)) else {
            return;
        };
        let comparison = expected.compare(values);
        let share = comparison.share_of_tolerance();
        if findings.nearest.is_none_or(|(_, nearest)| share > nearest) {
            findings.nearest = Some((expected.name, share));
        }
        if !comparison.passed() {
            return findings.faults.push(comparison.to_string());
        }
        for &(_, at, answer) in self.answers.iter().filter(|(tensor, ..)| *tensor == name) {
            if !is_answer(values[at].into(), answer, expected.dtype) {
                findings.faults.push(format!(
                    "{name} at position {at} is {}, but it is known to be {answer}",
                    values[at]
                ));
            }
        }
    }
}

/// Known answers leave no room for more than the last rounding, or a few in f32.
fn is_answer(got: f64, answer: f64, dtype: DType) -> bool {
    let units = if dtype == DType::F32 { 8.0 } else { 1.0 };
    let size = if answer.is_finite() { answer.abs().max(1.0) } else { 1.0 };
    distance(got, answer) < units * ulp(size, dtype)
}

fn difference(first: &[f32], later: &[f32]) -> String {
    let mut changed = (0..first.len()).filter(|&at| first[at].to_bits() != later[at].to_bits());
    match changed.next() {
        Some(at) => format!(
            "{} elements, first at position {at} from {} to {}",
            1 + changed.count(),
            first[at],
            later[at]
        ),
        None => "outside its elements".into(),
    }
}
