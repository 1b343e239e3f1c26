//! What Linux's files tell of cores, free memory and power. Other systems lack them, and so report nothing.

use std::fs;
use std::path::{Path, PathBuf};

use crate::spec::{Cores, PowerSource};

/// A core that is slower than this share of the fastest is a little one.
const LITTLE: f64 = 0.8;
/// More CPUs than Linux can have.
const MOST_CPUS: usize = 1 << 16;

/// The folder that holds `proc` and `sys`.
#[derive(Clone, Copy)]
pub(super) struct System<'a>(pub &'a Path);

pub(super) fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

pub(super) fn number(path: impl AsRef<Path>) -> Option<u64> {
    text(path)?.parse().ok()
}

/// What is in a folder, in order of name.
pub(super) fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|x| x.path()).collect();
    paths.sort();
    paths
}

/// The word after `name` at the start of a line.
fn field(path: &Path, name: &str) -> Option<String> {
    text(path)?.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next().map(Into::into))?
    })
}

/// Reads a list such as `0-3,8`.
fn cpu_list(list: &str) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for part in list.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        numbers.extend(first.parse::<usize>().ok()?..=last.parse::<usize>().ok()?.min(MOST_CPUS));
    }
    Some(numbers)
}

impl System<'static> {
    pub fn real() -> Self {
        Self(Path::new("/"))
    }
}

impl System<'_> {
    /// The big cores and the little ones, of those that this process may use.
    pub fn cores(self) -> Vec<Cores> {
        let list = |list: Option<String>| cpu_list(&list?);
        let allowed = list(field(&self.0.join("proc/self/status"), "Cpus_allowed_list:"));
        let online = list(text(self.0.join("sys/devices/system/cpu/online")));
        let mut allowed = allowed.unwrap_or_default();
        allowed.retain(|cpu| online.as_ref().is_none_or(|online| online.contains(cpu)));
        let read = |cpu: usize, name: &str| {
            number(self.0.join(format!("sys/devices/system/cpu/cpu{cpu}/{name}")))
        };
        let kilohertz = |cpu: usize| read(cpu, "cpufreq/cpuinfo_max_freq");
        let speed = |cpu: usize| read(cpu, "cpu_capacity").or_else(|| kilohertz(cpu));
        let fastest = allowed.iter().filter_map(|&cpu| speed(cpu)).max().unwrap_or(0);
        // Intel's two kinds of core may have the same capacity, but are listed apart.
        let atoms = list(text(self.0.join("sys/devices/cpu_atom/cpus")));
        let (little, big): (Vec<_>, Vec<_>) = allowed.into_iter().partition(|&cpu| match &atoms {
            Some(atoms) => atoms.contains(&cpu),
            None => speed(cpu).is_some_and(|speed| (speed as f64) < LITTLE * fastest as f64),
        });
        let group = |numbers: Vec<usize>| Cores {
            hertz: numbers.iter().filter_map(|&cpu| kilohertz(cpu)?.checked_mul(1000)).max(),
            numbers,
        };
        [big, little].into_iter().filter(|numbers| !numbers.is_empty()).map(group).collect()
    }

    /// The least of what the system has available and of what each enclosing control group has left.
    pub fn free_memory(self) -> Option<usize> {
        let available = field(&self.0.join("proc/meminfo"), "MemAvailable:");
        let mut rooms =
            Vec::from_iter(available.and_then(|x| x.parse::<u64>().ok()?.checked_mul(1024)));
        for line in text(self.0.join("proc/self/cgroup")).unwrap_or_default().lines() {
            let Some((controllers, group)) = line.split_once(':').and_then(|x| x.1.split_once(':'))
            else {
                continue;
            };
            let (root, [limit, usage, reclaimable]) = match controllers {
                "" => ("sys/fs/cgroup", ["memory.max", "memory.current", "inactive_file"]),
                _ if controllers.split(',').any(|name| name == "memory") => (
                    "sys/fs/cgroup/memory",
                    ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
                ),
                _ => continue,
            };
            rooms.extend(Path::new(group.trim_start_matches('/')).ancestors().filter_map(
                |group| {
                    let folder = self.0.join(root).join(group);
                    let cached = field(&folder.join("memory.stat"), reclaimable)
                        .and_then(|x| x.parse().ok());
                    let used =
                        number(folder.join(usage)).unwrap_or(0).saturating_sub(cached.unwrap_or(0));
                    Some(number(folder.join(limit))?.saturating_sub(used))
                },
            ));
        }
        rooms.into_iter().min().map(|bytes| bytes.try_into().unwrap_or(usize::MAX))
    }

    pub fn power_source(self) -> Option<PowerSource> {
        let mut source = None;
        for supply in entries(&self.0.join("sys/class/power_supply")) {
            let read = |name: &str| text(supply.join(name)).unwrap_or_default();
            match (read("type").as_str(), read("status").as_str()) {
                // A mouse has a battery too.
                _ if read("scope") == "Device" => {}
                ("Battery", "Discharging") => return Some(PowerSource::Battery),
                ("Battery", "Charging" | "Full") => source = Some(PowerSource::Mains),
                ("Mains" | "USB", _) if read("online") == "1" => source = Some(PowerSource::Mains),
                _ => {}
            }
        }
        source
    }
}

