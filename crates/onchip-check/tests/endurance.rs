//! Many threads, many calls, no memory and large sizes, on each device that this machine has.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, Mutex, PoisonError};
use std::time::Instant;

use onchip::DType::{self, BF16, F16, F32};
use onchip::{Attention, Buffer, Device, DeviceId, ErrorKind, Linear, OutputsMut, Result, RmsNorm};
use onchip_check::{Expected, Problem, Random, Tensor, available};

/// The bytes on the heap now, and the most since the count was last reset.
static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

impl Counting {
    fn count(memory: *mut u8, layout: Layout) -> *mut u8 {
        if !memory.is_null() {
            PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        }
        memory
    }
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        Self::count(unsafe { System.alloc(layout) }, layout)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        Self::count(unsafe { System.alloc_zeroed(layout) }, layout)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn upload(device: &Device, dtype: DType, shape: &[usize], seed: u64) -> Buffer {
    Buffer::from_f32(device, Random::new(seed).normal(dtype, shape).values(), dtype, shape).unwrap()
}

/// Causal attention and its gradients, with their right answers.
struct Step {
    tensors: [Buffer; 4],
    expected: Expected,
}

impl Step {
    fn new(device: &Device, dtype: DType, tokens: usize) -> Self {
        let tensors = [0, 1, 2, 3].map(|seed| upload(device, dtype, &[1, tokens, 2, 64], seed));
        let [q, k, v, d_out] = tensors.each_ref().map(|buffer| Tensor::read(buffer).unwrap());
        let mut problem = Problem::new(q, k, v);
        (problem.d_out, problem.options.causal) = (Some(d_out), true);
        Self { tensors, expected: Expected::of(&problem) }
    }

    fn forward(&self) -> Attention<'_> {
        let [q, k, v, _] = self.tensors.each_ref().map(Buffer::view);
        Attention::new(q, k, v).causal(true)
    }

    fn assert_right(&self, device: &Device) {
        let result = self.forward().run(device).unwrap();
        let (out, lse, d_out) = (result.out.view(), result.lse.view(), self.tensors[3].view());
        let gradients = self.forward().backward(out, lse, d_out).run(device).unwrap();
        let all = [result.out, result.lse, gradients.d_q, gradients.d_k, gradients.d_v];
        for (name, buffer) in ["out", "lse", "d_q", "d_k", "d_v"].into_iter().zip(all) {
            let comparison = self.expected.tensor(name).unwrap().compare(&buffer.to_f32().unwrap());
            assert!(comparison.passed(), "{comparison}");
        }
    }
}

/// They start together, so they race for the kernels too. Each has a length of its own.
fn sixteen_threads(device: &Device) {
    let steps: Vec<_> =
        (0..16).map(|n| Step::new(device, [BF16, F32][n % 2], 40 + 9 * n)).collect();
    let start = Barrier::new(steps.len());
    std::thread::scope(|scope| {
        for step in &steps {
            scope.spawn(|| {
                start.wait();
                (0..4).for_each(|_| step.assert_right(device));
            });
        }
    });
}

/// Takes all that is left of a CUDA card's memory, to the last 2 MiB. Other devices would take the host's.
fn fill(device: &Device) -> Vec<Buffer> {
    let mut buffers = Vec::new();
    if matches!(device.id(), DeviceId::Cuda(_)) {
        for rows in [1 << 12, 1 << 8, 1 << 4, 1] {
            let take = || Buffer::zeros(device, DType::U8, &[rows, 2 << 20]);
            let refused = |error: &onchip::Error| assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            buffers.extend(std::iter::from_fn(|| take().inspect_err(refused).ok()));
        }
    }
    buffers
}

fn resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<usize>().ok()? << 10)
}

fn many_calls(device: &Device) {
    // A software adapter takes a hundred times as long over a call, and the heap is counted to the byte.
    let rounds = if device.info().architecture.ends_with("software") { 10 } else { 1000 };
    let [x, w, weight] = [&[1, 1, 1, 16][..], &[16, 16], &[16]].map(|x| upload(device, F32, x, 0));
    let [x, w, weight] = [&x, &w, &weight].map(Buffer::view);
    let mut out = Buffer::zeros(device, F32, &[1, 1, 1, 16]).unwrap();
    let mut thousand_calls = || -> Result<()> {
        let call = Attention::new(x, x, x);
        for _ in 0..332 {
            call.run_into(device, OutputsMut::new(out.view_mut()))?;
            Linear::new(x, w).run_into(device, out.view_mut())?;
            RmsNorm::new(x, weight).run_into(device, out.view_mut())?;
        }
        // These allocate their results, or fail.
        let result = call.run(device)?;
        call.backward(result.out.view(), result.lse.view(), x).run(device)?;
        Linear::new(x, w).run(device)?;
        assert!(Attention::new(x, w, x).run(device).is_err());
        device.synchronize()
    };
    let mut after = |rounds| {
        (0..rounds).for_each(|_| thousand_calls().unwrap());
        let free: usize = fill(device).iter().map(|buffer| buffer.shape()[0]).sum();
        (LIVE.load(Relaxed), resident_bytes().unwrap_or(0), free)
    };
    let (before, now) = (after(3), after(rounds));
    // The test harness allocates a little as other tests start.
    assert!(now.0 < before.0 + 8000, "the heap grew from {} to {}", before.0, now.0);
    assert!(now.1 < before.1 + (8 << 20), "resident memory grew from {} to {}", before.1, now.1);
    assert!(now.2 >= before.2, "the card has {} MiB less", 2 * (before.2 - now.2));
}

