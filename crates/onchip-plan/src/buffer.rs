//! A request for memory.

use std::fmt;
use std::ops::Range;

use crate::limits::{MAX_BYTES, MAX_PARTIAL_GAPS};
use crate::sort::{SortByRank, pair};
use crate::spans::{ALWAYS, Span, lcm};
use crate::types::repeated;
use crate::{Element, Error, Result, Type};

/// A kind of on-chip memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Space {
    /// Shared (workgroup, threadgroup) memory, counted in bytes.
    Shared,
    /// Blackwell's tensor memory, counted in columns of 128 lanes by 32 bits.
    Tensor,
}

impl Space {
    /// `bytes` or `columns`.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Shared => "bytes",
            Self::Tensor => "columns",
        }
    }
}

impl fmt::Display for Space {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shared => "shared memory",
            Self::Tensor => "tensor memory",
        })
    }
}

/// The lanes of tensor memory that a 64-row tile takes: 16 of every 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Half {
    /// Starting at lane 0.
    Lower,
    /// Starting at lane 16.
    Upper,
}

impl Half {
    /// The first lane: 0 or 16.
    pub fn lane(self) -> u64 {
        16 * self as u64
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Contents {
    Shared(Type),
    Tile { element: Element, rows: u64, columns: u64 },
}

/// Steps in which a buffer needs only `kept`, which may be nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gap {
    pub steps: Span,
    pub kept: Range<u64>,
}

/// A named piece of memory to place.
///
/// It is live throughout unless it is given a lifetime or a [`Program`](crate::Program) uses it. Sizes,
/// alignments and offsets are bytes in shared memory and columns in tensor memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Buffer {
    pub(crate) name: String,
    pub(crate) contents: Contents,
    pub(crate) alignment: u64,
    pub(crate) stages: u64,
    pub(crate) live: Option<Span>,
    pub(crate) gaps: Vec<Gap>,
    pub(crate) fixed: Option<u64>,
    pub(crate) host: Option<(String, u64)>,
    pub(crate) half: Option<Half>,
    pub(crate) partner: Option<String>,
}

/// What a buffer's type, stages and alignment come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub size: u64,
    pub alignment: u64,
    pub stage_stride: u64,
}

impl Buffer {
    fn holding(name: String, contents: Contents) -> Self {
        let gaps = Vec::new();
        Self {
            name,
            contents,
            alignment: 1,
            stages: 1,
            live: None,
            gaps,
            fixed: None,
            host: None,
            half: None,
            partner: None,
        }
    }

    /// A shared-memory buffer that holds a [`Type`], a [`Tensor`](crate::Tensor) or one [`Element`].
    pub fn new(name: impl Into<String>, ty: impl Into<Type>) -> Self {
        Self::holding(name.into(), Contents::Shared(ty.into()))
    }

    /// Untyped bytes of shared memory.
    pub fn bytes(name: impl Into<String>, count: u64) -> Self {
        Self::new(name, Type::bytes(count))
    }

    /// `count` mbarriers of 8 bytes each.
    pub fn barriers(name: impl Into<String>, count: u64) -> Self {
        Self::new(name, Type::barriers(count))
    }

    /// A tile of tensor memory with 64 or 128 rows. Each row's elements are packed into 32-bit columns.
    pub fn tensor_memory(
        name: impl Into<String>,
        element: Element,
        rows: u64,
        columns: u64,
    ) -> Self {
        Self::holding(name.into(), Contents::Tile { element, rows, columns })
    }

    /// Aligns every stage to a multiple of this, as well as to what the type needs.
    #[must_use]
    pub fn align(mut self, alignment: u64) -> Self {
        self.alignment = alignment;
        self
    }

    /// Makes this many copies for a pipeline, one after another and each aligned.
    #[must_use]
    pub fn stages(mut self, stages: u64) -> Self {
        self.stages = stages;
        self
    }

    /// Makes the buffer live over these steps, the end excluded.
    #[must_use]
    pub fn live(mut self, steps: Range<u64>) -> Self {
        self.live = Some(steps);
        self
    }

    /// Lends the buffer's memory to others over some steps of its lifetime. Its contents do not survive.
    #[must_use]
    pub fn gap(self, steps: Range<u64>) -> Self {
        self.partial_gap(steps, 0..0)
    }

    /// As [`gap`](Self::gap), but it keeps the part `kept`, counted from its start.
    #[must_use]
    pub fn partial_gap(mut self, steps: Range<u64>, kept: Range<u64>) -> Self {
        self.gaps.push(Gap { steps, kept });
        self
    }

