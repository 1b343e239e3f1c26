//! The description of an attention case, and the making of its tensors.

use onchip::{Align, DType, Location};

use super::arrangement::Arrangement;
use super::cache::Cache;
use crate::number::precision;
use crate::problem::{Options, Problem};
use crate::random::Random;
use crate::reference::Plain;
use crate::tensor::Tensor;

/// The sequences of a call.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Lengths {
    Dense {
        batch: usize,
        queries: usize,
        keys: usize,
    },
    /// Queries and keys of each sequence.
    Packed(Vec<(usize, usize)>),
    Cached(Cache),
}

/// Which of batch, heads, queries and keys a bias or mask has in full; the rest broadcast.
pub(crate) type Axes = [bool; 4];

pub(crate) const ALL_AXES: Axes = [true; 4];

/// What is wrong with the offsets, lengths or page table of a case. The host must refuse them, and a GPU be safe.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BadOffsets {
    /// They leave tokens out, which then see no key.
    Short,
    /// They mean nothing, so any result will do.
    Senseless,
    /// Page numbers or lengths are out of range. Such a page reads as zeros, and such a length is clamped.
    OutOfRange,
}

/// How a case's tensors reach the device. None of this may change the result.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Staging {
    pub arrangement: Arrangement,
    /// The tensors that are so arranged; all, if empty.
    pub only: &'static [&'static str],
    /// Offsets, lengths and the page table stay in host memory.
    pub host_offsets: bool,
    pub stored_seed: bool,
    pub scratch: bool,
    /// Asks for neither `d_bias` nor `d_sinks`, nor for `lse` if there is no backward pass.
    pub fewest_outputs: bool,
}

/// A value that is known without the reference: tensor, row-major position, value.
pub(crate) type Answer = (&'static str, usize, f64);

/// A change to the random tensors of a case.
pub(crate) type Edit = fn(&mut Problem);

/// An attention case. Tensors are random until `edit` changes them.
#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    pub dtype: DType,
    /// Of q and k, and of v.
    pub dims: (usize, usize),
    /// Of q, and of k and v.
    pub heads: (usize, usize),
    pub lengths: Lengths,
    pub options: Options,
    pub bias: Option<(DType, Axes)>,
    pub mask: Option<Axes>,
    /// The slopes' type, and whether each batch entry has its own.
    pub alibi: Option<(DType, bool)>,
    pub sinks: Option<DType>,
    pub backward: bool,
    pub d_lse: bool,
    pub staging: Staging,
    pub edit: Edit,
    pub answers: Vec<Answer>,
    pub bad_offsets: Option<BadOffsets>,
    /// Scores are so large that plain attention in 16 bits would allow any answer.
    pub large_scores: bool,
}

impl Recipe {
    /// Forward and backward of one head, with no option.
    pub fn new(dtype: DType, head_dim: usize, queries: usize, keys: usize) -> Self {
        Self {
            dtype,
            dims: (head_dim, head_dim),
            heads: (1, 1),
            lengths: Lengths::Dense { batch: 1, queries, keys },
            options: Options::default(),
            bias: None,
            mask: None,
            alibi: None,
            sinks: None,
            backward: true,
            d_lse: false,
            staging: Staging::default(),
            edit: |_| {},
            answers: Vec::new(),
            bad_offsets: None,
            large_scores: false,
        }
    }

    pub fn packed(dtype: DType, head_dim: usize, lengths: &[(usize, usize)]) -> Self {
        Self { lengths: Lengths::Packed(lengths.to_vec()), ..Self::new(dtype, head_dim, 0, 0) }
    }

    pub fn batch(mut self, entries: usize) -> Self {
        if let Lengths::Dense { batch, .. } = &mut self.lengths {
            *batch = entries;
        }
        self
    }

    pub fn heads(self, heads: usize, kv_heads: usize) -> Self {
        Self { heads: (heads, kv_heads), ..self }
    }

    pub fn causal(self, causal: bool) -> Self {
        self.with(|recipe| recipe.options.causal = causal)
    }

    pub fn top_left(self) -> Self {
        self.with(|recipe| recipe.options.align = Align::TopLeft)
    }

    pub fn window(self, left: Option<usize>, right: Option<usize>) -> Self {
        self.with(|recipe| recipe.options.window = (left, right))
    }

    pub fn arranged(self, arrangement: Arrangement) -> Self {
        self.with(|recipe| recipe.staging.arrangement = arrangement)
    }

    pub fn forward_only(self) -> Self {
        Self { backward: false, ..self }
    }

    pub fn edit(self, edit: Edit) -> Self {
        Self { edit, ..self }
    }

