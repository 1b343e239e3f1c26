use onchip::DType::{F16, F32};
use onchip::Device;

use crate::support::*;

/// The command refuses, and leaves nothing beside its input.
#[track_caller]
fn refuses(folder: &Folder, flags: &str, words: &[&str]) {
    folder.attention(flags).refused(words);
    assert_eq!(folder.file_count(), 1);
}

#[track_caller]
fn refuses_tensors(batch: &[usize], more: &[Entry], word: &str) {
    refuses(&Folder::with(&[&qkv(F32, batch)[..], more].concat()), "", &["in.safetensors", word]);
}

#[test]
fn files_that_are_not_whole_safetensors() {
    let whole = file_bytes(&qkv(F32, &[1]));
    let files: [(&[u8], &str); 7] = [
        (&whole[..whole.len() - 1], "truncated"),
        (&whole[..40], "truncated"),
        (&whole[..5], "not a whole safetensors file"),
        (b"", "empty"),
        (b"q,k,v\n1,2,3\n4,5,6\n", "save_file"),
        (b"PK\x03\x04 as torch.save writes", "torch.save"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ];
    for (bytes, word) in files {
        refuses(&Folder::with_bytes(bytes), "", &["in.safetensors", word]);
    }
    Folder::empty().attention("").refused(&["cannot read in.safetensors"]);
    Folder::empty().run("attention .").refused(&["cannot read ."]);
}

#[test]
fn headers_that_claim_too_much() {
    for shape in [&[1 << 40, 1 << 40][..], &[0, 1 << 40, 1 << 40, 8], &[0; 9]] {
        let entries = ["q", "k", "v"].map(|name| raw(name, "F32", shape, vec![]));
        refuses(&Folder::with(&entries), "--check", &["in.safetensors"]);
    }
}

#[test]
fn tensors_that_are_missing_or_do_not_agree() {
    let [q, k, v] = qkv(F32, &[1]).try_into().ok().unwrap();
    let with_k = |k| Folder::with(&[q.clone(), k, v.clone()]);
    refuses(&Folder::with(&[q.clone(), k]), "", &["no tensor named v", "\"k\", \"q\""]);
    refuses(&Folder::with(&[]), "", &["no tensor named q"]);
    refuses(&with_k(random("k", F16, &[1, 12, 2, 16])), "", &["k is f16", "convert"]);
    refuses(&with_k(random("k", F32, &[1, 12, 2, 15])), "", &["[1, 12, 2, 15]", "head size"]);
    refuses(&with_k(raw("k", "F64", &[1], vec![0; 8])), "", &["k is f64", "convert"]);
    refuses_tensors(&[], &[], "cu_seqlens");
    refuses_tensors(&[1], &[raw("mask", "BOOL", &[11], vec![1; 11])], "does not broadcast");
    refuses_tensors(&[1], &[random("mask", F32, &[12])], "name it bias");
    refuses_tensors(&[1], &[random("d_out", F32, &[1, 9, 4, 16])], "d_out has shape");
    refuses_tensors(&[1], &[random("d_lse", F32, &[1, 4, 9])], "no d_out");
}

#[test]
fn offsets_that_are_wrong() {
    let keys = i64s("cu_seqlens_k", &[0, 5, 12]);
    let faults = [
        (i64s("cu_seqlens_q", &[0, 10, 9]), "falls"),
        (i64s("cu_seqlens_q", &[0, -4, 9]), "to -4"),
        (i64s("cu_seqlens_q", &[0, 4, 10]), "ends at 10"),
        (i64s("cu_seqlens_q", &[0, 4, (1 << 32) + 9]), "does not fit"),
        (random("cu_seqlens_q", F32, &[3]), "cu_seqlens_q is f32"),
    ];
    for (queries, word) in faults {
        refuses_tensors(&[], &[queries, keys.clone()], word);
    }
    refuses_tensors(&[], &[keys], "no cu_seqlens_q");
    refuses_tensors(&[], &[i64s("cu_seqlens_q", &[0, 9])], "no cu_seqlens_k");
    let nested = ["cu_seqlens_q", "cu_seqlens_k"].map(|name| raw(name, "U8", &[1, 2], vec![0, 9]));
    refuses_tensors(&[], &nested, "has shape [1, 2]");
}

#[test]
fn what_is_not_built_is_refused_and_not_ignored() {
    let folder = Folder::with(&qkv(F32, &[1]));
    refuses(&folder, "--device wgpu:9999", &["--device"]);
}

#[test]
fn flags_that_are_wrong() {
    let folder = Folder::with(&qkv(F32, &[1]));
    let flags = [
        "--window 5",
        "--window -2,0",
        "--scale nan",
        "--softcap 0",
        "--dropout 1",
        "--align left",
        "--threads 0",
        "--device tpu",
    ];
    for flags in flags {
        refuses(&folder, flags, &[flags.split(' ').next().unwrap()]);
    }
    refuses(&folder, "--seed 1", &["--dropout"]);
    refuses(&folder, "--device cpu --family abacus", &["abacus", "portable"]);
    refuses(&folder, "--device cuda:9999", &["--device cuda:9999"]);
    if let Err(error) = Device::cuda(0) {
        refuses(&folder, "--device cuda", &["--device cuda", &error.to_string()]);
    }
}

#[test]
fn outputs_that_cannot_be_written() {
    let folder = Folder::with(&qkv(F32, &[1]));
    let into = |path| folder.run(&format!("attention in.safetensors -o {path}"));
    into("missing/out.safetensors").refused(&["cannot write missing/out.safetensors"]);
    into(".").refused(&["cannot write ."]);
    into("./in.safetensors").refused(&["replace the input"]);
    assert_eq!(folder.file_count(), 1);
}

#[test]
fn a_failure_leaves_the_old_output_as_it_was() {
    let folder = Folder::with(&qkv(F32, &[]));
    std::fs::write(folder.path("out.safetensors"), "old").unwrap();
    folder.attention("").refused(&["q has shape"]);
    assert_eq!((folder.output(), folder.file_count()), (b"old".into(), 2));
}

#[test]
#[cfg(unix)]
fn an_output_is_never_where_the_commands_text_goes() {
    let folder = Folder::with(&qkv(F32, &[1]));
    let command = |output| folder.command(&format!("attention in.safetensors -o {output}"));
    let log = folder.path("log");
    std::fs::write(&log, "earlier").unwrap();
    for output in ["/dev/stdout", "log"] {
        let appended = std::fs::File::options().append(true).open(&log).unwrap();
        let run = Run::of(command(output).stdout(appended));
        assert!(run.code == Some(2) && run.stderr.contains("prints its own text"), "{run:?}");
        assert_eq!(std::fs::read(&log).unwrap(), b"earlier");
    }
    assert_eq!(Run::of(&mut command("/dev/stdout")).code, Some(2));
    Run::of(command("/dev/null").stdout(std::process::Stdio::null())).ok();
}

#[test]
fn closed_pipes_cause_no_panic() {
    let folder = Folder::with(&qkv(F32, &[1]));
    let commands = [
        ("attention in.safetensors", 0),
        ("attention absent", 2),
        ("check --list", 0),
        ("--help", 0),
    ];
    for (words, code) in commands {
        let closed = || std::io::pipe().unwrap().1;
        let status = folder.command(words).stdout(closed()).stderr(closed()).status().unwrap();
        assert_eq!(status.code(), Some(code), "{words}");
    }
}
