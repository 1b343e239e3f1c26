//! Bad input to the operations on a cache gives an error that names its cause, and writes nothing.

mod common;

use common::{cpu, fails, integers, zeros, zeros_mut};
use onchip::DType::{BF16, Bool, F8E4M3, F8E5M2, F16, F32, I8, I32, I64, U8};
use onchip::ErrorKind::{InvalidInput, Unsupported, WrongType};
use onchip::{
    Attention, DType, ErrorKind, Kv, KvAppend, KvFormat, KvViewMut, Result, Rope, View, ViewMut,
};

const Q: [usize; 4] = [2, 3, 4, 8];
const NEW: [usize; 4] = [2, 3, 2, 8];
/// Five pages of four tokens.
const PAGES: [usize; 4] = [5, 4, 2, 8];

fn table(entries: &'static [i32]) -> View<'static> {
    View::new(entries, &[2, entries.len() / 2]).unwrap()
}

fn ones(shape: &[usize]) -> View<'static> {
    View::new(vec![1.0_f32; shape.iter().product()].leak(), shape).unwrap()
}

fn floats(dtype: DType, shape: &[usize]) -> KvViewMut<'static> {
    Kv::floats(zeros_mut(dtype, shape))
}

/// Pages of heads of 8, with these types and last axes.
fn quantized(codes: (DType, usize), scales: (DType, usize)) -> KvViewMut<'static> {
    let [codes, scales] = [codes, scales].map(|(dtype, last)| zeros_mut(dtype, &[5, 4, 2, last]));
    Kv::quantized(codes, scales, 8)
}

fn append_of(k: View<'static>, v: View<'static>) -> KvAppend<'static> {
    KvAppend::new(k, v).page_table(table(&[4, 0, 1, 2])).kv_lengths(integers(&[3, 7]))
}

fn append() -> KvAppend<'static> {
    append_of(ones(&NEW), ones(&NEW))
}

fn paged(attention: Attention<'_>) -> Attention<'_> {
    attention.page_table(table(&[4, 0, 1, 2])).kv_lengths(integers(&[3, 7]))
}

fn attention_over(shape: &[usize]) -> Attention<'static> {
    Attention::new(zeros(F32, &Q), zeros(F32, shape), zeros(F32, shape))
}

fn attention() -> Attention<'static> {
    paged(attention_over(&PAGES))
}

/// Appends to a cache of zeros, which an error must leave so and a success must not.
fn write(append: KvAppend<'_>, shape: &[usize]) -> Result<()> {
    let mut memory = [(); 2].map(|()| vec![0.0_f32; shape.iter().product()]);
    let [k, v] = memory.each_mut().map(|data| Kv::floats(ViewMut::new(data, shape).unwrap()));
    let outcome = append.run_into(&cpu(), k, v).map(drop);
    assert_eq!(memory.iter().flatten().all(|&x| x == 0.0), outcome.is_err());
    outcome
}

#[track_caller]
fn unwritten(append: KvAppend<'_>, kind: ErrorKind, words: &str) {
    fails(write(append, &PAGES), kind, words);
}

#[track_caller]
fn refused(attention: Attention<'_>, kind: ErrorKind, words: &str) {
    fails(attention.run(&cpu()), kind, words);
}

#[test]
fn the_calls_that_the_others_spoil_are_sound() {
    write(append(), &PAGES).unwrap();
    attention().run(&cpu()).unwrap();
    let int8 = || quantized((I8, 32), (BF16, 1));
    append().run_into(&cpu(), int8(), int8()).unwrap();
    // Entries past a sequence's length may hold anything.
    write(append().page_table(table(&[4, i32::MIN, 1, 2])), &PAGES).unwrap();
    attention().page_table(table(&[4, i32::MAX, 1, 2])).run(&cpu()).unwrap();
}

#[test]
fn page_tables_are_checked() {
    for (table, kind, words) in [
        (table(&[4, 0, 1, 5]), InvalidInput, "page_table[1, 1] is 5"),
        (table(&[-1, 0, 1, 2]), InvalidInput, "page_table[0, 0] is -1"),
        (table(&[4, 1]), InvalidInput, "kv_lengths[1] is 7"),
        (table(&[]), InvalidInput, "room for 0 to 0"),
        (table(&[4, 9, 0, 2]).permute(&[1, 0]).unwrap(), InvalidInput, "page_table[1, 0] is 9"),
        (integers(&[4, 0]), InvalidInput, "page_table has shape [2]"),
        (zeros(I32, &[]), InvalidInput, "page_table has shape []"),
        (zeros(I32, &[3, 2]), InvalidInput, "with 2 sequences"),
        (zeros(I64, &[2, 2]), WrongType, "page_table is i64"),
        (integers(&[0]).as_strided(0, &[2, 1 << 40], &[0, 0]).unwrap(), InvalidInput, "536870912"),
    ] {
        unwritten(append().page_table(table), kind, words);
        refused(attention().page_table(table), kind, words);
    }
    for page_size in [0, 6, 512] {
        let shape = [5, page_size, 2, 8];
        fails(write(append(), &shape), InvalidInput, "power of two");
        refused(paged(attention_over(&shape)), InvalidInput, "power of two");
    }
    refused(paged(attention_over(&[0, 4, 2, 8])), InvalidInput, "has 0 pages");
}

