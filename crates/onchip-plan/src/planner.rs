//! Collects buffers, places them and checks the result.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use crate::error::Shortage;
use crate::lower::{Checked, Packing};
use crate::output::grouped;
use crate::plan::{MIN_COLUMNS, Notes};
use crate::solve::{Budget, Effort};
use crate::sort::SortByRank;
use crate::verify::{self, Place};
use crate::{
    Buffer, Element, Error, ErrorKind, Placement, Plan, Program, Result, Space, Target, Usage,
};

/// An address in tensor memory has 16 bits for the column.
const MAX_COLUMNS: u64 = 1 << 16;
/// Buffers named in a message about the peak.
const NAMED_AT_PEAK: usize = 12;

/// A kernel's buffers and the target that they must fit.
#[derive(Clone, Debug)]
pub struct Planner {
    pub(crate) target: Target,
    buffers: Vec<Buffer>,
    program: Option<Program>,
    reuse: bool,
    column_alignment: u64,
    launch: Option<(u32, Option<u32>)>,
    time_limit: Option<Duration>,
    minimize: bool,
    pub(crate) notes: Notes,
}

impl Planner {
    /// An empty plan for this target.
    pub fn new(target: &Target) -> Self {
        Self {
            target: target.clone(),
            buffers: Vec::new(),
            program: None,
            reuse: true,
            column_alignment: 4,
            launch: None,
            time_limit: None,
            minimize: false,
            notes: Notes::default(),
        }
    }

    /// Adds a buffer.
    #[must_use]
    pub fn buffer(self, buffer: Buffer) -> Self {
        self.buffers([buffer])
    }

    /// Adds several buffers.
    #[must_use]
    pub fn buffers(mut self, buffers: impl IntoIterator<Item = Buffer>) -> Self {
        self.buffers.extend(buffers);
        self
    }

    /// Derives the lifetimes from a program. The buffers must then have none of their own.
    #[must_use]
    pub fn program(mut self, program: Program) -> Self {
        self.program = Some(program);
        self
    }

    /// Replaces the target, and with it the capacity.
    #[must_use]
    pub fn target(mut self, target: &Target) -> Self {
        self.target = target.clone();
        self
    }

    /// Replaces the target's bytes of shared memory per block.
    #[must_use]
    pub fn capacity(mut self, bytes: u64) -> Self {
        self.target = self.target.with_bytes_per_block(bytes);
        self
    }

    /// With `false`, only overlays share memory whatever the lifetimes: a way to find a wrong lifetime.
    #[must_use]
    pub fn reuse(mut self, reuse: bool) -> Self {
        self.reuse = reuse;
        self
    }

    /// Aligns every tile of tensor memory to this many columns. The default is 4.
    #[must_use]
    pub fn column_alignment(mut self, columns: u64) -> Self {
        self.column_alignment = columns;
        self
    }

    /// Describes the block, for the occupancy that the table and the JSON report.
    #[must_use]
    pub fn block(mut self, threads: u32, registers_per_thread: Option<u32>) -> Self {
        self.launch = Some((threads, registers_per_thread));
        self
    }

