//! A plan as text.

use std::fmt;

use crate::Plan;

/// A language to write constants in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Language {
    /// `constexpr unsigned` declarations that need no header.
    Cuda,
}

impl Plan {
    /// Declares `SHARED_BYTES`, `SHARED_ALIGNMENT` and, for a buffer `k`, `K_OFFSET`, `K_BYTES` (all stages),
    /// `K_STAGES` and `K_STAGE_STRIDE`.
    pub fn constants(&self, language: Language) -> String {
        let Language::Cuda = language;
        let line = |name: &str, value: u64| format!("constexpr unsigned {name} = {value};\n");
        let mut text = line("SHARED_BYTES", self.shared_bytes())
            + &line("SHARED_ALIGNMENT", self.shared_alignment);
        for p in &self.placements {
            let stem =
                p.name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            for (suffix, value) in [
                ("OFFSET", p.offset),
                ("BYTES", p.size),
                ("STAGES", p.stages),
                ("STAGE_STRIDE", p.stage_stride),
            ] {
                text += &line(&format!("{stem}_{suffix}"), value);
            }
        }
        text
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "shared memory: {} bytes", self.shared_bytes())?;
        self.placements
            .iter()
            .try_for_each(|p| writeln!(f, "{:>8} {:>8}  {}", p.offset, p.size, p.name))
    }
}
