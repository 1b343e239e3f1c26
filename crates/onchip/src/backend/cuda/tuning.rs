//! The tiles that tuning picked, kept in the kernel cache.

use std::collections::BTreeMap;

use onchip_plan::Target;

use crate::backend::disk::{Kind, Slot};
use crate::error::{Result, ensure};
use crate::spec::{AttentionSpec, DeviceOptions};

/// Labels of kernels, by what they compute.
pub(crate) type Picks = BTreeMap<String, String>;

/// The picks of `options`, and for other kernels those that were remembered.
pub(crate) fn picks(spec: &AttentionSpec, target: &Target, options: &DeviceOptions) -> Picks {
    let stored = slot(spec, target, options).load().unwrap_or_default();
    let stored = String::from_utf8_lossy(&stored);
    let pairs = stored.lines().filter_map(|line| line.split_once('\t'));
    pairs
        .map(|(computes, label)| (computes.into(), label.into()))
        .chain(options.picks.clone())
        .collect()
}

/// Replaces what was remembered with the picks of `options`.
pub(crate) fn remember(
    spec: &AttentionSpec,
    target: &Target,
    options: &DeviceOptions,
) -> Result<()> {
    let slot = slot(spec, target, options);
    if options.picks.is_empty() {
        return slot.remove();
    }
    ensure!(
        !spec.batch_invariant,
        Unsupported,
        "a batch-invariant kernel keeps its tiles, since they decide its bits"
    );
    let lines = options.picks.iter().map(|(computes, label)| format!("{computes}\t{label}\n"));
    slot.store(lines.collect::<String>().as_bytes())
}

/// Another release has other kernels, so it starts from its own defaults.
fn slot(spec: &AttentionSpec, target: &Target, options: &DeviceOptions) -> Slot {
    let limits = (target.bytes_per_block(), &options.family, options.memory_reuse);
    let key = format!("{} {limits:?} {spec:?}", env!("CARGO_PKG_VERSION"));
    let chip = target.compute_capability().unwrap_or_default();
    Slot::new(Kind::Tuning, &format!("tiles-sm_{}{}", chip.0, chip.1), [key.as_str()].into_iter())
}
