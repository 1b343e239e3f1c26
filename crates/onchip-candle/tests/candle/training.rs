//! The outputs and gradients of the functions that have both.

use candle_core::DType::{self, BF16, F16, F32};
use candle_core::{Result, Tensor, Var};
use onchip_candle::*;
use onchip_check::{Expected, Problem, Random};

use crate::support::{Both, SCALE, assert_matches, devices, totals, values};

const HEADS: usize = 4;
/// One sequence has more queries than keys, and one has no queries.
const OFFSETS: [[i32; 5]; 2] = [[0, 30, 30, 95, 100], [0, 41, 48, 98, 140]];

/// What a function's arguments should mean.
#[derive(Clone, Copy, Default)]
struct Meaning {
    packed: bool,
    causal: bool,
    window: (Option<usize>, Option<usize>),
    softcap: Option<f32>,
    alibi: bool,
}

struct Given {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    queries: Tensor,
    keys: Tensor,
}

fn check(
    dtype: DType,
    meaning: Meaning,
    function: impl Fn(&Given) -> Result<Tensor>,
) -> Result<()> {
    let mut random = Random::new(3);
    let [q, k, v, d_out] = [(50, HEADS), (70, 2), (70, 2), (50, HEADS)].map(|(tokens, heads)| {
        let shape =
            if meaning.packed { vec![2 * tokens, heads, 64] } else { vec![2, tokens, heads, 64] };
        Both::normal(&mut random, dtype, &shape)
    });
    let slopes = Both::from_fn(F32, &[HEADS], |head| 0.05 * (head + 1) as f32);
    let mut problem = Problem::new(q.reference.clone(), k.reference.clone(), v.reference.clone());
    problem.d_out = Some(d_out.reference.clone());
    problem.alibi_slopes = meaning.alibi.then(|| slopes.reference.clone());
    problem.offsets = meaning.packed.then(|| OFFSETS.map(Vec::from));
    let options = &mut problem.options;
    (options.scale, options.causal) = (Some(SCALE), meaning.causal);
    (options.window, options.softcap) = (meaning.window, meaning.softcap);
    let expected = Expected::of(&problem);

    for device in devices() {
        let [q, k, v] =
            [&q, &k, &v].map(|x| Var::from_tensor(&x.on(&device)).unwrap().into_inner());
        let [queries, keys] = OFFSETS.map(|offsets| totals(&offsets, &device));
        let given = Given { q, k, v, slopes: slopes.on(&device), queries, keys };
        let out = function(&given)?;
        assert_eq!((out.dims(), out.dtype()), (given.q.dims(), dtype));
        assert!(out.device().same_device(&device));
        assert_matches(&expected, "out", &out);
        let gradients = out.mul(&d_out.on(&device))?.backward()?;
        for (name, input) in [("d_q", &given.q), ("d_k", &given.k), ("d_v", &given.v)] {
            assert_matches(&expected, name, gradients.get(input).unwrap());
        }
    }
    Ok(())
}

#[test]
fn plain() -> Result<()> {
    check(BF16, Meaning::default(), |x| flash_attn(&x.q, &x.k, &x.v, SCALE, false))
}

#[test]
fn causal() -> Result<()> {
    let meaning = Meaning { causal: true, ..Meaning::default() };
    check(F32, meaning, |x| flash_attn(&x.q, &x.k, &x.v, SCALE, true))
}

#[test]
fn windowed() -> Result<()> {
    let meaning = Meaning { window: (Some(9), Some(0)), ..Meaning::default() };
    check(F16, meaning, |x| flash_attn_windowed(&x.q, &x.k, &x.v, SCALE, Some(9), Some(0)))
}

#[test]
fn alibi() -> Result<()> {
    let meaning = Meaning { causal: true, alibi: true, ..Meaning::default() };
    check(BF16, meaning, |x| flash_attn_alibi(&x.q, &x.k, &x.v, &x.slopes, SCALE, true))
}

#[test]
fn alibi_windowed() -> Result<()> {
    let meaning = Meaning { window: (Some(11), Some(3)), alibi: true, ..Meaning::default() };
    check(F16, meaning, |x| {
        flash_attn_alibi_windowed(&x.q, &x.k, &x.v, &x.slopes, SCALE, Some(11), Some(3))
    })
}

#[test]
fn alibi_windowed_softcap() -> Result<()> {
    let meaning =
        Meaning { window: (None, Some(5)), softcap: Some(2.0), alibi: true, ..Meaning::default() };
    check(BF16, meaning, |x| {
        flash_attn_alibi_windowed_softcap(
            &x.q,
            &x.k,
            &x.v,
            Some(&x.slopes),
            SCALE,
            None,
            Some(5),
            2.0,
        )
    })
}

