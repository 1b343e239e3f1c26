//! Attention over a spilled sequence: one call for each piece of its keys, merged as they come.

use std::ops::Range;

use super::SpillingKvCache;
use crate::error::{Result, ensure, error};
use crate::{
    Align, Attention, Buffer, DType, Device, Kv, KvAppend, KvView, Merge, MergeResult, OutputsMut,
    Rope, Rotate, View, ViewMut,
};

/// Causal attention over one layer of a [`SpillingKvCache`]. Nothing is checked until it runs.
///
/// Beside the cache's budget, it holds the queries once and the output three times, in f32.
#[derive(Debug)]
#[must_use]
pub struct SpilledAttention<'a> {
    cache: &'a mut SpillingKvCache,
    layer: usize,
    q: View<'a>,
    rope: Option<&'a Rope>,
    scores: Scores,
}

#[derive(Clone, Copy, Debug, Default)]
struct Scores {
    left: Option<usize>,
    scale: Option<f32>,
    softcap: Option<f32>,
}

impl<'a> SpilledAttention<'a> {
    pub(super) fn new(cache: &'a mut SpillingKvCache, layer: usize, q: View<'a>) -> Self {
        Self { cache, layer, q, rope: None, scores: Scores::default() }
    }

    /// Keeps a query's own key and `left` before it; `None` keeps all. Chunks that none sees are not read.
    pub fn window(mut self, left: Option<usize>) -> Self {
        self.scores.left = left;
        self
    }

    /// See [`Attention::scale`].
    pub fn scale(mut self, scale: f32) -> Self {
        self.scores.scale = Some(scale);
        self
    }

    /// See [`Attention::softcap`].
    pub fn softcap(mut self, softcap: f32) -> Self {
        self.scores.softcap = Some(softcap);
        self
    }

    /// See [`Attention::rope`].
    pub fn rope(mut self, rope: &'a Rope) -> Self {
        self.rope = Some(rope);
        self
    }

    /// Runs into new buffers, shaped as those of [`Attention::run`] are.
    pub fn run(mut self, device: &Device) -> Result<MergeResult> {
        let shape = self.check(device)?;
        let whole = Merge::new([self.attend(device, shape)?.rows(0)?]).run(device)?;
        let mut out = Buffer::zeros(device, self.q.dtype(), &shape)?;
        convert(device, whole.out.view(), out.view_mut())?;
        Ok(MergeResult { out, ..whole })
    }

    /// Writes the output alone into the caller's memory.
    pub fn run_into(mut self, device: &Device, out: ViewMut<'_>) -> Result<()> {
        let shape = self.check(device)?;
        let (dtype, given) = (self.q.dtype(), out.view());
        ensure!(
            (given.dtype(), given.shape()) == (dtype, &shape[..]),
            InvalidInput,
            "out is {} {:?}, but it must be {dtype} {shape:?}",
            given.dtype(),
            given.shape()
        );
        convert(device, self.attend(device, shape)?.out.view(), out)
    }

    /// Gives the shape of the output.
    fn check(&self, device: &Device) -> Result<[usize; 4]> {
        self.cache.check(device, self.layer)?;
        let (options, length) = (self.cache.options, self.cache.layers[self.layer].length);
        let (kv_heads, [size, value_dim]) = (options.kv_heads, options.sizes);
        let (dtype, location) = (self.q.dtype(), self.q.location());
        ensure!(dtype.is_float(), WrongType, "q is {dtype}; convert it to f32, f16 or bf16");
        ensure!(
            location == device.location(),
            InvalidInput,
            "q is on {location}, but the cache is on {}; copy it there",
            device.location()
        );
        match *self.q.shape() {
            [1, queries, heads @ (1..), last]
                if queries <= length && heads.is_multiple_of(kv_heads) && last == size =>
            {
                Ok([1, queries, heads, value_dim])
            }
            _ => Err(error!(
                InvalidInput,
                "q has shape {:?}, but it must be [1, at most the layer's {length} tokens, a multiple of {kv_heads} heads, {size}]; append a token before its query",
                self.q.shape()
            )),
        }
    }

    fn attend(&mut self, device: &Device, shape: [usize; 4]) -> Result<Partial> {
        let length = self.cache.layers[self.layer].length;
        let (queries, scores) = (length - shape[1]..length, self.scores);
        if queries.is_empty() {
            return Partial::new(device, shape);
        }
        let q = self.turned_queries(device, &queries)?;
        let mut next = queries.start.saturating_sub(scores.left.unwrap_or(usize::MAX));
        let mut sum = Sum {
            q,
            first: queries.start,
            scores,
            whole: Partial::new(device, shape)?,
            spares: None,
        };

        let SpillingKvCache { layers, piece, store, rows, chunk, ring, .. } = &mut *self.cache;
        let (layer, chunk, ring, start) = (&layers[self.layer], *chunk, *ring, next);
        while next < length {
            let (slots, size) = match layer.chunks.get(next / chunk) {
                Some(extent) => {
                    // A GPU works on the chunk before while this one is read.
                    store.read(extent, chunk, rows)?;
                    device.synchronize()?;
                    piece.write(0, rows, &(0..chunk))?;
                    (&*piece, chunk)
                }
                None => (&layer.ring, ring),
            };
            let (slot, count) = (next % size, (size - next % size).min(length - next));
            sum.add(device, slots.views(&(slot..slot + count))?, next, next == start)?;
            next += count;
        }
        Ok(sum.whole)
    }

