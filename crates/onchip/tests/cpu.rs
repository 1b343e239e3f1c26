//! What only the CPU back end has: threads, forks, scratch memory and its options.
#![allow(unsafe_code)]

use onchip::{
    Attention, AttentionSpec, Buffer, DType, Device, DeviceId, DeviceOptions, ErrorKind,
    GradientsMut, Merge, OutputsMut, View, ViewMut,
};

fn cpu(threads: usize) -> Device {
    Device::open(DeviceId::Cpu, &DeviceOptions::new().threads(threads)).unwrap()
}

fn noise(seed: usize, dtype: DType, shape: &[usize]) -> Buffer {
    let value = |index: usize| ((index + seed) as f64).powi(2).sin() as f32;
    let values: Vec<_> = (0..shape.iter().product()).map(value).collect();
    Buffer::from_f32(&cpu(1), &values, dtype, shape).unwrap()
}

/// Causal attention and its gradients, with two query heads to a KV head.
struct Step([Buffer; 4]);

impl Step {
    fn new(dtype: DType, queries: usize, keys: usize) -> Self {
        let shapes = [[1, queries, 4, 32], [1, keys, 2, 32], [1, keys, 2, 32], [1, queries, 4, 32]];
        Self(std::array::from_fn(|index| noise(index, dtype, &shapes[index])))
    }

    fn forward(&self) -> Attention<'_> {
        Attention::new(self.0[0].view(), self.0[1].view(), self.0[2].view()).causal(true)
    }

    fn bits(&self, device: &Device) -> Vec<Vec<u8>> {
        let result = self.forward().run(device).unwrap();
        let backward =
            self.forward().backward(result.out.view(), result.lse.view(), self.0[3].view());
        let gradients = backward.run(device).unwrap();
        let all = [result.out, result.lse, gradients.d_q, gradients.d_k, gradients.d_v];
        all.iter().map(|buffer| buffer.to_bytes().unwrap()).collect()
    }
}

#[test]
fn many_threads_can_share_one_device() {
    let (step, device) = (Step::new(DType::BF16, 300, 300), cpu(4));
    let expected = step.bits(&cpu(1));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..4).for_each(|_| assert!(step.bits(&device) == expected)));
        }
    });
}

#[cfg(unix)]
#[test]
fn a_forked_child_can_run_while_the_parent_does() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    unsafe extern "C" {
        fn fork() -> i32;
        fn waitpid(child: i32, status: *mut i32, options: i32) -> i32;
        fn alarm(seconds: u32) -> u32;
        fn _exit(status: i32) -> !;
    }
    let (step, device, done) = (Step::new(DType::F32, 200, 200), cpu(3), AtomicBool::new(false));
    let expected = step.bits(&device);
    let in_a_child = || {
        let mut status = -1;
        // SAFETY: the child uses only onchip and the allocator, and leaves without unwinding.
        unsafe {
            match fork() {
                0 => {
                    // A deadlock then fails the test, and does not hang it.
                    alarm(60);
                    _exit(i32::from(step.bits(&device) != expected))
                }
                child => waitpid(child, &mut status, 0),
            };
        }
        status
    };
    let statuses = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                step.bits(&device);
            }
        });
        let statuses = [(); 10].map(|()| in_a_child());
        done.store(true, Relaxed);
        statuses
    });
    assert_eq!(statuses, [0; 10]);
}

#[test]
fn lent_scratch_may_be_dirty_and_unaligned_but_not_short() {
    const MARGIN: usize = 67;
    let device = cpu(3);
    // The first takes turns at the keys' gradients, and the second cuts the keys into shares.
    for step in [Step::new(DType::F16, 400, 400), Step::new(DType::F32, 2, 3000)] {
        let expected = step.bits(&device);
        let result = step.forward().run(&device).unwrap();
        let backward =
            step.forward().backward(result.out.view(), result.lse.view(), step.0[3].view());
        let mut gradients = backward.run(&device).unwrap();
        let mut out = Buffer::zeros(&device, result.out.dtype(), result.out.shape()).unwrap();

        let lend = |needed: usize, run: &mut dyn FnMut(ViewMut<'_>) -> onchip::Result<_>| {
            let mut memory = vec![0xff_u8; needed + 2 * MARGIN];
            let mut with =
                |bytes| run(ViewMut::new(&mut memory[MARGIN..][..bytes], &[bytes]).unwrap());
            let error = with(needed - 1).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(&needed.to_string()), "{error}");
            with(needed).unwrap();
            assert!(memory.iter().any(|&byte| byte != 0xff), "the scratch was not used");
            assert!(
                memory[..MARGIN].iter().chain(&memory[MARGIN + needed..]).all(|&byte| byte == 0xff)
            );
        };
        lend(result.report.scratch_bytes(), &mut |scratch| {
            step.forward().run_into(&device, OutputsMut::new(out.view_mut()).scratch(scratch))
        });
        lend(gradients.report.scratch_bytes(), &mut |scratch| {
            let (d_q, d_k, d_v) =
                (gradients.d_q.view_mut(), gradients.d_k.view_mut(), gradients.d_v.view_mut());
            backward.run_into(&device, GradientsMut::new(d_q, d_k, d_v).scratch(scratch))
        });
        let got = [out, result.lse, gradients.d_q, gradients.d_k, gradients.d_v];
        assert!(got.iter().map(|buffer| buffer.to_bytes().unwrap()).eq(expected));
    }
}

