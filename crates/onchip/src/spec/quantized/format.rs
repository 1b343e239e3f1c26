//! How weights are quantised.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::error::{Error, Result, ensure, error};

/// The width of a weight's code, how many weights share a scale, and whether they share a zero point too.
///
/// Reads and prints as `int8` or `int4`, then `-g64` or `-g128` for groups other than 32, then `-zp` for a
/// zero point.
///
/// ```
/// use onchip::WeightFormat;
///
/// assert_eq!("int4-g128-zp".parse::<WeightFormat>()?, WeightFormat::int4().group(128).zero_point(true));
/// # Ok::<(), onchip::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct WeightFormat {
    bits: usize,
    group: usize,
    zero_point: bool,
}

impl WeightFormat {
    /// Codes from -128 to 127, in groups of 32 with no zero point.
    pub const fn int8() -> Self {
        Self { bits: 8, group: 32, zero_point: false }
    }

    /// Codes from -8 to 7, in groups of 32 with no zero point.
    pub const fn int4() -> Self {
        Self { bits: 4, ..Self::int8() }
    }

    /// How many weights along a row share a scale: 32, 64 or 128. No matrix can be made with another size.
    pub const fn group(self, group: usize) -> Self {
        Self { group, ..self }
    }

    /// Whether each group names the code that stands for 0, which suits weights that lean to one side.
    pub const fn zero_point(self, zero_point: bool) -> Self {
        Self { zero_point, ..self }
    }

    /// The bits in a code: 8 or 4.
    pub const fn bits(self) -> usize {
        self.bits
    }

    /// How many weights along a row share a scale.
    pub const fn group_size(self) -> usize {
        self.group
    }

    /// Whether each group has a zero point.
    pub const fn has_zero_point(self) -> bool {
        self.zero_point
    }

    /// The values that a code or a zero point can have.
    pub const fn code_range(self) -> RangeInclusive<i8> {
        let most = i8::MAX >> (8 - self.bits);
        -most - 1..=most
    }

    pub(crate) fn check(self) -> Result<Self> {
        let group = self.group;
        ensure!(
            matches!(group, 32 | 64 | 128),
            InvalidInput,
            "weights cannot be quantised in groups of {group}; use 32, 64 or 128"
        );
        Ok(self)
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let group = if self.group == 32 { String::new() } else { format!("-g{}", self.group) };
        f.pad(&format!("int{}{group}{}", self.bits, if self.zero_point { "-zp" } else { "" }))
    }
}

impl FromStr for WeightFormat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = || {
            error!(
                InvalidInput,
                "unknown weight format {text:?}; use int8 or int4, then -g64 or -g128 for larger groups, then -zp for a zero point"
            )
        };
        let lower = text.trim().to_ascii_lowercase();
        let rest = lower.strip_suffix("-zp");
        let (zero_point, rest) = (rest.is_some(), rest.unwrap_or(&lower));
        let (width, group) = rest.split_once("-g").unwrap_or((rest, "32"));
        let format = match width {
            "int8" => Self::int8(),
            "int4" => Self::int4(),
            _ => return Err(unknown()),
        };
        format.group(group.parse().map_err(|_| unknown())?).zero_point(zero_point).check()
    }
}
