//! The description of a KV cache, and the making of its tensors.

use std::collections::HashMap;

use onchip::{DType, KvFormat, Rope};

use super::recipe::{Lengths, Recipe, running_totals};
use crate::number::{is_fp8, largest_code, round};
use crate::problem::Problem;
use crate::random::Random;
use crate::reference::format::BLOCK;
use crate::serving::Serving;
use crate::tensor::Tensor;

/// What the table entries beyond a sequence's length hold.
const WILD_PAGES: [i32; 4] = [-1, i32::MAX, i32::MIN, 1 << 24];

/// How much larger than 1 FP8 values are when a factor scales them back.
const FP8_SPREAD: f32 = 48.0;

/// One sequence. A token's data depend only on its text and its position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sequence {
    /// Sequences of one text share the pages that they have both filled.
    pub text: usize,
    /// Its last tokens, which are the queries.
    pub new: usize,
    pub length: usize,
}

/// Where the keys are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layout {
    /// No lengths and no spare slots: a batch axis, or `cu_seqlens_k` if packed.
    Full,
    /// A row of slots for each sequence, and lengths.
    Rows,
    /// Shuffled pages of this size.
    Pages(usize),
    /// A table that names one page throughout, which reaches far positions in little memory.
    OnePage,
}

/// The sequences of a call over a cache, and how they are stored. Every spare slot holds NaN.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cache {
    pub sequences: Vec<Sequence>,
    pub layout: Layout,
    /// Slots in a row, or entries in the table, beyond what the longest sequence needs.
    pub spare: usize,
    /// The new tokens lie end to end.
    pub packed: bool,
    pub format: KvFormat,
    /// FP8 with no block scales.
    pub raw: bool,
    /// The recipe's type is then the output's.
    pub fp8_queries: bool,
    /// Of q, k and v: whether it varies with the sequence, and with the KV head.
    pub factors: [Option<[bool; 2]>; 3],
    pub rope: Option<Rope>,
    /// Leaves the slots of the new tokens spare.
    pub before_append: bool,
}

impl Recipe {
    /// Causal attention over pages of 16. Each sequence is its new tokens, and its length with them.
    pub fn cached(
        dtype: DType,
        format: KvFormat,
        head_dim: usize,
        sequences: &[(usize, usize)],
    ) -> Self {
        let cache = Cache {
            sequences: Vec::new(),
            layout: Layout::Pages(16),
            spare: 3,
            packed: false,
            format,
            raw: false,
            fp8_queries: false,
            factors: [None; 3],
            rope: None,
            before_append: false,
        };
        let recipe = Self { lengths: Lengths::Cached(cache), ..Self::new(dtype, head_dim, 0, 0) };
        recipe.forward_only().causal(true).heads(8, 2).sequences(sequences)
    }

    pub fn cache(mut self, change: impl FnOnce(&mut Cache)) -> Self {
        if let Lengths::Cached(cache) = &mut self.lengths {
            change(cache);
        }
        self
    }

    /// Each has a text of its own. They are packed if they differ in new tokens.
    pub fn sequences(self, sequences: &[(usize, usize)]) -> Self {
        self.cache(|cache| {
            let numbered = sequences.iter().enumerate();
            cache.sequences =
                numbered.map(|(text, &(new, length))| Sequence { text, new, length }).collect();
            cache.packed = sequences.iter().any(|sequence| sequence.0 != sequences[0].0);
        })
    }

    pub fn layout(self, layout: Layout) -> Self {
        self.cache(|cache| cache.layout = layout)
    }

    pub fn rope(self, rope: onchip::Result<Rope>, interleaved: bool) -> Self {
        let rope = rope.expect("a case's RoPE is valid").interleaved(interleaved);
        self.cache(|cache| cache.rope = Some(rope))
    }

    pub fn on_host(self, on_host: bool) -> Self {
        self.with(|recipe| recipe.staging.host_offsets = on_host)
    }
}

impl Cache {
    pub fn kernel_key(&self) -> String {
        format!("{:?}", (self.format, self.raw, self.fp8_queries, self.rope.is_some()))
    }

