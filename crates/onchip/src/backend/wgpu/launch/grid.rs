//! A launch's grid, and cutting it into regions that each make one dispatch.
//!
//! A kernel indexes its tensors as if it saw the whole of them. The host knows which indices a region of the
//! grid touches, and binds only those bytes.

use std::array;
use std::ops::Range;

use crate::error::{Result, error};
use crate::spec::call::Operand;

/// Along one axis, on every adapter.
const MAX_WORKGROUPS: usize = 65_535;
/// One workgroup is taken to have this share of a GPU.
const WORKGROUP_SHARE: u64 = 128;
/// So few bytes are cheaper to copy across a seam than to cut around.
const SMALL_BYTES: usize = 1 << 20;

pub(crate) type Region = [Range<usize>; 4];

/// Which indices along an axis of a tensor a region touches.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Follow {
    Whole,
    Within(usize, usize),
    /// Cell `i` of this axis of the grid covers the indices from `i * times / over`.
    Axis {
        axis: usize,
        times: usize,
        over: usize,
    },
}

impl Follow {
    pub const EACH: [Self; 4] = [Self::axis(0), Self::axis(1), Self::axis(2), Self::axis(3)];
    /// The first three axes, and whole rows.
    pub const ROWS: [Self; 4] = [Self::axis(0), Self::axis(1), Self::axis(2), Self::Whole];

    pub const fn axis(axis: usize) -> Self {
        Self::tiles(axis, 1)
    }

    pub const fn tiles(axis: usize, times: usize) -> Self {
        Self::Axis { axis, times, over: 1 }
    }
}

/// A tensor of one launch, under the name of its slot.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Use {
    pub name: &'static str,
    /// Absent if it has no elements, too.
    pub operand: Option<Operand>,
    follows: [Follow; 4],
}

impl Use {
    pub fn new(
        name: &'static str,
        operand: impl Into<Option<Operand>>,
        follows: [Follow; 4],
    ) -> Self {
        Self { name, operand: operand.into().filter(|operand| operand.count() > 0), follows }
    }

    pub fn whole(name: &'static str, operand: impl Into<Option<Operand>>) -> Self {
        Self::new(name, operand, [Follow::Whole; 4])
    }

    pub fn addresses(&self, region: &Region) -> Range<usize> {
        self.operand.map_or(0..0, |operand| {
            let indices = array::from_fn(|own| match self.follows[own] {
                Follow::Whole => 0..operand.shape[own],
                Follow::Within(start, end) => start..end,
                Follow::Axis { axis, times, over } => {
                    region[axis].start * times / over..(region[axis].end * times).div_ceil(over)
                }
            });
            addresses(&operand, indices)
        })
    }
}

/// From the lowest byte to the highest of these elements. Indices are clamped, as kernels clamp them.
pub(super) fn addresses(operand: &Operand, indices: Region) -> Range<usize> {
    let (mut lowest, mut highest) = ([0; 4], [0; 4]);
    for (axis, range) in indices.into_iter().enumerate() {
        let last = operand.shape[axis].saturating_sub(1);
        let ends = [range.start.min(last), range.end.saturating_sub(1).min(last)];
        let falling = usize::from(operand.strides[axis] < 0);
        (lowest[axis], highest[axis]) = (ends[falling], ends[1 - falling]);
    }
    operand.at(lowest).addr()..operand.at(highest).addr() + operand.dtype.size()
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    extent: [usize; 4],
    /// The axes that a workgroup loops over by itself.
    serial: [bool; 4],
    cells_per_group: usize,
    /// The multiply-adds of a cell, or as many as would take as long.
    work: u64,
}

/// What one dispatch may have.
pub(super) struct Limits<'a> {
    pub bytes: usize,
    pub work: u64,
    pub has_seam: &'a dyn Fn(Range<usize>) -> bool,
    /// The tensors that share a binding.
    pub pooled: &'a [Use],
}

impl Grid {
    /// A workgroup for each cell.
    pub fn new(extent: [usize; 4], work: usize) -> Self {
        Self { extent, serial: [false; 4], cells_per_group: 1, work: work as u64 }
    }

    pub fn cells_per_group(self, cells_per_group: usize) -> Self {
        Self { cells_per_group, ..self }
    }

    pub fn serial(self, serial: [bool; 4]) -> Self {
        Self { serial, ..self }
    }

    pub(super) fn whole(&self) -> Option<Region> {
        (!self.extent.contains(&0)).then(|| self.extent.map(|size| 0..size))
    }

    fn cells(&self, region: &Region, serial: bool) -> usize {
        let axes = (0..4).filter(|&axis| self.serial[axis] == serial);
        axes.fold(1, |cells, axis| cells.saturating_mul(region[axis].len()))
    }

    pub(super) fn workgroups(&self, region: &Region) -> usize {
        self.cells(region, false).div_ceil(self.cells_per_group)
    }

