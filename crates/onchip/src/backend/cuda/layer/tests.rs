//! With no GPU: every product has kernels that fit, the choice among them is sane, and none spills.

use onchip_plan::Target;
use rayon::prelude::*;

use super::{Product, ProductKernel, Right, Streaming};
use crate::backend::cuda::compiler::Nvrtc;
use crate::backend::cuda::program::Program;
use crate::error::{ErrorKind, Result};
use crate::spec::layer::{Function, NormKind};
use crate::spec::{DeviceOptions, Tiles};
use crate::tensor::DType::{self, BF16, F16, F32};

fn dense(dtype: DType, right: DType, depth_major: bool) -> Product {
    Product {
        dtype,
        left_depth_major: depth_major,
        right: Right::Dense { dtype: right, depth_major },
        out_dtype: dtype,
        aligned_out: dtype != F32,
        tiles: Tiles::new(),
    }
}

fn quantized(dtype: DType, format: &str) -> Product {
    Product { right: Right::Quantized(format.parse().unwrap()), ..dense(dtype, dtype, false) }
}

fn target(name: &str) -> Target {
    name.parse().unwrap()
}

fn chosen(product: Product, chip: &str, rows: usize, columns: usize) -> Result<ProductKernel> {
    let cost = |kernel: &ProductKernel| kernel.cost([1, rows, columns], 132);
    let kernels = product.kernels(&target(chip), &DeviceOptions::new())?;
    Ok(kernels.into_iter().min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap())
}

#[test]
fn tiles_follow_the_sizes() {
    let shape = |product, rows, columns| {
        let shape = chosen(product, "sm_90", rows, columns).unwrap().shape;
        (shape.family, shape.rows, shape.columns)
    };
    let (plain, int4) = (dense(BF16, BF16, false), quantized(BF16, "int4"));
    assert_eq!(shape(plain, 8192, 8192), ("hopper", 128, 256));
    assert_eq!(shape(plain, 1024, 2048), ("hopper", 128, 128));
    assert_eq!(shape(plain, 1, 4096), ("mma", 16, 32));
    assert_eq!(shape(int4, 16, 14336), ("mma", 16, 64));
    assert_eq!(shape(int4, 4096, 4096).0, "hopper");
}

#[test]
fn every_product_fits_a_small_card() {
    for dtype in [BF16, F32] {
        let formats = ["int4", "int8-zp", "int4-g128", "int8-g128-zp"];
        let products = formats.map(|format| quantized(dtype, format)).into_iter();
        for product in products.chain([dense(dtype, BF16, true), dense(dtype, dtype, false)]) {
            for rows in [1, 4096] {
                let kernel = chosen(product, "sm_86", rows, 4096).unwrap();
                assert_eq!(kernel.shape.rows > 16, rows > 16, "{}", kernel.name);
            }
        }
    }
}

#[test]
fn tiles_are_honoured_or_refused() {
    let name = |tiles| {
        chosen(Product { tiles, ..dense(F16, F16, false) }, "sm_90", 999, 999).map(|x| x.name)
    };
    let tiles = Tiles::new().rows(64).columns(96).depth(32).stages(3).warps(3);
    assert_eq!(name(tiles).unwrap(), "mma f16 x f16 (64x96x32, 3 stages, 3 warps)");
    for wrong in [tiles.rows(7), tiles.depth(4096), tiles.stages(1), tiles.warps(1 << 16)] {
        assert_eq!(name(wrong).unwrap_err().kind(), ErrorKind::Unsupported);
    }
}

#[test]
fn the_common_kernels_do_not_spill() {
    if Nvrtc::get().is_err() {
        return eprintln!("skipped: compiling a layer's CUDA kernels: no NVRTC");
    }
    let products = [
        (dense(BF16, BF16, false), "sm_90", &[1, 64, 4096][..]),
        (Product { out_dtype: F32, aligned_out: false, ..dense(F16, F16, true) }, "sm_90", &[4096]),
        (dense(F16, F16, true), "sm_80", &[4096]),
        (dense(F32, F32, false), "sm_90", &[1, 4096]),
        (dense(F32, BF16, true), "sm_80", &[4096]),
        (quantized(BF16, "int4"), "sm_90", &[1, 64, 4096]),
        (quantized(BF16, "int8-zp"), "sm_90", &[1, 4096]),
        (quantized(F16, "int8-g128-zp"), "sm_89", &[4096]),
        (quantized(F32, "int4-g64"), "sm_90", &[1, 4096]),
    ];
    let mut programs: Vec<(String, &str, Program)> = Vec::new();
    for (product, chip, sizes) in products {
        let kernels = sizes.iter().map(|&rows| chosen(product, chip, rows, 14336).unwrap());
        programs.extend(kernels.map(|kernel| (kernel.name, chip, kernel.program)));
    }
    let rows =
        |dtype, chunk, row_threads, norm| Streaming::Rows { dtype, chunk, row_threads, norm };
    let others = [
        rows(BF16, 8, 128, Some((NormKind::Rms, BF16, None, true))),
        rows(F16, 8, 512, Some((NormKind::Layer, F32, Some(F32), true))),
        rows(F32, 4, 8, Some((NormKind::Layer, BF16, Some(F16), false))),
        rows(F32, 1, 512, None),
        Streaming::Elementwise { dtype: BF16, chunk: 8, function: Function::SwiGlu },
        Streaming::Elementwise { dtype: F32, chunk: 1, function: Function::Add },
        Streaming::Rotate { dtype: BF16, chunk: 8, interleaved: false },
    ];
    programs.extend(others.map(|x| (x.name(), "sm_90", x.program(&target("sm_90")).unwrap())));
    let fault = |(name, chip, program): (String, &str, Program)| match program
        .unit(&target(chip))
        .compile()
        .map(|compiled| compiled.usage)
    {
        Ok(usage) if usage.spilled_bytes == 0 && !usage.serialized => None,
        outcome => Some(format!("{name} on {chip}: {outcome:?}")),
    };
    let faults: Vec<String> = programs.into_par_iter().filter_map(fault).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
