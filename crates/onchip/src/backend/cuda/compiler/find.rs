//! Where NVRTC may be.

use std::env::{self, consts};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

pub(super) const VARIABLE: &str = "ONCHIP_NVRTC";

/// The major versions known to work, newest first.
const MAJORS: [u32; 2] = [13, 12];

static ROOTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds a folder of Python packages, such as `site-packages`, in which to look for NVIDIA's NVRTC wheel.
pub fn add_search_root(root: impl Into<PathBuf>) {
    ROOTS.lock().unwrap_or_else(PoisonError::into_inner).push(root.into());
}

/// The library files to try, best first. A bare name is left to the system's loader.
pub(super) fn candidates() -> Vec<PathBuf> {
    if let Some(chosen) = variable(VARIABLE) {
        return if chosen.is_dir() { within(&chosen).collect() } else { vec![chosen] };
    }
    let added = ROOTS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let environments = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let toolkits = ["CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .filter_map(variable)
        .chain(["/usr/local/cuda".into()]);
    let user = env::home_dir().map(|home| home.join(".local"));

    let mut found: Vec<PathBuf> = added.iter().flat_map(|root| within(root)).collect();
    found.extend(environments.flat_map(under_prefix));
    found.extend(MAJORS.map(|major| file_name(major).into()));
    found.extend(toolkits.chain(python_prefixes()).chain(user).flat_map(under_prefix));
    found
}

/// The library that NVRTC opens by name when it compiles, if it lies beside `library`.
pub(super) fn builtins_beside(library: &Path, (major, minor): (u32, u32)) -> Option<PathBuf> {
    let name = match cfg!(windows) {
        true => format!("nvrtc-builtins64_{major}{minor}.dll"),
        false => format!("libnvrtc-builtins.so.{major}.{minor}"),
    };
    Some(library.with_file_name(name))
        .filter(|path| library.components().count() > 1 && path.is_file())
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn file_name(major: u32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

/// NVRTC in `folder`, or where a toolkit or the wheels put it below.
fn within(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let places = ["", "nvidia/cu13", "nvidia/cuda_nvrtc"].map(|package| folder.join(package));
    let folders = places.into_iter().flat_map(|place| {
        ["", "lib", "lib64", "bin", "bin/x64", "bin/x86_64"].map(|below| place.join(below))
    });
    folders
        .flat_map(|folder| MAJORS.map(|major| folder.join(file_name(major))))
        .filter(|path| path.is_file())
}

/// NVRTC in an installation's own libraries, or in those of a Python that it holds.
fn under_prefix(prefix: PathBuf) -> Vec<PathBuf> {
    let libraries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons =
        libraries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    let mut folders: Vec<PathBuf> = pythons
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.path().join(name)))
        .collect();
    folders.extend([prefix.join("Lib/site-packages"), prefix]);
    folders.iter().flat_map(|folder| within(folder)).collect()
}

/// The installations of the Pythons on the `PATH`, and the one where the system's Python gets its packages.
fn python_prefixes() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let has_python = |folder: &PathBuf| {
        folder.is_absolute()
            && ["python3", "python"]
                .iter()
                .any(|name| folder.join(name).with_extension(consts::EXE_EXTENSION).is_file())
    };
    let prefixes =
        env::split_paths(&path).filter(has_python).flat_map(|folder| [folder.join(".."), folder]);
    prefixes.chain(["/usr/local".into()]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_both_wheels_in_a_virtual_environment() {
        let prefix = tempfile::tempdir().unwrap();
        let packages = prefix.path().join("lib/python3.12/site-packages/nvidia");
        let wheels = [
            packages.join("cu13/lib").join(file_name(13)),
            packages.join("cuda_nvrtc/lib").join(file_name(12)),
        ];
        for wheel in &wheels {
            std::fs::create_dir_all(wheel.parent().unwrap()).unwrap();
            std::fs::write(wheel, "").unwrap();
        }
        assert_eq!(under_prefix(prefix.path().into()), wheels);
    }
}