    /// A few long workgroups take as long as enough to fill the GPU.
    pub(super) fn work(&self, region: &Region) -> u64 {
        let fewest = if self.serial.contains(&true) { WORKGROUP_SHARE } else { 1 };
        let cells = (self.cells(region, false) as u64).max(fewest);
        cells.saturating_mul(self.cells(region, true) as u64).saturating_mul(self.work)
    }

    /// Halves `region` until each part is within the limits, and visits the parts.
    pub(super) fn cut(
        &self,
        region: Region,
        uses: &[Use],
        limits: &Limits<'_>,
        visit: &mut dyn FnMut(&Region) -> Result<()>,
    ) -> Result<()> {
        let first_long =
            |serial| (0..4).find(|&axis| self.serial[axis] == serial && region[axis].len() > 1);
        let axis = match axis_for_bindings(&region, uses, limits)? {
            Some(axis) => Some(axis),
            None if self.workgroups(&region) > MAX_WORKGROUPS => first_long(false),
            None if self.work(&region) > limits.work => first_long(true).or(first_long(false)),
            None => None,
        };
        match axis {
            None => visit(&region),
            Some(axis) => halves(&region, axis)
                .into_iter()
                .try_for_each(|half| self.cut(half, uses, limits, visit)),
        }
    }
}

fn halves(region: &Region, axis: usize) -> [Region; 2] {
    let (mut first, mut second) = (region.clone(), region.clone());
    let middle = region[axis].start + region[axis].len().div_ceil(2);
    (first[axis].end, second[axis].start) = (middle, middle);
    [first, second]
}

/// The axis to halve so that the tensors fit their bindings, if they do not yet.
fn axis_for_bindings(region: &Region, uses: &[Use], limits: &Limits<'_>) -> Result<Option<usize>> {
    let bytes = |uses: &[Use], region: &Region| -> usize {
        uses.iter().map(|tensor| tensor.addresses(region).len()).sum()
    };
    let best = |uses: &[Use]| {
        let axes = (0..4).filter(|&axis| region[axis].len() > 1);
        axes.map(|axis| (bytes(uses, &halves(region, axis)[0]), axis)).min()
    };
    // Each tensor in the shared binding is padded to whole quads at both ends.
    let shared = (limits.pooled, limits.bytes - 32 * limits.pooled.len());
    for (uses, most) in uses.chunks(1).map(|alone| (alone, limits.bytes)).chain([shared]) {
        let now = bytes(uses, region);
        if now > most {
            let axis = best(uses).filter(|&(halved, _)| halved < now).map(|(_, axis)| Some(axis));
            let largest = uses.iter().max_by_key(|tensor| tensor.addresses(region).len());
            return axis.ok_or_else(|| {
                error!(
                    Unsupported,
                    "one workgroup would reach across {now} bytes of {}, and this adapter binds {most}; use shorter sequences or rows, or another device",
                    largest.map_or("a tensor", |tensor| tensor.name)
                )
            });
        }
    }
    Ok(uses.chunks(1).find_map(|alone| {
        let addresses = alone[0].addresses(region);
        let now = addresses.len();
        let crosses = now > SMALL_BYTES && (limits.has_seam)(addresses);
        crosses
            .then(|| best(alone))?
            .filter(|&(halved, _)| halved <= now / 4 * 3)
            .map(|(_, axis)| axis)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::{DType, Location};

    fn regions(grid: Grid, uses: &[Use], bytes: usize, work: u64) -> Result<Vec<Region>> {
        let (mut found, limits) =
            (Vec::new(), Limits { bytes, work, has_seam: &|_| false, pooled: &[] });
        grid.cut(grid.whole().unwrap(), uses, &limits, &mut |region| {
            found.push(region.clone());
            Ok(())
        })?;
        Ok(found)
    }

    #[test]
    fn regions_cover_the_grid_within_every_limit() {
        let (shape, strides) = ([3, 70_000, 2, 16], [-32, 96, 16, 1]);
        let first = std::ptr::without_provenance_mut(1 << 30);
        let x = Operand { first, dtype: DType::F32, location: Location::Host, shape, strides };
        let (grid, uses) = (Grid::new([3, 70_000, 2, 1], 10), [Use::new("x", x, Follow::ROWS)]);
        for (bytes, work) in [(1 << 30, u64::MAX), (1 << 20, u64::MAX), (1 << 30, 50_000)] {
            let found = regions(grid, &uses, bytes, work).unwrap();
            assert_eq!(found.iter().map(|region| grid.workgroups(region)).sum::<usize>(), 420_000);
            for region in &found {
                assert!(grid.workgroups(region) <= MAX_WORKGROUPS && grid.work(region) <= work);
                assert!(uses[0].addresses(region).len() <= bytes);
            }
        }
        let refusal = regions(grid, &[Use::whole("x", x)], 1 << 20, u64::MAX).unwrap_err();
        assert!(refusal.to_string().contains("26880000 bytes of x"), "{refusal}");
    }
}