    /// The problem, and the shape of its scores.
    pub fn tensors(&self, recipe: &Recipe, seed: u64) -> (Problem, [usize; 4]) {
        let Recipe { dims, heads: (heads, kv_heads), .. } = *recipe;
        let new: Vec<_> = self.sequences.iter().map(|sequence| sequence.new).collect();
        let lengths: Vec<_> = self.sequences.iter().map(|sequence| sequence.length).collect();
        let [most_new, longest] = [&new, &lengths].map(|x| x.iter().copied().max().unwrap_or(0));
        let (batch, mut random) = (new.len(), Random::new(seed));
        let end_to_end = self.packed && self.layout == Layout::Full;
        let (slots, page_table) = match self.layout {
            Layout::Full if self.packed => (vec![lengths.iter().sum()], None),
            Layout::Full => (vec![batch, longest], None),
            Layout::Rows => (vec![batch, longest + self.spare], None),
            Layout::OnePage => (vec![2, 256], Some(vec![1; batch * longest.div_ceil(256)])),
            Layout::Pages(size) => {
                let (pages, table) =
                    self.pages(size, longest.div_ceil(size) + self.spare, &mut random);
                (vec![pages, size], Some(table))
            }
        };
        let blank = |dtype, width| {
            Tensor::from_fn(dtype, &[&slots[..], &[kv_heads, width]].concat(), |_| f32::NAN)
        };
        let (format, sizes) = (self.format, [dims.0, dims.1]);
        let [k, v] = sizes.map(|size| {
            blank(format.code_dtype(), if self.raw { size } else { format.codes_per_head(size) })
        });
        let has_scales = !self.raw && format.scales_per_head(1) > 0;
        let mut serving = Serving {
            block_scales: has_scales
                .then(|| sizes.map(|size| blank(DType::BF16, format.scales_per_head(size)))),
            value_dim: Some(dims.1),
            page_table,
            kv_lengths: (self.layout != Layout::Full)
                .then(|| lengths.iter().map(|&x| x as i32).collect()),
            cu_seqlens_q: (self.packed && !end_to_end).then(|| running_totals(&new)),
            factors: [0, 1, 2].map(|side| self.factor(side, [batch, kv_heads], &mut random)),
            rope: self.rope.clone(),
            out_dtype: (self.fp8_queries && recipe.dtype != DType::BF16).then_some(recipe.dtype),
        };
        let dtype = if self.fp8_queries { DType::F8E4M3 } else { recipe.dtype };
        let mut problem = Problem::new(self.new_tokens(0, dtype, [heads, dims.0], seed), k, v);
        problem.offsets = end_to_end.then(|| [running_totals(&new), running_totals(&lengths)]);
        self.fill(&mut problem, &mut serving, seed);
        problem.serving = Some(serving);
        (problem, [batch, heads, most_new, longest])
    }

    /// The new queries (0), keys (1) or values (2).
    pub fn new_tokens(&self, side: usize, dtype: DType, head: [usize; 2], seed: u64) -> Tensor {
        let (mut values, spread) = (Vec::new(), if side == 0 { self.spread(0) } else { 1.0 });
        for &Sequence { text, new, length } in &self.sequences {
            for position in length as i64 - new as i64..length as i64 {
                let mut random = token_random(seed, side, text, position);
                values.extend((0..head[0] * head[1]).map(|_| spread * random.number()));
            }
        }
        let (batch, tokens) = (self.sequences.len(), values.len() / (head[0] * head[1]));
        let outer = if self.packed { vec![tokens] } else { vec![batch, tokens / batch.max(1)] };
        Tensor::from_fn(dtype, &[&outer[..], &head].concat(), |at| values[at])
    }

    /// The number of pages, two of which no sequence has, and the table.
    fn pages(&self, size: usize, width: usize, random: &mut Random) -> (usize, Vec<i32>) {
        let mut numbers = HashMap::new();
        let mut table = Vec::new();
        for (index, sequence) in self.sequences.iter().enumerate() {
            table.extend((0..width).map(|entry| {
                let shared = (entry + 1) * size + sequence.new <= sequence.length;
                let (owner, next) =
                    ((sequence.text, entry, (!shared).then_some(index)), numbers.len());
                (entry * size < sequence.length).then(|| *numbers.entry(owner).or_insert(next))
            }));
        }
        // Page 0 stays NaN, since a careless kernel would read it in place of a page that is not there.
        let mut order: Vec<_> = (1..numbers.len() as i32 + 2).collect();
        (1..order.len()).for_each(|last| order.swap(last, random.below(last + 1)));
        let entry = |(at, page): (usize, Option<usize>)| {
            page.map_or(WILD_PAGES[at % 4], |page| order[page])
        };
        (order.len() + 1, table.into_iter().enumerate().map(entry).collect())
    }