    pub fn answers(self, answers: &[Answer]) -> Self {
        Self { answers: answers.to_vec(), ..self }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Whether it has bad indices that the host can see.
    pub fn is_refused_on(&self, device: Location) -> bool {
        self.bad_offsets.is_some() && (device == Location::Host || self.staging.host_offsets)
    }

    /// What the tolerance is measured by. Large scores keep all but three of f32's bits, which is stricter.
    pub fn yardstick(&self) -> Plain {
        let least = if self.large_scores { 21 } else { 0 };
        Plain { score_bits: precision(self.dtype).max(least), fp8_weights: false }
    }

    /// Equal for cases that are likely to share their kernels.
    pub fn kernel_key(&self) -> String {
        let Options { causal, window, scale, softcap, dropout, deterministic, .. } = self.options;
        let switches = [
            causal,
            window != (None, None),
            scale.is_some_and(|scale| scale <= 0.0),
            softcap.is_some(),
            dropout.is_some(),
            deterministic,
            self.mask.is_some(),
            self.alibi.is_some(),
            self.options.batch_invariant,
            matches!(self.lengths, Lengths::Packed(_)),
        ];
        let (tokens, cache) = match &self.lengths {
            Lengths::Dense { queries, .. } => (*queries, None),
            Lengths::Packed(lengths) => (mean(lengths.iter().map(|(queries, _)| *queries)), None),
            Lengths::Cached(cache) => {
                (mean(cache.sequences.iter().map(|x| x.new)), Some(cache.kernel_key()))
            }
        };
        // Up to 16 tokens are decoded, with the heads of a group side by side as rows.
        let rows = (tokens <= 16)
            .then(|| (tokens * self.heads.0 / self.heads.1).clamp(16, 64).next_power_of_two());
        format!(
            "{:?}",
            (self.dtype, self.dims, self.bias.map(|(dtype, _)| dtype), switches, rows, cache)
        )
    }

    /// q, k and v, and the shape of the scores.
    fn tensors(&self, random: &mut Random) -> (Problem, [usize; 4]) {
        let Self { dtype, dims, heads: (heads, kv_heads), .. } = *self;
        let (q_tokens, k_tokens, scores, offsets) = match &self.lengths {
            &Lengths::Dense { batch, queries, keys } => {
                (vec![batch, queries], vec![batch, keys], [batch, heads, queries, keys], None)
            }
            Lengths::Cached(cache) => return cache.tensors(self, random.bits()),
            Lengths::Packed(lengths) => {
                let (q, k): (Vec<_>, Vec<_>) = lengths.iter().copied().unzip();
                let longest = |lengths: &[usize]| lengths.iter().copied().max().unwrap_or(0);
                let scores = [lengths.len(), heads, longest(&q), longest(&k)];
                let offsets = Some([running_totals(&q), running_totals(&k)]);
                (vec![q.iter().sum()], vec![k.iter().sum()], scores, offsets)
            }
        };
        let q = random.normal(dtype, &[&q_tokens[..], &[heads, dims.0]].concat());
        let [k, v] = [dims.0, dims.1]
            .map(|width| random.normal(dtype, &[&k_tokens[..], &[kv_heads, width]].concat()));
        (Problem { offsets, ..Problem::new(q, k, v) }, scores)
    }

    pub fn problem(&self, random: &mut Random) -> Problem {
        let (dtype, heads) = (self.dtype, self.heads.0);
        let (mut problem, scores) = self.tensors(random);
        problem.options = self.options;
        problem.bias = self.bias.map(|(dtype, axes)| {
            hiding(random, dtype, broadcast(scores, axes), f32::NEG_INFINITY, Random::number)
        });
        problem.mask = self
            .mask
            .map(|axes| hiding(random, DType::Bool, broadcast(scores, axes), 0.0, |_| 1.0));
        problem.alibi_slopes = self.alibi.map(|(dtype, per_entry)| {
            let shape = &[scores[0], heads][usize::from(!per_entry)..];
            Tensor::from_fn(dtype, shape, |_| (1 + random.below(100)) as f32 / 1000.0)
        });
        problem.sinks =
            self.sinks.map(|dtype| Tensor::from_fn(dtype, &[heads], |_| 3.0 + random.number()));
        problem.d_out = self.backward.then(|| random.normal(dtype, &problem.out_shape()));
        problem.d_lse =
            (self.backward && self.d_lse).then(|| random.normal(DType::F32, &problem.lse_shape()));
        (self.edit)(&mut problem);
        problem
    }
}

fn mean(counts: impl ExactSizeIterator<Item = usize>) -> usize {
    let sequences = counts.len().max(1);
    counts.sum::<usize>().div_ceil(sequences)
}

pub(super) fn running_totals(lengths: &[usize]) -> Vec<i32> {
    (0..=lengths.len()).map(|count| lengths[..count].iter().sum::<usize>() as i32).collect()
}

/// The shape that has only `axes` of the scores, with leading axes of size 1 left off.
fn broadcast(scores: [usize; 4], axes: Axes) -> Vec<usize> {
    let sizes = scores.into_iter().zip(axes).skip_while(|&(_, full)| !full);
    sizes.map(|(size, full)| if full { size } else { 1 }).collect()
}

/// A bias or mask that hides one element in eight and, where it has both axes, one whole query in 32.
fn hiding(
    random: &mut Random,
    dtype: DType,
    shape: Vec<usize>,
    hidden: f32,
    shown: fn(&mut Random) -> f32,
) -> Tensor {
    let mut tensor = Tensor::from_fn(dtype, &shape, |_| 0.0);
    tensor.edit(|index, _| {
        let hide = index[2] % 32 == 5 || (index != [0; 4] && random.below(8) == 0);
        if hide { hidden } else { shown(random) }
    });
    tensor
}
