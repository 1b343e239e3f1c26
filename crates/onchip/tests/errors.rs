//! Bad input gives an error that names its cause, and never a panic.

mod common;

use common::{cpu, fails, integers, zeros, zeros_mut};
use onchip::DType::{BF16, Bool, F16, F32, I32, I64, U8};
use onchip::ErrorKind::{DeviceUnavailable, InvalidInput, OutOfMemory, WrongType};
use onchip::{
    Attention, AttentionSpec, Buffer, Device, DeviceId, DeviceOptions, ErrorKind, GradientsMut,
    Merge, OutputsMut, View,
};

const Q: [usize; 4] = [2, 5, 4, 8];
const KV: [usize; 4] = [2, 7, 2, 8];
const LSE: [usize; 3] = [2, 4, 5];

fn shaped(q: &[usize], k: &[usize], v: &[usize]) -> Attention<'static> {
    Attention::new(zeros(F32, q), zeros(F32, k), zeros(F32, v))
}

fn sound() -> Attention<'static> {
    shaped(&Q, &KV, &KV)
}

fn packed(queries: &'static [i32], keys: &'static [i32]) -> Attention<'static> {
    shaped(&Q[1..], &KV[1..], &KV[1..]).packed(integers(queries), integers(keys))
}

#[track_caller]
fn refused(call: Attention<'_>, kind: ErrorKind, words: &str) {
    fails(call.run(&cpu()), kind, words);
}

#[test]
fn the_calls_that_the_others_spoil_are_sound() {
    sound().run(&cpu()).unwrap();
    packed(&[0, 2, 5], &[0, 3, 7]).run(&cpu()).unwrap();
}

#[test]
fn shapes_that_do_not_agree() {
    refused(shaped(&Q[1..], &KV, &KV), InvalidInput, "q has shape [5, 4, 8]");
    refused(shaped(&[], &KV, &KV), InvalidInput, "q has shape []");
    refused(shaped(&Q, &[1, 2, 7, 2, 8], &KV), InvalidInput, "k has shape [1, 2, 7, 2, 8]");
    refused(shaped(&Q, &[2, 7, 2, 9], &KV), InvalidInput, "head size");
    refused(shaped(&Q, &[1, 7, 2, 8], &KV), InvalidInput, "batch size");
    refused(shaped(&Q, &KV, &[2, 6, 2, 8]), InvalidInput, "v [2, 6, 2, 8]");
    refused(shaped(&Q, &[2, 7, 3, 8], &[2, 7, 3, 8]), InvalidInput, "no multiple");
    refused(shaped(&Q, &[2, 7, 0, 8], &[2, 7, 0, 8]), InvalidInput, "0 heads");
    refused(shaped(&[2, 5, 4, 0], &[2, 7, 2, 0], &KV), InvalidInput, "head size");
    refused(shaped(&Q, &KV, &[2, 7, 2, 0]), InvalidInput, "v has a head size");
    refused(shaped(&Q, &KV, &[2, 7, 2, 5000]), InvalidInput, "5000");
}

#[test]
fn sizes_beyond_the_limit_are_refused_before_any_work() {
    let repeated = |shape: &[usize]| zeros(F32, &[1]).as_strided(0, shape, &[0; 4]).unwrap();
    let (one, many) = (repeated(&[1, 1, 1, 8]), repeated(&[1, 1 << 30, 1, 8]));
    refused(Attention::new(many, one, one), InvalidInput, "queries are too many");
    refused(Attention::new(one, many, many), InvalidInput, "keys are too many");
}

#[test]
fn types_that_do_not_agree() {
    let typed = |q, k, v| Attention::new(zeros(q, &Q), zeros(k, &KV), zeros(v, &KV));
    refused(typed(I32, I32, I32), WrongType, "q is i32");
    refused(typed(F32, F16, F32), WrongType, "k is f16");
    refused(typed(F16, F16, BF16), WrongType, "v is bf16");
    refused(sound().bias(zeros(Bool, &[5, 7])), WrongType, "as mask");
    refused(sound().mask(zeros(F32, &[5, 7])), WrongType, "as bias");
    refused(sound().sinks(zeros(I32, &[4])), WrongType, "sinks is i32");
    refused(sound().alibi_slopes(zeros(I64, &[4])), WrongType, "alibi_slopes is i64");
    refused(sound().dropout_with_stored_seed(0.5, zeros(I32, &[1])), WrongType, "seed is i32");
}