fn no_memory(device: &Device) {
    let step = Step::new(device, BF16, 70);
    let x = step.tensors[0].view();
    let repeated = |shape: [usize; 4]| x.as_strided(0, &shape, &[0, 0, 0, 1]).unwrap();
    let refused = |batch, queries| {
        let keys = repeated([batch, 1, 1, 64]);
        let call = Attention::new(repeated([batch, queries, 256, 64]), keys, keys);
        let error = call.run(device).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    };
    // Its output would take 2^49 bytes.
    refused(1 << 14, 1 << 20);
    step.assert_right(device);
    let all = fill(device);
    if !all.is_empty() {
        refused(1, 1 << 12);
        drop(all);
        step.assert_right(device);
    }
}

/// The seconds that `calls` take, and the most memory that they do.
fn cost(device: &Device, calls: usize, call: &dyn Fn() -> Result<usize>) -> (f64, usize) {
    let (start, before) = (Instant::now(), LIVE.load(Relaxed));
    PEAK.store(before, Relaxed);
    let scratch = (0..calls).map(|_| call().unwrap()).max().unwrap();
    device.synchronize().unwrap();
    (start.elapsed().as_secs_f64(), scratch + PEAK.load(Relaxed) - before)
}

/// One large call is timed beside as many small ones as are the same work, so a busy machine slows both alike.
fn ten_times(device: &Device) {
    let unit = if matches!(device.id(), DeviceId::Cuda(_)) { 4096 } else { 192 };
    // For a large call's further threads and kernels, and for the split keys with which wgpu fills a large GPU.
    let fixed = if matches!(device.id(), DeviceId::Wgpu(_)) { 12 << 20 } else { 2 << 20 };
    type Work = fn(&Device, &Buffer, &Buffer) -> Result<usize>;
    fn call<'a>(q: &'a Buffer, keys: &'a Buffer) -> Attention<'a> {
        Attention::new(q.view(), keys.view(), keys.view()).causal(true)
    }
    let prefill: Work = |device, x, _| Ok(call(x, x).run(device)?.report.scratch_bytes());
    let window: Work =
        |device, x, _| Ok(call(x, x).window(Some(63), None).run(device)?.report.scratch_bytes());
    let decode: Work = |device, x, q| Ok(call(q, x).run(device)?.report.scratch_bytes());
    let training: Work = |device, x, _| {
        let result = call(x, x).run(device)?;
        let backward = call(x, x).backward(result.out.view(), result.lse.view(), x.view());
        Ok(backward.run(device)?.report.scratch_bytes())
    };
    let q = upload(device, F16, &[1, 1, 4, 64], 1);
    // Each with its tokens, and how many times as much work ten times as many are.
    for (name, work, tokens, growth) in [
        ("prefill", prefill, unit, 100),
        ("training", training, unit, 100),
        ("a window", window, 8 * unit, 10),
        ("decoding", decode, 16 * unit, 10),
    ] {
        let [small, large] =
            [1, 10].map(|times| upload(device, F16, &[1, times * tokens, 1, 64], 0));
        let cost = |calls, x| cost(device, calls, &|| work(device, x, &q));
        cost(1, &small);
        let (_, small_bytes) = cost(1, &small);
        let ratios = (0..5).map(|_| {
            let ((each, _), (one, bytes)) = (cost(growth, &small), cost(1, &large));
            assert!(bytes < 12 * small_bytes + fixed, "{name}: {small_bytes}, then {bytes} bytes");
            one / each
        });
        // The next power would make it 10.
        let too_large: Vec<_> = ratios.take_while(|&ratio| ratio > 2.5).collect();
        assert!(too_large.len() < 5, "{name} took {too_large:.1?} times what it should");
    }
}

/// The tests take turns, since they measure the whole process.
fn on(device: &str, what: &str, test: fn(&Device)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let opened = Device::open(device.parse().unwrap(), &Default::default());
    if available(device, &format!("{what} on {device}"), opened.clone()) {
        test(&opened.unwrap());
    }
}

macro_rules! on_each_device {
    ($($module:ident: $device:literal),*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn sixteen_threads_get_right_answers() {
                on($device, "sixteen threads", sixteen_threads);
            }

            #[test]
            fn many_calls_leak_nothing() {
                on($device, "the search for leaks", many_calls);
            }

            #[test]
            fn no_memory_is_an_error_and_the_next_call_works() {
                on($device, "running out of memory", no_memory);
            }

            #[test]
            fn ten_times_the_size_costs_what_it_should() {
                on($device, "ten times the size", ten_times);
            }
        }
    )*};
}

on_each_device!(the_cpu_endures: "cpu", cuda_endures: "cuda", wgpu_endures: "wgpu");
