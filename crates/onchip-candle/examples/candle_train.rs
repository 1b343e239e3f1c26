//! A few steps of gradient descent through causal attention, on a GPU if the feature `cuda` finds one.
//!
//! `cargo run --release -p onchip-candle --example candle_train`

use candle_core::{Device, Result, Tensor, Var};
use onchip_candle::flash_attn;

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let shape = (1, 64, 4, 32); // batch, tokens, heads, head size
    let normal = || Tensor::randn(0f32, 1.0, shape, &device);
    let (k, v) = (normal()?, normal()?);
    let attend = |q: &Tensor| flash_attn(q, &k, &v, 32f32.sqrt().recip(), true);

    // Learns queries that give the same output as some hidden ones.
    let target = attend(&normal()?)?;
    let q = Var::from_tensor(&normal()?)?;
    for step in 0..5 {
        let loss = (attend(&q)? - &target)?.sqr()?.sum_all()?;
        println!("step {step}: loss {:.2}", loss.to_scalar::<f32>()?);
        if let Some(gradient) = loss.backward()?.get(&q) {
            q.set(&q.sub(&(gradient * 0.2)?)?)?;
        }
    }
    Ok(())
}
