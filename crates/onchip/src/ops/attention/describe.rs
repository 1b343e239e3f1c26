//! The builder that describes an attention call.

use onchip_core::Align;

use crate::ops::addressing::AddressingViews;
use crate::spec::{Compute, Progress, RawKvFile, Rope};
use crate::tensor::{DType, KvView, View};

/// One call of exact attention: its tensors and options. Nothing is checked until it runs.
///
/// `q` is `[batch, queries, heads, head_dim]`, `k` is `[batch, keys, kv_heads, head_dim]` and `v` is
/// `[batch, keys, kv_heads, value_dim]`, all f32, f16 or bf16. Each run of `heads / kv_heads` query heads
/// shares one KV head.
///
/// A score is `scale * q.k`, then capped, plus the bias, minus the ALiBi term; then the masks apply. A
/// query that sees no key gets an output of 0 and a log-sum-exp of -inf (or its sink).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Attention<'a> {
    pub(super) q: View<'a>,
    pub(super) k: KvView<'a>,
    pub(super) v: KvView<'a>,
    pub(super) stated_cache: bool,
    pub(super) addressing: AddressingViews<'a>,
    pub(super) factors: [Option<View<'a>>; 3],
    pub(super) rope: Option<&'a Rope>,
    pub(super) out_dtype: Option<DType>,
    pub(super) batch_invariant: bool,
    pub(super) compute: Compute,
    pub(super) memory_budget: Option<usize>,
    pub(super) file: Option<&'a RawKvFile>,
    pub(super) progress: Option<&'a Progress>,
    pub(super) causal: bool,
    pub(super) align: Align,
    pub(super) window: (Option<usize>, Option<usize>),
    pub(super) scale: Option<f32>,
    pub(super) softcap: Option<f32>,
    pub(super) bias: Option<View<'a>>,
    pub(super) mask: Option<View<'a>>,
    pub(super) alibi_slopes: Option<View<'a>>,
    pub(super) sinks: Option<View<'a>>,
    pub(super) offsets: Option<(View<'a>, View<'a>)>,
    pub(super) dropout: Option<(f32, SeedSource<'a>)>,
    pub(super) deterministic: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum SeedSource<'a> {
    Value(u64),
    Stored(View<'a>),
}

impl<'a> Attention<'a> {
    /// Every query attends to every key.
    ///
    /// The three have one type, except that `k` and `v` may be FP8. If `q` is E4M3 too, a chip that has FP8
    /// tensor cores also rounds the weights to that.
    pub fn new(q: View<'a>, k: View<'a>, v: View<'a>) -> Self {
        Self {
            q,
            k: KvView::floats(k),
            v: KvView::floats(v),
            stated_cache: false,
            addressing: AddressingViews::default(),
            factors: [None; 3],
            rope: None,
            out_dtype: None,
            batch_invariant: false,
            compute: Compute::Float,
            memory_budget: None,
            file: None,
            progress: None,
            causal: false,
            align: Align::default(),
            window: (None, None),
            scale: None,
            softcap: None,
            bias: None,
            mask: None,
            alibi_slopes: None,
            sinks: None,
            offsets: None,
            dropout: None,
            deterministic: false,
        }
    }

    /// As [`new`](Self::new), over keys and values in any [`KvFormat`](crate::KvFormat), whatever the type of `q`.
    pub fn over_cache(q: View<'a>, k: KvView<'a>, v: KvView<'a>) -> Self {
        Self { k, v, stated_cache: true, ..Self::new(q, k.codes, v.codes) }
    }

    /// As [`new`](Self::new), over keys and values that stay in a file, whatever the type of `q`. A CPU reads
    /// them a piece at a time, each while it works on the one before.
    ///
    /// The backward pass needs them in the type of `q`, and can write their gradients
    /// [to a file](crate::GradientsMut::with_file).
    pub fn over_file(q: View<'a>, file: &'a RawKvFile) -> Self {
        let [k, v] = file.outlines;
        Self { stated_cache: true, file: Some(file), ..Self::new(q, k, v) }
    }

    /// Holds the working memory of a CPU call, forward or backward, to so many bytes. That is all it
    /// allocates beside its results. A budget that is too small is refused, with the least that would do.
    pub fn memory_budget(mut self, bytes: usize) -> Self {
        self.memory_budget = Some(bytes);
        self
    }

    /// Lets other threads watch a CPU call, forward or backward, and cancel it.
    pub fn progress(mut self, progress: &'a Progress) -> Self {
        self.progress = Some(progress);
        self
    }

    /// Hides the keys after the diagonal.
    pub fn causal(mut self, causal: bool) -> Self {
        self.causal = causal;
        self
    }

    /// Where the diagonal lies for the causal mask, the window and ALiBi. Bottom-right by default.
    pub fn align(mut self, align: Align) -> Self {
        self.align = align;
        self
    }

    /// Keeps the key on the diagonal, `left` keys before it and `right` after it. `None` keeps all.
    pub fn window(mut self, left: Option<usize>, right: Option<usize>) -> Self {
        self.window = (left, right);
        self
    }

    /// Multiplies `q.k`. The default is `1 / sqrt(head_dim)`.
    pub fn scale(mut self, scale: f32) -> Self {
        self.scale = Some(scale);
        self
    }

    /// Replaces each scaled score `s` with `softcap * tanh(s / softcap)`.
    pub fn softcap(mut self, softcap: f32) -> Self {
        self.softcap = Some(softcap);
        self
    }

    /// Adds floats that broadcast to `[batch, heads, queries, keys]` to the scores; -inf hides a key.
    ///
    /// In a packed batch, queries and keys count from the start of each sequence, and those two axes are at
    /// least as long as the longest.
    pub fn bias(mut self, bias: View<'a>) -> Self {
        self.bias = Some(bias);
        self
    }

    /// Keeps the scores where booleans, shaped as for [`bias`](Self::bias), are true.
    pub fn mask(mut self, mask: View<'a>) -> Self {
        self.mask = Some(mask);
        self
    }

    /// Subtracts a slope, `[heads]` or `[batch, heads]`, times the key's distance from the diagonal.
    pub fn alibi_slopes(mut self, slopes: View<'a>) -> Self {
        self.alibi_slopes = Some(slopes);
        self
    }

    /// Adds one logit a head, `[heads]`, to the softmax's denominator. It has no value row.
    pub fn sinks(mut self, sinks: View<'a>) -> Self {
        self.sinks = Some(sinks);
        self
    }

    /// Takes sequences laid end to end: `q`, `k`, `v` and the results have no batch axis.
    ///
    /// Both tensors are i32 `[sequences + 1]` and rise from 0 to the token count. On any device they may
    /// be in host memory, where a fault is an error. In GPU memory they are clamped to be safe instead, and
    /// tokens outside every sequence see no key.
    pub fn packed(mut self, cu_seqlens_q: View<'a>, cu_seqlens_k: View<'a>) -> Self {
        self.offsets = Some((cu_seqlens_q, cu_seqlens_k));
        self
    }

    /// How many keys each sequence has, the queries' own included: i32 `[batch]`. What lies beyond never
    /// affects a result.
    ///
    /// Like offsets, this and the page table may be in host memory on any device, where a fault is an error.
    /// In GPU memory they are read when the kernel runs, so a CUDA graph can be replayed as they change.
    pub fn kv_lengths(mut self, lengths: View<'a>) -> Self {
        self.addressing.lengths = Some(lengths);
        self
    }

    /// Reads `k` and `v` as `[pages, page_size, kv_heads, size]`, through an i32 `[batch, pages a sequence]`
    /// table. The page size is a power of two up to 256. It needs [`kv_lengths`](Self::kv_lengths).
    ///
    /// In GPU memory, a page number out of range reads as a page of zeros.
    pub fn page_table(mut self, table: View<'a>) -> Self {
        self.addressing.page_table = Some(table);
        self
    }

    /// As [`packed`](Self::packed) for the queries alone, over a cache that keeps its four axes.
    pub fn packed_queries(mut self, cu_seqlens_q: View<'a>) -> Self {
        self.addressing.token_offsets = Some(cu_seqlens_q);
        self
    }

    /// Turns each query by the position of the key on its diagonal. The keys must be turned already.
    pub fn rope(mut self, rope: &'a Rope) -> Self {
        self.rope = Some(rope);
        self
    }

    /// Multiplies `q` by f32s that broadcast to `[batch, kv_heads]`, as FP8 tensors need.
    pub fn q_scale(mut self, scale: View<'a>) -> Self {
        self.factors[0] = Some(scale);
        self
    }

    /// As [`q_scale`](Self::q_scale), for `k`.
    pub fn k_scale(mut self, scale: View<'a>) -> Self {
        self.factors[1] = Some(scale);
        self
    }

    /// As [`q_scale`](Self::q_scale), for `v`.
    pub fn v_scale(mut self, scale: View<'a>) -> Self {
        self.factors[2] = Some(scale);
        self
    }

    /// The type of the output when `q` is FP8: bf16, the default, or f16.
    pub fn out_dtype(mut self, dtype: DType) -> Self {
        self.out_dtype = Some(dtype);
        self
    }

    /// Gives each token the same bits whatever shares its batch and, over a cache, whatever the page size and
    /// however its prompt is cut into chunks. It costs some speed.
    pub fn batch_invariant(mut self, batch_invariant: bool) -> Self {
        self.batch_invariant = batch_invariant;
        self
    }

    /// How the two products are computed. Nothing but floating point is ever chosen unasked.
    pub fn compute(mut self, compute: Compute) -> Self {
        self.compute = compute;
        self
    }

    /// Drops each weight with this probability, and scales the rest up to make up for it.
    ///
    /// One seed drops the same weights on every device. The log-sum-exp is not affected.
    pub fn dropout(mut self, probability: f32, seed: u64) -> Self {
        self.dropout = Some((probability, SeedSource::Value(seed)));
        self
    }

    /// [`dropout`](Self::dropout) with the seed read from one i64 on the device when the kernel runs, so
    /// that each replay of a CUDA graph can have its own.
    pub fn dropout_with_stored_seed(mut self, probability: f32, seed: View<'a>) -> Self {
        self.dropout = Some((probability, SeedSource::Stored(seed)));
        self
    }

    /// Makes the backward pass give the same bits every time, as the forward pass always does.
    pub fn deterministic(mut self, deterministic: bool) -> Self {
        self.deterministic = deterministic;
        self
    }
}