    /// In f32, so that no piece's result is rounded before it is merged.
    fn turned_queries(&self, device: &Device, positions: &Range<usize>) -> Result<Buffer> {
        let mut q = Buffer::zeros(device, DType::F32, self.q.shape())?;
        convert(device, self.q, q.view_mut())?;
        let Some(rope) = self.rope else { return Ok(q) };
        let positions: Vec<_> = positions.clone().map(|position| position as i32).collect();
        let positions = Buffer::from_slice(device, &positions, &[positions.len()])?;
        Rotate::new(rope, positions.view()).run(device, q.view())
    }
}

/// The result over the keys so far.
struct Sum {
    q: Buffer,
    /// The position of the first query.
    first: usize,
    scores: Scores,
    whole: Partial,
    /// For a piece's result, and for that merged with the whole.
    spares: Option<[Partial; 2]>,
}

impl Sum {
    /// Takes in keys from position `start` on, which the first query's window reaches.
    fn add(
        &mut self,
        device: &Device,
        [k, v]: [KvView<'_>; 2],
        start: usize,
        is_first: bool,
    ) -> Result<()> {
        // Earlier queries see none of these keys. The first of the rest lies `ahead` of the first key.
        let (skipped, ahead) = (start.saturating_sub(self.first), self.first.saturating_sub(start));
        let Scores { left, scale, softcap } = self.scores;
        let q = self.q.view().narrow(1, skipped..self.q.shape()[1])?;
        let call = Attention::over_cache(q, k, v)
            .align(Align::TopLeft)
            .window(left.map(|left| left - ahead), Some(ahead));
        let call = scale.into_iter().fold(call, Attention::scale);
        let call = softcap.into_iter().fold(call, Attention::softcap);
        let run = |(out, lse)| call.run_into(device, OutputsMut::new(out).lse(lse)).map(drop);
        if is_first {
            return run(self.whole.rows_mut(0)?);
        }
        let spare = || Partial::new(device, self.whole.shape());
        let [piece, merged] = match &mut self.spares {
            Some(spares) => spares,
            none => none.insert([spare()?, spare()?]),
        };
        run(piece.rows_mut(skipped)?)?;
        let (out, lse) = merged.rows_mut(skipped)?;
        Merge::new([self.whole.rows(skipped)?, piece.rows(skipped)?]).run_into(device, out, lse)?;
        if skipped == 0 {
            std::mem::swap(&mut self.whole, merged);
            return Ok(());
        }
        let rows = skipped..self.q.shape()[1];
        [(&merged.out, &mut self.whole.out), (&merged.lse, &mut self.whole.lse)]
            .into_iter()
            .try_for_each(|(from, to)| {
                device.copy(
                    from.view().narrow(1, rows.clone())?,
                    to.view_mut().narrow(1, rows.clone())?,
                )
            })
    }
}

/// An output and its log-sum-exp, which is `[1, queries, heads]` so that the last queries lie together.
struct Partial {
    out: Buffer,
    lse: Buffer,
}

impl Partial {
    fn new(device: &Device, shape: [usize; 4]) -> Result<Self> {
        let zeros = |shape| Buffer::zeros(device, DType::F32, shape);
        Ok(Self { out: zeros(&shape[..])?, lse: zeros(&shape[..3])? })
    }

    fn shape(&self) -> [usize; 4] {
        std::array::from_fn(|axis| self.out.shape()[axis])
    }

    /// Of the queries from `first` on.
    fn rows(&self, first: usize) -> Result<(View<'_>, View<'_>)> {
        let rows = first..self.out.shape()[1];
        let lse = self.lse.view().narrow(1, rows.clone())?.permute(&[0, 2, 1])?;
        Ok((self.out.view().narrow(1, rows)?, lse))
    }

    fn rows_mut(&mut self, first: usize) -> Result<(ViewMut<'_>, ViewMut<'_>)> {
        let rows = first..self.out.shape()[1];
        let lse = self.lse.view_mut().narrow(1, rows.clone())?.permute(&[0, 2, 1])?;
        Ok((self.out.view_mut().narrow(1, rows)?, lse))
    }
}

/// Copies floats to another type, as the keys of an append whose values are a single column.
fn convert(device: &Device, from: View<'_>, to: ViewMut<'_>) -> Result<()> {
    let column = from.narrow(3, 0..1)?;
    let mut unused = Buffer::zeros(device, to.view().dtype(), column.shape())?;
    KvAppend::new(from, column).run_into(device, Kv::floats(to), Kv::floats(unused.view_mut()))?;
    Ok(())
}
