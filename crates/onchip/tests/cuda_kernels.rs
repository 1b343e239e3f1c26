//! CUDA kernels with no GPU: every variant gets one that fits, and they compile with no spills.
#![cfg(feature = "cuda")]

use onchip::cuda::{self, Explanation};
use onchip::{AttentionSpec, DType, DeviceOptions, KvFormat};
use rayon::prelude::*;

fn has_nvrtc(test: &str) -> bool {
    onchip_check::available("nvrtc", test, cuda::compile("", &"sm_90".parse().unwrap()))
}

fn explain(spec: AttentionSpec, target: &str) -> Explanation {
    cuda::explain(&spec, &target.parse().unwrap(), &DeviceOptions::new())
        .unwrap_or_else(|error| panic!("{spec:?} on {target}: {error}"))
}

fn every_option(spec: AttentionSpec) -> AttentionSpec {
    spec.window(true)
        .softcap(true)
        .bias(Some(DType::F32))
        .mask(true)
        .alibi(true)
        .dropout(true)
        .packed(true)
}

fn with_backward(spec: AttentionSpec) -> [AttentionSpec; 2] {
    [spec, spec.backward(true)]
}

#[test]
fn every_head_size_fits_every_card() {
    let sizes = [1, 24, 64, 80, 100, 128, 160, 192, 224, 256];
    for target in ["sm_80", "sm_86", "sm_90", "sm_120"] {
        for dtype in [DType::BF16, DType::F32] {
            let pairs = sizes.iter().flat_map(|&size| [(size, size), (size, 257 - size)]);
            let specs = pairs.map(|(head, value)| AttentionSpec::new(dtype, head).value_dim(value));
            let specs = specs.flat_map(|spec| {
                [spec, spec.backward(true), spec.backward(true).deterministic(true)]
            });
            let wide = [320, 512, 576].map(|size| AttentionSpec::new(dtype, size));
            for spec in specs.chain(wide).flat_map(|spec| [spec, every_option(spec)]) {
                let explanation = explain(spec, target);
                for kernel in explanation.kernels() {
                    assert!(kernel.plan().shared_bytes() <= explanation.target().bytes_per_block());
                }
            }
        }
    }
}

#[test]
fn memory_is_reused_unless_that_is_turned_off() {
    let spec = AttentionSpec::new(DType::BF16, 64).bias(Some(DType::F32)).backward(true);
    let bytes = |options: DeviceOptions| {
        let explanation = cuda::explain(&spec, &"sm_80".parse().unwrap(), &options).unwrap();
        explanation.kernels().last().unwrap().plan().shared_bytes()
    };
    assert!(bytes(DeviceOptions::new()) < bytes(DeviceOptions::new().memory_reuse(false)));
}