    /// Fixes the offset.
    #[must_use]
    pub fn at(mut self, offset: u64) -> Self {
        self.fixed = Some(offset);
        self
    }

    /// Puts the buffer inside another on purpose, `offset` from its start, even while both are live.
    #[must_use]
    pub fn overlay(mut self, host: impl Into<String>, offset: u64) -> Self {
        self.host = Some((host.into(), offset));
        self
    }

    /// Fixes the half of a 64-row tile.
    #[must_use]
    pub fn half(mut self, half: Half) -> Self {
        self.half = Some(half);
        self
    }

    /// Keeps a 64-row tile in the same half as another, as an MMA's A operand must be with its accumulator.
    #[must_use]
    pub fn same_half_as(mut self, accumulator: impl Into<String>) -> Self {
        self.partner = Some(accumulator.into());
        self
    }

    pub(crate) fn space(&self) -> Space {
        match self.contents {
            Contents::Shared(_) => Space::Shared,
            Contents::Tile { .. } => Space::Tensor,
        }
    }

    pub(crate) fn takes_half(&self) -> bool {
        matches!(self.contents, Contents::Tile { rows: 64, .. })
    }

    /// Checks all that concerns this buffer alone, and measures it.
    pub(crate) fn measure(&self, column_alignment: u64) -> Result<Extent> {
        let (stage, natural) = match &self.contents {
            Contents::Shared(ty) => (ty.size()?, ty.alignment()),
            Contents::Tile { element, rows: 64 | 128, columns } => {
                (columns.saturating_mul(element.bits()).div_ceil(32), column_alignment)
            }
            Contents::Tile { rows, .. } => {
                return Err(Error::invalid(format!(
                    "a tile of tensor memory has 64 or 128 rows, not {rows}"
                )));
            }
        };
        if self.alignment == 0 || self.stages == 0 {
            return Err(Error::invalid(
                "its alignment and its number of stages must be at least 1",
            ));
        }
        let alignment = lcm(self.alignment, natural);
        if alignment.max(self.fixed.unwrap_or(0)) > MAX_BYTES {
            return Err(Error::invalid(format!(
                "its alignment or offset is beyond the limit of {MAX_BYTES}"
            )));
        }
        let stage_stride = stage.next_multiple_of(alignment);
        let size = repeated(stage, stage_stride, self.stages)?;
        if let Some(offset) = self.fixed.filter(|offset| !offset.is_multiple_of(alignment)) {
            return Err(Error::invalid(format!(
                "its offset {offset} is not a multiple of its alignment {alignment}"
            )));
        }
        if self.fixed.is_some() && self.host.is_some() {
            return Err(Error::invalid(
                "an overlay moves with its host: fix the host's offset instead",
            ));
        }
        if !self.takes_half() && (self.half.is_some() || self.partner.is_some()) {
            return Err(Error::invalid("only a 64-row tile of tensor memory has a half"));
        }
        self.check_lifetime(size)?;
        Ok(Extent { size, alignment, stage_stride })
    }

    fn check_lifetime(&self, size: u64) -> Result<()> {
        let live = self.live.clone().unwrap_or(ALWAYS);
        if live.start > live.end {
            return Err(Error::invalid(format!(
                "its lifetime ends at {} before it starts at {}",
                live.end, live.start
            )));
        }
        if self.gaps.iter().filter(|gap| !gap.kept.is_empty()).count() > MAX_PARTIAL_GAPS {
            return Err(Error::invalid(format!(
                "more than the limit of {MAX_PARTIAL_GAPS} gaps keep a part of it"
            )));
        }
        let mut free_from = live.start;
        for Gap { steps, kept } in self.sorted_gaps() {
            if steps.start < free_from || steps.end < steps.start || steps.end > live.end {
                return Err(Error::invalid(format!(
                    "the gap {steps:?} must lie in its lifetime and overlap no other gap"
                )));
            }
            if kept.start > kept.end || kept.end > size {
                return Err(Error::invalid(format!(
                    "a gap keeps {kept:?}, which is not within its size of {size}"
                )));
            }
            free_from = steps.end;
        }
        Ok(())
    }

    pub(crate) fn sorted_gaps(&self) -> Vec<&Gap> {
        let mut gaps: Vec<&Gap> = self.gaps.iter().collect();
        gaps.sort_by_rank(|gap| pair(gap.steps.start, gap.steps.end));
        gaps
    }
}
