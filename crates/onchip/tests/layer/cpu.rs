//! What the CPU promises of the layer operations: the same bits however a call is cut up, and no allocation.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use onchip::{
    Buffer, DType, Device, DeviceId, DeviceOptions, Elementwise, LayerNorm, Linear, MatMul,
    QuantizedMatrix, QuantizedWeights, RmsNorm, Rope, Rotate, Softmax, Tiles, View, WeightFormat,
};
use onchip_check::Random;

use crate::common::{assert_close, cpu, numbers, upload, zeros, zeros_mut};

fn random(seed: u64, shape: &[usize]) -> Buffer {
    upload(&cpu(), &numbers(&mut Random::new(seed), shape.iter().product()), shape)
}

fn quantized(w: View<'_>, format: WeightFormat) -> QuantizedWeights {
    QuantizedWeights::new(&cpu(), &QuantizedMatrix::quantize(w, format).unwrap()).unwrap()
}

fn floats(result: onchip::Result<Buffer>) -> Vec<f32> {
    result.unwrap().to_f32().unwrap()
}

fn families() -> Vec<Device> {
    let open = |family: &&str| Device::open(DeviceId::Cpu, &DeviceOptions::new().family(family));
    cpu().info().families.iter().map(|family| open(family).unwrap()).collect()
}

#[test]
fn threads_and_blocks_change_no_bit() {
    let (w, bias) = (random(1, &[2100, 300]), random(2, &[2100]));
    let codes = quantized(w.view(), WeightFormat::int4());
    let on = |threads| Device::open(DeviceId::Cpu, &DeviceOptions::new().threads(threads)).unwrap();
    for rows in [1, 2, 37] {
        let x = random(3, &[rows, 300]);
        let (x, bias) = (x.view(), bias.view());
        let calls = || {
            let exact = || Linear::new(x, &codes).bias(bias);
            [Linear::new(x, w.view()).bias(bias), exact(), exact().int8_activations(true)]
        };
        let alone = calls().map(|call| floats(call.run(&on(1))));
        assert_eq!(calls().map(|call| floats(call.run(&on(5)))), alone);
        let tiles = Tiles::new().rows(5).columns(48);
        assert_eq!(calls().map(|call| floats(call.tiles(tiles).run(&on(2)))), alone);
    }
}

#[test]
fn tiles_are_honoured() {
    let (a, b, device) = (random(1, &[20, 70]), random(2, &[70, 90]), cpu());
    let tiled = MatMul::new(a.view(), b.view()).tiles(Tiles::new().rows(7).columns(33).depth(9));
    let report = tiled.prepare(&device, zeros(DType::F32, &[20, 90])).unwrap();
    assert!(report.kernel().ends_with("packed f32 by f32 7x33x9"), "{}", report.kernel());
    assert_close(
        &floats(tiled.run(&device)),
        &floats(MatMul::new(a.view(), b.view()).run(&device)),
        1e-4,
    );
}

#[test]
fn a_row_is_rounded_alike_in_any_batch() {
    let x = random(1, &[70, 100]);
    let w = quantized(random(2, &[50, 100]).view(), WeightFormat::int8());
    for device in families() {
        let run = |x| floats(Linear::new(x, &w).int8_activations(true).run(&device));
        assert_close(&run(x.view().narrow(0, 69..70).unwrap()), &run(x.view())[69 * 50..], 2e-5);
    }
}

#[test]
fn rounding_activations_hides_no_nan_and_makes_none() {
    let w = quantized(View::new(&[1.0_f32; 64], &[1, 64]).unwrap(), WeightFormat::int8());
    for (device, rows) in families().iter().flat_map(|device| [(device, 1), (device, 64)]) {
        let sum_with = |value| {
            let mut x = [0.0_f32; 64];
            x[41] = value;
            let x = View::new(&x, &[64]).unwrap().as_strided(0, &[rows, 64], &[0, 1]).unwrap();
            floats(Linear::new(x, &w).int8_activations(true).run(device))[0]
        };
        assert!(sum_with(f32::NAN).is_nan() && !sum_with(f32::INFINITY).is_finite());
        assert!(sum_with(0.0) == 0.0 && sum_with(1e-44).abs() < 1e-38);
        assert!((sum_with(1e-30) / 1e-30 - 1.0).abs() < 1e-3);
    }
}

