//! Integer products, memory budgets, boards and power modes.

use onchip::DType::F32;

use crate::support::*;

#[test]
fn int8_is_within_its_tolerance_and_tells_what_it_costs() {
    let folder = Folder::empty();
    let words = "attention --causal --check --device cpu --compute int8 --json";
    let json = Run::of(folder.command(words).arg(example())).ok().json();
    assert!(json["forward"]["kernel"].as_str().unwrap().contains("in int8"), "{json}");
    assert!((0.003..0.04).contains(&json["int8"]["relative_error"].as_f64().unwrap()), "{json}");
}

#[test]
fn int8_is_refused_where_it_cannot_be_honoured() {
    let d_out = random("d_out", F32, &[1, 9, 4, 8]);
    let folder = Folder::with(&[qkv(F32, &[1]), vec![d_out]].concat());
    folder.attention("--device cpu --compute int8").refused(&["int8", "no backward pass"]);
    folder.attention("--compute int4").refused(&["--compute", "float or int8"]);
    assert_eq!(folder.file_count(), 1);
}

fn explain(flags: &str) -> Run {
    Folder::empty().run(&format!("explain attention --head-dim 64 --dtype f32 {flags}"))
}

#[test]
fn a_board_that_is_not_here_is_planned_for() {
    let kernel = |flags: &str| explain(&format!("{flags} --json")).ok().json()["kernel"].clone();
    assert_eq!(
        kernel("--target cortex-a78 --compute int8"),
        "neon forward f32 in int8 (sdot) 512x128"
    );
    assert_eq!(kernel("--target rv64 --backward"), "portable backward f32 512x128");
    assert_eq!(kernel("--target atom"), "avx2 forward f32 512x256");
    assert_eq!(
        kernel("--target custom --instructions avx512 --l2 128KiB"),
        "avx512 forward f32 256x64"
    );

    let json = explain("--target cortex-m7 --json").ok().json();
    assert!(json["memory"]["bytes"].as_u64().unwrap() <= 64 << 10, "{json}");
    assert!(json["rejected"][0]["reason"].as_str().unwrap().contains("needs"), "{json}");
    assert!(explain("--target cortex-m7").ok().stdout.contains("L2 unknown"));
    let least = json["memory"]["least_bytes"].as_u64().unwrap();
    explain(&format!("--target cortex-m7 --memory-budget {least}")).ok();
    explain(&format!("--target cortex-m7 --memory-budget {}", least - 1))
        .refused(&[&least.to_string()]);
}

#[test]
fn this_cpu_is_explained_as_it_runs() {
    let devices = Folder::empty().run("devices --json").ok().json();
    let (cpu, json) = (&devices["devices"][0], explain("--target cpu --json").ok().json());
    assert_eq!(json["kernel"], cpu["kernels"][3]["kernel"]);
    assert_eq!(json["board"]["instructions"], cpu["board"]["instructions"]);
}

#[test]
fn flags_for_another_kind_of_chip_are_refused() {
    explain("--target sm_90 --l1 32KiB").refused(&["describe a CPU"]);
    explain("--target sm_90 --compute int8").refused(&["int8", "CPU"]);
    explain("--target atom --compile").refused(&["concern a GPU"]);
    explain("--target cortex-a9").refused(&["cortex-a78"]);
}

