//! A plan as constants in a kernel's language.

use std::collections::{HashMap, HashSet};
use std::str::FromStr;

use crate::{Error, Placement, Plan, Result, Space, Swizzle};

/// A language to write constants in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Language {
    /// `constexpr unsigned` declarations that need no header.
    Cuda,
    /// `const` declarations of `u32`.
    Wgsl,
    /// `constant constexpr uint` declarations.
    Metal,
    /// `pub const` declarations of `usize`.
    Rust,
}

impl Language {
    fn declare(self, name: &str, value: u64) -> String {
        match (self, u32::try_from(value).is_ok()) {
            (Self::Cuda, true) => {
                format!("[[maybe_unused]] constexpr unsigned {name} = {value};\n")
            }
            (Self::Cuda, false) => {
                format!("[[maybe_unused]] constexpr unsigned long long {name} = {value};\n")
            }
            (Self::Wgsl, true) => format!("const {name}: u32 = {value}u;\n"),
            (Self::Wgsl, false) => format!("const {name} = {value};\n"),
            (Self::Metal, true) => format!("constant constexpr uint {name} = {value};\n"),
            (Self::Metal, false) => format!("constant constexpr ulong {name} = {value};\n"),
            (Self::Rust, _) => format!("pub const {name}: usize = {value};\n"),
        }
    }
}

impl FromStr for Language {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "cuda" => Ok(Self::Cuda),
            "wgsl" => Ok(Self::Wgsl),
            "metal" => Ok(Self::Metal),
            "rust" => Ok(Self::Rust),
            _ => Err(Error::invalid(format!(
                "unknown language {text:?}: use cuda, wgsl, metal or rust"
            ))),
        }
    }
}

/// The ASCII letters and digits of a name, in capitals, with one underscore between each run.
fn identifier(name: &str) -> String {
    let words: Vec<&str> =
        name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    words.join("_").to_ascii_uppercase()
}

/// One buffer's constants, without its name.
fn values(placed: &Placement) -> Vec<(String, u64)> {
    let mut values = match placed.space() {
        Space::Shared => vec![("OFFSET", placed.offset()), ("BYTES", placed.size())],
        Space::Tensor => vec![
            ("ADDRESS", placed.address()),
            ("COLUMN", placed.offset()),
            ("COLUMNS", placed.size()),
        ],
    };
    values.extend([("STAGES", placed.stages()), ("STAGE_STRIDE", placed.stage_stride())]);
    if let Some(tensor) = placed.tensor() {
        values.extend(tensor.row_bytes().map(|bytes| ("ROW_BYTES", bytes)));
        values.extend(tensor.panel_bytes().map(|bytes| ("PANEL_BYTES", bytes)));
        if tensor.swizzle != Swizzle::None {
            values.extend([
                ("SWIZZLE_MASK", tensor.swizzle.mask()),
                ("SWIZZLE_SHIFT", tensor.swizzle.shift().into()),
            ]);
        }
    }
    let mut values: Vec<_> =
        values.into_iter().map(|(suffix, value)| (suffix.to_owned(), value)).collect();
    let mut seen = HashSet::new();
    for (nth, (field, offset)) in placed.fields().into_iter().enumerate() {
        let mut name = identifier(&field);
        while name.is_empty() || !seen.insert(name.clone()) {
            name = identifier(&format!("{name} field {nth}"));
        }
        values.push((format!("{name}_OFFSET"), placed.offset() + offset));
    }
    values
}

impl Plan {
    /// Declares `SHARED_BYTES`, `SHARED_ALIGNMENT`, `TENSOR_COLUMNS` if there are tiles, and for a buffer `k`:
    ///
    /// - in shared memory `K_OFFSET` and `K_BYTES`; in tensor memory `K_ADDRESS`, `K_COLUMN` and `K_COLUMNS`;
    /// - `K_STAGES` and `K_STAGE_STRIDE`;
    /// - where they apply `K_ROW_BYTES`, `K_PANEL_BYTES`, `K_SWIZZLE_MASK`, `K_SWIZZLE_SHIFT` and, for a field
    ///   `f`, `K_F_OFFSET`.
    ///
    /// Only a name's ASCII letters and digits are used. Where two would clash, the later gets a number.
    pub fn constants(&self, language: Language) -> String {
        let mut totals = vec![
            ("SHARED_BYTES", self.shared_bytes()),
            ("SHARED_ALIGNMENT", self.shared_alignment()),
        ];
        totals.extend(self.tensor.map(|_| ("TENSOR_COLUMNS", self.tensor_columns())));
        let mut text: String =
            totals.iter().map(|&(name, value)| language.declare(name, value)).collect();
        let mut taken: HashSet<String> = totals.iter().map(|total| total.0.to_owned()).collect();
        let mut clashes: HashMap<String, u64> = HashMap::new();
        for placed in &self.placements {
            let mut wanted = identifier(placed.name());
            if !wanted.starts_with(|c: char| c.is_ascii_alphabetic()) {
                wanted = identifier(&format!("buffer {wanted}"));
            }
            let values = values(placed);
            let mut stem = wanted.clone();
            while values.iter().any(|(suffix, _)| taken.contains(&format!("{stem}_{suffix}"))) {
                let count = clashes.entry(wanted.clone()).or_insert(1);
                *count += 1;
                stem = format!("{wanted}_{count}");
            }
            // Escaped to ASCII and followed by other text, a name can neither end its comment nor continue it.
            text +=
                &format!("\n// \"{}\": {}\n", placed.name().escape_default(), placed.description());
            for (suffix, value) in values {
                let name = format!("{stem}_{suffix}");
                text += &language.declare(&name, value);
                taken.insert(name);
            }
        }
        text
    }
}