#[test]
fn six_axes_that_cannot_be_joined_equal_their_dense_copy() {
    let (device, stored) = (cpu(), random(1, &[2, 3, 2, 3, 2, 5]));
    let x = stored.view().permute(&[4, 3, 2, 1, 0, 5]).unwrap();
    let (shape, values) = (x.shape(), stored.to_f32().unwrap());
    let element = |mut at: usize| {
        let offsets = (0..6).rev().map(|axis| {
            let index = at % shape[axis];
            at /= shape[axis];
            index * x.strides()[axis] as usize
        });
        values[offsets.sum::<usize>()]
    };
    let dense = upload(&device, &(0..values.len()).map(element).collect::<Vec<_>>(), shape);
    let (weight, w) = (random(2, &[5]), random(3, &[4, 5]));
    let results = |x| {
        let norm =
            LayerNorm::new(x, weight.view()).residual(x).run(&device).map(|result| result.out);
        let sum = Elementwise::add(x, weight.view()).run(&device);
        [norm, sum, Softmax::new(x).run(&device), Linear::new(x, w.view()).run(&device)].map(floats)
    };
    assert_close(&results(x).concat(), &results(dense.view()).concat(), 1e-5);
    let empty = x.narrow(0, 0..0).unwrap();
    assert!(results(empty).concat().is_empty());
}

#[test]
fn a_long_stream_is_updated_in_place_as_a_separate_sum_is() {
    let (device, shape) = (cpu(), [3, 2500]);
    let half =
        |seed| Buffer::from_f32(&device, &floats(Ok(random(seed, &shape))), DType::F16, &shape);
    let (x, mut stream, mut out) = (half(1).unwrap(), half(2).unwrap(), half(3).unwrap());
    let weight = random(4, &[2500]);
    let sum = Elementwise::add(x.view(), stream.view()).run(&device).unwrap();
    let expected = LayerNorm::new(sum.view(), weight.view()).run(&device).unwrap().out;
    let norm = LayerNorm::new(x.view(), weight.view());
    norm.run_updating(&device, out.view_mut(), stream.view_mut()).unwrap();
    assert_eq!([stream, out].map(Ok).map(floats), [sum, expected].map(Ok).map(floats));
}

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_second_call_allocates_nothing() {
    let device = Device::open(DeviceId::Cpu, &DeviceOptions::new().threads(1)).unwrap();
    let (shape, rope) = ([1, 9, 2, 64], Rope::new(64, 1e4).unwrap());
    let [x, w, weight] = [&shape[..], &[64, 64], &[64]].map(|shape| zeros(DType::F32, shape));
    let (codes, positions) = (quantized(w, WeightFormat::int4()), zeros(DType::I32, &[9]));
    let (mut out, mut other) = (zeros_mut(DType::F32, &shape), zeros_mut(DType::F32, &shape));
    let mut layer = || {
        Linear::new(x, w).run_into(&device, out.reborrow())?;
        Linear::new(x, &codes).int8_activations(true).run_into(&device, out.reborrow())?;
        RmsNorm::new(x, weight).run_updating(&device, out.reborrow(), other.reborrow())?;
        Rotate::new(&rope, positions).run_in_place(&device, out.reborrow(), other.reborrow())?;
        Softmax::new(x).run_into(&device, out.reborrow())?;
        Elementwise::swiglu(x, x).run_into(&device, out.reborrow())
    };
    layer().unwrap();
    let before = ALLOCATIONS.get();
    layer().unwrap();
    assert_eq!(ALLOCATIONS.get(), before);
}
