//! A plan as text, code and pictures.

mod constants;
#[cfg(feature = "files")]
mod csv;
#[cfg(feature = "files")]
mod json;
mod svg;
mod table;

pub use constants::Language;
#[cfg(feature = "files")]
pub(crate) use csv::starts_formula;

use crate::spans::ALWAYS;
use crate::{Placement, Plan, Space, Usage};

/// A number with commas between its thousands.
pub(crate) fn grouped(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}

/// A user's text with its control characters spelt out, so that it stays on one line and steers no terminal.
fn printable(text: &str) -> String {
    let is_hidden = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    text.chars()
        .map(|c| if is_hidden(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

fn lifetime(placed: &Placement) -> String {
    let spans: Vec<String> =
        placed
            .live()
            .iter()
            .take(4)
            .map(|span| {
                if span.end == ALWAYS.end {
                    format!("{}..", span.start)
                } else {
                    format!("{span:?}")
                }
            })
            .collect();
    match placed.live() {
        [] => "never".into(),
        [span] if *span == ALWAYS => "throughout".into(),
        all => spans.join(" ") + if all.len() > spans.len() { " ..." } else { "" },
    }
}

impl Plan {
    /// One line on how much of a memory is used, and how good that is.
    fn headline(&self, space: Space, usage: Usage) -> String {
        let of =
            usage.capacity.map(|capacity| format!(" of {}", grouped(capacity))).unwrap_or_default();
        let allocated = if space == Space::Tensor {
            format!(", {} allocated", self.tensor_columns())
        } else {
            String::new()
        };
        let verdict = if usage.is_optimal() {
            "proven optimal".into()
        } else {
            format!("lower bound {}, not proven optimal", grouped(usage.lower_bound))
        };
        format!("{}{of} {}{allocated}; {verdict}", grouped(usage.used), space.unit())
    }

    /// The target's name, unless it has none to speak of.
    fn target_name(&self) -> Option<&str> {
        Some(self.target.name()).filter(|&name| name != crate::Target::unbounded().name())
    }

    /// The last time worth showing.
    fn horizon(&self) -> u64 {
        let spans =
            self.placements.iter().flat_map(|placed| &placed.holdings).flat_map(|part| &part.spans);
        let ends = spans.map(|span| if span.end == ALWAYS.end { span.start + 1 } else { span.end });
        ends.max().unwrap_or(1).max(self.labels.len() as u64)
    }
}