#[test]
fn varlen() -> Result<()> {
    let meaning = Meaning { packed: true, causal: true, ..Meaning::default() };
    check(BF16, meaning, |x| {
        flash_attn_varlen(&x.q, &x.k, &x.v, &x.queries, &x.keys, 65, 50, SCALE, true)
    })
}

#[test]
fn varlen_windowed() -> Result<()> {
    let meaning = Meaning { packed: true, window: (Some(4), None), ..Meaning::default() };
    check(F16, meaning, |Given { q, k, v, queries, keys, .. }| {
        flash_attn_varlen_windowed(q, k, v, queries, keys, 65, 50, SCALE, Some(4), None)
    })
}

#[test]
fn varlen_alibi() -> Result<()> {
    let meaning = Meaning { packed: true, causal: true, alibi: true, ..Meaning::default() };
    check(F16, meaning, |Given { q, k, v, slopes, queries, keys }| {
        flash_attn_varlen_alibi(q, k, v, slopes, queries, keys, 65, 50, SCALE, true)
    })
}

#[test]
fn varlen_alibi_windowed() -> Result<()> {
    let (left, right) = (Some(2), Some(7));
    let meaning =
        Meaning { packed: true, window: (left, right), alibi: true, ..Meaning::default() };
    check(BF16, meaning, |Given { q, k, v, slopes, queries, keys }| {
        flash_attn_varlen_alibi_windowed(q, k, v, slopes, queries, keys, 65, 50, SCALE, left, right)
    })
}

#[test]
fn varlen_alibi_windowed_softcap() -> Result<()> {
    let (left, right) = (Some(20), Some(0));
    let meaning =
        Meaning { packed: true, window: (left, right), softcap: Some(1.5), ..Meaning::default() };
    check(F16, meaning, |Given { q, k, v, queries, keys, .. }| {
        flash_attn_varlen_alibi_windowed_softcap(
            q, k, v, None, queries, keys, 65, 50, SCALE, left, right, 1.5,
        )
    })
}

#[test]
fn strides_and_offsets_change_nothing() -> Result<()> {
    let heads_first = |x: &Tensor| x.transpose(1, 2)?.contiguous()?.transpose(1, 2);
    let columns_first = |x: &Tensor| x.t()?.contiguous()?.t();
    let inside = |x: &Tensor| Tensor::cat(&[&x.zeros_like()?, x], 2)?.narrow(2, 2, 2);
    check(BF16, Meaning::default(), |x| {
        flash_attn(&heads_first(&x.q)?, &inside(&x.k)?, &columns_first(&x.v)?, SCALE, false)
    })
}

#[test]
fn one_tensor_can_be_all_three() -> Result<()> {
    let x = Both::normal(&mut Random::new(5), F32, &[1, 20, 2, 64]);
    for device in devices() {
        let [one, q, k, v] = [(); 4].map(|()| Var::from_tensor(&x.on(&device)).unwrap());
        let together = flash_attn(&one, &one, &one, SCALE, true)?.backward()?;
        let apart = flash_attn(&q, &k, &v, SCALE, true)?.backward()?;
        let [d_q, d_k, d_v] = [q, k, v].map(|x| apart.get(&x).unwrap().clone());
        let difference = (together.get(&one).unwrap() - (d_q + d_k + d_v)?)?;
        assert!(values(&difference).iter().all(|difference| difference.abs() < 1e-5));
    }
    Ok(())
}

#[test]
fn inference_gives_the_bits_of_training() -> Result<()> {
    let x = Both::normal(&mut Random::new(6), BF16, &[1, 70, 2, 64]);
    for device in devices() {
        let (x, variable) = (x.on(&device), Var::from_tensor(&x.on(&device))?);
        let inferred = flash_attn(&x, &x, &x, SCALE, false)?;
        assert!(!inferred.track_op());
        assert_eq!(values(&inferred), values(&flash_attn(&variable, &x, &x, SCALE, false)?));
    }
    Ok(())
}

#[test]
fn no_keys_give_zeros_and_no_queries_nothing() -> Result<()> {
    for device in devices() {
        let some = Both::from_fn(BF16, &[2, 3, 2, 64], |_| 1.0).on(&device);
        let none = some.narrow(0, 0, 2)?.narrow(1, 3, 0)?;
        assert_eq!(values(&flash_attn(&some, &none, &none, SCALE, false)?), [0.0; 768]);
        assert_eq!(flash_attn(&none, &some, &some, SCALE, false)?.dims(), [2, 0, 2, 64]);
    }
    Ok(())
}
