//! The flags that describe a CPU, and how one is printed.

use std::num::NonZeroUsize;

use onchip::cpu::{self, Board, Cores, Instructions, PowerSource};
use serde_json::{Value, json};

use super::size;

/// For clap: `#[command(flatten)]`.
#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
pub struct BoardArgs {
    /// A CPU's instructions: portable, neon, neon-dot, avx2, avx2-vnni, avx512 or avx512-vnni
    #[arg(long, value_name = "NAME")]
    instructions: Option<Instructions>,
    /// A CPU's threads
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// A CPU's L1 data cache
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    l1: Option<usize>,
    /// A CPU's L2 cache
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    l2: Option<usize>,
    /// The most working memory on a CPU [default: what is free, or half of the board's]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub memory_budget: Option<usize>,
}

impl BoardArgs {
    /// The board of this name with the flags applied, unless the name is that of something else.
    pub fn resolve(&self, name: &str) -> Option<Board> {
        let mut board =
            if name.eq_ignore_ascii_case("cpu") { cpu::detect() } else { name.parse().ok()? };
        board.instructions = self.instructions.unwrap_or(board.instructions);
        board.threads = self.threads.map_or(board.threads, NonZeroUsize::get);
        board.caches = [self.l1.or(board.caches[0]), self.l2.or(board.caches[1]), board.caches[2]];
        Some(board)
    }
}

fn power(board: &Board) -> Option<&'static str> {
    board.power.map(|source| if source == PowerSource::Battery { "battery" } else { "mains" })
}

pub fn or_unknown(text: Option<impl Into<String>>) -> String {
    text.map_or_else(|| "unknown".into(), Into::into)
}

/// What a board has beyond any other device, as names and values.
pub fn rows(board: &Board) -> Vec<(String, String)> {
    let group = |(cores, kind): (&Cores, &str)| {
        let clock = cores.hertz.map(|hertz| format!("up to {:.2} GHz", hertz as f64 / 1e9));
        format!("{}{kind}, clock {}", cores.numbers.len(), or_unknown(clock))
    };
    let kinds = if board.cores.len() > 1 { [" big", " little"] } else { [""; 2] };
    let cores =
        board.cores.iter().zip(kinds).map(group).reduce(|big, little| format!("{big}; {little}"));
    let rows = [
        ("instructions", board.instructions.to_string()),
        ("cores", or_unknown(cores)),
        ("free memory", or_unknown(board.free_bytes.map(size::format))),
        ("power", or_unknown(power(board))),
    ];
    rows.map(|(name, value)| (name.into(), value)).into()
}

pub fn json(board: &Board) -> Value {
    let cores =
        board.cores.iter().map(|cores| json!({ "numbers": cores.numbers, "hertz": cores.hertz }));
    json!({
        "instructions": board.instructions.to_string(),
        "threads": board.threads,
        "cores": cores.collect::<Vec<_>>(),
        "cache_bytes": { "L1": board.caches[0], "L2": board.caches[1], "L3": board.caches[2] },
        "memory_bytes": board.memory_bytes,
        "free_bytes": board.free_bytes,
        "power": power(board),
    })
}

pub fn plan_json(plan: &onchip::MemoryPlan) -> Value {
    json!({
        "strategy": plan.strategy.name(),
        "threads": plan.threads,
        "tile": { "queries": plan.tile.0, "keys": plan.tile.1 },
        "piece_tokens": plan.piece_tokens,
        "bytes": plan.bytes,
        "full_bytes": plan.full_bytes,
        "least_bytes": plan.least_bytes,
    })
}
