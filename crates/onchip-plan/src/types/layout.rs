//! Maps from coordinates to element indices.

use std::fmt;
use std::str::FromStr;

use crate::limits::MAX_DEPTH;
use crate::{Error, Result};

/// A nested shape with a stride for each extent, written `(8,(4,2)):(4,(1,32))`.
///
/// Each top-level mode takes one coordinate. A nested mode splits its coordinate among its parts, the first
/// part varying fastest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout(Node);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Node {
    Leaf { extent: u64, stride: u64 },
    Nested(Vec<Layout>),
}

impl Layout {
    /// One mode: `extent` elements, `stride` apart.
    pub fn strided(extent: u64, stride: u64) -> Self {
        Self(Node::Leaf { extent, stride })
    }

    /// A layout whose modes are these.
    pub fn nested(modes: impl IntoIterator<Item = Self>) -> Self {
        Self(Node::Nested(modes.into_iter().collect()))
    }

    /// Dense, with the last mode varying fastest.
    pub fn row_major(shape: &[u64]) -> Self {
        let mut modes = Self::dense(shape.iter().rev());
        modes.reverse();
        Self::nested(modes)
    }

    /// Dense, with the first mode varying fastest.
    pub fn column_major(shape: &[u64]) -> Self {
        Self::nested(Self::dense(shape.iter()))
    }

    fn dense<'a>(extents: impl Iterator<Item = &'a u64>) -> Vec<Self> {
        let modes = extents.scan(1u64, |stride, &extent| {
            Some(Self::strided(extent, std::mem::replace(stride, stride.saturating_mul(extent))))
        });
        modes.collect()
    }

    fn modes(&self) -> &[Self] {
        match &self.0 {
            Node::Leaf { .. } => std::slice::from_ref(self),
            Node::Nested(modes) => modes,
        }
    }

    fn leaves(&self) -> Vec<(u64, u64)> {
        match &self.0 {
            Node::Leaf { extent, stride } => vec![(*extent, *stride)],
            Node::Nested(modes) => modes.iter().flat_map(Self::leaves).collect(),
        }
    }

    /// The extent of each top-level mode.
    pub fn shape(&self) -> Vec<u64> {
        self.modes().iter().map(Self::size).collect()
    }

    /// The number of coordinates.
    pub fn size(&self) -> u64 {
        self.leaves().into_iter().fold(1, |size, (extent, _)| size.saturating_mul(extent))
    }

    /// The elements from the first to the last, with those that the strides skip.
    pub fn footprint(&self) -> u64 {
        if self.size() == 0 {
            return 0;
        }
        self.leaves()
            .into_iter()
            .fold(1, |sum, (extent, stride)| sum.saturating_add(stride.saturating_mul(extent - 1)))
    }

    /// The element index of one coordinate for each mode, or `None` if they are out of range.
    pub fn index(&self, coordinates: &[u64]) -> Option<u64> {
        if coordinates.len() != self.modes().len() {
            return None;
        }
        let mut index = 0u64;
        for (mode, &coordinate) in self.modes().iter().zip(coordinates) {
            let mut rest = coordinate;
            for (extent, stride) in mode.leaves() {
                index = index.checked_add(rest.checked_rem(extent)?.checked_mul(stride)?)?;
                rest /= extent;
            }
            if rest > 0 {
                return None;
            }
        }
        Some(index)
    }

    fn side(&self, strides: bool) -> String {
        match &self.0 {
            Node::Leaf { extent, stride } => if strides { stride } else { extent }.to_string(),
            Node::Nested(modes) => {
                format!("({})", modes.iter().map(|m| m.side(strides)).collect::<Vec<_>>().join(","))
            }
        }
    }

    /// Reads one mode from the front of both sides, which must nest alike.
    fn read(sides: &mut [&str; 2], depth: usize) -> Option<Self> {
        let eat = |sides: &mut [&str; 2], symbol: char| {
            let rests = sides[0]
                .trim_start()
                .strip_prefix(symbol)
                .zip(sides[1].trim_start().strip_prefix(symbol));
            rests.map(|rests| *sides = rests.into()).is_some()
        };
        if depth < MAX_DEPTH && eat(sides, '(') {
            let mut modes = vec![Self::read(sides, depth + 1)?];
            while eat(sides, ',') {
                modes.push(Self::read(sides, depth + 1)?);
            }
            return eat(sides, ')').then(|| Self::nested(modes));
        }
        let [extent, stride] = sides.each_mut().map(|side| {
            let (number, rest) = side.split_at(side.find([',', ')']).unwrap_or(side.len()));
            *side = rest;
            number.trim().trim_start_matches('_').parse().ok()
        });
        Some(Self::strided(extent?, stride?))
    }
}

impl FromStr for Layout {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let mut sides = text.split_once(':')?.into();
            Self::read(&mut sides, 0).filter(|_| sides.iter().all(|rest| rest.trim().is_empty()))
        };
        read().ok_or_else(|| {
            Error::invalid(format!(
                "cannot read the layout {text:?}: write a shape and strides that nest alike, such as (8,(4,2)):(4,(1,32))"
            ))
        })
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.side(false), self.side(true))
    }
}
