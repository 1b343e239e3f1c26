//! The ways in which a tensor's elements are laid out in its buffer.

use crate::random::Random;

/// How a tensor lies in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Arrangement {
    /// Row-major.
    #[default]
    Dense,
    /// The two axes before the last change places, as in `[batch, heads, tokens, size]`.
    Permuted,
    /// Column-major, so that the last axis is the slowest.
    Transposed,
    /// The last two axes change places, as in a matrix that is stored transposed.
    Columns,
    /// Gaps bring every row to a whole number of 16 elements, and at least one follows each.
    Pitched,
    /// The same gaps after every column of `Columns`.
    PitchedColumns,
    /// Gaps after every axis, which keep rows aligned to 16 bytes if they were.
    Padded,
    /// A gap of one element after every element.
    Spread,
    /// Every stride is negative.
    Reversed,
    /// Row-major, one element into the buffer.
    Shifted,
    /// Stride 0 on each axis along which an input is constant.
    Collapsed,
    /// Another of the above for each tensor of a call.
    Mixed,
    /// The first long axis is stretched so that its last index lies beyond 2^31 elements and 4 GiB.
    Far,
}

impl Arrangement {
    /// Those that suit any tensor, inputs and outputs alike.
    pub const STRIDED: [Self; 6] = [
        Self::Permuted,
        Self::Transposed,
        Self::Padded,
        Self::Spread,
        Self::Reversed,
        Self::Shifted,
    ];

    /// Dense half of the time, since the fastest kernels take little else.
    pub fn drawn(random: &mut Random) -> Self {
        let others = [Self::Columns, Self::Pitched, Self::PitchedColumns, Self::Mixed];
        let strided = random.pick(&[&Self::STRIDED[..], &others].concat());
        if random.one_in(2) { Self::Dense } else { strided }
    }

    /// Whether each matrix is stored transposed.
    pub fn is_columns(self) -> bool {
        matches!(self, Self::Columns | Self::PitchedColumns)
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
