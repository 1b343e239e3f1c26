//! From buffers to the solver's blocks, and back to offsets and halves.

mod links;
mod space;

use std::collections::HashMap;

use crate::buffer::Extent;
use crate::limits::{MAX_BUFFERS, MAX_GAPS, MAX_OVERLAYS_OR_TILES, MAX_PROGRAM_BUFFERS};
use crate::program::Liveness;
use crate::solve::Part;
use crate::spans::{ALWAYS, merge};
use crate::{Buffer, Error, Program, Result, Space};
use links::{HalfGroup, Root};
pub(crate) use space::Packing;

/// A description that has been checked and measured.
pub(crate) struct Checked<'a> {
    pub buffers: &'a [Buffer],
    pub extents: Vec<Extent>,
    pub roots: Vec<Root>,
    pub half_groups: Vec<Option<HalfGroup>>,
    pub liveness: Option<Liveness>,
    pub reuse: bool,
}

fn check_count(what: &str, count: usize, limit: usize) -> Result<()> {
    if count > limit {
        return Err(Error::invalid(format!(
            "{count} {what} are beyond the limit of {limit}: split the problem"
        )));
    }
    Ok(())
}

impl<'a> Checked<'a> {
    pub fn new(
        buffers: &'a [Buffer],
        program: Option<&Program>,
        column_alignment: u64,
        reuse: bool,
    ) -> Result<Self> {
        let count =
            |test: fn(&Buffer) -> bool| buffers.iter().filter(|buffer| test(buffer)).count();
        check_count("buffers", buffers.len(), MAX_BUFFERS)?;
        check_count("overlays", count(|buffer| buffer.host.is_some()), MAX_OVERLAYS_OR_TILES)?;
        check_count(
            "tiles of tensor memory",
            count(|buffer| buffer.space() == Space::Tensor),
            MAX_OVERLAYS_OR_TILES,
        )?;
        check_count("gaps", buffers.iter().map(|buffer| buffer.gaps.len()).sum(), MAX_GAPS)?;
        if program.is_some() {
            check_count("buffers in a program", buffers.len(), MAX_PROGRAM_BUFFERS)?;
        }
        if column_alignment == 0 {
            return Err(Error::invalid("the column alignment must be at least 1"));
        }
        let mut indices = HashMap::with_capacity(buffers.len());
        let mut extents = Vec::with_capacity(buffers.len());
        for (index, buffer) in buffers.iter().enumerate() {
            if buffer.name.is_empty() {
                return Err(Error::invalid(format!("buffer number {} has no name", index + 1)));
            }
            if indices.insert(buffer.name.as_str(), index).is_some() {
                return Err(Error::invalid(format!(
                    "two buffers are named {:?}: rename one",
                    buffer.name
                )));
            }
            if program.is_some() && (buffer.live.is_some() || !buffer.gaps.is_empty()) {
                let error = Error::invalid(
                    "the program decides its lifetime: remove its own, or remove the program",
                );
                return Err(error.in_buffer(&buffer.name));
            }
            extents.push(
                buffer.measure(column_alignment).map_err(|error| error.in_buffer(&buffer.name))?,
            );
        }
        let roots = links::roots(buffers, &extents, &indices)?;
        let half_groups = links::half_groups(buffers, &roots, &indices)?;
        let liveness = program.map(|program| Liveness::new(program, buffers)).transpose()?;
        Ok(Self { buffers, extents, roots, half_groups, liveness, reuse })
    }

    /// What a buffer holds and when, with the whole of it first. Under a program the times are for drawing only.
    pub fn holdings(&self, index: usize) -> Vec<Part> {
        let (buffer, size) = (&self.buffers[index], self.extents[index].size);
        if let Some(liveness) = &self.liveness {
            return vec![Part { low: 0, high: size, spans: liveness.spans[index].clone() }];
        }
        let live = buffer.live.clone().unwrap_or(ALWAYS);
        let mut parts = vec![Part { low: 0, high: size, spans: Vec::new() }];
        let mut from = live.start;
        for gap in buffer.sorted_gaps() {
            parts[0].spans.push(from..gap.steps.start);
            if !gap.kept.is_empty() && !gap.steps.is_empty() {
                parts.push(Part {
                    low: gap.kept.start,
                    high: gap.kept.end,
                    spans: vec![gap.steps.clone()],
                });
            }
            from = gap.steps.end;
        }
        parts[0].spans.push(from..live.end);
        merge(&mut parts[0].spans);
        parts
    }
}
