//! The kernels at every vector width and at odd tile sizes, against the portable ones.
//!
//! The conformance suite checks those against f64. This carries its verdict over to the widths of
//! instruction sets that the CPU lacks, and to the tiles of caches that it does not have.
#![allow(unsafe_code)]

use half::f16;

use super::{BiasPatch, Gradients, InOrder, Outputs, Sequence, Tiling, Upstream};
use super::{backward, bias_gradient, forward, sequence::pieces};
use crate::simd::tests::on_every_simd;
use crate::simd::{Portable, Simd};
use crate::{Align, Band, Block, Dropout, Format, Kv, Pages, Tensor, TensorMut};

const KV_HEADS: usize = 2;

#[derive(Clone, Copy, Debug)]
struct Case {
    queries: usize,
    keys: usize,
    group: usize,
    head_dim: usize,
    value_dim: usize,
    every_option: bool,
}

fn noise(seed: usize, shape: [usize; 3]) -> Vec<f32> {
    let hash = |index: usize| ((index + seed) as f64).powi(2).sin() as f32;
    (0..shape.iter().product()).map(hash).collect()
}

/// `out`, `lse`, `d_q`, `d_k`, `d_v` and the first head's `d_bias`.
fn results<S: Simd>(s: S, case: Case, (rows, strip, tile): (usize, usize, usize)) -> [Vec<f32>; 6] {
    let Case { queries, keys, group, head_dim, value_dim, .. } = case;
    let heads = group * KV_HEADS;
    let shapes @ [out_shape, lse_shape, q_shape, k_shape, v_shape, d_bias_shape] = [
        [queries, heads, value_dim],
        [queries, heads, 1],
        [queries, heads, head_dim],
        [keys, KV_HEADS, head_dim],
        [keys, KV_HEADS, value_dim],
        [queries, 1, keys],
    ];
    let (q, v, d_out) = (noise(1, q_shape), noise(2, v_shape), noise(3, out_shape));
    let k: Vec<_> = noise(4, k_shape).into_iter().map(f16::from_f32).collect();
    let (bias, slopes) = (noise(5, [queries, heads, keys]), noise(6, [1, heads, 1]));
    let mask: Vec<_> = noise(7, [queries, heads, keys]).iter().map(|&x| x > -0.5).collect();

    let (q, v) = (Tensor::new(&q, q_shape).unwrap(), Tensor::new(&v, v_shape).unwrap());
    let mut sequence = Sequence::new(q, Tensor::new(&k, k_shape).unwrap(), v, 0.3);
    if case.every_option {
        sequence.band = Band { left: Some(40), right: Some(3), align: Align::BottomRight };
        sequence.softcap = Some(2.0);
        sequence.bias = Tensor::new(&bias, [queries, heads, keys]);
        sequence.mask = Tensor::new(&mask, [queries, heads, keys]);
        sequence.alibi_slopes = Tensor::new(&slopes, [1, heads, 1]);
        sequence.sinks = sequence.alibi_slopes;
        sequence.dropout = Some((Dropout { probability: 0.2, seed: 9 }, 0));
    }

    let tiling = Tiling::new(head_dim, value_dim).rows(rows).strip(strip).keys(tile);
    let mut results = shapes.map(|shape| vec![f32::NAN; shape.iter().product()]);
    let [out, lse, d_q, d_k, d_v, d_bias] = &mut results;
    let scratch = &mut vec![f32::NAN; tiling.forward_scratch()];
    let outputs = Outputs {
        out: TensorMut::new(out, out_shape).unwrap(),
        lse: TensorMut::new(lse, lse_shape),
    };
    for block in sequence.blocks(&tiling) {
        forward::run(s, (&sequence, &tiling, &block), forward::Ending::Outputs(&outputs), scratch);
    }

    let upstream = Upstream {
        out: Tensor::new(out, out_shape).unwrap(),
        lse: Tensor::new(lse, lse_shape).unwrap(),
        d_out: Tensor::new(&d_out, out_shape).unwrap(),
        d_lse: None,
        residuals: None,
    };
    let gradients = Gradients {
        d_q: TensorMut::new(d_q, q_shape).unwrap(),
        d_k: TensorMut::new(d_k, k_shape).unwrap(),
        d_v: TensorMut::new(d_v, v_shape).unwrap(),
        running_sums: None,
        share: None,
    };
    let scratch = &mut vec![f32::NAN; tiling.backward_scratch()];
    for block in sequence.blocks(&tiling) {
        backward::run(s, (&sequence, &upstream), &tiling, &block, (&gradients, &InOrder), scratch);
    }
    let d_bias = TensorMut::new(d_bias, d_bias_shape).unwrap();
    for queries in pieces(0..queries, rows) {
        for keys in pieces(0..keys, tile) {
            let patch = BiasPatch { d_bias, queries: queries.clone(), keys, heads: 0..1 };
            bias_gradient::run(
                s,
                &mut [(sequence, upstream)].into_iter(),
                &tiling,
                &patch,
                scratch,
            );
        }
    }
    results
}