#[cfg(test)]
pub(super) mod tests {
    use tempfile::TempDir;

    use super::*;

    pub fn tree(files: &[(&str, &str)]) -> TempDir {
        let root = TempDir::new().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        root
    }

    #[test]
    fn what_cannot_be_read_is_unknown() {
        let root =
            tree(&[("proc/self/status", "Cpus_allowed_list: many"), ("proc/self/cgroup", "?")]);
        let system = System(root.path());
        assert_eq!(
            (system.cores(), system.free_memory(), system.power_source()),
            (vec![], None, None)
        );
    }

    #[test]
    fn little_cores_are_told_from_big_ones() {
        let root = tree(&[
            ("proc/self/status", "Name:\tx\nCpus_allowed_list:\t0,2-7"),
            ("sys/devices/system/cpu/online", "0-3"),
            ("sys/devices/system/cpu/cpu0/cpu_capacity", "400"),
            ("sys/devices/system/cpu/cpu2/cpu_capacity", "1024"),
            ("sys/devices/system/cpu/cpu3/cpu_capacity", "980"),
            ("sys/devices/system/cpu/cpu3/cpufreq/cpuinfo_max_freq", "2400000"),
        ]);
        let big = Cores { numbers: vec![2, 3], hertz: Some(2_400_000_000) };
        assert_eq!(System(root.path()).cores(), [big, Cores { numbers: vec![0], hertz: None }]);
    }

    #[test]
    fn the_tightest_control_group_bounds_the_free_memory() {
        let free = |group, files: &[_]| {
            let common = [("proc/meminfo", "MemAvailable:  100 kB"), ("proc/self/cgroup", group)];
            System(tree(&[&common, files].concat()).path()).free_memory()
        };
        assert_eq!(free("0::/", &[("sys/fs/cgroup/memory.max", "max")]), Some(102_400));
        let nested = [
            ("sys/fs/cgroup/a/b/memory.max", "90000"),
            ("sys/fs/cgroup/a/memory.max", "50000"),
            ("sys/fs/cgroup/a/memory.current", "30000"),
            ("sys/fs/cgroup/a/memory.stat", "anon 1\ninactive_file 4000"),
        ];
        assert_eq!(free("0::/a/b", &nested), Some(24_000));
        let old = [("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000")];
        assert_eq!(free("4:cpu:/x\n3:memory:/unseen", &old), Some(7000));
    }

    #[test]
    fn only_the_machines_own_battery_counts() {
        let source = |scope, status| {
            let files = [("type", "Battery"), ("scope", scope), ("status", status)];
            let paths = files.map(|(name, _)| format!("sys/class/power_supply/BAT0/{name}"));
            let files: Vec<_> =
                paths.iter().zip(files).map(|(path, file)| (path.as_str(), file.1)).collect();
            System(tree(&files).path()).power_source()
        };
        assert_eq!(source("System", "Discharging"), Some(PowerSource::Battery));
        assert_eq!(source("System", "Charging"), Some(PowerSource::Mains));
        assert_eq!(source("Device", "Discharging"), None);
    }
}
