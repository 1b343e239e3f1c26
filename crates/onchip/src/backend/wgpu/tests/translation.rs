//! Every family of shaders, planned for other makers' GPUs and written in their languages. No adapter is needed.

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Module, TypeInner};
use onchip_plan::Target;
use rayon::prelude::*;

use crate::backend::wgpu::attention::kernels::{Backward, Forward, Method};
use crate::backend::wgpu::attention::support::Support;
use crate::backend::wgpu::ceilings::{Ceiling, CopyCeiling};
use crate::backend::wgpu::kernels::Kernel;
use crate::backend::wgpu::launch::Relayout;
use crate::backend::wgpu::layer::pointwise::Pointwise;
use crate::backend::wgpu::layer::product_kernels::{Activations, Gemm, Gemv, Weights};
use crate::backend::wgpu::layer::rows::Rows;
use crate::backend::wgpu::shader::Shader;
use crate::backend::wgpu::tier::{Class, Matrices, Offer, Tier};
use crate::spec::{DeviceOptions, Tiles};
use crate::tensor::DType::{BF16, F16, U8};

fn tuned(workgroup_bytes: usize, subgroups: [usize; 2], matrices: Option<(usize, bool)>) -> Tier {
    let matrices = matrices.map(|(size, scalar_pointers)| Matrices {
        size,
        widest_subgroup: subgroups[1],
        scalar_pointers,
    });
    let subgroups = Some(subgroups);
    let offer = Offer {
        class: Class::Discrete,
        workgroup_bytes,
        storage_buffers: 16,
        subgroups,
        f16: true,
        narrows_to_even: false,
        matrices,
    };
    Tier::choose(&offer, &DeviceOptions::new()).unwrap()
}

/// The variants with the most workgroup memory and the most code.
fn families(tier: &Tier) -> Vec<Shader> {
    use Support::{Append, BiasGradient, Join, Queries, Salts, SinkGradient, Statistics};
    let gemm = |bits, matrices| Gemm { bits, matrices, large: true, tiles: Tiles::new() };
    let codes = |bits, int8_activations| Gemv {
        rows: 4,
        weights: Weights::Codes { bits, int8_activations },
    };
    let forward = |method, code| Forward { method, code, general: true };
    let backward = |dtype, matrices| Backward { chunks: 2, matrices, dtype, general: true };
    let everywhere: [&dyn Kernel; 18] = [
        &forward(Method::Decode { rows: 4 }, U8),
        &forward(Method::Decode { rows: 8 }, BF16),
        &forward(Method::Tiles { chunks: 2, matrices: false }, U8),
        &backward(BF16, false),
        &gemm(0, None),
        &gemm(4, None),
        &Gemv { rows: 1, weights: Weights::Floats(F16) },
        &codes(4, false),
        &codes(8, true),
        &Activations,
        &Rows::Norm(F16),
        &Rows::Softmax(BF16),
        &Pointwise::Elementwise { octets: true },
        &Pointwise::Elementwise { octets: false },
        &Pointwise::Rotate,
        &Relayout,
        &Ceiling(BF16),
        &CopyCeiling,
    ];
    let with_matrices: [&dyn Kernel; 5] = [
        &forward(Method::Tiles { chunks: 2, matrices: true }, F16),
        &backward(F16, true),
        &gemm(0, Some([false, false])),
        &gemm(0, Some([true, true])),
        &Ceiling(F16),
    ];
    let support = [Queries, Join, Append, Salts, Statistics, SinkGradient, BiasGradient];
    let kernels = (everywhere.into_iter())
        .chain(support.iter().map(|kernel| kernel as &dyn Kernel))
        .chain(with_matrices.into_iter().filter(|_| tier.matrices.is_some()));
    kernels.map(|kernel| kernel.shader(tier).unwrap()).collect()
}

/// Parses it, and holds what it declares to the tier's limits and to its own plan.
fn validated(shader: &Shader, capabilities: Capabilities) -> (Module, ModuleInfo) {
    let (text, label, tier) = (shader.text(), shader.label(), shader.tier);
    let module = naga::front::wgsl::parse_str(&text)
        .unwrap_or_else(|cause| panic!("{label}: {}", cause.emit_to_string(&text)));
    let info = Validator::new(ValidationFlags::all(), capabilities)
        .validate(&module)
        .unwrap_or_else(|cause| panic!("{label}: {}", cause.emit_to_string(&text)));
    let globals = || module.global_variables.iter().map(|(_, global)| global);
    let shared = globals().filter(|global| global.space == AddressSpace::WorkGroup);
    let sizes = shared.map(|global| module.types[global.ty].inner.size(module.to_ctx()));
    let sizes: Vec<u32> = sizes.collect();
    assert!(sizes.iter().all(|size| size.is_multiple_of(16)), "{label}: {sizes:?}");
    let bytes: u32 = sizes.iter().sum();
    assert!(
        bytes as usize <= shader.workgroup_bytes && shader.workgroup_bytes <= tier.workgroup_bytes,
        "{label}: {bytes}"
    );
    let buffers = globals().filter(|global| matches!(global.space, AddressSpace::Storage { .. }));
    assert!(buffers.count() <= tier.storage_buffers && shader.threads <= 256, "{label}");
    (module, info)
}