#[test]
fn every_width_and_tiling_agrees() {
    fn test<S: Simd>(s: S) {
        let sizes = [
            (1, 70, 1, 64, 64),
            (1, 37, 7, 32, 80),
            (2, 5, 1, 3, 17),
            (45, 90, 3, 20, 112),
            (100, 33, 1, 48, 5),
        ];
        for (queries, keys, group, head_dim, value_dim) in sizes {
            for every_option in [false, true] {
                let case = Case { queries, keys, group, head_dim, value_dim, every_option };
                let expected = results(Portable::<4, 2>, case, (512, 16, 256));
                for tiles in [(128, 64, 48), (7, 16, 1), (50, 32, 13)] {
                    for (index, (got, expected)) in
                        results(s, case, tiles).iter().zip(&expected).enumerate()
                    {
                        let near = |(a, b): (&f32, &f32)| (a - b).abs() <= 2e-5 * b.abs().max(1.0);
                        assert!(
                            got.iter().zip(expected).all(near),
                            "{case:?} {tiles:?}: result {index}"
                        );
                    }
                }
            }
        }
    }
    on_every_simd!(test);
}

/// Decodes three KV heads in one block, over pages of eight slots in falling order.
fn decoded<S: Simd>(s: S, [group, head_dim]: [usize; 2], is_swept: bool) -> Vec<f32> {
    const HEADS: usize = 3;
    let table: Vec<i32> = (0..20).rev().collect();
    let (shape, page) = ([1, HEADS * group, head_dim], [8, HEADS, head_dim]);
    let (q, v) = (noise(1, shape), noise(2, [8 * table.len(), HEADS, head_dim]));
    let k: Vec<_> = v.iter().rev().copied().map(f16::from_f32).collect();
    let elements: usize = page.iter().product();
    let strides = [elements as isize, 0];
    let pages = Pages { table: table.as_ptr(), table_stride: 1, count: table.len(), strides };
    let firsts = [(k.as_ptr().cast(), Format::F16), (v.as_ptr().cast(), Format::F32)];
    let steps = [HEADS * head_dim, head_dim, 1].map(|step| step as isize);
    // SAFETY: the table has room for these tokens, and `k` and `v` have all its pages.
    let [k, v] = firsts.map(|(first, format)| unsafe {
        Kv::from(Tensor::from_raw_parts(first, format, page, steps)).paged(pages, 152)
    });

    let mut sequence = Sequence::new(Tensor::new(&q, shape).unwrap(), k, v, 0.3);
    (sequence.softcap, sequence.batch_invariant) = (Some(3.0), !is_swept);
    sequence.band.left = Some(140);
    let tiling = Tiling::new(head_dim, head_dim).rows(16 * HEADS).keys(64);
    let (mut out, scratch) =
        (vec![f32::NAN; q.len()], &mut vec![f32::NAN; tiling.forward_scratch()]);
    let outputs = Outputs { out: TensorMut::new(&mut out, shape).unwrap(), lse: None };
    let block = Block { kv_heads: 0..HEADS, rows: 0..group, keys: 0..152 };
    forward::run(s, (&sequence, &tiling, &block), forward::Ending::Outputs(&outputs), scratch);
    out
}

#[test]
fn a_sweep_agrees_with_the_products_for_many_rows() {
    fn test<S: Simd>(s: S) {
        for sizes in [[1, 16], [2, 144], [3, 80], [4, 128]] {
            let expected = decoded(Portable::<4, 2>, sizes, false);
            let near = |(a, b): (&f32, &f32)| (a - b).abs() <= 2e-6;
            assert!(decoded(s, sizes, true).iter().zip(&expected).all(near), "{sizes:?}");
        }
    }
    on_every_simd!(test);
}
