//! What several test files need.
#![allow(dead_code, reason = "each test file uses a part")]

use std::fmt::Debug;

use onchip::{Buffer, DType, Device, ErrorKind, Result, View, ViewMut};
use onchip_check::{Random, available};

pub fn cpu() -> Device {
    Device::cpu().unwrap()
}

/// The CPU, and a GPU if there is one.
pub fn devices(test: &str) -> Vec<Device> {
    let gpu = Device::cuda(0);
    available("cuda", &format!("{test} on a GPU"), gpu.clone());
    std::iter::once(cpu()).chain(gpu).collect()
}

/// A tensor that lives for the rest of the test, so that a call fits on one line.
pub fn zeros_mut(dtype: DType, shape: &[usize]) -> ViewMut<'static> {
    let bytes = shape.iter().product::<usize>() * dtype.bits() / 8;
    let memory = bytemuck::cast_slice_mut(vec![0_u64; bytes.div_ceil(8)].leak());
    ViewMut::from_bytes(&mut memory[..bytes], dtype, shape).unwrap()
}

pub fn zeros(dtype: DType, shape: &[usize]) -> View<'static> {
    Box::leak(Box::new(zeros_mut(dtype, shape))).view()
}

pub fn integers(values: &'static [i32]) -> View<'static> {
    View::new(values, &[values.len()]).unwrap()
}

pub fn numbers(random: &mut Random, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.number()).collect()
}

pub fn upload(device: &Device, data: &[f32], shape: &[usize]) -> Buffer {
    Buffer::from_slice(device, data, shape).unwrap()
}

#[track_caller]
pub fn fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= tolerance,
            "element {index} is {found}, not {expected}"
        );
    }
}
