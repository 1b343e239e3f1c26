//! `onchip cache`: the compiled kernels on disk.

use onchip::{AttentionSpec, DType, Device, DeviceId, cuda, kernel_cache as cache};
use rayon::prelude::*;
use serde_json::json;

use crate::common::variant::VariantArgs;
use crate::common::{Printer, Result, Verdict, note, size, target};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the compiled kernels (the default)
    List,
    /// Compile kernels now, so that no call waits; with --target, no GPU is needed
    Warm(WarmArgs),
    /// Remove the compiled kernels
    Clear,
}

#[derive(clap::Args)]
struct WarmArgs {
    /// The chip: a name such as sm_90, or cuda:N or wgpu:N for one in hand
    #[arg(long, alias = "device", default_value = "cuda")]
    target: String,
    /// The head sizes
    #[arg(long, value_name = "D,...", value_delimiter = ',', default_value = "64,128,256")]
    head_dim: Vec<usize>,
    /// The types
    #[arg(long, value_name = "DTYPE,...", value_delimiter = ',', default_value = "bf16")]
    dtype: Vec<DType>,
    #[command(flatten)]
    variant: VariantArgs,
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    match &args.command {
        None | Some(Command::List) => list(printer),
        Some(Command::Warm(args)) => warm(args, printer),
        Some(Command::Clear) => clear(printer),
    }?;
    Ok(Verdict::Success)
}

fn directory() -> Option<String> {
    cache::directory().map(|folder| folder.display().to_string())
}

fn summary(entries: &[cache::Entry]) -> (String, u64) {
    let bytes = entries.iter().map(|entry| entry.bytes).sum();
    let folder = directory().unwrap_or_else(|| "no folder; set ONCHIP_CACHE_DIR".into());
    (format!("{}, {}, in {folder}", count(entries.len()), size::format(bytes as usize)), bytes)
}

fn count(kernels: usize) -> String {
    format!("{kernels} {}", if kernels == 1 { "kernel" } else { "kernels" })
}

fn list(printer: Printer) -> Result<()> {
    let entries = cache::entries()?;
    let (summary, bytes) = summary(&entries);
    let file =
        |entry: &cache::Entry| entry.path.file_name().unwrap_or_default().display().to_string();
    let lines = entries
        .iter()
        .map(|entry| format!("{:>10}  {}\n", size::format(entry.bytes as usize), file(entry)));
    let listed = entries
        .iter()
        .map(|entry| json!({ "name": entry.name, "file": file(entry), "bytes": entry.bytes }));
    let json =
        json!({ "directory": directory(), "bytes": bytes, "entries": listed.collect::<Vec<_>>() });
    printer.result(lines.collect::<String>() + &summary, &json)
}

fn clear(printer: Printer) -> Result<()> {
    let entries = cache::clear()?;
    let (summary, bytes) = summary(&entries);
    let json = json!({ "directory": directory(), "removed": entries.len(), "bytes": bytes });
    printer.result(format_args!("removed {summary}"), &json)
}

fn warm(args: &WarmArgs, printer: Printer) -> Result<()> {
    let (target, options) = (target::resolve(&args.target)?, args.variant.options());
    let mut specs = Vec::new();
    for (&dtype, &head_dim) in
        args.dtype.iter().flat_map(|dtype| args.head_dim.iter().map(move |size| (dtype, size)))
    {
        let spec = args.variant.spec(dtype, head_dim);
        specs.push(spec);
        // A backward pass never comes without its forward one.
        if spec != spec.backward(false) {
            specs.push(spec.backward(false).deterministic(false));
        }
    }
    let before = cache::entries()?.len();
    let names: Vec<String> = if let Ok(id @ DeviceId::Wgpu(_)) = args.target.parse() {
        // Only an adapter's own driver can compile for it.
        let device = Device::open(id, &options)?;
        let warm = |spec| device.warm(spec).map(|report| report.kernel().to_owned());
        let warmed = specs.par_iter().map(|spec| warm(spec).inspect(|name| note(name)));
        warmed.collect::<onchip::Result<_>>()?
    } else {
        let explain = |spec: &AttentionSpec| cuda::explain(spec, &target, &options);
        let explanations = specs.iter().map(explain).collect::<onchip::Result<Vec<_>>>()?;
        explanations.par_iter().try_for_each(|explanation| {
            explanation.fill_cache().map(|()| note(explanation.name()))
        })?;
        explanations.iter().map(|explanation| explanation.name().into()).collect()
    };
    let entries = cache::entries()?;
    let added = entries.len().saturating_sub(before);
    let json = json!({ "directory": directory(), "target": target.name(), "kernels": names, "added": added });
    printer.result(format_args!("added {}; now {}", count(added), summary(&entries).0), &json)
}
