//! Causal INT8 attention on a Cortex-M7 with 128 KiB of RAM and no heap, checked against f64.
//!
//! `scripts/test-firmware` builds it and runs it under qemu. It prints through semihosting.
#![no_std]
#![no_main]

use cortex_m_rt::{ExceptionFrame, STACK_PAINT_VALUE, entry, exception};
use half::f16;
use onchip_core::{IntegerDots, Kernels, Outputs, Sequence, Tensor, TensorMut, Tiling};
use semihosting::{println, process};

include!(concat!(env!("OUT_DIR"), "/data.rs"));

const SHAPE: [usize; 3] = [TOKENS, 1, HEAD_DIM];
const TILING: Tiling = Tiling::new(HEAD_DIM, HEAD_DIM).rows(32).keys(32).int8();
const SCRATCH_FLOATS: usize = TILING.forward_scratch();

const MOST_RELATIVE_ERROR: f32 = 0.02;
const MOST_LSE_ERROR: f32 = 0.02;

fn attend(out: &mut [f16], lse: &mut [f32], scratch: &mut [f32]) {
    let [q, k, v] = [&Q, &K, &V].map(|floats| Tensor::new(floats, SHAPE).unwrap());
    let mut sequence = Sequence::new(q, k, v, 1.0 / libm::sqrtf(HEAD_DIM as f32));
    sequence.band.right = Some(0);
    sequence.int8 = Some(IntegerDots::portable());
    let outputs =
        Outputs::new(TensorMut::new(out, SHAPE).unwrap(), TensorMut::new(lse, [TOKENS, 1, 1]));
    for block in sequence.blocks(&TILING) {
        Kernels::portable().forward(&sequence, &TILING, &block, &outputs, scratch);
    }
}

#[entry]
fn main() -> ! {
    // `entry` turns these into safe references.
    static mut SCRATCH: [f32; SCRATCH_FLOATS] = [0.0; SCRATCH_FLOATS];
    static mut OUT: [f16; TOKENS * HEAD_DIM] = [f16::ZERO; TOKENS * HEAD_DIM];
    static mut LSE: [f32; TOKENS] = [0.0; TOKENS];
    attend(OUT, LSE, SCRATCH);

    let square = |x: f32| x * x;
    let error: f32 =
        OUT.iter().zip(&EXACT_OUT).map(|(got, exact)| square(got.to_f32() - exact)).sum();
    let error = libm::sqrtf(error / EXACT_OUT.iter().copied().map(square).sum::<f32>());
    let lse_errors = LSE.iter().zip(&EXACT_LSE).map(|(got, exact)| (got - exact).abs());
    let lse_error = lse_errors.max_by(f32::total_cmp).unwrap_or(f32::NAN);
    let (stack, spare) = stack_use();

    println!("{TOKENS} tokens, D = {HEAD_DIM}, causal, int8");
    println!(
        "scratch {} bytes, results {} bytes",
        4 * SCRATCH_FLOATS,
        size_of_val(OUT) + size_of_val(LSE)
    );
    println!("stack {stack} bytes, RAM never touched {spare} bytes");
    println!("out: relative error {error:.4}; lse: largest error {lse_error:.4}");
    let passed = error <= MOST_RELATIVE_ERROR && lse_error <= MOST_LSE_ERROR && spare > 0;
    println!("{}", if passed { "passed" } else { "FAILED" });
    process::exit(i32::from(!passed))
}

/// The bytes of the stack that have been used, and those below that still hold their paint.
fn stack_use() -> (usize, usize) {
    unsafe extern "C" {
        static _stack_start: u32;
        static _stack_end: u32;
    }
    let (top, bottom) = (&raw const _stack_start, &raw const _stack_end);
    let words = (top.addr() - bottom.addr()) / 4;
    // SAFETY: the linker put the stack between these two symbols, and all of it was painted at reset.
    let is_painted =
        |&word: &usize| unsafe { bottom.wrapping_add(word).read_volatile() } == STACK_PAINT_VALUE;
    let spare = (0..words).take_while(is_painted).count();
    (4 * (words - spare), 4 * spare)
}

#[exception]
unsafe fn HardFault(frame: &ExceptionFrame) -> ! {
    println!("FAILED: a hard fault at {:#x}", frame.pc());
    process::exit(1)
}
