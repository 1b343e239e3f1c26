//! `onchip explain`: the kernels that a chip would get, and why. It needs no GPU.

use std::fmt::Write;

use onchip::cpu::{self, Board};
use onchip::cuda::{self, Kernel};
use onchip::{AttentionSpec, Compute, DType, DeviceOptions};
use onchip_plan::Target;
use serde_json::{Value, json};

use crate::common::board::{self, BoardArgs};
use crate::common::variant::VariantArgs;
use crate::common::{Error, Printer, Result, Verdict, size, target};

#[derive(clap::Subcommand)]
pub enum Command {
    /// The kernels of one variant of attention
    Attention(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// The chip: a name such as sm_90, cuda:N or cpu for one in hand, or a board: cortex-a78,
    /// cortex-m7, rv64, atom or custom
    #[arg(long)]
    target: String,
    /// The size of a query and key head
    #[arg(long, value_name = "D")]
    head_dim: usize,
    /// f32, f16 or bf16
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    #[command(flatten)]
    variant: VariantArgs,
    /// Compile the kernels too, to learn their registers; this needs NVRTC
    #[arg(long)]
    compile: bool,
    /// Multiply in float, or on a CPU in int8
    #[arg(long, value_name = "KIND", default_value_t)]
    compute: Compute,
    #[command(flatten)]
    board: BoardArgs,
}

pub fn run(Command::Attention(args): &Command, printer: Printer) -> Result<Verdict> {
    let spec = args.variant.spec(args.dtype, args.head_dim).compute(args.compute);
    if let Some(board) = args.board.resolve(&args.target) {
        return explain_board(args, &spec, &board, printer);
    }
    let target =
        target::resolve(&args.target).map_err(|error| match args.target.starts_with("sm") {
            true => error,
            false => error.noting(format_args!("a CPU is cpu, {}", Board::NAMES.join(", "))),
        })?;
    if args.board != BoardArgs::default() {
        return Err(Error::input(
            "--instructions, --threads, --l1, --l2 and --memory-budget describe a CPU; leave them out for a GPU",
        ));
    }
    let explanation = cuda::explain(&spec, &target, &args.variant.options())?;
    let target = explanation.target();
    let described =
        explanation.kernels().iter().map(|kernel| describe(kernel, target, args.compile));
    let (texts, kernels): (Vec<_>, Vec<_>) = described.collect::<Result<_>>()?;
    let (rejected_text, rejected) = rejections("Other families", explanation.rejected());
    let text = format!(
        "{} gets the {} family.\n{rejected_text}\n{}",
        target.name(),
        explanation.family(),
        texts.join("\n")
    );
    let json = json!({
        "target": target.name(),
        "family": explanation.family(),
        "kernel": explanation.name(),
        "shared_bytes": explanation.kernels().iter().map(|kernel| kernel.plan().shared_bytes()).max(),
        "shared_capacity": target.bytes_per_block(),
        "kernels": kernels,
        "rejected": rejected,
    });
    printer.result(text, &json)?;
    Ok(Verdict::Success)
}

fn explain_board(
    args: &Args,
    spec: &AttentionSpec,
    board: &Board,
    printer: Printer,
) -> Result<Verdict> {
    if args.compile || args.variant.options() != DeviceOptions::new() {
        return Err(Error::input(
            "--compile, --family and --shared-memory-limit concern a GPU; leave them out for a CPU, whose family follows --instructions",
        ));
    }
    let explanation = cpu::explain(spec, board, args.board.memory_budget)?;
    let (rejected_text, rejected) =
        rejections("Faster choices (tiles, threads)", &explanation.rejected);
    let [l1, l2, budget] =
        [board.caches[0], board.caches[1], explanation.budget].map(|x| x.map(size::format));
    let text = format!(
        "{} ({}, L1 {}, L2 {}) gets {}.\nWith {} for working memory, it has {}.\n{rejected_text}",
        board.name,
        board.instructions,
        board::or_unknown(l1),
        board::or_unknown(l2),
        explanation.kernel,
        budget.unwrap_or_else(|| "no limit".into()),
        explanation.memory,
    );
    let json = json!({
        "target": board.name,
        "family": board.instructions.family(),
        "kernel": explanation.kernel,
        "shared_bytes": null,
        "board": board::json(board),
        "budget_bytes": explanation.budget,
        "memory": board::plan_json(&explanation.memory),
        "rejected": rejected,
    });
    printer.result(text.trim_end(), &json)?;
    Ok(Verdict::Success)
}

fn describe(kernel: &Kernel, target: &Target, compile: bool) -> Result<(String, Value)> {
    let (plan, threads, (queries, keys)) = (kernel.plan(), kernel.threads(), kernel.tile());
    let usage = compile.then(|| kernel.compile()).transpose()?;
    let registers = usage.map(|usage| usage.registers as u32);
    let occupancy = target.occupancy(plan.shared_bytes(), threads as u32, registers);
    let (rejected_text, rejected) = rejections("Other tiles", kernel.rejected());

    let mut text = format!(
        "{} computes {} in tiles (queries x keys) of {}.\n",
        kernel.name(),
        kernel.computes(),
        kernel.label()
    );
    let counted = if compile { "" } else { ", not counting registers" };
    let _ = writeln!(text, "{threads} threads a block. Occupancy{counted}: {occupancy}.");
    if let Some(usage) = usage {
        let _ = writeln!(
            text,
            "{} registers a thread at launch, {} bytes spilled.",
            usage.registers, usage.spilled_bytes
        );
    }
    let _ = write!(text, "{}\n{rejected_text}", plan.to_string().trim_end());
    if kernel.choices().len() > 1 {
        let _ = writeln!(
            text,
            "{} choices fit in all; `onchip tune` times them.",
            kernel.choices().len()
        );
    }
    let buffers = plan.placements().iter().map(|buffer| {
        json!({ "name": buffer.name(), "offset": buffer.offset(), "size": buffer.size(), "stages": buffer.stages() })
    });
    let json = json!({
        "name": kernel.name(),
        "computes": kernel.computes().split(", ").collect::<Vec<_>>(),
        "tile": { "queries": queries, "keys": keys },
        "threads": threads,
        "shared_bytes": plan.shared_bytes(),
        "buffers": buffers.collect::<Vec<_>>(),
        "occupancy": { "blocks": occupancy.blocks(), "warps": occupancy.warps() },
        "registers": registers,
        "spilled_bytes": usage.map(|usage| usage.spilled_bytes),
        "choices": kernel.choices(),
        "rejected": rejected,
    });
    Ok((text, json))
}

fn rejections(title: &str, rejected: &[(String, String)]) -> (String, Vec<Value>) {
    let width = rejected.iter().map(|(name, _)| name.len()).max();
    let text = width.map_or_else(String::new, |width| {
        let lines = rejected.iter().map(|(name, reason)| format!("  {name:<width$}  {reason}\n"));
        format!("{title}:\n{}", lines.collect::<String>())
    });
    (
        text,
        rejected
            .iter()
            .map(|(name, reason)| json!({ "candidate": name, "reason": reason }))
            .collect(),
    )
}
