//! `--memory-budget`: what the tensors take, what that leaves to the kernels, and whether to stream.

use onchip::{Device, DeviceId};
use onchip_check::Options;

use super::inputs::{Inputs, Reading};
use super::tensor_file::TensorFile;
use super::{Args, backward, gradient_file};
use crate::common::passes::{Forward, Pass};
use crate::common::{Error, Result, kv, size};

/// Keys and values beyond this are not even reserved, if the budget is known not to hold them.
const LARGE: usize = 64 << 20;

/// One way to spend a budget.
#[derive(Clone, Copy)]
pub struct Spending {
    pub budget: usize,
    /// `k` and `v` stay in the file.
    pub streams: bool,
    /// The bytes of the inputs that are in memory, and of the results.
    pub tensors: usize,
    /// The smallest budget that would do.
    least: usize,
}

/// Holds everything in memory if that fits, and otherwise streams.
pub fn spend(
    budget: usize,
    args: &Args,
    options: Options,
    file: &TensorFile,
    device: &Device,
) -> Result<Spending> {
    let refusals = [
        (device.id() != DeviceId::Cpu, "it is only for a CPU; leave it out, or pass --device cpu"),
        (file.is_pipe(), "a pipe has to be held whole; save the input as a file"),
        (
            args.cache.kv_format.is_some(),
            "--kv-format makes a second copy of k and v; leave one flag out",
        ),
    ];
    if let Some((_, reason)) = refusals.into_iter().find(|(applies, _)| *applies) {
        return Err(Error::input(reason).about("--memory-budget"));
    }
    let cost = |streams| {
        let inputs = Inputs::load(file, device, Reading { streams, is_hollow: true })?;
        let settings = args.cache.settings(options, &inputs)?;
        let mut forward =
            Forward::new(device, inputs.attention(&settings, None)?, inputs.out_dtype(&settings))?;
        let (mut results, mut working) = bytes_of(&mut forward)?;
        let spilled = gradient_file(args, file, &inputs, streams)?;
        if let Some(backward) = &mut backward(device, &inputs, &forward, spilled.as_ref())? {
            let (gradients, least) = bytes_of(backward)?;
            (results, working) = (results + gradients, working.max(least));
        }
        let tensors = inputs.bytes() + results;
        Ok::<_, Error>(Spending { budget, streams, tensors, least: tensors + working })
    };
    // Whatever keeps a call from being streamed, it may still run in memory, which tells of any fault.
    let mut ways = Vec::from_iter(cost(true).ok());
    let k_bytes = file.info("k").map_or(0, |k| k.data_offsets.1 - k.data_offsets.0);
    if ways.is_empty() || k_bytes <= budget.max(LARGE) {
        ways.insert(0, cost(false).map_err(|error| error.about(args.input.display()))?);
    }
    ways.iter().find(|way| way.least <= budget).copied().ok_or_else(|| {
        let least = ways.iter().map(|way| way.least).min().unwrap_or(0);
        let held = match ways.iter().any(|way| way.streams) {
            true => "",
            false => ", since k and v stay in memory with page_table, --batch-invariant or the gradient of a bias that is the same for all keys",
        };
        let message = format!(
            "too small; the least that would do is {least} ({}){held}",
            size::format(least)
        );
        Error::input(message).about(format_args!("--memory-budget {budget}"))
    })
}

/// The bytes of a pass's results, and the least working memory that it can have.
fn bytes_of(pass: &mut impl Pass) -> Result<(usize, usize)> {
    let results = pass.results().into_iter().map(|(_, buffer)| kv::bytes(buffer)).sum();
    Ok((results, pass.memory_plan()?.least_bytes))
}
