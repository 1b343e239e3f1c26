//! What a small machine asks of a CPU call, where the command line cannot show it.

use std::io::Write;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use onchip::{
    Attention, Buffer, DType, Device, DeviceId, DeviceOptions, ErrorKind, GradientsMut, Kv,
    KvAppend, Merge, OutputsMut, PowerMode, Progress, RawKvFile,
};

fn wave(shape: &[usize]) -> Buffer {
    let values: Vec<_> = (0..shape.iter().product()).map(|at: usize| (at as f32).sin()).collect();
    Buffer::from_slice(&Device::cpu().unwrap(), &values, shape).unwrap()
}

#[test]
fn a_call_runs_in_scratch_of_just_its_budget() {
    let (device, x, mut out) =
        (Device::cpu().unwrap(), wave(&[1, 200, 2, 32]), wave(&[1, 200, 2, 32]));
    let call = Attention::new(x.view(), x.view(), x.view()).causal(true).batch_invariant(true);
    let least = call.memory_plan(&device, &OutputsMut::new(out.view_mut())).unwrap().least_bytes;
    let mut scratch = Buffer::zeros(&device, DType::U8, &[least]).unwrap();
    let outputs = OutputsMut::new(out.view_mut()).scratch(scratch.view_mut());
    call.memory_budget(least).run_into(&device, outputs).unwrap();
    // Batch invariance keeps the tiles of keys, and with them every bit.
    assert_eq!(out.to_bytes().unwrap(), call.run(&device).unwrap().out.to_bytes().unwrap());
    let error = call.memory_budget(least - 1).run(&device).unwrap_err();
    assert!(error.to_string().ends_with(&least.to_string()), "{error}");
}

#[test]
fn a_file_that_is_too_short_is_an_error() {
    let (device, q, shape) = (Device::cpu().unwrap(), wave(&[1, 2, 1, 8]), [1, 100, 1, 8]);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&wave(&shape).to_bytes().unwrap()).unwrap();
    let open = |offset| {
        RawKvFile::new(file.try_clone().unwrap(), DType::F32, (0, &shape), (offset, &shape))
    };
    assert_eq!(open(1).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(open(u64::MAX).unwrap_err().kind(), ErrorKind::InvalidInput);

    let stored = open(0).unwrap();
    let call = Attention::over_file(q.view(), &stored);
    let result = call.run(&device).unwrap();
    let backward = call.backward(result.out.view(), result.lse.view(), q.view());
    let mut d_q = wave(q.shape());
    for gradients in [&stored, &open(0).unwrap()] {
        let error = backward.run_into(&device, GradientsMut::with_file(d_q.view_mut(), gradients));
        assert!(error.unwrap_err().to_string().contains("bytes of its own"));
    }
    file.set_len(1000).unwrap();
    assert_eq!(backward.run(&device).unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(call.run(&device).unwrap_err().kind(), ErrorKind::Io);
}

#[test]
fn a_streamed_backward_pass_has_the_same_bits_on_any_threads() {
    let (q, k) = (wave(&[2, 300, 4, 32]), wave(&[2, 900, 1, 32]));
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&k.to_bytes().unwrap()).unwrap();
    let file = RawKvFile::new(file, DType::F32, (0, k.shape()), (0, k.shape())).unwrap();
    let gradients = |call: Attention<'_>, threads| {
        let device = Device::open(DeviceId::Cpu, &DeviceOptions::new().threads(threads)).unwrap();
        let (progress, call) = (Progress::new(), call.causal(true));
        let result = call.run(&device).unwrap();
        let call =
            call.progress(&progress).backward(result.out.view(), result.lse.view(), q.view());
        let found = call.run(&device).unwrap();
        assert_eq!(progress.fraction(), 1.0);
        [found.d_q, found.d_k, found.d_v].map(|x| x.to_f32().unwrap()).concat()
    };
    let streamed = gradients(Attention::over_file(q.view(), &file), 1);
    assert!(streamed == gradients(Attention::over_file(q.view(), &file), 5));
    let held = gradients(Attention::new(q.view(), k.view(), k.view()), 1);
    assert!(streamed.iter().zip(held).all(|(a, b)| (a - b).abs() < 1e-4));
}

#[test]
fn a_report_tells_what_a_call_takes_and_if_asked_its_time() {
    let measuring =
        Device::open(DeviceId::Cpu, &DeviceOptions::new().threads(4).measure(true)).unwrap();
    let (small, large) = (wave(&[1, 2, 1, 8]), wave(&[1, 300, 4, 32]));
    let run = |x: &Buffer, device| {
        Attention::new(x.view(), x.view(), x.view()).run(device).unwrap().report
    };
    let start = std::time::Instant::now();
    let (few, many) = (run(&small, &measuring), run(&large, &measuring));
    assert!(many.time().is_some_and(|time| !time.is_zero() && time < start.elapsed()));
    let occupancy = [&few, &many].map(|x| x.occupancy().map(|x| (x.threads, x.fraction)));
    assert_eq!(occupancy, [Some((1, Some(0.25))), Some((4, Some(1.0)))]);
    assert!(
        many.on_chip_bytes() > few.on_chip_bytes()
            && 4 * many.on_chip_bytes() < many.scratch_bytes()
    );
    assert_eq!(run(&small, &Device::cpu().unwrap()).time(), None);
}