    fn spread(&self, side: usize) -> f32 {
        let is_fp8 = if side == 0 { self.fp8_queries } else { self.raw };
        if is_fp8 && self.factors[side].is_some() { FP8_SPREAD } else { 1.0 }
    }

    fn factor(
        &self,
        side: usize,
        [batch, kv_heads]: [usize; 2],
        random: &mut Random,
    ) -> Option<Tensor> {
        let shape = match self.factors[side]? {
            [false, false] => vec![],
            [false, true] => vec![kv_heads],
            [true, by_head] => vec![batch, if by_head { kv_heads } else { 1 }],
        };
        Some(Tensor::from_fn(DType::F32, &shape, |_| {
            (0.6 + random.below(800) as f32 / 1000.0) / self.spread(side)
        }))
    }

    /// Gives every key and value that a sequence has its data.
    fn fill(&self, problem: &mut Problem, serving: &mut Serving, seed: u64) {
        let [pages, page_size, kv_heads, _] = problem.k.axes();
        let sizes = [problem.q.axes()[3], serving.value_dim.unwrap_or(0)];
        let mut filled = vec![false; pages * page_size];
        for (index, sequence) in self.sequences.iter().enumerate() {
            for position in
                0..sequence.length.saturating_sub(if self.before_append { sequence.new } else { 0 })
            {
                let slot = match problem.offsets {
                    Some(_) => problem.keys_of(index).start + position,
                    None => serving.slot(&problem.k, index, position).expect("a key has a slot"),
                };
                if std::mem::replace(&mut filled[slot], true) {
                    continue;
                }
                for (side, codes) in [&mut problem.k, &mut problem.v].into_iter().enumerate() {
                    let mut random = token_random(seed, 1 + side, sequence.text, position as i64);
                    let mut scales = serving.block_scales.as_mut().map(|scales| &mut scales[side]);
                    for line in slot * kv_heads..(slot + 1) * kv_heads {
                        let dtype = codes.dtype;
                        match &mut scales {
                            Some(scales) => quantised_head(
                                line_mut(codes, line),
                                line_mut(scales, line),
                                (dtype, sizes[side]),
                                &mut random,
                            ),
                            None => line_mut(codes, line).fill_with(|| {
                                round(self.spread(1 + side) * random.number(), dtype)
                            }),
                        }
                    }
                }
            }
        }
    }
}

fn token_random(seed: u64, side: usize, text: usize, position: i64) -> Random {
    let parts = [side as u64, text as u64, position as u64];
    Random::new(parts.into_iter().fold(seed, |seed, part| Random::new(seed ^ part).bits()))
}

fn line_mut(tensor: &mut Tensor, line: usize) -> &mut [f32] {
    let width = tensor.axes()[3];
    &mut tensor.values[line * width..][..width]
}

/// Codes over their whole range, and scales that differ from block to block and give a variance near 1.
fn quantised_head(
    codes: &mut [f32],
    scales: &mut [f32],
    (dtype, size): (DType, usize),
    random: &mut Random,
) {
    let deviation = if dtype == DType::U8 { 7.5 } else { largest_code(dtype) } / 2.5;
    for block in scales.chunks_mut(if dtype == DType::U8 { 2 } else { 1 }) {
        let scale = (0.5 + random.below(1000) as f32 / 1000.0) / deviation;
        let both = [scale, (random.number() - 7.5) * scale];
        block.iter_mut().zip(both).for_each(|(slot, value)| *slot = round(value, DType::BF16));
    }
    if dtype == DType::U8 {
        let mut half = || (7.5 + deviation * random.number()).round().clamp(0.0, 15.0);
        return codes.fill_with(|| half() + 16.0 * half());
    }
    codes.fill_with(|| round(deviation * random.number(), dtype));
    if is_fp8(dtype) || dtype == DType::I16 {
        codes[size..size.next_multiple_of(BLOCK)].fill(0.0);
    }
}
