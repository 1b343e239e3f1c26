//! A plan as CSV.

use crate::spans::ALWAYS;
use crate::{Error, Placement, Plan, Result};

/// Whether a spreadsheet would take the text for a formula, were it not for any apostrophes before it.
pub(crate) fn starts_formula(text: &str) -> bool {
    let bare = text.trim_start_matches('\'');
    bare.starts_with(['=', '+', '-', '@', '\t', '\r'])
        && !bare.parse::<f64>().is_ok_and(f64::is_finite)
}

fn as_text(text: &str) -> String {
    if starts_formula(text) { format!("'{text}") } else { text.to_owned() }
}

fn gaps(placed: &Placement) -> String {
    let gaps = placed.buffer.sorted_gaps().into_iter().map(|gap| {
        let kept = if gap.kept.is_empty() {
            String::new()
        } else {
            format!("@{}:{}", gap.kept.start, gap.kept.end)
        };
        format!("{}-{}{kept}", gap.steps.start, gap.steps.end)
    });
    gaps.collect::<Vec<_>>().join(" ")
}

impl Plan {
    /// Writes `id,lower,upper,size`, then `alignment` and `gaps` if any buffer has them, any other columns of
    /// the file that it was read from, and `offset`.
    ///
    /// It is an error if the plan has a program, overlays or tensor memory, which these columns cannot hold.
    pub fn to_csv(&self) -> Result<String> {
        let has = |test: fn(&Placement) -> bool| self.placements.iter().any(test);
        if self.tensor.is_some()
            || !self.labels.is_empty()
            || has(|placed| placed.buffer.host.is_some())
        {
            return Err(Error::invalid(
                "CSV cannot hold a program, overlays or tensor memory: write JSON instead",
            ));
        }
        let (aligned, gapped) =
            (has(|placed| placed.alignment() > 1), has(|placed| !placed.buffer.gaps.is_empty()));
        let failed = |error: csv::Error| Error::invalid(format!("cannot write the CSV: {error}"));
        let mut writer = csv::Writer::from_writer(Vec::new());
        let mut write = |known: [String; 7], notes: &[String]| {
            let [id, lower, upper, size, alignment, gaps, offset] = known;
            let optional =
                [aligned.then_some(alignment), gapped.then_some(gaps)].into_iter().flatten();
            let notes = (0..self.notes.columns.len())
                .map(|at| notes.get(at).map_or(String::new(), |note| as_text(note)));
            writer
                .write_record(
                    [id, lower, upper, size]
                        .into_iter()
                        .chain(optional)
                        .chain(notes)
                        .chain([offset]),
                )
                .map_err(failed)
        };
        write(
            ["id", "lower", "upper", "size", "alignment", "gaps", "offset"].map(String::from),
            &self.notes.columns,
        )?;
        let horizon = self.horizon();
        for (row, placed) in self.placements.iter().enumerate() {
            let live = placed.buffer.live.clone().unwrap_or(ALWAYS.start..horizon);
            let [lower, upper, size, alignment, offset] =
                [live.start, live.end, placed.size(), placed.alignment(), placed.offset()]
                    .map(|number| number.to_string());
            let notes = self.notes.rows.get(row).map_or(&[][..], Vec::as_slice);
            write(
                [as_text(placed.name()), lower, upper, size, alignment, gaps(placed), offset],
                notes,
            )?;
        }
        let bytes = writer.into_inner().map_err(|error| failed(error.into_error().into()))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}
