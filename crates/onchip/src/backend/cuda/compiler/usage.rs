//! What the assembler reports about a kernel.

/// The resources that a compiled kernel uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Registers that each thread starts with.
    pub registers: usize,
    /// Bytes of each thread's values that live in memory for want of registers.
    pub spilled_bytes: usize,
    /// Whether the assembler had to make `wgmma` products wait for each other.
    pub serialized: bool,
}

impl Usage {
    pub(super) fn from_log(log: &str) -> Self {
        let most_before = |words: &str| {
            let numbers = log
                .match_indices(words)
                .filter_map(|(at, _)| log[..at].rsplit(' ').next()?.parse().ok());
            numbers.max().unwrap_or(0)
        };
        Self {
            registers: most_before(" registers"),
            spilled_bytes: most_before(" bytes spill stores")
                .max(most_before(" bytes stack frame")),
            serialized: log.contains("instructions are serialized"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_assemblers_report() {
        let log = "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized\n\
                   ptxas         .     16 bytes stack frame, 24 bytes spill stores, 40 bytes spill loads\n\
                   ptxas info    : Used 168 registers, used 3 barriers";
        assert_eq!(
            Usage::from_log(log),
            Usage { registers: 168, spilled_bytes: 24, serialized: true }
        );
    }
}