    /// Searches by the clock instead of by counted work, so a hard problem's result may differ between runs.
    #[must_use]
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = Some(limit);
        self
    }

    /// Sets the time limit that the command line uses: 30 s given a capacity, and 5 s without one.
    #[must_use]
    pub fn default_time_limit(self) -> Self {
        let seconds = if self.shared_capacity().is_some() { 30 } else { 5 };
        self.time_limit(Duration::from_secs(seconds))
    }

    /// Goes on looking for a smaller placement until the limit, instead of briefly once one fits.
    ///
    /// This is always so when there is no capacity.
    #[must_use]
    pub fn minimize(mut self, minimize: bool) -> Self {
        self.minimize = minimize;
        self
    }

    fn shared_capacity(&self) -> Option<u64> {
        Some(self.target.bytes_per_block()).filter(|&bytes| bytes < u64::MAX)
    }

    /// A unit of work takes about 2 ns. Without a clock, a kernel gets milliseconds and a graph seconds.
    fn effort(&self, buffers: u64, capacity: Option<u64>) -> Effort {
        let counted = (20_000 * buffers * buffers).clamp(10_000_000, 5_000_000_000);
        let fit = if self.time_limit.is_some() { u64::MAX } else { counted };
        let brief =
            if self.time_limit.is_some() && buffers <= 64 { 200_000_000 } else { 4_000_000 };
        Effort { fit, shrink: if self.minimize || capacity.is_none() { fit } else { brief } }
    }

    /// Places the buffers and verifies the result.
    ///
    /// Without a [time limit](Self::time_limit), the same description always gives the same plan.
    pub fn solve(&self) -> Result<Plan> {
        let started = Instant::now();
        let has_tiles = self.buffers.iter().any(|buffer| buffer.space() == Space::Tensor);
        let mut buffers = Cow::Borrowed(&self.buffers[..]);
        if has_tiles && !buffers.iter().any(|buffer| buffer.name == Plan::ADDRESS_SLOT) {
            buffers.to_mut().push(Buffer::new(Plan::ADDRESS_SLOT, Element::U32));
        }
        let checked =
            Checked::new(&buffers, self.program.as_ref(), self.column_alignment, self.reuse)?;
        check_fixed(&checked)?;

        let mut places: Vec<Place> = vec![(0, None); buffers.len()];
        let mut pack = |space: Space, capacity: Option<u64>, share_of_time: u32| {
            let count = buffers.iter().filter(|buffer| buffer.space() == space).count() as u64;
            let mut budget = Budget::new(
                self.time_limit.and_then(|limit| started.checked_add(limit / share_of_time)),
            );
            let packing = checked.pack(
                space,
                capacity.unwrap_or(u64::MAX),
                self.effort(count, capacity),
                &mut budget,
            );
            if let Some(capacity) = capacity.filter(|&capacity| packing.height > capacity) {
                return Err(self.misfit(&checked, space, capacity, &packing));
            }
            packing.places.iter().for_each(|&(index, offset, half)| places[index] = (offset, half));
            Ok(Usage {
                used: packing.height,
                lower_bound: packing.lower_bound,
                peak_load: packing.peak_load,
                capacity,
            })
        };
        let tensor = has_tiles
            .then(|| pack(Space::Tensor, Some(self.tensor_capacity(&checked)?), 2))
            .transpose()?;
        let shared = pack(Space::Shared, self.shared_capacity(), 1)?;

        let height = |space| tensor.filter(|_| space == Space::Tensor).unwrap_or(shared).used;
        verify::verify(&checked, &places, height).map_err(|fault| {
            Error::new(
                ErrorKind::Unsound,
                format!("the planner made a wrong plan, in which {fault}: please report this"),
            )
        })?;
        let placement = |(index, (offset, half)): (usize, Place)| {
            let (buffer, extent) = (buffers[index].clone(), checked.extents[index]);
            Placement { buffer, extent, offset, half, holdings: checked.holdings(index) }
        };
        Ok(Plan {
            target: self.target.clone(),
            placements: places.into_iter().enumerate().map(placement).collect(),
            shared,
            tensor,
            launch: self.launch,
            labels: checked.liveness.map(|liveness| liveness.labels).unwrap_or_default(),
            notes: self.notes.clone(),
        })
    }

    /// The largest legal allocation of tensor memory, once it is known that there is room for its address.
    fn tensor_capacity(&self, checked: &Checked) -> Result<u64> {
        let mut slots = checked
            .buffers
            .iter()
            .zip(&checked.extents)
            .filter(|(b, _)| b.name == Plan::ADDRESS_SLOT);
        if slots.any(|(slot, extent)| {
            slot.space() != Space::Shared || extent.size < 4 || extent.alignment % 4 != 0
        }) {
            let error = Error::invalid(
                "it receives the address of tensor memory, so make it a u32 in shared memory",
            );
            return Err(error.in_buffer(Plan::ADDRESS_SLOT));
        }
        match self.target.tensor_columns().min(MAX_COLUMNS) {
            columns @ MIN_COLUMNS.. => Ok(1 << columns.ilog2()),
            _ => Err(Error::new(
                ErrorKind::CannotFit,
                format!(
                    "cannot fit: {} has no tensor memory; plan for sm_100a, sm_103a or sm_110a",
                    self.target
                ),
            )),
        }
    }

    fn misfit(&self, checked: &Checked, space: Space, capacity: u64, packing: &Packing) -> Error {
        let &Packing { height: best, lower_bound, .. } = packing;
        let unit = space.unit();
        let proven = lower_bound > capacity;
        let shortfall = if proven { lower_bound } else { best } - capacity;
        let (short, room) = (grouped(shortfall), grouped(capacity));
        let mut message = if proven {
            let at_least = if lower_bound < best { "at least " } else { "" };
            format!(
                "cannot fit: {space} needs {at_least}{} {unit}, {short} more than the capacity of {room}",
                grouped(lower_bound)
            )
        } else {
            format!(
                "not found in time: the best placement found takes {} {unit} of {space}, {short} more than the capacity of \
                 {room}. The lower bound is {}, so a longer time limit may find one",
                grouped(best),
                grouped(lower_bound)
            )
        };

        let mut peak: Vec<_> = packing
            .peak
            .iter()
            .map(|&i| (checked.buffers[i].name.clone(), checked.extents[i].size))
            .collect();
        peak.sort_by_rank(|&(_, size)| !size);
        let mut named: Vec<_> = peak
            .iter()
            .take(NAMED_AT_PEAK)
            .map(|(name, size)| format!("{name:?} ({})", grouped(*size)))
            .collect();
        if peak.len() > NAMED_AT_PEAK {
            named.push(format!("and {} more", peak.len() - NAMED_AT_PEAK));
        }
        let when = packing.peak_step.map(|step| format!(" (step {step})")).unwrap_or_default();
        message += &format!(
            ". At the peak{when}, {} {unit} are live: {}",
            grouped(packing.peak_load),
            named.join(", ")
        );
        let kind = if proven { ErrorKind::CannotFit } else { ErrorKind::NotFound };
        Error::new(kind, message).with_shortage(Shortage {
            shortfall,
            capacity,
            lower_bound,
            best,
            peak,
        })
    }
}

/// Refuses fixed offsets that overlap each other, which no search can mend.
fn check_fixed(checked: &Checked) -> Result<()> {
    let place = |index: usize| {
        let (root, group) = (checked.roots[index], checked.half_groups[index]);
        let offset = checked.buffers[root.index].fixed? + root.offset;
        Some((offset, group.and_then(|group| group.fixed)))
    };
    let places: Vec<_> = (0..checked.buffers.len()).map(place).collect();
    verify::collision(checked, &places).map_or(Ok(()), |(a, b)| {
        let (a, b) = (&checked.buffers[a].name, &checked.buffers[b].name);
        let message = format!("cannot fit: the fixed offsets of {a:?} and {b:?} overlap while both are live; move or free one");
        Err(Error::new(ErrorKind::CannotFit, message))
    })
}