#[test]
fn scratch_does_not_grow_with_the_square_of_the_length() {
    let (device, zero) = (cpu(2), [0.0_f32]);
    let scratch = |tokens: usize| {
        let shape = [1, tokens, 1, 16];
        let x = View::new(&zero, &[1]).unwrap().as_strided(0, &shape, &[0; 4]).unwrap();
        let mut lse = Buffer::zeros(&device, DType::F32, &[1, 1, tokens]).unwrap();
        let mut all = [(); 3].map(|()| Buffer::zeros(&device, DType::F32, &shape).unwrap());
        let [d_q, d_k, d_v] = all.each_mut().map(Buffer::view_mut);
        let call = Attention::new(x, x, x);
        let backward =
            call.backward(x, lse.view(), x).prepare(&device, &GradientsMut::new(d_q, d_k, d_v));
        let forward =
            call.prepare(&device, &OutputsMut::new(all[0].view_mut()).lse(lse.view_mut()));
        [forward, backward].map(|report| report.unwrap().scratch_bytes())
    };
    let (short, long) = (scratch(1 << 14), scratch(1 << 20));
    assert_eq!(long[0], short[0]);
    assert!(long[1] < short[1] + (8 << 20), "{short:?} {long:?}");
}

/// What transformers puts on padding. It swallows the scores, so the row weighs its keys equally.
#[test]
fn a_row_biased_by_the_lowest_float_weighs_its_keys_equally() {
    let (device, keys) = (cpu(1), 40);
    let (q, k) = (noise(0, DType::F32, &[1, 1, 1, 8]), noise(1, DType::F32, &[1, keys, 1, 8]));
    let v: Vec<_> = (0..keys).map(|key| key as f32).collect();
    let call = Attention::new(q.view(), k.view(), View::new(&v, &[1, keys, 1, 1]).unwrap())
        .bias(View::new(&[f32::MIN], &[1]).unwrap());
    let result = call.run(&device).unwrap();
    assert_eq!(result.out.to_f32().unwrap(), [19.5]);
    assert_eq!(result.lse.to_f32().unwrap(), [f32::MIN]);

    let d_out = View::new(&[40.0_f32], &[1; 4]).unwrap();
    let gradients =
        call.backward(result.out.view(), result.lse.view(), d_out).run(&device).unwrap();
    assert!(gradients.d_v.to_f32().unwrap().iter().all(|d_v| (d_v - 1.0).abs() < 1e-6));
}

/// Ring attention runs backward over some keys with the `lse` of all, whose weights do not add up to 1.
#[test]
fn a_large_merged_lse_is_not_taken_for_a_rounded_one() {
    let device = cpu(1);
    let [q, k, v] =
        [[10.0_f32], [10.0], [1.0]].map(|x| Buffer::from_slice(&device, &x, &[1; 4]).unwrap());
    let half = Attention::new(q.view(), k.view(), v.view());
    let part = half.run(&device).unwrap();
    let whole = Merge::new([(part.out.view(), part.lse.view()); 2]).run(&device).unwrap();
    let gradients =
        half.backward(whole.out.view(), whole.lse.view(), v.view()).run(&device).unwrap();
    assert!((gradients.d_v.to_f32().unwrap()[0] - 0.5).abs() < 1e-5);
}

#[test]
fn options_are_honoured_or_refused() {
    let open = |options: DeviceOptions| Device::open(DeviceId::Cpu, &options);
    let info = cpu(5).info().clone();
    assert_eq!((info.units, info.families.last()), (5, Some(&"portable")));
    assert!(cpu(usize::MAX).info().units <= Device::cpu().unwrap().info().units.max(256));
    for family in info.families {
        let device = open(DeviceOptions::new().family(family)).unwrap();
        assert_eq!(device.warm(&AttentionSpec::new(DType::F16, 64)).unwrap().family(), family);
        assert_eq!(
            Step::new(DType::F32, 1, 1).forward().run(&device).unwrap().report.family(),
            family
        );
    }
    for (options, mend) in [
        (DeviceOptions::new().family("hopper"), "portable"),
        (DeviceOptions::new().shared_memory_limit(1024), "shared_memory_limit"),
        (DeviceOptions::new().memory_reuse(false), "memory_reuse"),
    ] {
        let error = open(options).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(mend),
            "{error}"
        );
    }
}

#[cfg(target_pointer_width = "64")]
#[test]
fn memory_that_cannot_be_had_is_an_error() {
    let error = Buffer::zeros(&cpu(1), DType::F32, &[1 << 29, 1 << 29]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
}

#[test]
fn ceilings_are_rates_that_a_cpu_can_have() {
    let ceilings = cpu(1).measure_ceilings(DType::F32).unwrap();
    // Wide enough for an emulator, and too narrow for a loop that the compiler has removed.
    assert!((1e6..1e12).contains(&ceilings.flops), "{ceilings:?}");
    assert!((1e6..1e12).contains(&ceilings.bytes_per_second), "{ceilings:?}");
}
