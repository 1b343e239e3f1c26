//! `explain`, `cache`, and finding the compiler.

use std::process::Command;

use onchip::DType;

use crate::support::{Folder, Run, has_cuda, qkv};

/// A command whose kernel cache is `cache` within the folder.
fn cached(folder: &Folder, cache: &str, words: &str) -> Command {
    let mut command = folder.command(words);
    command.env("ONCHIP_CACHE_DIR", folder.path(cache));
    command
}

#[test]
fn explain_fits_each_chip_with_no_gpu_and_no_compiler() {
    for (target, family, capacity) in
        [("sm_90a", "hopper", 232_448), ("80", "mma", 166_912), ("sm_120", "mma", 101_376)]
    {
        for pass in ["", "--backward"] {
            let words = format!(
                "explain attention --target {target} --head-dim 256 --dtype bf16 {pass} --json"
            );
            let json =
                Run::of(Folder::empty().command(&words).env("ONCHIP_NVRTC", "nowhere")).ok().json();
            assert_eq!(json["family"], family);
            assert!((1..=capacity).contains(&json["shared_bytes"].as_u64().unwrap()), "{json}");
            let kernel = &json["kernels"][0];
            assert!(kernel["occupancy"]["blocks"].as_u64().unwrap() >= 1);
            assert!(kernel["rejected"][0]["reason"].is_string());
        }
    }
}

#[test]
fn explain_says_why_others_lost() {
    let text = Folder::empty().run("explain attention --target sm_86 --head-dim 256").ok().stdout;
    for words in ["needs sm_90", "more bytes of shared memory", "registers a thread", "Occupancy"] {
        assert!(text.contains(words), "{words:?} in {text}");
    }
}

#[test]
fn decoding_from_a_cache_is_a_variant_of_its_own() {
    let explain = |flags: &str| {
        Folder::empty().run(&format!("explain attention --target sm_90 --head-dim 64 {flags}"))
    };
    let kernel =
        |flags: &str| explain(&format!("--json {flags}")).ok().json()["kernel"].to_string();
    let decoding = kernel("--kv-format int8 --rope --queries 1 --group 4");
    assert!(decoding.contains("int8"), "{decoding}");
    assert_ne!(decoding, kernel("--kv-format int8 --rope"));
    explain("--group 4").refused(&["--queries"]);
}

#[test]
fn explain_refuses_what_has_no_kernel() {
    let explain = |words: &str| Folder::empty().run(&format!("explain attention {words}"));
    explain("--target sm_75 --head-dim 64").refused(&["sm_75", "sm_80 or later"]);
    explain("--target webgpu --head-dim 64").refused(&["webgpu is not an NVIDIA card"]);
    explain("--target sm_91x --head-dim 64").refused(&["--target sm_91x"]);
    explain("--target sm_90 --head-dim 0").refused(&["head size"]);
    explain("--target sm_90 --head-dim 512 --backward").refused(&["256", "512"]);
    explain("--target sm_90 --head-dim 64 --dtype f32 --family hopper").refused(&["f32", "mma"]);
    explain("--target sm_90 --head-dim 64 --shared-memory-limit 1KiB").refused(&["shared memory"]);
}

#[test]
fn a_missing_compiler_is_named_with_its_mend() {
    let folder = Folder::with(&qkv(DType::BF16, &[1]));
    let without_compiler =
        |words| Run::of(cached(&folder, "cache", words).env("ONCHIP_NVRTC", "nowhere"));
    without_compiler("cache warm --target sm_90").refused(&["NVRTC", "pip install", "nowhere"]);
    if has_cuda("--device cuda with a driver but no NVRTC") {
        without_compiler("attention in.safetensors -o out.safetensors --device cuda")
            .refused(&["NVRTC", "pip install"]);
        assert_eq!(folder.file_count(), 1);
    }
}

#[test]
fn the_cache_is_warmed_listed_mended_and_cleared() {
    let folder = Folder::empty();
    let run =
        |words: &str| Run::of(&mut cached(&folder, "cache", &format!("cache {words} --json")));
    assert_eq!(run("").ok().json()["bytes"], 0);
    let compiled = onchip::cuda::compile("", &"sm_80".parse().unwrap());
    if !onchip_check::available("nvrtc", "warming the kernel cache", compiled) {
        return;
    }
    let warm = |flags: &str| {
        run(&format!("warm --target sm_80 --head-dim 32 {flags}")).ok().json()["added"].clone()
    };
    assert_eq!([warm(""), warm(""), warm("--causal")], [2, 0, 1]);

    let listed = run("list").ok().json();
    assert_eq!(listed["entries"][0]["name"], "mma_forward-sm_80");
    let file = folder.path("cache").join(listed["entries"][0]["file"].as_str().unwrap());
    let whole = std::fs::read(&file).unwrap();
    std::fs::write(&file, &whole[..100]).unwrap();
    assert_eq!([warm(""), warm("--causal")], [0, 0]);
    assert_eq!(std::fs::read(&file).unwrap().len(), whole.len());

    assert_eq!(run("clear").ok().json()["removed"], 3);
    assert_eq!(folder.path("cache").read_dir().unwrap().count(), 0);
}

#[test]
fn processes_that_share_a_cache_get_their_own_kernels() {
    if !has_cuda("two processes with one kernel cache") {
        return;
    }
    let folder = Folder::with(&qkv(DType::BF16, &[1]));
    let output = |cache: &str, flags: &str| {
        let words =
            format!("attention in.safetensors -o out.safetensors --device cuda --check {flags}");
        Run::of(&mut cached(&folder, cache, &words)).ok();
        folder.output()
    };
    let shared = [output("shared", ""), output("shared", "--causal")];
    assert_ne!(shared[0], shared[1]);
    // A cache below a file can never be written, so it is always cold.
    assert_eq!(shared, [output("shared", ""), output("in.safetensors/cache", "--causal")]);
}

#[test]
fn tune_refuses_what_has_no_choices() {
    Folder::empty().run("tune attention --device cpu").refused(&["NVIDIA", "--device cuda"]);
    Folder::empty().run("tune decode --batch-invariant").refused(&["--batch-invariant"]);
}

#[test]
fn later_calls_use_what_tune_picked() {
    if !has_cuda("onchip tune") {
        return;
    }
    let folder = Folder::empty();
    let run = |verb: &str| {
        let words = format!("{verb} attention --queries 200 --head-dim 256 --json");
        Run::of(&mut cached(&folder, "cache", &words)).ok().json()
    };
    let tuned = &run("tune")["variants"][0]["kernels"][0];
    assert!(tuned["finalists"].as_array().unwrap().len() > 1, "{tuned}");
    let used = &run("bench")["shapes"][0]["kernel"];
    assert!(used.as_str().unwrap().contains(tuned["picked"].as_str().unwrap()), "{used}: {tuned}");
}
