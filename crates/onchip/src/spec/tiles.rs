//! A caller's wishes for how a matrix product is cut up.

use crate::error::{Result, ensure};

const LARGEST: usize = 1 << 16;

/// How a matrix product is cut up. The device fits whatever is left open, and refuses what it cannot honour.
///
/// ```
/// let tiles = onchip::Tiles::new().rows(128).columns(256).stages(4);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Tiles {
    pub(crate) rows: Option<usize>,
    pub(crate) columns: Option<usize>,
    pub(crate) depth: Option<usize>,
    pub(crate) stages: Option<usize>,
    pub(crate) warps: Option<usize>,
}

impl Tiles {
    /// Leaves everything to the device.
    pub fn new() -> Self {
        Self::default()
    }

    /// The rows of the output (along M) that one block or task makes.
    pub fn rows(self, rows: usize) -> Self {
        Self { rows: Some(rows), ..self }
    }

    /// The columns of the output (along N) that one block or task makes.
    pub fn columns(self, columns: usize) -> Self {
        Self { columns: Some(columns), ..self }
    }

    /// How far along K one step goes.
    pub fn depth(self, depth: usize) -> Self {
        Self { depth: Some(depth), ..self }
    }

    /// How many steps a GPU holds in shared memory at once.
    pub fn stages(self, stages: usize) -> Self {
        Self { stages: Some(stages), ..self }
    }

    /// The warps of a GPU block that multiply.
    pub fn warps(self, warps: usize) -> Self {
        Self { warps: Some(warps), ..self }
    }

    pub(crate) fn check(self) -> Result<Self> {
        let Self { rows, columns, depth, stages, warps } = self;
        let names = ["rows", "columns", "depth", "stages", "warps"];
        for (name, size) in names.into_iter().zip([rows, columns, depth, stages, warps]) {
            let size = size.unwrap_or(1);
            ensure!(
                (1..=LARGEST).contains(&size),
                InvalidInput,
                "the tiles have {name} = {size}; give 1 to {LARGEST}, or leave it out"
            );
        }
        Ok(self)
    }
}