#[test]
fn lengths_are_checked() {
    for (lengths, kind, words) in [
        (integers(&[3, 9]), InvalidInput, "kv_lengths[1] is 9"),
        (integers(&[-1, 7]), InvalidInput, "kv_lengths[0] is -1"),
        (integers(&[3]), InvalidInput, "kv_lengths has shape [1]"),
        (zeros(I32, &[2, 1]), InvalidInput, "kv_lengths has shape [2, 1]"),
        (zeros(F32, &[2]), WrongType, "kv_lengths is f32"),
    ] {
        unwritten(append().kv_lengths(lengths), kind, words);
        refused(attention().kv_lengths(lengths), kind, words);
    }
    let (bare, lengths) = (|| KvAppend::new(ones(&NEW), ones(&NEW)), integers(&[3, 4]));
    unwritten(bare().page_table(table(&[0, 1])), InvalidInput, "needs kv_lengths");
    refused(attention_over(&PAGES).page_table(table(&[0, 1])), InvalidInput, "needs kv_lengths");
    unwritten(bare().kv_lengths(lengths), InvalidInput, "give a page_table");
    refused(attention_over(&PAGES).kv_lengths(lengths), InvalidInput, "give a page_table");
    refused(attention_over(&NEW).kv_lengths(lengths), InvalidInput, "room for 0 to 3");
    unwritten(append().kv_lengths(integers(&[3, 2])), InvalidInput, "sequence 1 gets 3");
    fails(write(bare(), &[2, 2, 2, 8]), InvalidInput, "sequence 0 gets 3");
}

#[test]
fn a_full_page_takes_no_more() {
    let x = ones(&[1, 1, 1, 8]);
    let append = KvAppend::new(x, x).page_table(zeros(I32, &[1, 1])).kv_lengths(integers(&[257]));
    fails(write(append, &[1, 256, 1, 8]), InvalidInput, "room for 0 to 256");
}

#[test]
fn new_tokens_are_checked() {
    let sound = ones(&NEW);
    for shape in [&[][..], &[6, 2, 8], &[2, 3, 1, 8], &[2, 3, 2, 9], &[1, 2, 3, 2, 8]] {
        unwritten(append_of(ones(shape), sound), InvalidInput, "k has shape");
        unwritten(append_of(sound, ones(shape)), InvalidInput, "v has shape");
    }
    unwritten(append_of(sound, ones(&[2, 2, 2, 8])), InvalidInput, "v has shape");
    unwritten(append_of(zeros(I8, &NEW), sound), WrongType, "k is i8");
    unwritten(append_of(sound, zeros(F8E4M3, &NEW)), WrongType, "v is");
    let empty = ones(&[2, 3, 2, 0]);
    fails(write(append_of(empty, empty), &[5, 4, 2, 0]), InvalidInput, "head");
}

#[test]
fn packed_tokens_are_checked() {
    let packed = |offsets| append_of(ones(&[6, 2, 8]), ones(&[6, 2, 8])).packed(offsets);
    let queries = |offsets| {
        let cache = zeros(F32, &PAGES);
        paged(Attention::new(zeros(F32, &[6, 4, 8]), cache, cache)).packed_queries(offsets)
    };
    write(packed(integers(&[0, 1, 6])), &PAGES).unwrap();
    queries(integers(&[0, 1, 6])).run(&cpu()).unwrap();
    for (offsets, words) in [
        (&[1, 2, 6][..], "starts at 1"),
        (&[0, 7, 6], "falls"),
        (&[0, 1, 5], "ends at 5"),
        (&[0, 6], "kv_lengths has shape"),
        (&[], "[sequences + 1]"),
    ] {
        unwritten(packed(integers(offsets)), InvalidInput, words);
        refused(queries(integers(offsets)), InvalidInput, words);
    }
    let offsets = integers(&[0, 4, 6]);
    unwritten(packed(offsets), InvalidInput, "sequence 0 gets 4");
    unwritten(append().packed(offsets), InvalidInput, "k has shape");
    refused(attention().packed_queries(offsets), InvalidInput, "q has shape");
    refused(queries(offsets).packed(offsets, offsets), InvalidInput, "cannot go with");
}

