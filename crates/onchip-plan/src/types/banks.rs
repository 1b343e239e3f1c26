//! Bank conflicts of a warp's access to a tensor.

use std::str::FromStr;

use super::{Swizzle, Tensor};
use crate::sort::SortByRank;
use crate::{Error, Result};

const LANES: u64 = 32;
const BANKS: u64 = 32;
const WORD_BITS: u64 = 32;
const MAX_LANE_BITS: u64 = 128;

/// What the 32 lanes of a warp load or store in one instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access(Pattern);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Pattern {
    Row(u64),
    Column(u64),
    Matrix,
    Lanes(u64, Vec<Vec<u64>>),
}

impl Access {
    /// Each lane takes the next `elements` of a row, going on to the next row at its end.
    pub fn row(elements: u64) -> Self {
        Self(Pattern::Row(elements))
    }

    /// Lane `i` takes the first `elements` of row `i`.
    pub fn column(elements: u64) -> Self {
        Self(Pattern::Column(elements))
    }

    /// `ldmatrix` or `stmatrix`: 16 bytes from each of eight rows at a time.
    pub fn matrix() -> Self {
        Self(Pattern::Matrix)
    }

    /// Each lane takes `elements` consecutive elements, starting at its own coordinates.
    pub fn lanes<C: Into<Vec<u64>>>(
        elements: u64,
        coordinates: impl IntoIterator<Item = C>,
    ) -> Self {
        Self(Pattern::Lanes(elements, coordinates.into_iter().map(Into::into).collect()))
    }

    /// The elements that each lane takes, and where each starts.
    fn expand(&self, tensor: &Tensor) -> (u64, Vec<Vec<u64>>) {
        let (rows, columns) = tensor.rows_and_columns();
        let (elements, step) = match &self.0 {
            Pattern::Lanes(elements, coordinates) => return (*elements, coordinates.clone()),
            Pattern::Row(elements) => (*elements, *elements),
            Pattern::Column(elements) => (*elements, columns),
            Pattern::Matrix => (MAX_LANE_BITS / tensor.element.bits(), columns),
        };
        let starts = (0..LANES)
            .map(|lane| lane.saturating_mul(step))
            .filter(|&flat| flat < rows.saturating_mul(columns));
        let unflatten = |mut flat: u64| {
            let mut coordinates = tensor.shape.clone();
            for at in coordinates.iter_mut().rev() {
                (flat, *at) = (flat / *at, flat % *at);
            }
            coordinates
        };
        (elements, starts.map(unflatten).collect())
    }
}

impl FromStr for Access {
    type Err = Error;

    /// Reads `matrix` (or `ldmatrix`), `row`, `column`, and `row:8` or `column:4` for several elements a lane.
    fn from_str(text: &str) -> Result<Self> {
        let (kind, elements) = text.split_once(':').unwrap_or((text, "1"));
        match (kind.trim().to_ascii_lowercase().as_str(), elements.trim().parse()) {
            ("matrix" | "ldmatrix" | "stmatrix", Ok(1)) => Ok(Self::matrix()),
            ("row", Ok(elements)) => Ok(Self::row(elements)),
            ("column", Ok(elements)) => Ok(Self::column(elements)),
            _ => Err(Error::invalid(format!(
                "unknown access {text:?}: use matrix, row, column, row:N or column:N"
            ))),
        }
    }
}

impl Tensor {
    /// The extra passes over 32 banks of 4 bytes that the access needs: 0 when it has no conflict.
    ///
    /// Lanes that touch the same word share it. Accesses of 8 and 16 bytes a lane are served a half and a
    /// quarter of the warp at a time. It is an error if a lane's elements are not one aligned vector.
    pub fn bank_conflicts(&self, access: &Access) -> Result<u64> {
        let (elements, lanes) = access.expand(self);
        let bits = elements.saturating_mul(self.element.bits());
        if !bits.is_power_of_two() || bits > MAX_LANE_BITS || lanes.len() > LANES as usize {
            return Err(Error::invalid(format!(
                "an access has up to 32 lanes, each of a power of two up to 128 bits, not {} of {bits}",
                lanes.len()
            )));
        }
        let mut conflicts = 0;
        for group in lanes.chunks((LANES / bits.div_ceil(WORD_BITS)) as usize) {
            let mut words = Vec::new();
            for lane in group {
                let start = self.vector_start(lane, elements)?;
                words.extend(start / WORD_BITS..(start + bits).div_ceil(WORD_BITS));
            }
            words.sort_unstable();
            words.dedup();
            let passes = (0..BANKS)
                .map(|bank| words.iter().filter(|&word| word % BANKS == bank).count() as u64);
            conflicts += passes.max().unwrap_or(1) - 1;
        }
        Ok(conflicts)
    }

    /// The bit offset of a vector that starts at these coordinates and runs along any one mode.
    fn vector_start(&self, coordinates: &[u64], elements: u64) -> Result<u64> {
        let (start, bits) = (self.bit_offset(coordinates)?, self.element.bits());
        let runs_along = |mode: usize| {
            (1..elements).all(|nth| {
                let mut next = coordinates.to_vec();
                next[mode] += nth;
                self.bit_offset(&next) == Ok(start + nth * bits)
            })
        };
        if start.is_multiple_of(elements * bits)
            && (elements == 1 || (0..coordinates.len()).any(runs_along))
        {
            return Ok(start);
        }
        Err(Error::invalid(format!(
            "the {elements} elements at {coordinates:?} of {self} are not one aligned vector: take fewer, or change the padding"
        )))
    }

    /// A swizzle under which none of the accesses has a conflict, in place of any padding or swizzle it has.
    ///
    /// It prefers the smallest tensor, then no swizzle, then the widest hardware swizzle, then any other.
    pub fn conflict_free_swizzle(&self, accesses: &[Access]) -> Result<Swizzle> {
        let plain = self.clone().pad(0).swizzle(Swizzle::None);
        plain.size()?;
        for access in accesses {
            plain.bank_conflicts(access)?;
        }
        let others = (1..=12).flat_map(|shift| {
            (1..=shift.min(5)).flat_map(move |bits| {
                (2..=7 - bits).rev().map(move |base| Swizzle::Xor { bits, base, shift })
            })
        });
        let candidates =
            [Swizzle::None, Swizzle::B128, Swizzle::B64, Swizzle::B32].into_iter().chain(others);
        let mut sized: Vec<_> =
            candidates.filter_map(|s| Some((plain.clone().swizzle(s).size().ok()?, s))).collect();
        sized.sort_by_rank(|&(size, _)| size);
        let is_free = |swizzle: &Swizzle| {
            let swizzled = plain.clone().swizzle(*swizzle);
            accesses.iter().all(|access| swizzled.bank_conflicts(access) == Ok(0))
        };
        sized.into_iter().map(|(_, swizzle)| swizzle).find(is_free).ok_or_else(|| {
            Error::invalid(format!(
                "no swizzle frees {plain} of conflicts under all of its accesses: try padding"
            ))
        })
    }
}
