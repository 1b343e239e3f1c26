//! Causal attention with grouped heads, forward and backward, on the best device here.
//!
//! `cargo run --release -p onchip --example attention`

use onchip::{Attention, Buffer, DType, Device, Result};

fn main() -> Result<()> {
    let device = Device::auto()?;
    let (tokens, head_dim) = (512, 64);
    let tensor = |heads: usize, step: f32| {
        let data: Vec<f32> =
            (0..tokens * heads * head_dim).map(|index| (index as f32 * step).sin()).collect();
        Buffer::from_f32(&device, &data, DType::BF16, &[1, tokens, heads, head_dim])
    };
    let (q, k, v, d_out) = (tensor(8, 0.7)?, tensor(2, 1.1)?, tensor(2, 1.3)?, tensor(8, 1.7)?);

    let attention = Attention::new(q.view(), k.view(), v.view()).causal(true);
    let forward = attention.run(&device)?;
    println!("{:?} from {}", forward.out, forward.report.kernel());
    // The first token sees only itself, so its output is its own value.
    assert_eq!(forward.out.to_f32()?[..head_dim], v.to_f32()?[..head_dim]);

    let backward = attention.backward(forward.out.view(), forward.lse.view(), d_out.view());
    let gradients = backward.run(&device)?;
    println!("{:?} from {}", gradients.d_k, gradients.report.kernel());
    Ok(())
}