#[test]
fn options_of_the_wrong_shape() {
    for shape in [&[7, 5][..], &[2, 7], &[2, 5, 7], &[3, 1, 1, 1], &[0], &[1, 2, 4, 5, 7]] {
        refused(sound().bias(zeros(F32, shape)), InvalidInput, "bias has shape");
        refused(sound().mask(zeros(Bool, shape)), InvalidInput, "does not broadcast");
    }
    for shape in [&[2][..], &[], &[1, 4], &[2, 4, 1]] {
        refused(sound().sinks(zeros(F32, shape)), InvalidInput, "sinks has shape");
        refused(sound().alibi_slopes(zeros(F32, shape)), InvalidInput, "alibi_slopes has shape");
    }
    refused(
        sound().dropout_with_stored_seed(0.5, zeros(I64, &[0])),
        InvalidInput,
        "seed has shape",
    );
}

#[test]
fn numbers_out_of_range() {
    for number in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        refused(sound().scale(number), InvalidInput, "scale is");
    }
    for number in [f32::NAN, f32::INFINITY, 0.0, -1.0, 1e-42] {
        refused(sound().softcap(number), InvalidInput, "softcap is");
    }
    for number in [f32::NAN, -0.1, 1.0, 2.0] {
        refused(sound().dropout(number, 0), InvalidInput, "dropout is");
    }
}

#[test]
fn offsets_that_fall_or_overrun() {
    refused(packed(&[1, 2, 5], &[0, 3, 7]), InvalidInput, "cu_seqlens_q starts at 1");
    refused(packed(&[0, 6, 5], &[0, 3, 7]), InvalidInput, "cu_seqlens_q falls from 6 to 5");
    refused(packed(&[0, 2, 5], &[0, i32::MIN, 7]), InvalidInput, "cu_seqlens_k falls");
    refused(packed(&[0, 2, 5], &[0, 3, i32::MAX]), InvalidInput, "but k has 7 tokens");
    refused(packed(&[0, 2, 4], &[0, 3, 7]), InvalidInput, "but q has 5 tokens");
    refused(packed(&[0, 2, 5], &[0, 7]), InvalidInput, "cu_seqlens_k has shape [2]");
    refused(packed(&[], &[]), InvalidInput, "cu_seqlens_q has shape [0]");
    let good = integers(&[0, 2, 5]);
    refused(sound().packed(good, good), InvalidInput, "with cu_seqlens");
    refused(packed(&[0], &[0]).packed(zeros(I64, &[3]), good), WrongType, "cu_seqlens_q is i64");
    let short = zeros(F32, &[3, 3]);
    refused(packed(&[0, 2, 5], &[0, 3, 7]).bias(short), InvalidInput, "bias has shape [3, 3]");
}

#[test]
fn outputs_that_do_not_fit() {
    let into = |outputs| sound().run_into(&cpu(), outputs);
    let out = || OutputsMut::new(zeros_mut(F32, &Q));
    fails(into(OutputsMut::new(zeros_mut(F32, &KV))), InvalidInput, "out has shape");
    fails(into(OutputsMut::new(zeros_mut(F16, &Q))), WrongType, "out is f16");
    fails(into(out().lse(zeros_mut(F32, &Q[..3]))), InvalidInput, "[batch, heads, queries]");
    fails(into(out().lse(zeros_mut(BF16, &LSE))), WrongType, "lse is bf16");
    fails(into(out().scratch(zeros_mut(F32, &[9]))), WrongType, "scratch is f32");
    fails(into(out().scratch(zeros_mut(U8, &[3, 3]))), InvalidInput, "scratch");
}

#[test]
fn scratch_that_is_one_byte_short() {
    let backward = sound().backward(zeros(F32, &Q), zeros(F32, &LSE), zeros(F32, &Q));
    let lend = |bytes| gradients().scratch(zeros_mut(U8, &[bytes]));
    let needed = backward.prepare(&cpu(), &gradients()).unwrap().scratch_bytes();
    backward.run_into(&cpu(), lend(needed)).unwrap();
    if needed > 0 {
        fails(backward.run_into(&cpu(), lend(needed - 1)), InvalidInput, "scratch");
    }
}

fn gradients() -> GradientsMut<'static> {
    GradientsMut::new(zeros_mut(F32, &Q), zeros_mut(F32, &KV), zeros_mut(F32, &KV))
}

#[test]
fn backward_tensors_that_do_not_fit() {
    let (out, lse, wrong) = (zeros(F32, &Q), zeros(F32, &LSE), zeros(F32, &KV));
    fails(sound().backward(wrong, lse, out).run(&cpu()), InvalidInput, "out has shape");
    fails(sound().backward(out, wrong, out).run(&cpu()), InvalidInput, "lse has shape");
    fails(sound().backward(out, lse, wrong).run(&cpu()), InvalidInput, "d_out has shape");
    fails(sound().backward(out, lse, zeros(F16, &Q)).run(&cpu()), WrongType, "d_out is f16");
    fails(
        sound().backward(out, lse, out).d_lse(wrong).run(&cpu()),
        InvalidInput,
        "d_lse has shape",
    );

    let into = |gradients| sound().backward(out, lse, out).run_into(&cpu(), gradients);
    let swapped = GradientsMut::new(zeros_mut(F32, &Q), zeros_mut(F32, &Q), zeros_mut(F32, &KV));
    fails(into(swapped), InvalidInput, "d_k has shape");
    fails(into(gradients().d_bias(zeros_mut(F32, &[5, 7]))), InvalidInput, "has no bias");
    fails(into(gradients().d_sinks(zeros_mut(F32, &[4]))), InvalidInput, "has no sinks");
}

