//! Memory, the queue and failures, on the first adapter.

use std::io::Write;
use std::sync::Arc;

use crate::backend::Backend;
use crate::backend::wgpu::Wgpu;
use crate::backend::wgpu::kernels::Kernel;
use crate::backend::wgpu::launch::Relayout;
use crate::backend::wgpu::runtime::Gpu;
use crate::backend::wgpu::tier::{Class, Tier};
use crate::spec::serving::Transfer;
use crate::{Buffer, DType, Device, DeviceId, DeviceOptions, Elementwise, ErrorKind, Result};

/// Its buffers have four times as much.
const BINDING_BYTES: usize = 1 << 16;

fn available<T>(test: &str, attempt: Result<T>) -> Option<T> {
    let error = match attempt {
        Ok(value) => return Some(value),
        Err(error) => error,
    };
    assert!(
        !onchip_check::required_devices().contains(&"wgpu".into()),
        "ONCHIP_REQUIRE asks for wgpu: {error}"
    );
    std::io::stderr().write_all(format!("skipped: {test} on wgpu: {error}\n").as_bytes()).unwrap();
    None
}

/// A device that no other test shares, with small bindings and buffers.
fn private(test: &str) -> Option<Wgpu> {
    let gpu = available(test, Gpu::open(0, BINDING_BYTES))?;
    Some(Wgpu::new(Arc::new(gpu), &DeviceOptions::new()).unwrap())
}

#[test]
fn bytes_move_in_order_at_any_offset_and_across_buffers() {
    let Some(device) = private("moving bytes") else { return };
    let size = 9 * BINDING_BYTES + 3;
    let (mut memory, mut model) = (device.allocate(size).unwrap(), vec![0_u8; size]);
    let seam = 4 * BINDING_BYTES;
    let writes = [
        (0, size),
        (1, 2),
        (7, 1),
        (seam - 5, 11),
        (3, 7 * BINDING_BYTES),
        (size - 7, 7),
        (size - 2, 1),
    ];
    let copies =
        [(0, 64, 32), (9, 1000, 77), (seam - 6, 2 * seam - 1, 50), (8, seam + 8, seam - 4)];
    for (nth, (offset, length)) in writes.into_iter().enumerate() {
        let bytes: Vec<u8> = (0..length).map(|at| (at % 251 + 37 * nth) as u8).collect();
        memory.write(offset, &bytes).unwrap();
        model[offset..][..length].copy_from_slice(&bytes);
        let (from, to, bytes) = copies[nth % copies.len()];
        let at = |offset| memory.address().wrapping_add(offset);
        device.transfer(&Transfer { from: at(from), from_host: false, to: at(to), bytes }).unwrap();
        model.copy_within(from..from + bytes, to);
    }
    for (offset, length) in writes {
        let mut bytes = vec![0; length];
        memory.read(offset, &mut bytes).unwrap();
        assert!(bytes == model[offset..][..length], "{length} bytes at {offset}");
    }
}

#[test]
fn calls_and_small_writes_share_one_submission() {
    let Some(gpu) = available("one submission", Gpu::get(0)) else { return };
    let device = Device::wgpu(0).unwrap();
    let [mut term, mut a, mut b] =
        [(); 3].map(|()| Buffer::zeros(&device, DType::F32, &[8]).unwrap());
    let before = gpu.queue().unwrap().submissions();
    for step in 1..=300 {
        term.write_bytes(0, &(step as f32).to_ne_bytes()).unwrap();
        Elementwise::add(a.view(), term.view()).run_into(&device, b.view_mut()).unwrap();
        std::mem::swap(&mut a, &mut b);
    }
    // Queued work keeps what it reads.
    drop(term);
    assert_eq!(a.to_vec::<f32>().unwrap()[..2], [45_150.0, 0.0]);
    assert_eq!(gpu.queue().unwrap().submissions() - before, 1);
    if gpu.offer.class == Class::Software {
        assert!(!matches!(Device::auto().unwrap().id(), DeviceId::Wgpu(_)));
    }
}

#[test]
fn exhausted_memory_leaves_the_device_usable_and_a_loss_is_an_error() {
    let Some(device) = private("failures") else { return };
    assert_eq!(device.allocate(isize::MAX as usize).err().unwrap().kind(), ErrorKind::OutOfMemory);
    let (mut memory, mut bytes) = (device.allocate(4).unwrap(), [0; 4]);
    memory.write(0, b"kept").unwrap();
    memory.read(0, &mut bytes).unwrap();
    assert_eq!(&bytes, b"kept");

    device.kernels.gpu.destroy();
    for error in
        [memory.read(0, &mut bytes).err(), device.synchronize().err(), device.allocate(4).err()]
    {
        let error = error.unwrap();
        assert!(
            error.kind() == ErrorKind::Driver
                && error.to_string().contains("open the device again"),
            "{error}"
        );
    }
}

#[test]
fn a_pipeline_is_built_once_and_a_bad_shader_is_an_error() {
    let Some(device) = private("pipelines") else { return };
    let kernels = &device.kernels;
    let bad =
        Relayout.shader(&Tier::BASELINE).unwrap().source("fn broken() -> u32 { return absent; }");
    let error = kernels.gpu.compile(bad).err().unwrap();
    assert!(error.kind() == ErrorKind::Compile && error.to_string().contains("absent"), "{error}");

    let built = std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| kernels.get(&Relayout).unwrap()))
            .map(|thread| thread.join().unwrap())
    });
    assert!(built.iter().all(|pipeline| Arc::ptr_eq(pipeline, &built[0])));
}
