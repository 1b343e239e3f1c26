//! A solved plan.

/// Where one buffer went.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub(crate) name: String,
    pub(crate) offset: u64,
    pub(crate) size: u64,
    pub(crate) stages: u64,
    pub(crate) stage_stride: u64,
}

impl Placement {
    /// The buffer's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The start of the first stage.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The extent of all stages together.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The number of stages.
    pub fn stages(&self) -> u64 {
        self.stages
    }

    /// The distance from one stage to the next.
    pub fn stage_stride(&self) -> u64 {
        self.stage_stride
    }
}

/// A placement of every buffer. `Display` prints it as a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(crate) placements: Vec<Placement>,
    pub(crate) shared_alignment: u64,
}

impl Plan {
    /// The shared memory to ask for at launch.
    pub fn shared_bytes(&self) -> u64 {
        self.placements.iter().map(|placed| placed.offset + placed.size).max().unwrap_or(0)
    }

    /// The alignment that the base of shared memory must have for the offsets to be aligned.
    pub fn shared_alignment(&self) -> u64 {
        self.shared_alignment
    }

    /// Every buffer, in the order given.
    pub fn placements(&self) -> &[Placement] {
        &self.placements
    }

    /// The buffer with this name.
    pub fn get(&self, name: &str) -> Option<&Placement> {
        self.placements.iter().find(|placed| placed.name == name)
    }
}