#[test]
fn parts_that_cannot_be_merged() {
    let merge = |parts: &[_]| Merge::new(parts.iter().copied()).run(&cpu());
    let (out, lse) = (zeros(F32, &Q), zeros(F32, &LSE));
    fails(merge(&[]), InvalidInput, "no parts");
    fails(merge(&[(zeros(F32, &[8]), lse)]), InvalidInput, "outs[0] has shape [8]");
    fails(merge(&[(out.narrow(3, 0..0).unwrap(), lse)]), InvalidInput, "at least 1");
    fails(merge(&[(zeros(I32, &Q), lse)]), WrongType, "outs[0] is i32");
    fails(merge(&[(out, lse), (zeros(F32, &KV), lse)]), InvalidInput, "outs[1] has shape");
    fails(merge(&[(out, lse), (zeros(F16, &Q), lse)]), WrongType, "outs[1] is f16");
    fails(merge(&[(out, lse), (out, out)]), InvalidInput, "lses[1] has shape");
}

#[test]
fn views_that_leave_their_memory() {
    let view = zeros(F32, &[3, 4]);
    fails(View::new(&[0_f32; 5], &[2, 3]), InvalidInput, "takes 24 bytes");
    fails(View::new(&[0_f32; 0], &[usize::MAX, 2]), InvalidInput, "too large");
    fails(View::new(&[0_f32], &[1; 7]), InvalidInput, "7 axes");
    fails(
        View::from_bytes(&bytemuck::cast_slice(&[0_u32; 2])[1..5], F32, &[1]),
        InvalidInput,
        "aligned",
    );
    fails(view.as_strided(1, &[3, 4], &[4, 1]), InvalidInput, "outside");
    fails(view.as_strided(0, &[2], &[-1]), InvalidInput, "outside");
    fails(view.as_strided(usize::MAX, &[1], &[1]), InvalidInput, "outside");
    fails(view.as_strided(0, &[2], &[isize::MIN]), InvalidInput, "too large");
    fails(view.as_strided(0, &[2, 2], &[1]), InvalidInput, "needs 2 strides");
    fails(view.permute(&[0, 0]), InvalidInput, "not an order");
    fails(view.narrow(2, 0..1), InvalidInput, "no axis 2");
    fails(view.narrow(1, 2..5), InvalidInput, "outside axis 1");
    fails(zeros_mut(F32, &[4]).as_strided(0, &[2, 2], &[1, 0]), InvalidInput, "overlap");
}

#[test]
fn buffers_that_are_misused() {
    let mut buffer = Buffer::zeros(&cpu(), F16, &[4]).unwrap();
    fails(buffer.to_vec::<f32>(), WrongType, "holds f16");
    fails(buffer.write_bytes(7, &[0; 2]), InvalidInput, "do not fit");
    fails(buffer.read_bytes(usize::MAX, &mut [0; 2]), InvalidInput, "do not fit");
    fails(Buffer::from_f32(&cpu(), &[0.0], I32, &[1]), WrongType, "i32");
    fails(Buffer::from_slice(&cpu(), &[0_f32; 3], &[4]), InvalidInput, "takes 16 bytes");
    fails(Buffer::zeros(&cpu(), F32, &[1 << 28, 1 << 28]), OutOfMemory, "bytes");
}

#[test]
fn devices_that_are_not_there() {
    let open = |options: DeviceOptions| Device::open(DeviceId::Cpu, &options);
    fails("tpu".parse::<DeviceId>(), InvalidInput, "use auto, cpu, cuda");
    fails("cuda:-1".parse::<DeviceId>(), InvalidInput, "cuda:N");
    fails(Device::wgpu(9999), DeviceUnavailable, "");
    fails(Device::cuda(9999), DeviceUnavailable, "");
    fails(open(DeviceOptions::new().threads(0)), InvalidInput, "threads is 0");
    assert!(
        open(DeviceOptions::new().family("abacus")).unwrap_err().to_string().contains("portable")
    );
    fails(cpu().warm(&AttentionSpec::new(F32, 0)), InvalidInput, "head size");
    fails(cpu().measure_ceilings(Bool), WrongType, "bool");
}
