//! Whatever befalls the kernel cache, calls on a GPU get right answers.

use std::fs;
use std::process::Command;

use onchip::{DType, Device};
use onchip_check::available;

use crate::support::{Folder, Run, has_cuda, qkv};

/// `--check` makes it fail unless the answer is right.
fn attention(folder: &Folder, device: &str, cache: &str) -> Command {
    let mut command =
        folder.command(&format!("attention in.safetensors --check --device {device}"));
    command.env("ONCHIP_CACHE_DIR", folder.path(cache));
    command
}

fn all_at_once(commands: impl Iterator<Item = Command>) {
    std::thread::scope(|scope| {
        for mut command in commands {
            scope.spawn(move || Run::of(&mut command).ok());
        }
    });
}

/// Each file's name and size.
fn files(folder: &Folder, cache: &str) -> Vec<(String, u64)> {
    let file = |file: fs::DirEntry| {
        (file.file_name().into_string().unwrap(), file.metadata().unwrap().len())
    };
    let mut files: Vec<_> = folder.path(cache).read_dir().unwrap().flatten().map(file).collect();
    files.sort();
    files
}

/// The same, where every draft of these entries in `full` is a link to the device that has no space.
#[cfg(target_os = "linux")]
fn on_a_full_disk(command: &Command, entries: &[String]) -> Command {
    let drafts = entries.iter().flat_map(|entry| {
        let stem = entry.split('.').next().unwrap();
        (0..entries.len()).map(move |nth| format!("ln -s /dev/full full/{stem}.$$-{nth}.partial; "))
    });
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("mkdir full; {} exec \"$@\"", drafts.collect::<String>()), "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.current_dir(command.get_current_dir().unwrap());
    shell
}

fn costs_only_time(device: &str) {
    let folder = Folder::with(&qkv(DType::BF16, &[1]));
    let run = |cache| Run::of(&mut attention(&folder, device, cache)).ok();
    let names = |cache| files(&folder, cache).into_iter().map(|file| file.0).collect::<Vec<_>>();
    run("alone");
    // Metal and DirectX keep nothing there.
    if !folder.path("alone").exists() {
        return assert!(device == "wgpu" && !cfg!(target_os = "linux"));
    }
    all_at_once((0..8).map(|_| attention(&folder, device, "shared")));
    assert_eq!(names("shared"), names("alone"));

    let paths: Vec<_> =
        names("shared").iter().map(|name| folder.path("shared").join(name)).collect();
    let damage = || paths.iter().for_each(|path| fs::write(path, "damaged").unwrap());
    damage();
    run("shared");
    assert!(files(&folder, "shared").iter().all(|(_, bytes)| *bytes > 32), "it was not mended");

    // Nothing can be made below a file, not even by root, whom permissions do not stop.
    run("in.safetensors/cache");
    #[cfg(target_os = "linux")]
    {
        use std::os::unix::fs::PermissionsExt;
        let allow =
            |mode| fs::set_permissions(folder.path("shared"), PermissionsExt::from_mode(mode));
        damage();
        allow(0o555).unwrap();
        run("shared");
        allow(0o755).unwrap();
        Run::of(&mut on_a_full_disk(&attention(&folder, device, "full"), &names("alone"))).ok();
        // Each entry's draft was tried and taken away, and nothing was kept.
        let (left, entries) = (names("full"), paths.len());
        assert!(left.iter().all(|name| name.ends_with(".partial")), "{left:?}");
        assert_eq!(left.len(), entries * (entries - 1));
    }
}

#[test]
fn a_shared_damaged_read_only_or_full_cache_costs_only_time_on_cuda() {
    if has_cuda("a troubled kernel cache on CUDA") {
        costs_only_time("cuda");
    }
}

#[test]
fn a_shared_damaged_read_only_or_full_cache_costs_only_time_on_wgpu() {
    if available("wgpu", "a troubled kernel cache on wgpu", Device::wgpu(0)) {
        costs_only_time("wgpu");
    }
}