fn assert_clean(variants: Vec<(AttentionSpec, &str)>) {
    let faults: Vec<String> = (variants.into_par_iter())
        .flat_map_iter(|(spec, target)| {
            let explanation = explain(spec, target);
            let faults = explanation.kernels().iter().filter_map(|kernel| {
                let usage = kernel.compile().unwrap_or_else(|error| panic!("{error}"));
                assert!(usage.registers > 0, "the assembler's report was not understood");
                let clean = usage.spilled_bytes == 0 && !usage.serialized;
                (!clean).then(|| {
                    format!(
                        "{target} {} {}: {usage:?} for {spec:?}",
                        kernel.computes(),
                        kernel.label()
                    )
                })
            });
            faults.collect::<Vec<_>>()
        })
        .collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn the_common_variants_do_not_spill() {
    if !has_nvrtc("compiling the common CUDA kernels") {
        return;
    }
    let mut variants = Vec::new();
    for head_dim in [64, 128, 256] {
        let spec = AttentionSpec::new(DType::BF16, head_dim);
        for (target, causal) in
            [("sm_80", true), ("sm_89", false), ("sm_90", false), ("sm_90", true)]
        {
            variants.extend(with_backward(spec.causal(causal)).map(|spec| (spec, target)));
        }
        variants.push((spec.backward(true).deterministic(true), "sm_80"));
        variants.extend(
            with_backward(AttentionSpec::new(DType::F16, head_dim).causal(true).packed(true))
                .map(|spec| (spec, "sm_90")),
        );
        variants.extend(
            with_backward(AttentionSpec::new(DType::F32, head_dim)).map(|spec| (spec, "sm_90")),
        );
    }
    assert_clean(variants);
}

#[test]
fn options_odd_sizes_and_newer_cards_do_not_spill() {
    if !has_nvrtc("compiling CUDA kernels with options") {
        return;
    }
    let spec = |head_dim| AttentionSpec::new(DType::BF16, head_dim).causal(true);
    let specs = [
        spec(64).alibi(true),
        spec(64).dropout(true),
        spec(128).window(true),
        spec(128).softcap(true),
        spec(128).mask(true),
        spec(128).bias(Some(DType::BF16)),
        spec(256).softcap(true).window(true),
        spec(96),
        spec(192).value_dim(128),
        every_option(spec(128)),
    ];
    let mut variants: Vec<_> = specs
        .into_iter()
        .flat_map(with_backward)
        .flat_map(|spec| [(spec, "sm_80"), (spec, "sm_90")])
        .collect();
    for target in ["sm_100", "sm_120"] {
        variants.extend(with_backward(spec(128)).map(|spec| (spec, target)));
    }
    variants.push((spec(576).value_dim(512), "sm_90"));
    assert_clean(variants);
}

#[test]
fn every_cache_fits_every_card() {
    for (target, &format) in ["sm_80", "sm_86", "sm_90"]
        .iter()
        .flat_map(|target| KvFormat::ALL.iter().map(move |format| (target, format)))
    {
        for (dtype, head_dim) in
            [(DType::BF16, 100), (DType::F16, 256), (DType::BF16, 576), (DType::F32, 576)]
        {
            let spec = AttentionSpec::new(dtype, head_dim).cache(format);
            for spec in
                [spec, spec.decode(1, 4), spec.decode(16, 4), spec.batch_invariant(head_dim <= 256)]
            {
                let kernels = explain(spec, target);
                assert_eq!(kernels.kernels().last().unwrap().name(), "cache_attend");
            }
        }
    }
}

#[test]
fn serving_kernels_do_not_spill() {
    if !has_nvrtc("compiling the CUDA kernels for caches and FP8") {
        return;
    }
    let spec =
        |head_dim, format| AttentionSpec::new(DType::BF16, head_dim).causal(true).cache(format);
    let mut variants: Vec<_> =
        KvFormat::ALL.iter().map(|&format| (spec(128, format).decode(1, 4), "sm_90")).collect();
    for format in [KvFormat::BF16, KvFormat::Int8] {
        let plain = spec(128, format);
        let others = [
            plain,
            plain.decode(4, 4),
            plain.decode(8, 4),
            plain.decode(16, 4),
            plain.rope(true).batch_invariant(true),
        ];
        let sizes = [64, 256].map(|head_dim| spec(head_dim, format).decode(1, 4));
        variants.extend(others.into_iter().chain(sizes).map(|spec| (spec, "sm_90")));
    }
    variants.push((spec(128, KvFormat::Fp8).decode(1, 4), "sm_80"));
    for head_dim in [64, 128, 256] {
        variants.extend(
            [false, true].map(|causal| {
                (AttentionSpec::new(DType::F8E4M3, head_dim).causal(causal), "sm_90")
            }),
        );
    }
    assert_clean(variants);
}

fn labels(spec: &AttentionSpec, options: &DeviceOptions) -> onchip::Result<Vec<String>> {
    let explanation = cuda::explain(spec, &"sm_90".parse().unwrap(), options)?;
    Ok(explanation.kernels().iter().map(|kernel| kernel.label().into()).collect())
}

#[test]
fn every_choice_can_be_picked_and_nothing_else() {
    let plain = AttentionSpec::new(DType::BF16, 128);
    for spec in [plain, plain.backward(true), plain.cache(KvFormat::Int8).decode(1, 4)] {
        for (index, kernel) in explain(spec, "sm_90").kernels().iter().enumerate() {
            let picked =
                |label| labels(&spec, &DeviceOptions::new().pick(kernel.computes(), label));
            assert!(kernel.choices().len() > 5, "{:?}", kernel.choices());
            for label in kernel.choices() {
                assert_eq!(picked(label).unwrap()[index], *label);
            }
            let refusal = picked("256x256 9+9 stages").unwrap_err().to_string();
            assert!(refusal.contains("256x256") && refusal.contains("choices"), "{refusal}");
        }
    }
}

#[test]
fn a_remembered_pick_serves_its_variant_until_it_is_forgotten() {
    // No other test has this variant.
    let spec = AttentionSpec::new(DType::F16, 88).value_dim(56).alibi(true);
    let (target, none) = ("sm_90".parse().unwrap(), DeviceOptions::new());
    let choices = explain(spec, "sm_90").kernels()[0].choices().to_vec();
    let (default, other) = (&choices[0], &choices[choices.len() - 1]);
    let pick = |label| DeviceOptions::new().pick("out", label);

    cuda::remember(&spec, &target, &pick(other)).unwrap();
    let found = [(spec, &none), (spec.causal(true), &none), (spec, &pick(default))]
        .map(|(spec, options)| labels(&spec, options).unwrap().remove(0));
    cuda::remember(&spec, &target, &none).unwrap();
    assert_eq!(found.each_ref(), [other, default, default]);
    assert_eq!(labels(&spec, &none).unwrap()[0], *default);
    assert!(cuda::remember(&spec.batch_invariant(true), &target, &pick(other)).is_err());
}
