//! The steps of the `hopper` family's attention for many new tokens over a cache.
//!
//! It is the packed kernel. A batch of equal lengths is packed too, by reading its two first axes as one.

use super::cache::{factors, pages, rotation};
use super::operands::{is_usable, per_query, rows, strided};
use super::problem::problem;
use super::queue::Queue;
use super::schedule::Offsets;
use crate::backend::cuda::hopper::{GROUP_ROWS, PAGE_BOX_ROWS};
use crate::backend::cuda::parameters::{
    ForwardOutputs, HopperCacheForward, HopperForward, Rows, TensorMap, TurnQueries,
};
use crate::backend::cuda::pass::{CHUNK_BYTES, Pass};
use crate::backend::cuda::runtime::Function;
use crate::backend::cuda::support::Support;
use crate::error::{Result, ensure};
use crate::spec::call::{Forward, Inputs, Operand, Sizes};
use crate::spec::serving::Serving;

const MAX_TOKENS: usize = 1 << 29;

/// Whether this kernel does better than the one that splits keys and shares them among heads: it needs enough
/// tokens to fill its tiles, and enough tiles to fill the card.
pub(super) fn pays(call: &Forward, pass: &Pass, multiprocessors: usize) -> bool {
    let Sizes { batch, heads, .. } = call.inputs.sizes;
    let (tokens, rows) = (tokens(&call.inputs), pass.tiling.rows);
    let each = tokens / batch.max(1);
    let tiles = (each.div_ceil(rows) * batch).saturating_mul(heads);
    tokens <= MAX_TOKENS && 2 * each >= rows && tiles >= multiprocessors / 2
}

fn tokens(inputs: &Inputs) -> usize {
    inputs.q.shape[0] * inputs.q.shape[1]
}

pub(super) fn attend(
    queue: &mut Queue<'_>,
    pass: &Pass,
    function: Function,
    call: &Forward,
    serving: &Serving,
) -> Result<()> {
    let (inputs, addressing) = (&call.inputs, &serving.addressing);
    let (tokens, each) = (tokens(inputs), inputs.q.shape[1]);
    ensure!(
        tokens <= MAX_TOKENS,
        Unsupported,
        "the hopper family takes up to {MAX_TOKENS} queries over a cache; split the batch"
    );
    let paged = addressing.page_table.is_some();
    let k = queue.aligned(&inputs.k, CHUNK_BYTES, paged)?;
    let v = queue.aligned(&inputs.v, CHUNK_BYTES, paged)?;
    let has_boxes = k.shape[1] >= PAGE_BOX_ROWS && is_usable(&k) && is_usable(&v);
    let pages = pages(queue, addressing, &inputs.k, inputs.sizes.batch)?;
    let ragged = addressing.token_offsets.map(|offsets| queue.indices(&offsets)).transpose()?;
    let offsets = Some(Offsets {
        queries: ragged.unwrap_or_default(),
        keys: pages.lengths,
        are_lengths: true,
    });
    let packed = Inputs { sizes: Sizes { queries: tokens, ..inputs.sizes }, ..*inputs };
    let (schedule, grid) = queue.schedule(&packed, &offsets, pass)?;

    let Operand { shape: [batch, _, heads, size], strides, .. } = inputs.q;
    let mut q = Operand { shape: [1, tokens, heads, size], ..inputs.q };
    let in_step = batch == 1 || each > 1 && strides[0] == each as isize * strides[1];
    // Loaded even when it is not needed, so that another layout never causes a compile.
    let turn = queue.kernels.support(Support::TurnQueries)?;
    if serving.rope.is_some() || !in_step || !is_usable(&q) {
        q = queue.usable_like(&q);
        let parameters = TurnQueries {
            q: strided(&inputs.q),
            turned: strided(&q),
            schedule,
            tile_rows: pass.tiling.rows as i32,
            ragged: ragged.is_some().into(),
            bottom_right: problem(inputs, queue.stream.gpu).bottom_right,
            rope: rotation(serving.rope.as_ref()),
        };
        queue.launch(turn, [schedule.tiles as usize, 1], &parameters)?;
    }

    // The kernel counts tokens from the batch's start, so each sequence steps back over those before it.
    let skipped = if ragged.is_some() { 0 } else { each as i64 };
    let rebased =
        |rows: Rows| Rows { batch_stride: rows.batch_stride - skipped * rows.token_stride, ..rows };
    let out = queue.output(&call.out);
    let lse = call.lse.as_ref().map(per_query).unwrap_or_default();
    let boxes = |cache| match has_boxes {
        true => queue.tensor_map(cache, PAGE_BOX_ROWS, false),
        false => Ok(TensorMap::default()),
    };
    let call = HopperForward {
        q: queue.tensor_map(&q, GROUP_ROWS, true)?,
        k: boxes(&k)?,
        v: boxes(&v)?,
        problem: problem(&packed, queue.stream.gpu),
        schedule,
        outputs: ForwardOutputs { out: rebased(out.rows), lse: rebased(lse) },
        factors: factors(queue, &serving.factors),
        ..HopperForward::default()
    };
    let (k, v, has_boxes) = (rows(&k), rows(&v), has_boxes.into());
    queue.launch(function, grid, &HopperCacheForward { call, pages, k, v, has_boxes })?;
    queue.deliver(&out)
}