/// The least budget that a refusal names.
fn least_budget(folder: &Folder, flags: &str) -> usize {
    let run = folder.attention(&format!("--device cpu --memory-budget 1 {flags}"));
    run.refused(&["--memory-budget 1", "too small"]);
    run.stderr.split("would do is ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
}

/// Runs within each budget from the least up, checks the results, and gives the strategies of `pass`.
fn strategies(folder: &Folder, flags: &str, pass: &str, extras: &[usize]) -> Vec<String> {
    let least = least_budget(folder, flags);
    let run = |budget| {
        folder.attention(&format!("--device cpu --check --json --memory-budget {budget} {flags}"))
    };
    run(least - 1).refused(&[&least.to_string()]);
    let strategy = |extra: &usize| {
        let json = run(least + extra).ok().json();
        let used = [&json["budget"]["tensor_bytes"], &json[pass]["scratch_bytes"]]
            .map(|x| x.as_u64().unwrap());
        assert!(used[0] + used[1] <= (least + extra) as u64, "{json}");
        json[pass]["memory"]["strategy"].as_str().unwrap().to_string()
    };
    extras.iter().map(strategy).collect()
}

#[test]
fn keys_and_values_that_do_not_fit_are_streamed() {
    let shapes = [("q", [2, 9, 4, 32]), ("k", [2, 1500, 2, 32]), ("v", [2, 1500, 2, 24])];
    let mut entries = Vec::from(shapes.map(|(name, shape)| random(name, F32, &shape)));
    let found = strategies(
        &Folder::with(&entries),
        "--causal --dropout 0.1",
        "forward",
        &[0, 1 << 20, 8 << 20],
    );
    assert_eq!(found, ["streamed", "streamed", "full"]);

    entries.extend([
        random("bias", F32, &[9, 1500]),
        random("sinks", F32, &[4]),
        i64s("kv_lengths", &[1333, 0]),
    ]);
    for flags in ["--window 700,2 --softcap 4", "--compute int8 --window 700,2"] {
        assert_eq!(
            strategies(&Folder::with(&entries), flags, "forward", &[0, 1 << 19]),
            ["streamed"; 2]
        );
    }
}

#[test]
fn packed_sequences_are_streamed() {
    let shapes = [("q", [5, 2, 64]), ("k", [2000, 1, 64]), ("v", [2000, 1, 64])];
    let tensors = shapes.map(|(name, shape)| random(name, onchip::DType::BF16, &shape));
    let offsets = [i64s("cu_seqlens_q", &[0, 1, 1, 5]), i64s("cu_seqlens_k", &[0, 700, 750, 2000])];
    let folder = Folder::with(&[&tensors[..], &offsets].concat());
    assert_eq!(strategies(&folder, "--causal", "forward", &[0, 200_000]), ["streamed"; 2]);
}

#[test]
fn a_backward_pass_that_cannot_stream_keeps_the_budget_with_smaller_tiles() {
    let tensors = ["q", "k", "v", "d_out"].map(|name| random(name, F32, &[1, 150, 2, 32]));
    let folder = Folder::with(&[&tensors[..], &[random("bias", F32, &[150, 1])]].concat());
    let found = strategies(&folder, "--causal --threads 2", "backward", &[0, 200_000, 8 << 20]);
    assert_eq!(found, ["smallest", "fitted", "full"]);
    folder
        .attention("--device cpu --memory-budget 1MiB --kv-format int8")
        .refused(&["second copy"]);
}

#[test]
fn the_backward_pass_streams_and_its_gradients_reach_the_output() {
    let tensors = |dtype, queries: &[usize], keys: &[usize]| {
        let shapes = [
            ("q", queries, [4, 32]),
            ("d_out", queries, [4, 24]),
            ("k", keys, [2, 32]),
            ("v", keys, [2, 24]),
        ];
        Vec::from(
            shapes.map(|(name, tokens, heads)| random(name, dtype, &[tokens, &heads].concat())),
        )
    };
    let streams = |entries: &[Entry], flags| {
        let found = strategies(&Folder::with(entries), flags, "backward", &[0, 400_000]);
        assert_eq!(found, ["streamed"; 2], "{flags}");
    };
    let mut entries = tensors(F32, &[2, 3], &[2, 700]);
    // Scores in the thousands, whose log-sum-exp has lost bits.
    streams(&entries, "--causal --scale 100");
    // Under the last bias, the log-sum-exp no longer even tells how many keys there are.
    for bias in [vec![], vec![floats("bias", F32, &[700], &[-1e12; 700])]] {
        let folder = Folder::with(&[&entries[..], &bias].concat());
        let [streamed, held] = ["--memory-budget 300KiB", ""].map(|flag| {
            folder.attention(&format!("--device cpu {flag}")).ok();
            ["d_q", "d_k", "d_v"].map(|name| folder.result(name).1).concat()
        });
        assert_eq!((streamed.len(), folder.file_count()), (held.len(), 2));
        assert!(streamed.iter().zip(held).all(|(a, b)| (a - b).abs() < 1e-5));
    }

    entries.extend([
        random("bias", F32, &[4, 3, 700]),
        random("sinks", F32, &[4]),
        random("d_lse", F32, &[2, 4, 3]),
    ]);
    streams(&entries, "--window 300,1 --softcap 4 --dropout 0.2");
    streams(&entries, "--scale 30");
    let offsets = [
        i64s("cu_seqlens_q", &[0, 50, 50, 53, 60]),
        i64s("cu_seqlens_k", &[0, 900, 950, 950, 2000]),
    ];
    streams(&[&tensors(onchip::DType::BF16, &[60], &[2000])[..], &offsets].concat(), "--causal");
}

#[test]
fn a_power_mode_is_read_or_refused() {
    let folder = Folder::with(&qkv(F32, &[1]));
    folder.attention("--device cpu --power saver --check").ok();
    folder.attention("--power turbo").refused(&["--power", "saver, balanced or performance"]);
}
