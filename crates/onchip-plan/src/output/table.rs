//! A plan for the terminal.

use std::fmt;

use super::{grouped, lifetime, printable};
use crate::sort::{SortByRank, pair};
use crate::{Placement, Plan};

const HEADINGS: [&str; 5] = ["offset", "size", "buffer", "live", "holds"];

fn row(placed: &Placement) -> [String; 5] {
    let mut holds = placed.description();
    if placed.stages() > 1 {
        holds += &format!(", {} stages", placed.stages());
    }
    if let Some(half) = placed.half() {
        holds += &format!(", from lane {}", half.lane());
    }
    if let Some((host, _)) = &placed.buffer.host {
        holds += &format!(", inside {}", printable(host));
    }
    [
        grouped(placed.offset()),
        grouped(placed.size()),
        printable(placed.name()),
        lifetime(placed),
        holds,
    ]
}

impl Plan {
    /// The table's totals alone: a line for each memory, and one for the target.
    pub fn summary(&self) -> String {
        let lines = self
            .usages()
            .map(|(space, usage)| format!("{space}: {}\n", self.headline(space, usage)));
        lines.chain(self.target_line()).collect()
    }

    fn target_line(&self) -> Option<String> {
        let occupancy = self.reported_occupancy().map(|occupancy| match self.launch {
            Some((threads, _)) => format!(" with {threads} threads: {occupancy}"),
            None => format!(": up to {occupancy}"),
        });
        Some(format!("on {}{}\n", printable(self.target_name()?), occupancy.unwrap_or_default()))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (space, usage) in self.usages() {
            writeln!(f, "{space}: {}", self.headline(space, usage))?;
            let mut placements: Vec<&Placement> = self.placements_in(space).collect();
            placements.sort_by_rank(|placed| {
                pair(placed.offset(), placed.live().first().map_or(0, |span| span.start))
            });
            let rows: Vec<_> = [HEADINGS.map(String::from)]
                .into_iter()
                .chain(placements.into_iter().map(row))
                .collect();
            // One very long name must not widen every row.
            let width = |column: usize| {
                rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(48)
            };
            let [w0, w1, w2, w3] = [0, 1, 2, 3].map(width);
            for [offset, size, name, live, holds] in &rows {
                writeln!(f, "  {offset:>w0$}  {size:>w1$}  {name:w2$}  {live:w3$}  {holds}")?;
            }
        }
        f.write_str(&self.target_line().unwrap_or_default())
    }
}