#[test]
fn preparing_a_merge_or_an_append_reports_and_writes_nothing() {
    let device = Device::open(DeviceId::Cpu, &DeviceOptions::new().measure(true)).unwrap();
    let (x, weights) = (wave(&[1, 2, 1, 8]), wave(&[1, 1, 2]));
    let zeros = |like: &Buffer| Buffer::zeros(&device, like.dtype(), like.shape()).unwrap();
    let [mut out, mut lse, mut k, mut v] = [&x, &weights, &x, &x].map(zeros);
    let is_zero = |buffer: &Buffer| buffer.to_bytes().unwrap().iter().all(|&byte| byte == 0);
    let merge = Merge::new([(x.view(), weights.view()); 2]);
    let append = KvAppend::new(x.view(), x.view());

    let prepared = [
        merge.prepare(&device, out.view(), lse.view()),
        append.prepare(&device, &Kv::floats(k.view()), &Kv::floats(v.view())),
    ];
    assert!([&out, &lse, &k, &v].into_iter().all(is_zero));
    let ran = [
        merge.run_into(&device, out.view_mut(), lse.view_mut()),
        append.run_into(&device, Kv::floats(k.view_mut()), Kv::floats(v.view_mut())),
    ];
    assert!(![&out, &lse, &k, &v].into_iter().any(is_zero));
    for ((prepared, ran), name) in prepared.into_iter().zip(ran).zip(["merge", "append"]) {
        let (prepared, ran) = (prepared.unwrap(), ran.unwrap());
        assert!(ran.kernel().contains(name) && ran.kernel() == prepared.kernel(), "{ran:?}");
        assert!(prepared.time().is_none() && ran.time().is_some());
    }
}

fn one_thread() -> Device {
    Device::open(DeviceId::Cpu, &DeviceOptions::new().threads(1)).unwrap()
}

#[test]
fn a_future_yields_and_gives_the_same_bits() {
    fn assert_send<T: Send>(future: T) -> T {
        future
    }
    // With so few queries the keys are split, so their shares have to outlive a step.
    let (device, progress) = (one_thread(), Progress::new());
    let (q, k, mut out) = (wave(&[1, 100, 8, 64]), wave(&[1, 7000, 4, 64]), wave(&[1, 100, 8, 64]));
    let call = Attention::new(q.view(), k.view(), k.view());
    let (watched, mut fractions) = (call.progress(&progress), Vec::new());
    {
        let mut future =
            pin!(assert_send(watched.run_async(&device, OutputsMut::new(out.view_mut()))));
        while future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
            .map(Result::unwrap)
            .is_pending()
        {
            fractions.push(progress.fraction());
        }
    }
    assert!(fractions.is_sorted_by(|a, b| a < b) && fractions[0] > 0.0, "{fractions:?}");
    assert!(fractions[fractions.len() - 1] < 1.0 && progress.fraction() == 1.0);
    assert_eq!(out.to_bytes().unwrap(), call.run(&device).unwrap().out.to_bytes().unwrap());

    let mut future = pin!(watched.run_async(&device, OutputsMut::new(out.view_mut())));
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    assert!(poll().is_pending());
    progress.cancel();
    assert!(matches!(poll(), Poll::Ready(Err(error)) if error.kind() == ErrorKind::Cancelled));
    assert!(progress.fraction() < 1.0);
}

#[test]
fn another_thread_cancels_a_backward_pass() {
    // Broadcast, so that minutes of work take little memory.
    let (device, row, progress) = (Device::cpu().unwrap(), wave(&[16]), Progress::new());
    let rows =
        |shape: &[usize], strides: &[isize]| row.view().as_strided(0, shape, strides).unwrap();
    let (q, k) =
        (rows(&[1, 500_000, 1, 16], &[0, 0, 0, 1]), rows(&[1, 4000, 1, 16], &[0, 0, 0, 1]));
    let call =
        Attention::new(q, k, k).progress(&progress).backward(q, rows(&[1, 1, 500_000], &[0; 3]), q);
    let error = std::thread::scope(|scope| {
        let running = scope.spawn(|| call.run(&device));
        while progress.fraction() == 0.0 && !running.is_finished() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        progress.cancel();
        running.join().unwrap().unwrap_err()
    });
    assert!(error.kind() == ErrorKind::Cancelled && progress.fraction() < 1.0, "{error}");
}

#[test]
fn power_modes_change_the_threads_and_no_bit() {
    let x = wave(&[1, 300, 4, 32]);
    let run = |options: DeviceOptions| {
        let device = Device::open(DeviceId::Cpu, &options).unwrap();
        let result = Attention::new(x.view(), x.view(), x.view()).run(&device).unwrap();
        (device.info().units, result.out.to_bytes().unwrap())
    };
    let (cores, bits) = run(DeviceOptions::new());
    let saver = DeviceOptions::new().power(PowerMode::Saver);
    let (threads, saver_bits) = run(saver.clone());
    assert!((threads < cores || cores == 1) && saver_bits == bits);
    assert!(run(saver.threads(3)) == (3, bits.clone()));
    assert!(run(DeviceOptions::new().power(PowerMode::Performance)) == (cores, bits));
}
