//! A solved plan.

use std::ops::Range;

use crate::buffer::{Contents, Extent};
use crate::solve::Part;
use crate::{Buffer, Half, Occupancy, Space, Target, Tensor};

/// The smallest allocation of tensor memory.
pub(crate) const MIN_COLUMNS: u64 = 32;

/// Where one buffer went: bytes in shared memory, columns in tensor memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub(crate) buffer: Buffer,
    pub(crate) extent: Extent,
    pub(crate) offset: u64,
    pub(crate) half: Option<Half>,
    /// What it holds and when, with the whole of it first.
    pub(crate) holdings: Vec<Part>,
}

impl Placement {
    /// The buffer's name.
    pub fn name(&self) -> &str {
        &self.buffer.name
    }

    /// The memory that it is in.
    pub fn space(&self) -> Space {
        self.buffer.space()
    }

    /// The start of the first stage.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The extent of all stages together.
    pub fn size(&self) -> u64 {
        self.extent.size
    }

    /// What every stage's offset is a multiple of.
    pub fn alignment(&self) -> u64 {
        self.extent.alignment
    }

    /// The number of stages.
    pub fn stages(&self) -> u64 {
        self.buffer.stages
    }

    /// The distance from one stage to the next.
    pub fn stage_stride(&self) -> u64 {
        self.extent.stage_stride
    }

    /// The half of a 64-row tile.
    pub fn half(&self) -> Option<Half> {
        self.half
    }

    /// What to add to the allocation's address: the offset, and in tensor memory the lane in the high 16 bits.
    pub fn address(&self) -> u64 {
        self.half.map_or(0, Half::lane) << 16 | self.offset
    }

    /// The steps over which all of it is live; `0..u64::MAX` is throughout.
    ///
    /// Under a program they count the steps of one possible run, in which each loop goes round twice.
    pub fn live(&self) -> &[Range<u64>] {
        &self.holdings[0].spans
    }

    /// The tensor that a shared-memory buffer holds, if it holds one.
    pub fn tensor(&self) -> Option<&Tensor> {
        match &self.buffer.contents {
            Contents::Shared(ty) => ty.as_tensor(),
            Contents::Tile { .. } => None,
        }
    }

    /// A few words on what it holds.
    pub(crate) fn description(&self) -> String {
        match &self.buffer.contents {
            Contents::Shared(ty) => ty.to_string(),
            Contents::Tile { element, rows, columns } => format!("{element}[{rows}, {columns}]"),
        }
    }

    /// A struct's fields, with their offsets from its start.
    pub(crate) fn fields(&self) -> Vec<(String, u64)> {
        match &self.buffer.contents {
            Contents::Shared(ty) => ty.fields().unwrap_or_default(),
            Contents::Tile { .. } => Vec::new(),
        }
    }
}

/// How much of one memory a plan takes, in its [unit](Space::unit).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The end of the highest buffer.
    pub used: u64,
    /// It is proven that no placement uses less.
    pub lower_bound: u64,
    /// The most that is live at one time.
    pub peak_load: u64,
    /// What the target has, if it has a limit.
    pub capacity: Option<u64>,
}

impl Usage {
    /// Whether it is proven that no placement uses less.
    pub fn is_optimal(&self) -> bool {
        self.used == self.lower_bound
    }
}

/// The columns of a CSV file that the planner has no use for, kept to be written back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Notes {
    pub is_csv: bool,
    pub columns: Vec<String>,
    pub rows: Vec<Vec<String>>,
    pub leaves_text_out: bool,
}

/// A verified placement of every buffer. `Display` prints it as a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(crate) target: Target,
    pub(crate) placements: Vec<Placement>,
    pub(crate) shared: Usage,
    pub(crate) tensor: Option<Usage>,
    /// The threads of a block and the registers of a thread, if they were given.
    pub(crate) launch: Option<(u32, Option<u32>)>,
    /// The names of a program's steps, by time.
    pub(crate) labels: Vec<String>,
    pub(crate) notes: Notes,
}

impl Plan {
    /// The name of the 4 bytes of shared memory that a plan with tensor memory gets, for `tcgen05.alloc` to
    /// write the allocation's address to. Declare a buffer of this name to decide its place or lifetime.
    pub const ADDRESS_SLOT: &str = "tensor_address";

    /// The target that it fits.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The shared memory to ask for at launch.
    pub fn shared_bytes(&self) -> u64 {
        self.shared.used
    }

    /// The alignment that the base of shared memory must have for the offsets to be aligned.
    pub fn shared_alignment(&self) -> u64 {
        self.placements_in(Space::Shared).map(Placement::alignment).fold(1, crate::spans::lcm)
    }

    /// The columns of tensor memory to allocate: a power of two from 32 up, or 0 if the plan has no tile.
    pub fn tensor_columns(&self) -> u64 {
        self.tensor.map_or(0, |usage| usage.used.next_power_of_two().max(MIN_COLUMNS))
    }

    /// The figures for one memory. A plan with no tile has none for tensor memory.
    pub fn usage(&self, space: Space) -> Option<Usage> {
        match space {
            Space::Shared => Some(self.shared),
            Space::Tensor => self.tensor,
        }
    }

    /// Whether it is proven that no placement uses less of either memory.
    pub fn is_optimal(&self) -> bool {
        self.usages().all(|(_, usage)| usage.is_optimal())
    }

    /// The occupancy of blocks with this many threads and, if known, this many registers per thread.
    pub fn occupancy(&self, threads: u32, registers: Option<u32>) -> Occupancy {
        self.target.occupancy_with_columns(
            self.shared_bytes(),
            self.tensor_columns(),
            threads,
            registers,
        )
    }

    /// Every buffer, in the order given.
    pub fn placements(&self) -> &[Placement] {
        &self.placements
    }

    /// The buffer with this name.
    pub fn get(&self, name: &str) -> Option<&Placement> {
        self.placements.iter().find(|placed| placed.name() == name)
    }

    pub(crate) fn placements_in(&self, space: Space) -> impl Iterator<Item = &Placement> + Clone {
        self.placements.iter().filter(move |placed| placed.space() == space)
    }

    pub(crate) fn usages(&self) -> impl Iterator<Item = (Space, Usage)> {
        [Space::Shared, Space::Tensor]
            .into_iter()
            .filter_map(|space| Some((space, self.usage(space)?)))
    }

    /// The occupancy to report: for the block that was described or else for one warp, where the target tells.
    pub(crate) fn reported_occupancy(&self) -> Option<Occupancy> {
        let (threads, registers) = self.launch.unwrap_or((32, None));
        Some(self.occupancy(threads, registers))
            .filter(|occupancy| occupancy.limiter() != crate::Limiter::Unknown)
    }
}
