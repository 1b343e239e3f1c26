//! Times the planner on random kernels of 20 buffers: `cargo run --release -p onchip-plan --example kernel_timing`.

use std::time::Instant;

use onchip_plan::{Buffer, Element, Planner, Result, Swizzle, Target, Tensor};

const KERNELS: usize = 2000;

/// Ten swizzled tiles, three padded ones, four vectors and three arrays of barriers, over twelve steps.
fn kernel(below: &mut impl FnMut(u64) -> u64) -> Vec<Buffer> {
    let buffers = (0..20).map(|nth| {
        let (name, rows, start) = (format!("b{nth}"), 16 * (1 + below(8)), below(11));
        let tile = Tensor::new(Element::Bf16, [rows, 64 << below(2)]);
        let buffer = match nth {
            0..10 => Buffer::new(name, tile.swizzle(Swizzle::B128)).stages(1 + below(2)),
            10..13 => Buffer::new(name, tile.pad(8)).align(128),
            13..17 => Buffer::new(name, Tensor::new(Element::F32, [rows])).align(16),
            _ => return Buffer::barriers(name, 1 + below(6)),
        };
        buffer.live(start..start + 1 + below(12 - start))
    });
    buffers.collect()
}

fn main() -> Result<()> {
    let mut state = 1u64;
    let mut below = |bound: u64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) % bound
    };
    let target = Target::custom("roomy", 1 << 20);
    let (mut times, mut proven) = (Vec::new(), 0);
    for _ in 0..KERNELS {
        let planner = Planner::new(&target).buffers(kernel(&mut below));
        let started = Instant::now();
        let plan = planner.solve()?;
        times.push(started.elapsed());
        proven += usize::from(plan.is_optimal());
    }
    times.sort();
    let [median, p90, p99, worst] =
        [50, 90, 99, 100].map(|percent| times[(KERNELS - 1) * percent / 100]);
    println!("{proven} of {KERNELS} proven optimal");
    println!("median {median:.0?}, 90% {p90:.0?}, 99% {p99:.0?}, worst {worst:.1?}");
    Ok(())
}
