//! The ways in which one device is opened for the suite.

use onchip::{Device, DeviceId, DeviceOptions, Result};

/// The shared memory of a block on the smallest cards that the `mma` family serves.
const SMALL_CARD: usize = 99 << 10;
const SMALL_SUFFIX: &str = "/99KiB";

/// A device with one kernel family forced.
pub(super) struct Variant {
    pub label: String,
    pub device: Device,
    /// The last family is the one that the others fall back on, so it may refuse nothing.
    pub serves_all: bool,
    /// Whether it has less shared memory than the device does.
    pub is_small: bool,
    /// With memory reuse off, the label of the variant whose bits it must give.
    pub twin: Option<String>,
}

/// Each family of the device in turn, or only the one that `only` names.
pub(super) fn open(
    id: DeviceId,
    options: &DeviceOptions,
    only: Option<&str>,
) -> Result<Vec<Variant>> {
    let device = Device::open(id, options)?;
    let (id, all) = (device.id(), &device.info().families);
    let mut variants = Vec::new();
    for family in only.map_or(all.clone(), |family| vec![family]) {
        let (options, serves_all) = (options.clone().family(family), all.last() == Some(&family));
        let mut add = |suffix: &str, options: DeviceOptions, twin| {
            let device = Device::open(id, &options)?;
            let serves_all = serves_all && Option::is_none(&twin);
            let (label, is_small) = (format!("{family}{suffix}"), suffix == SMALL_SUFFIX);
            variants.push(Variant { label, device, serves_all, is_small, twin });
            Ok(())
        };
        add("", options.clone(), None)?;
        if matches!(id, DeviceId::Cuda(_)) {
            if family == "mma" {
                add(SMALL_SUFFIX, options.clone().shared_memory_limit(SMALL_CARD), None)?;
            }
            add("/no-reuse", options.memory_reuse(false), Some(family.into()))?;
        }
    }
    Ok(variants)
}