#[test]
fn stored_tensors_are_checked() {
    let int8 = || quantized((I8, 32), (BF16, 1));
    let sized =
        |size| Kv::quantized(zeros_mut(I8, &[5, 4, 2, 32]), zeros_mut(BF16, &[5, 4, 2, 1]), size);
    let scaled =
        |shape: &[usize]| Kv::quantized(zeros_mut(I8, &[5, 4, 2, 32]), zeros_mut(BF16, shape), 8);
    let raw_fp8 = floats(F8E4M3, &[5, 4, 2, 8]);
    for (k, v, kind, words) in [
        (floats(I8, &PAGES), floats(I8, &PAGES), WrongType, "give its block scales"),
        (floats(Bool, &PAGES), floats(Bool, &PAGES), WrongType, "is bool"),
        (floats(F32, &PAGES), floats(F16, &PAGES), WrongType, "store them alike"),
        (raw_fp8, quantized((F8E4M3, 32), (BF16, 1)), WrongType, "store them alike"),
        (floats(F32, &[]), floats(F32, &[]), InvalidInput, "has shape []"),
        (floats(F32, &PAGES), floats(F32, &[4, 4, 2, 8]), InvalidInput, "the first axis"),
        (floats(F32, &PAGES), floats(F32, &[5, 2, 2, 8]), InvalidInput, "before the last axis"),
        (quantized((F16, 32), (BF16, 1)), int8(), WrongType, "takes no block scales"),
        (quantized((I32, 32), (BF16, 1)), int8(), WrongType, "is i32"),
        (quantized((I8, 8), (BF16, 1)), int8(), InvalidInput, "a last axis of 32"),
        (int8(), quantized((U8, 32), (BF16, 2)), InvalidInput, "a last axis of 16"),
        (int8(), quantized((U8, 16), (BF16, 1)), InvalidInput, "and then 2"),
        (int8(), quantized((I8, 32), (F32, 1)), WrongType, "convert them to bf16"),
        (scaled(&[]), int8(), InvalidInput, "the scales of k"),
        (int8(), scaled(&[5, 4, 1, 1]), InvalidInput, "the scales of v"),
        (sized(0), int8(), InvalidInput, "heads of 0"),
        (sized(usize::MAX), int8(), InvalidInput, "need a last axis"),
    ] {
        refused(paged(Attention::over_cache(zeros(F32, &Q), k.view(), v.view())), kind, words);
        fails(append().run_into(&cpu(), k, v), kind, words);
    }
    fails("int3".parse::<KvFormat>(), InvalidInput, "use one of f32");
}

#[test]
fn options_are_checked() {
    for (factor, kind, words) in [
        (ones(&[3]), InvalidInput, "does not broadcast"),
        (ones(&[1, 2, 2]), InvalidInput, "does not broadcast"),
        (zeros(BF16, &[2]), WrongType, "_scale is bf16"),
    ] {
        unwritten(append().k_scale(factor), kind, words);
        unwritten(append().v_scale(factor), kind, words);
        for scale in [Attention::q_scale, Attention::k_scale, Attention::v_scale] {
            refused(scale(attention(), factor), kind, words);
        }
    }
    let wide = Rope::new(10, 1e4).unwrap();
    unwritten(append().rope(&wide), InvalidInput, "turns 10 elements");
    refused(attention().rope(&wide), InvalidInput, "turns 10 elements");
    unwritten(append().scratch(zeros_mut(F32, &[4])), WrongType, "scratch");
    refused(attention().out_dtype(F16), WrongType, "only FP8 queries");
    let e5m2 = zeros(F8E5M2, &NEW);
    refused(Attention::new(e5m2, e5m2, e5m2), WrongType, "q is");
    refused(attention().mask(zeros(Bool, &[3, 6])), InvalidInput, "does not broadcast");
    refused(attention().dropout(0.5, 1), Unsupported, "dropout");
    let backward = attention().backward(zeros(F32, &Q), zeros(F32, &[2, 4, 3]), zeros(F32, &Q));
    fails(backward.run(&cpu()), Unsupported, "backward");
}

#[test]
fn copies_are_checked() {
    let copy = |from, to| cpu().copy(from, to);
    fails(copy(zeros(F32, &[2]), zeros_mut(I32, &[2])), WrongType, "f32 to i32");
    fails(copy(zeros(U8, &[2]), zeros_mut(Bool, &[2])), WrongType, "u8 to bool");
    fails(copy(zeros(F32, &[2, 3]), zeros_mut(F32, &[3, 2])), InvalidInput, "[2, 3] to [3, 2]");
    let square = [2, 2];
    let turned = zeros_mut(F32, &square).permute(&[1, 0]).unwrap();
    fails(copy(ones(&square), turned), InvalidInput, "row-major");
    let repeated = ones(&[1]).as_strided(0, &square, &[0, 0]).unwrap();
    fails(copy(repeated, zeros_mut(F32, &square)), InvalidInput, "row-major");
    copy(zeros(F32, &[0, 3]), zeros_mut(F32, &[0, 3])).unwrap();
    fails(zeros_mut(F32, &[2]).split_at(1, 0), InvalidInput, "no axis 1");
    fails(zeros_mut(F32, &[2]).split_at(0, 3), InvalidInput, "outside axis 0");

    let mut data = [1, 2, 3, 4];
    let (first, rest) = ViewMut::new(&mut data, &[4]).unwrap().split_at(0, 2).unwrap();
    cpu().copy(rest.view(), first).unwrap();
    assert_eq!(data, [3, 4, 3, 4]);
}