fn tuned_capabilities() -> Capabilities {
    Capabilities::SUBGROUP | Capabilities::SHADER_FLOAT16 | Capabilities::COOPERATIVE_MATRIX
}

fn metal((module, info): &(Module, ModuleInfo)) -> String {
    let options =
        msl::Options { lang_version: (2, 3), fake_missing_bindings: true, ..Default::default() };
    let (text, entries) = msl::write_string(module, info, &options, &Default::default()).unwrap();
    assert!(entries.entry_point_names[0].is_ok() && text.contains("kernel void"));
    text
}

fn directx((module, info): &(Module, ModuleInfo), shader_model: hlsl::ShaderModel) {
    let (options, mut text) = (
        hlsl::Options { shader_model, fake_missing_bindings: true, ..Default::default() },
        String::new(),
    );
    let entries = hlsl::Writer::new(&mut text, &options, &Default::default())
        .write(module, info, None)
        .unwrap();
    assert!(entries.entry_point_names[0].is_ok() && text.contains("numthreads"));
}

#[test]
fn the_baseline_needs_no_feature_and_translates() {
    assert_eq!(
        Tier::BASELINE.workgroup_bytes as u64,
        "webgpu".parse::<Target>().unwrap().bytes_per_block()
    );
    families(&Tier::BASELINE).par_iter().for_each(|shader| {
        let shader = validated(shader, Capabilities::empty());
        metal(&shader);
        directx(&shader, hlsl::ShaderModel::V5_1);
    });
}

#[test]
fn the_tuned_tier_fits_apple_and_translates() {
    let bytes = "apple7".parse::<Target>().unwrap().bytes_per_block() as usize;
    families(&tuned(bytes, [32, 32], Some((8, true)))).par_iter().for_each(|shader| {
        let parsed = validated(shader, tuned_capabilities());
        let text = metal(&parsed);
        if shader.matrices.is_none() {
            return directx(&parsed, hlsl::ShaderModel::V6_0);
        }
        // naga would write any size, and a pointer to any type.
        for (_, declared) in parsed.0.types.iter() {
            if let TypeInner::CooperativeMatrix { columns, rows, .. } = declared.inner {
                assert_eq!([columns as u32, rows as u32], [8, 8]);
            }
        }
        assert!(
            text.contains("simdgroup_half8x8") && !text.contains("half4 inner["),
            "{}",
            shader.label()
        );
    });
}

#[test]
fn matrices_of_16_fit_subgroups_of_32_and_64() {
    for tier in
        [tuned(48 << 10, [32, 32], Some((16, false))), tuned(32 << 10, [32, 64], Some((16, false)))]
    {
        let shaders = families(&tier);
        let with_matrices: Vec<_> =
            shaders.iter().filter(|shader| shader.matrices.is_some()).collect();
        let tiles: Vec<_> = with_matrices.iter().map(|shader| shader.tile).collect();
        assert_eq!(tiles[..4], [[64, 128], [64, 128], [128, 128], [128, 128]]);
        with_matrices.par_iter().for_each(|shader| drop(validated(shader, tuned_capabilities())));
    }
}

#[test]
fn an_adapter_without_subgroups_gets_the_baseline_alone() {
    let (class, workgroup_bytes) = (Class::Integrated, 32 << 10);
    let offer = Offer {
        class,
        workgroup_bytes,
        storage_buffers: 16,
        subgroups: None,
        f16: true,
        narrows_to_even: false,
        matrices: None,
    };
    assert!(Tier::choose(&offer, &DeviceOptions::new()).unwrap().is_baseline());
    assert_eq!(offer.reason(), "baseline, since it has no subgroups");
    let refusal = Tier::choose(&offer, &DeviceOptions::new().family("tuned")).unwrap_err();
    assert!(refusal.to_string().ends_with("use baseline"), "{refusal}");
}
