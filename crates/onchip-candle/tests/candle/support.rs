//! Devices, and tensors that both candle and the reference hold.

use std::io::Write;
use std::sync::Once;

use candle_core::{DType, Device, Tensor};
use onchip_check::{Expected, Random};

pub const SCALE: f32 = 0.17;

/// The CPU and, if there is a GPU, both kinds of candle's streams on it.
pub fn devices() -> Vec<Device> {
    static SKIPPED: Once = Once::new();
    if !cfg!(feature = "cuda") {
        let line = b"skipped: candle on CUDA: onchip-candle was built without its feature `cuda`\n";
        SKIPPED.call_once(|| std::io::stderr().write_all(line).unwrap());
    } else if onchip_check::available("cuda", "candle on CUDA", onchip::Device::cuda(0)) {
        let gpus = [Device::new_cuda(0), Device::new_cuda_with_stream(0)];
        return [Device::Cpu].into_iter().chain(gpus.map(Result::unwrap)).collect();
    }
    vec![Device::Cpu]
}

/// The same numbers, for the reference and for candle.
#[derive(Clone)]
pub struct Both {
    pub reference: onchip_check::Tensor,
    host: Tensor,
}

impl Both {
    pub fn from_fn(dtype: DType, shape: &[usize], value: impl FnMut(usize) -> f32) -> Self {
        let reference =
            onchip_check::Tensor::from_fn(dtype.as_str().parse().unwrap(), shape, value);
        let host = Tensor::from_slice(reference.values(), shape, &Device::Cpu).unwrap();
        Self { reference, host: host.to_dtype(dtype).unwrap() }
    }

    pub fn normal(random: &mut Random, dtype: DType, shape: &[usize]) -> Self {
        Self::from_fn(dtype, shape, |_| random.number())
    }

    pub fn on(&self, device: &Device) -> Tensor {
        self.host.to_device(device).unwrap()
    }
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    let host = tensor.to_device(&Device::Cpu).unwrap();
    host.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
pub fn assert_matches(expected: &Expected, name: &str, got: &Tensor) {
    let comparison = expected.tensor(name).unwrap().compare(&values(got));
    assert!(comparison.passed(), "{name} on {:?}: {comparison}", got.device());
}

pub fn totals(numbers: &[i32], device: &Device) -> Tensor {
    Tensor::from_iter(numbers.iter().map(|&number| number as u32), device).unwrap()
}
