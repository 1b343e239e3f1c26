//! What a small machine asks of a CPU call, where the command line cannot show it.

use std::io::Write;

use onchip::{Attention, Buffer, DType, Device, ErrorKind, KvFile, OutputsMut};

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
    let open =
        |offset| KvFile::new(file.try_clone().unwrap(), DType::F32, (0, &shape), (offset, &shape));
    assert_eq!(open(1).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(open(u64::MAX).unwrap_err().kind(), ErrorKind::InvalidInput);

    let stored = open(0).unwrap();
    let call = Attention::over_file(q.view(), &stored);
    let result = call.run(&device).unwrap();
    let backward = call.backward(result.out.view(), result.lse.view(), q.view());
    assert_eq!(backward.run(&device).unwrap_err().kind(), ErrorKind::Unsupported);
    file.set_len(1000).unwrap();
    assert_eq!(call.run(&device).unwrap_err().kind(), ErrorKind::Io);
}
