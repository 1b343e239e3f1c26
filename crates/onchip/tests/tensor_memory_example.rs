//! The `tcgen05` example, compiled with the constants of its plan. Nothing here runs it.
#![cfg(feature = "cuda")]

use onchip::cuda;
use onchip_plan::{Language, Planner};

#[test]
fn the_tcgen05_example_compiles_for_sm_100a() {
    let nvrtc = cuda::compile("", &"sm_90".parse().unwrap());
    if !onchip_check::available("nvrtc", "compiling the tcgen05 example", nvrtc) {
        return;
    }
    let description = include_str!("../../../examples/plans/tcgen05-product.toml");
    let plan = Planner::from_toml(description).unwrap().solve().unwrap();
    let kernel = include_str!("../../../examples/plans/tcgen05-product.cu");
    let source = plan.constants(Language::Cuda) + kernel;

    let usage = cuda::compile(&source, plan.target()).unwrap();
    assert!(usage.registers > 0 && usage.spilled_bytes == 0, "{usage:?}");
    // Hopper has no tensor memory, so this shows that the instructions were really assembled.
    let refusal = cuda::compile(&source, &"sm_90a".parse().unwrap()).unwrap_err();
    assert!(refusal.to_string().contains("tcgen05"), "{refusal}");
}
