//! What `onchip attention` prints.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use onchip::{Device, KvFormat, MemoryPlan, Report};
use onchip_check::Comparison;
use serde_json::{Value, json};

use super::budget::Spending;
use super::results::Output;
use crate::common::{board, size};

pub struct Timed {
    pub name: &'static str,
    pub report: Report,
    pub time: Duration,
    /// Of the whole processor or card, if it has a counter.
    pub joules: Option<f64>,
    /// If there was a budget.
    pub memory: Option<MemoryPlan>,
}

/// What storing the keys and values in another format did.
pub struct CacheSummary {
    pub format: KvFormat,
    pub bytes: usize,
    pub input_bytes: usize,
    /// Of the output, against f64 on the file's keys and values, if it was checked.
    pub relative_error: Option<f64>,
}

pub struct Summary<'a> {
    pub device: &'a Device,
    pub passes: Vec<Timed>,
    pub results: Vec<Output<'a>>,
    /// One for each result, if they were checked.
    pub comparisons: Option<Vec<Comparison>>,
    pub cache: Option<CacheSummary>,
    pub spending: Option<Spending>,
    /// The relative error of integer products against f64 on the file's tensors, if it was checked.
    pub int8_error: Option<f64>,
    pub output: Option<&'a Path>,
}

impl Summary<'_> {
    pub fn within_tolerance(&self) -> Option<bool> {
        Some(self.comparisons.as_ref()?.iter().all(Comparison::passed))
    }

    pub fn json(&self) -> Value {
        let mut json = json!({ "device": self.device.id().to_string(), "device_name": self.device.info().name });
        for Timed { name, report, time, joules, memory } in &self.passes {
            json[name] = json!({ "kernel": report.kernel(), "family": report.family(), "seconds": time.as_secs_f64() });
            json[name]["scratch_bytes"] = report.scratch_bytes().into();
            json[name]["on_chip_bytes"] = report.on_chip_bytes().into();
            let occupancy = report.occupancy().map(
                |x| json!({ "threads": x.threads, "blocks": x.blocks, "fraction": x.fraction }),
            );
            json[name]["occupancy"] = occupancy.into();
            if let Some(joules) = *joules {
                json[name]["joules"] = joules.into();
            }
            if let Some(plan) = memory {
                json[name]["memory"] = board::plan_json(plan);
            }
        }
        if let Some(Spending { budget, tensors, .. }) = self.spending {
            json["budget"] = json!({ "bytes": budget, "tensor_bytes": tensors });
        }
        for Output { name, dtype, shape, .. } in &self.results {
            json["tensors"][name] = json!({ "dtype": dtype.name(), "shape": shape });
        }
        for comparison in self.comparisons.iter().flatten() {
            let tensor = &mut json["tensors"][comparison.tensor];
            tensor["error"] = comparison.largest_error.into();
            tensor["plain_error"] = comparison.plain_error.into();
            tensor["within_tolerance"] = comparison.passed().into();
        }
        if let Some(CacheSummary { format, bytes, input_bytes, relative_error }) = &self.cache {
            json["cache"] = json!({ "format": format.name(), "bytes": bytes, "input_bytes": input_bytes, "relative_error": relative_error });
        }
        if let Some(error) = self.int8_error {
            json["int8"] = json!({ "relative_error": error });
        }
        json["within_tolerance"] = self.within_tolerance().into();
        json["output"] = self.output.map(Path::to_string_lossy).into();
        json
    }
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "device   {} ({})", self.device.id(), self.device.info().name)?;
        if let Some(Spending { budget, tensors, streams, .. }) = self.spending {
            let [budget, tensors] = [budget, tensors].map(size::format);
            let held =
                if streams { "all tensors but k and v, which do not fit" } else { "the tensors" };
            writeln!(f, "budget   {budget}, of which {tensors} hold {held}")?;
        }
        for Timed { name, report, time, joules, memory } in &self.passes {
            writeln!(f, "kernel   {}", report.kernel())?;
            let [on_chip, scratch] =
                [report.on_chip_bytes(), report.scratch_bytes()].map(size::format);
            let occupancy = report.occupancy().map(|x| format!("; {x}")).unwrap_or_default();
            writeln!(f, "uses     {on_chip} on chip and {scratch} of scratch{occupancy}")?;
            memory.iter().try_for_each(|plan| writeln!(f, "memory   {plan}"))?;
            writeln!(f, "time     {time:.1?} {name}")?;
            joules.iter().try_for_each(|joules| {
                writeln!(f, "energy   {joules:.2} J, for all programs together")
            })?;
        }
        for (index, Output { name, dtype, shape, .. }) in self.results.iter().enumerate() {
            write!(f, "{name:<9}{dtype} {shape:?}")?;
            if let Some(comparisons) = &self.comparisons {
                let Comparison { largest_error, plain_error, .. } = comparisons[index];
                write!(
                    f,
                    ", error {largest_error:.2e} against f64 (plain attention: {plain_error:.2e})"
                )?;
            }
            writeln!(f)?;
        }
        if let Some(CacheSummary { format, bytes, input_bytes, relative_error }) = self.cache {
            let [bytes, input_bytes] = [bytes, input_bytes].map(size::format);
            write!(f, "cache    {format}, {bytes} (k and v in the file: {input_bytes})")?;
            if let Some(error) = relative_error {
                write!(f, ", relative error {error:.2e} against the unquantised inputs")?;
            }
            writeln!(f)?;
        }
        if let Some(error) = self.int8_error {
            writeln!(f, "int8     relative error {error:.2e} against the unquantised inputs")?;
        }
        if self.within_tolerance() == Some(true) {
            writeln!(f, "check    within tolerance")?;
        }
        for comparison in self.comparisons.iter().flatten().filter(|x| !x.passed()) {
            writeln!(f, "check    OUT OF TOLERANCE: {comparison}")?;
        }
        self.output.map_or(Ok(()), |path| writeln!(f, "wrote    {}", path.display()))
    }
}
