//! Attention over a paged cache, against the reference on the same keys laid end to end.

use candle_core::{DType, Result, Tensor};
use onchip_candle::flash_attn_varlen_paged_windowed;
use onchip_check::{Expected, Problem, Random};

use crate::support::{Both, SCALE, assert_matches, devices, totals};

const QUERIES: [i32; 4] = [0, 1, 41, 61];
const KEYS: [i32; 4] = [0, 300, 340, 450];
/// The elements of one token's keys.
const WIDTH: usize = 2 * 64;
const LEFT: usize = 12;

type Ranges = [[[i32; 2]; 2]; 3];

fn check(block_size: usize, table_dtype: DType, ranges: Option<Ranges>) -> Result<()> {
    let mut random = Random::new(9);
    let [q, k, v] = [[61, 4, 64], [450, 2, 64], [450, 2, 64]]
        .map(|shape| Both::normal(&mut random, DType::BF16, &shape));
    let mut problem = Problem::new(q.reference.clone(), k.reference.clone(), v.reference.clone());
    problem.offsets = Some([QUERIES, KEYS].map(Vec::from));
    problem.mask = Some(visible(ranges.unwrap_or_default()));
    (problem.options.scale, problem.options.softcap) = (Some(SCALE), Some(3.0));
    let expected = Expected::of(&problem);

    // Blocks are dealt from the last one down. Unused slots hold NaN, and unused entries no block's number.
    let width = 300_usize.div_ceil(block_size);
    let block_of = |sequence: usize, index: usize| 3 * width - 1 - (index * 3 + sequence);
    let (mut table, mut tokens) = (vec![-1; 3 * width], vec![None; 3 * width * block_size]);
    for sequence in 0..3 {
        for (position, token) in (KEYS[sequence]..KEYS[sequence + 1]).enumerate() {
            let block = block_of(sequence, position / block_size);
            table[sequence * width + position / block_size] = block as i32;
            tokens[block * block_size + position % block_size] = Some(token as usize);
        }
    }
    let [k, v] = [k, v].map(|x| {
        Both::from_fn(DType::BF16, &[3 * width, block_size, 2, 64], |at| {
            tokens[at / WIDTH]
                .map_or(f32::NAN, |token| x.reference.values()[token * WIDTH + at % WIDTH])
        })
    });

    for device in devices() {
        let table = match table_dtype {
            DType::I32 => Tensor::new(&*table, &device)?,
            _ => totals(&table, &device),
        };
        let ranges = ranges.map(|ranges| Tensor::new(&ranges, &device)).transpose()?;
        let out = flash_attn_varlen_paged_windowed(
            &q.on(&device),
            &k.on(&device),
            &v.on(&device),
            &totals(&QUERIES, &device),
            &totals(&KEYS, &device),
            &table.reshape((3, width))?,
            ranges.as_ref(),
            40,
            300,
            SCALE,
            Some(LEFT),
            Some(0),
            block_size,
            Some(3.0),
        )?;
        assert_matches(&expected, "out", &out);
    }
    Ok(())
}

/// A key is seen if it is in the query's window, or in a range with it.
fn visible(ranges: Ranges) -> onchip_check::Tensor {
    onchip_check::Tensor::from_fn(onchip::DType::Bool, &[3, 1, 40, 300], |at| {
        let (sequence, query, key) = (at / (40 * 300), (at / 300 % 40) as i32, (at % 300) as i32);
        let length = |totals: [i32; 4]| totals[sequence + 1] - totals[sequence];
        let own = query + length(KEYS) - length(QUERIES);
        let shared =
            |&[start, end]: &[i32; 2]| [own, key].iter().all(|at| (start..end).contains(at));
        f32::from((own - LEFT as i32..=own).contains(&key) || ranges[sequence].iter().any(shared))
    })
}

#[test]
fn blocks_that_are_pages() -> Result<()> {
    check(32, DType::U32, None)?;
    check(256, DType::I32, None)
}

#[test]
fn blocks_of_several_pages() -> Result<()> {
    check(96, DType::I32, None)?;
    check(512, DType::U32, None)
}

#[test]
fn ranges_widen_the_window() -> Result<()> {
    check(64, DType::U32, Some([[[250, 400], [0, 0]], [[2, 30], [25, 38]], [[70, 100], [9, 3]]]))
}

#[test]
fn ranges_that_hold_no_query_change_nothing() -> Result<()> {
    check(64, DType::U32, Some([[[0, 299], [0, 0]], [[-1, -1], [0, 0]], [[10, 90], [0, 0]]]))
}
