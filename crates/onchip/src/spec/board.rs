//! A CPU and what surrounds it, as plain data: detected, or described.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, error};

/// The vector instructions that decide which kernels a CPU gets. Reads and prints as in `avx2-vnni`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Instructions {
    /// None that onchip has kernels of its own for.
    #[default]
    Portable,
    /// AArch64's NEON.
    Neon,
    /// NEON with the dot product extension.
    NeonDot,
    /// AVX2, FMA and F16C.
    Avx2,
    /// Those, and AVX-VNNI.
    Avx2Vnni,
    /// AVX-512 F, VL, BW and DQ.
    Avx512,
    /// Those, and AVX-512 VNNI.
    Avx512Vnni,
}

/// Each with its name, its kernel family, the instruction that multiplies bytes and its register tile's width.
const INSTRUCTIONS: [(Instructions, &str, &str, &str, usize); 7] = [
    (Instructions::Portable, "portable", "portable", "integer", 8),
    (Instructions::Neon, "neon", "neon", "smlal", 16),
    (Instructions::NeonDot, "neon-dot", "neon", "sdot", 16),
    (Instructions::Avx2, "avx2", "avx2", "maddubs", 16),
    (Instructions::Avx2Vnni, "avx2-vnni", "avx2", "vnni", 16),
    (Instructions::Avx512, "avx512", "avx512", "maddubs", 64),
    (Instructions::Avx512Vnni, "avx512-vnni", "avx512", "vnni", 64),
];

impl Instructions {
    /// The kernel family that they run.
    pub fn family(self) -> &'static str {
        INSTRUCTIONS[self as usize].2
    }

    pub(crate) fn integer_dots(self) -> &'static str {
        INSTRUCTIONS[self as usize].3
    }

    pub(crate) fn register_width(self) -> usize {
        INSTRUCTIONS[self as usize].4
    }

    pub(crate) fn of(family: &str, integer_dots: &str) -> Self {
        let found = INSTRUCTIONS.iter().find(|row| (row.2, row.3) == (family, integer_dots));
        found.map_or(Self::Portable, |row| row.0)
    }
}

impl fmt::Display for Instructions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(INSTRUCTIONS[*self as usize].1)
    }
}

impl FromStr for Instructions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = INSTRUCTIONS.iter().find(|row| row.1.eq_ignore_ascii_case(text.trim()));
        found.map(|row| row.0).ok_or_else(|| {
            let known = INSTRUCTIONS.map(|row| row.1).join(", ");
            error!(InvalidInput, "unknown instructions {text:?}; use one of {known}")
        })
    }
}

/// Where a machine's power comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PowerSource {
    /// It is plugged in.
    Mains,
    /// Its battery is running down.
    Battery,
}

/// Cores of about the same speed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cores {
    /// The system's numbers for them. Each hardware thread counts as one.
    pub numbers: Vec<usize>,
    /// The highest clock rate of any.
    pub hertz: Option<u64>,
}

/// A machine that runs the CPU kernels. What is not known is `None`.
///
/// [`cpu::detect`](crate::cpu::detect) gives the one in hand. For another, parse one of [`NAMES`](Self::NAMES)
/// or take the default, and set its fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Board {
    /// Its CPU's name.
    pub name: String,
    /// What its kernels are chosen by.
    pub instructions: Instructions,
    /// The threads that can run at once, within any quota.
    pub threads: usize,
    /// The big cores, then the little ones if it has both. Empty if unknown.
    pub cores: Vec<Cores>,
    /// The bytes in one core's data caches, from L1 to L3.
    pub caches: [Option<usize>; 3],
    /// Its main memory.
    pub memory_bytes: Option<usize>,
    /// What a program could still allocate, within the limits of its control group.
    pub free_bytes: Option<usize>,
    /// Mains or battery.
    pub power: Option<PowerSource>,
}

impl Board {
    /// The profiles that a board can be parsed from.
    pub const NAMES: &[&str] = &["cortex-a78", "cortex-m7", "rv64", "atom", "custom"];
}

impl Default for Board {
    /// One core of which nothing is known.
    fn default() -> Self {
        Self {
            name: "custom".into(),
            instructions: Instructions::Portable,
            threads: 1,
            cores: Vec::new(),
            caches: [None; 3],
            memory_bytes: None,
            free_bytes: None,
            power: None,
        }
    }
}

impl FromStr for Board {
    type Err = Error;

    /// Chips of one name differ, so each profile is a common one, on the small side.
    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        let (instructions, threads, l1, l2, memory) = match name.as_str() {
            "cortex-a78" => (Instructions::NeonDot, 4, Some(32), Some(256), None),
            "cortex-m7" => (Instructions::Portable, 1, Some(16), None, Some(128)),
            "rv64" => (Instructions::Portable, 4, Some(32), Some(2048), None),
            "atom" => (Instructions::Avx2Vnni, 4, Some(32), Some(2048), None),
            "custom" => return Ok(Self::default()),
            _ => {
                let known = Self::NAMES.join(", ");
                return Err(error!(InvalidInput, "unknown board {text:?}; use one of {known}"));
            }
        };
        let [l1, l2, memory_bytes] = [l1, l2, memory].map(|size: Option<usize>| Some(size? << 10));
        Ok(Self {
            name,
            instructions,
            threads,
            caches: [l1, l2, None],
            memory_bytes,
            ..Self::default()
        })
    }
}

#[test]
fn each_row_of_the_table_is_in_its_place() {
    for (index, row) in INSTRUCTIONS.into_iter().enumerate() {
        assert_eq!((row.0 as usize, row.1.parse().ok()), (index, Some(row.0)));
    }
}
