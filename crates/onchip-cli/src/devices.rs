//! `onchip devices`: what was detected, and which kernels it gets.

use onchip::{AttentionSpec, DType, Device, DeviceId, DeviceOptions};
use rayon::prelude::*;
use serde_json::{Map, Value, json};

use crate::common::{Printer, Result, Verdict, board, device, size};

/// Common variants: the type, the head size, and whether it is the backward pass.
const SAMPLES: [(DType, usize, bool); 4] = [
    (DType::BF16, 64, false),
    (DType::BF16, 128, false),
    (DType::BF16, 128, true),
    (DType::F32, 64, false),
];

pub fn run(printer: Printer) -> Result<Verdict> {
    let auto = Device::auto()?.id();
    let entry = |id: DeviceId| match Device::open(id, &DeviceOptions::new()) {
        Ok(device) => describe(&device),
        Err(error) => (
            format!("{id}: cannot be used: {error}"),
            json!({ "device": id.to_string(), "usable": false, "reason": error.to_string() }),
        ),
    };
    let (texts, devices): (Vec<_>, Vec<_>) = device::candidates().into_iter().map(entry).unzip();
    let text = format!("{}\nauto: {auto}", texts.join("\n"));
    printer.result(text, &json!({ "auto": auto.to_string(), "devices": devices }))?;
    Ok(Verdict::Success)
}

fn describe(device: &Device) -> (String, Value) {
    let info = device.info();
    let units = if device.id() == DeviceId::Cpu { "threads" } else { "multiprocessors" };
    let mut rows = vec![("architecture".to_string(), info.architecture.clone())];
    rows.extend((info.units > 0).then(|| (units.into(), info.units.to_string())));
    let memories =
        info.memory_bytes.map(|bytes| ("memory", bytes)).into_iter().chain(info.caches.clone());
    rows.extend(memories.map(|(name, bytes)| (name.into(), size::format(bytes))));
    let board = (device.id() == DeviceId::Cpu).then(onchip::cpu::detect);
    rows.extend(board.iter().flat_map(board::rows));
    rows.extend(info.software.iter().map(|(name, version)| (name.to_string(), version.clone())));
    rows.push(("kernel families".into(), info.families.join(", ")));

    // A GPU compiles each of these, so they are asked for side by side.
    let reports: Vec<_> = SAMPLES
        .par_iter()
        .map(|&(dtype, head_dim, backward)| {
            device.warm(&AttentionSpec::new(dtype, head_dim).backward(backward))
        })
        .collect();
    let mut kernels = Vec::new();
    for ((dtype, head_dim, backward), report) in SAMPLES.into_iter().zip(reports) {
        let pass = if backward { "backward" } else { "forward" };
        let (key, text) = match report {
            Ok(report) => ("kernel", report.kernel().to_string()),
            Err(error) => ("refused", error.to_string()),
        };
        kernels
            .push(json!({ "dtype": dtype.name(), "head_dim": head_dim, "pass": pass, key: text }));
        rows.push((format!("{dtype} D={head_dim} {pass}"), text));
    }

    let lines = rows.iter().map(|(name, value)| format!("\n  {name:<22}{value}"));
    let text = format!("{}: {}{}", device.id(), info.name, lines.collect::<String>());
    let json = json!({
        "device": device.id().to_string(),
        "usable": true,
        "name": info.name,
        "architecture": info.architecture,
        "units": info.units,
        "memory_bytes": info.memory_bytes,
        "cache_bytes": object(&info.caches),
        "software": object(&info.software),
        "board": board.as_ref().map(board::json),
        "families": info.families,
        "kernels": kernels,
    });
    (text, json)
}

fn object<T: Clone + Into<Value>>(pairs: &[(&str, T)]) -> Map<String, Value> {
    pairs.iter().map(|(name, value)| (name.to_string(), value.clone().into())).collect()
}
