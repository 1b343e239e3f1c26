//! The packing problem that the solvers see: no names, types or memory spaces.

use std::ops::Range;

use crate::sort::{SortByRank, pair};
use crate::spans::{Span, gcd, merge};

/// Addresses `low..high` of a block, held over these spans of time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    pub low: u64,
    pub high: u64,
    /// Sorted, disjoint and not empty.
    pub spans: Vec<Span>,
}

/// Parts that move together. They share no address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    pub size: u64,
    pub alignment: u64,
    pub fixed: Option<u64>,
    pub parts: Vec<Part>,
}

impl Block {
    pub fn solid(size: u64, alignment: u64, spans: Vec<Span>) -> Self {
        Self { size, alignment, fixed: None, parts: vec![Part { low: 0, high: size, spans }] }
    }

    /// Whether it holds all of its addresses whenever it holds any.
    pub fn is_solid(&self) -> bool {
        matches!(&self.parts[..], [part] if part.high - part.low == self.size)
    }

    pub fn spans(&self) -> impl Iterator<Item = &Span> {
        self.parts.iter().flat_map(|part| &part.spans)
    }

    /// From its first section to its last.
    pub fn hull(&self) -> Range<usize> {
        let (start, end) = self
            .spans()
            .fold((u64::MAX, 0), |(start, end), s| (start.min(s.start), end.max(s.end)));
        start as usize..end as usize
    }
}

/// Blocks whose spans count sections: the stretches of time whose live set is in no neighbour's.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub blocks: Vec<Block>,
    pub sections: usize,
    /// The time at which each section starts.
    pub times: Vec<u64>,
}

impl Problem {
    pub fn new(mut blocks: Vec<Block>) -> Self {
        let spans = blocks.iter().flat_map(Block::spans);
        let mut events: Vec<(u64, bool)> =
            spans.flat_map(|span| [(span.start, true), (span.end, false)]).collect();
        events.sort_by_rank(|&(time, starts)| pair(time, starts.into()));
        let times: Vec<u64> = events
            .windows(2)
            .filter(|pair| pair[0].1 && !pair[1].1)
            .map(|pair| pair[0].0)
            .collect();
        let section = |time: u64| times.partition_point(|&start| start < time) as u64;
        for part in blocks.iter_mut().flat_map(|block| &mut block.parts) {
            part.spans.iter_mut().for_each(|span| *span = section(span.start)..section(span.end));
            merge(&mut part.spans);
        }
        Self { blocks, sections: times.len(), times }
    }

    /// Divides every address by the largest unit that loses no placement worth having, and returns the unit.
    pub fn scale_down(&mut self) -> u64 {
        let addresses = self.blocks.iter().flat_map(|block| {
            block
                .parts
                .iter()
                .flat_map(|part| [part.low, part.high])
                .chain(block.fixed)
                .chain([block.size])
        });
        let mut unit = addresses.fold(0, gcd).max(1);
        // An alignment must divide the unit, and then holds of itself, or be a multiple of it.
        let clashes = |unit: u64, alignment: u64| {
            !unit.is_multiple_of(alignment) && !alignment.is_multiple_of(unit)
        };
        while let Some(block) = self.blocks.iter().find(|block| clashes(unit, block.alignment)) {
            unit = gcd(unit, block.alignment);
        }
        for block in &mut self.blocks {
            block.size /= unit;
            block.alignment = (block.alignment / unit).max(1);
            block.fixed = block.fixed.map(|offset| offset / unit);
            block
                .parts
                .iter_mut()
                .for_each(|part| (part.low, part.high) = (part.low / unit, part.high / unit));
        }
        unit
    }

    /// The stretches of time that no block joins, each with its blocks' indices here.
    pub fn split(&self) -> Vec<(Vec<usize>, Self)> {
        let hulls: Vec<_> = self.blocks.iter().map(Block::hull).collect();
        let mut order: Vec<usize> = (0..hulls.len()).collect();
        order.sort_by_rank(|&index| hulls[index].start as u64);
        let mut groups: Vec<Vec<usize>> = Vec::new();
        let mut reach = 0;
        for index in order {
            match groups.last_mut() {
                Some(group) if hulls[index].start < reach => group.push(index),
                _ => groups.push(vec![index]),
            }
            reach = reach.max(hulls[index].end);
        }
        let subset = |group: &[usize]| {
            Self::new(group.iter().map(|&index| self.blocks[index].clone()).collect())
        };
        groups.into_iter().map(|group| (group.clone(), subset(&group))).collect()
    }

    pub fn height(&self, offsets: &[u64]) -> u64 {
        self.blocks
            .iter()
            .zip(offsets)
            .map(|(block, offset)| offset + block.size)
            .max()
            .unwrap_or(0)
    }

    /// The sum of `weight` over the parts live in each section.
    pub fn profile(&self, weight: impl Fn(&Block, &Part) -> u64) -> Vec<u64> {
        let mut changes = vec![0u64; self.sections + 1];
        for block in &self.blocks {
            for part in &block.parts {
                let weight = weight(block, part);
                for span in &part.spans {
                    changes[span.start as usize] =
                        changes[span.start as usize].wrapping_add(weight);
                    changes[span.end as usize] = changes[span.end as usize].wrapping_sub(weight);
                }
            }
        }
        changes.pop();
        let mut sum = 0u64;
        for change in &mut changes {
            sum = sum.wrapping_add(*change);
            *change = sum;
        }
        changes
    }

    pub fn loads(&self) -> Vec<u64> {
        self.profile(|_, part| part.high - part.low)
    }

    /// The alignments that can force padding, at most a few of the largest.
    pub fn grains(&self) -> Vec<u64> {
        let ragged = self.blocks.iter().filter(|block| !block.size.is_multiple_of(block.alignment));
        let mut grains: Vec<u64> = ragged.map(|block| block.alignment).collect();
        grains.sort_unstable();
        grains.reverse();
        grains.dedup();
        grains.truncate(6);
        grains
    }

    /// A height that no placement is below.
    pub fn lower_bound(&self) -> u64 {
        let tops = self.blocks.iter().map(|block| block.fixed.unwrap_or(0) + block.size);
        // Of the blocks aligned to a grain, all but the highest take up whole grains.
        let padded = self.grains().into_iter().map(|grain| {
            let counts = |block: &Block| block.is_solid() && block.alignment.is_multiple_of(grain);
            let rounded =
                self.profile(
                    |block, _| if counts(block) { block.size.next_multiple_of(grain) } else { 0 },
                );
            let pads = self
                .blocks
                .iter()
                .filter(|block| counts(block))
                .map(|b| b.size.next_multiple_of(grain) - b.size);
            rounded.into_iter().max().unwrap_or(0) - pads.max().unwrap_or(0)
        });
        self.loads().into_iter().chain(tops).chain(padded).max().unwrap_or(0)
    }
}
