//! The names of products' kernels, formatted once so that a call allocates nothing.

use onchip_core::Family;
use onchip_core::layer::{Blocking, Method};

use crate::backend::cpu::Engine;
use crate::backend::cpu::report::{Footprint, Names, recall};
use crate::spec::{KernelInfo, Report, WeightFormat};
use crate::tensor::DType;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kernel {
    Floats(DType, Blocking),
    Codes(WeightFormat, Blocking),
}

thread_local! {
    static NAMES: Names<(Family, DType, Kernel)> = const { Names::new(Vec::new()) };
}

/// `dtype` is that of the first input.
pub(super) fn report(engine: Engine, dtype: DType, kernel: Kernel, footprint: Footprint) -> Report {
    recall(&NAMES, engine, ((engine.kernels.family(), dtype, kernel), footprint), describe)
}

fn describe((family, dtype, kernel): (Family, DType, Kernel)) -> KernelInfo {
    let product = |right: String, Blocking { method, rows, columns }| match method {
        Method::Packed { depth, rounded } => {
            let rounded = if rounded { "rounded " } else { "" };
            format!("packed {rounded}{dtype} by {right} {rows}x{columns}x{depth}")
        }
        Method::Integer(dots) => format!("{} {dtype} by {right} {rows}x{columns}", dots.name()),
        _ => format!("streamed {dtype} by {right} {rows}x{columns}"),
    };
    let work = match kernel {
        Kernel::Floats(right, blocking) => product(right.to_string(), blocking),
        Kernel::Codes(right, blocking) => product(right.to_string(), blocking),
    };
    let family = family.name();
    KernelInfo::new(format!("{family} {work}"), family, None)
}
