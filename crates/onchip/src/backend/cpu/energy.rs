//! The system's counters of energy.

use std::path::{Path, PathBuf};

use super::system::{System, entries, number, text};
use crate::backend::EnergyCounter;

#[derive(Debug)]
struct Counter {
    path: PathBuf,
    /// In microjoules, as is `last`: where it starts again at 0, if that is known.
    range: Option<u64>,
    last: u64,
}

/// The sum of RAPL's packages, or else of hwmon's sockets, or else hwmon's only counter.
pub(super) struct Counters {
    counters: Vec<Counter>,
}

impl Counters {
    /// Starts to count, unless the system has no counter that this process may read.
    pub fn start() -> Option<Self> {
        Self::start_on(System::real())
    }

    fn start_on(system: System<'_>) -> Option<Self> {
        let is_named = |path: &Path, start: &str, end: &str| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with(start) && name.ends_with(end)
        };
        let counter = |path: PathBuf, range| Some(Counter { last: number(&path)?, path, range });
        // A package's parts, and its twin under `intel-rapl-mmio`, would count twice.
        let packages = entries(&system.0.join("sys/class/powercap")).into_iter().filter(|zone| {
            is_named(zone, "intel-rapl:", "")
                && text(zone.join("name")).is_some_and(|x| x.starts_with("package"))
        });
        let rapl = packages.filter_map(|zone| {
            counter(zone.join("energy_uj"), number(zone.join("max_energy_range_uj")))
        });
        let mut counters: Vec<_> = rapl.collect();
        if counters.is_empty() {
            let chips = entries(&system.0.join("sys/class/hwmon"));
            let mut inputs: Vec<_> = chips.iter().flat_map(|chip| entries(chip)).collect();
            inputs.retain(|path| is_named(path, "energy", "_input"));
            let label = |input: &Path| text(input.to_string_lossy().replace("_input", "_label"));
            if inputs.len() > 1 {
                inputs.retain(|input| label(input).is_some_and(|label| label.contains("socket")));
            }
            counters.extend(inputs.into_iter().filter_map(|path| counter(path, None)));
        }
        (!counters.is_empty()).then_some(Self { counters })
    }
}

impl EnergyCounter for Counters {
    fn read(&mut self) -> Option<f64> {
        let mut total = Some(0);
        for counter in &mut self.counters {
            let now = number(&counter.path)?;
            let last = std::mem::replace(&mut counter.last, now);
            let used = now.checked_sub(last).or_else(|| counter.range?.checked_sub(last - now));
            total = total.zip(used).map(|(total, used)| total + used);
        }
        total.map(|microjoules| microjoules as f64 / 1e6)
    }
}

#[cfg(test)]
mod tests {
    use super::super::system::tests::tree;
    use super::*;

    #[test]
    fn packages_count_once_and_go_round() {
        let counter = "sys/class/powercap/intel-rapl:0/energy_uj";
        let root = tree(&[
            ("sys/class/powercap/intel-rapl:0/name", "package-0"),
            ("sys/class/powercap/intel-rapl:0/max_energy_range_uj", "10000000"),
            (counter, "9000000"),
            ("sys/class/powercap/intel-rapl:0:0/name", "core"),
            ("sys/class/powercap/intel-rapl:0:0/energy_uj", "5"),
        ]);
        let mut meter = Counters::start_on(System(root.path())).unwrap();
        std::fs::write(root.path().join(counter), "500000").unwrap();
        assert_eq!((meter.counters.len(), meter.read(), meter.read()), (1, Some(1.5), Some(0.0)));
    }

    #[test]
    fn hwmon_serves_where_rapl_is_missing() {
        assert!(Counters::start_on(System(tree(&[]).path())).is_none());
        let counter = "sys/class/hwmon/hwmon0/energy1_input";
        let root = tree(&[(counter, "1000000")]);
        let mut meter = Counters::start_on(System(root.path())).unwrap();
        let mut after = |value| {
            std::fs::write(root.path().join(counter), value).map(|()| meter.read()).unwrap()
        };
        assert_eq!([after("3000000"), after("7")], [Some(2.0), None]);
    }
}
