//! The kernels that serve a spec, and how one is picked from several candidates.

use onchip_plan::{Buffer, Element, Plan, Target};

use super::program::{Block, Declarations, Program, Source, fit_block};
use super::tuning::Picks;
use crate::backend::type_codes::type_code;
use crate::error::{Result, error};
use crate::spec::AttentionSpec;
use crate::tensor::DType;

/// What a pass does, which decides its parameters and its grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Job {
    /// Persistent blocks that read through TMA.
    Hopper,
    /// The same for queries, with keys and values that are copied from a cache.
    HopperOverCache,
    /// A block for each tile and each slice of the values.
    Mma { slices: usize },
    /// The same, adding to f32 sums of d_q that are `width` wide.
    MmaAddingQueries { width: usize },
    /// Blocks that split the keys of each tile and each slice of the values.
    Cache(CacheJob),
    /// A block for each tile of FP8 values, which become `width` wide.
    TransposeValues { width: usize },
    /// A block for each tile of the bias. It runs only when that gradient is asked for.
    BiasGradient,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CacheJob {
    pub slices: usize,
    /// Whether a tile's splits can be a cluster, which joins their results by itself.
    pub clusters: bool,
    /// Whether a block reads faster than its share of the card's memory can deliver.
    pub outruns_memory: bool,
}

/// `rows` stay on chip while blocks of `columns` stream past.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    pub rows: usize,
    pub columns: usize,
    /// The rows are keys rather than queries.
    pub key_major: bool,
}

impl Tiling {
    pub fn queries(self) -> usize {
        if self.key_major { self.columns } else { self.rows }
    }

    pub fn keys(self) -> usize {
        if self.key_major { self.rows } else { self.columns }
    }
}

/// One way to do a pass, not yet known to fit.
pub(crate) struct Candidate {
    pub source: Source,
    pub job: Job,
    pub tiling: Tiling,
    pub block: Block,
    /// What sets it apart, beyond its tiles.
    pub traits: String,
    pub declarations: Declarations,
    pub buffers: Vec<Buffer>,
    /// An estimate of what a computing thread needs, and what it may have.
    pub registers: (usize, usize),
}

impl Candidate {
    fn label(&self) -> String {
        format!("{}x{} {}", self.tiling.queries(), self.tiling.keys(), self.traits)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Pass {
    /// The tensors that it computes.
    pub computes: &'static str,
    pub job: Job,
    pub tiling: Tiling,
    pub label: String,
    pub program: Program,
    /// The other candidates, each with the reason that it lost.
    pub rejected: Vec<(String, String)>,
    /// The labels of all that fit, starting with the default, if the request was to explain.
    pub choices: Vec<String>,
}

/// A spec and the chip that it is to run on.
pub(crate) struct Request<'a> {
    pub spec: &'a AttentionSpec,
    pub target: &'a Target,
    pub memory_reuse: bool,
    pub picks: &'a Picks,
    /// Whether to go on past the winner, to tell why the rest lost.
    pub explain: bool,
}

impl Request<'_> {
    /// The candidate that was picked, or else the first that fits the chip.
    pub fn first_fit(
        &self,
        computes: &'static str,
        candidates: impl IntoIterator<Item = Candidate>,
    ) -> Result<Pass> {
        self.first_fit_or(computes, candidates, [])
    }

    /// The same, with `others` that win only if they are picked.
    pub fn first_fit_or(
        &self,
        computes: &'static str,
        ranked: impl IntoIterator<Item = Candidate>,
        others: impl IntoIterator<Item = Candidate>,
    ) -> Result<Pass> {
        let pick = self.picks.get(computes);
        let goes_on = self.explain || pick.is_some();
        let (mut fitting, mut rejected) = (Vec::new(), Vec::new());
        for candidate in ranked {
            match self.fit(&candidate) {
                Ok(_)
                    if fitting
                        .iter()
                        .any(|known: &(String, _, _)| known.0 == candidate.label()) => {}
                Ok(plan) => {
                    rejected.push((candidate.label(), "fits, but ranks lower".into()));
                    fitting.push((candidate.label(), candidate, plan));
                }
                Err(reason) => rejected.push((candidate.label(), reason)),
            }
            if !(fitting.is_empty() || goes_on) {
                break;
            }
        }
        if fitting.is_empty() {
            let (label, reason) = rejected.pop().unwrap_or_default();
            return Err(error!(
                Unsupported,
                "no kernel for {computes} fits {}; the smallest, {label}, {reason}",
                self.target.name()
            ));
        }
        for candidate in others.into_iter().take_while(|_| goes_on) {
            let label = candidate.label();
            if (self.explain || pick == Some(&label))
                && fitting.iter().all(|known| known.0 != label)
                && let Ok(plan) = self.fit(&candidate)
            {
                fitting.push((label, candidate, plan));
            }
        }
        let choices: Vec<String> = fitting.iter().map(|fit| fit.0.clone()).collect();
        let winner = choices.iter().position(|label| Some(label) == pick).unwrap_or(0);
        let (label, candidate, plan) = fitting.swap_remove(winner);
        rejected.retain(|other| other.0 != label);
        if winner > 0 {
            let default = rejected.iter_mut().filter(|other| other.0 == choices[0]);
            default.for_each(|other| other.1 = "is the default, but another was picked".into());
        }
        let (job, tiling) = (candidate.job, candidate.tiling);
        Ok(Pass {
            computes,
            job,
            tiling,
            label,
            program: self.program(candidate, plan),
            rejected,
            choices,
        })
    }

    fn fit(&self, candidate: &Candidate) -> Result<Plan, String> {
        let (needed, available) = candidate.registers;
        if needed > available {
            return Err(format!("needs about {needed} registers a thread, and has {available}"));
        }
        fit_block(self.target, candidate.block, candidate.buffers.clone(), self.memory_reuse)
    }

    fn program(&self, candidate: Candidate, plan: Plan) -> Program {
        let Candidate { source, tiling, block, .. } = candidate;
        let over_cache = matches!(candidate.job, Job::Cache(_));
        let declarations = spec_declarations(self.spec, candidate.declarations)
            .flag("DEFERRED", defers_scale(self.spec) && !over_cache)
            .flag("FP8_PRODUCTS", self.spec.fp8_queries && !over_cache)
            .flag("ROUNDED_SUMS", sums_rounded_weights(self.spec) && !over_cache)
            .int("ROWS", tiling.rows)
            .int("COLUMNS", tiling.columns)
            .flag("KEY_MAJOR", tiling.key_major);
        Program::new(source, block, &declarations, plan)
    }
}

/// Each of `firsts` with each of `seconds`.
pub(crate) fn pairs<A: Copy, B: Copy, const N: usize>(
    firsts: impl IntoIterator<Item = A>,
    seconds: [B; N],
) -> impl Iterator<Item = (A, B)> {
    firsts.into_iter().flat_map(move |first| seconds.map(|second| (first, second)))
}

/// Kernels move rows in pieces of this many bytes.
pub(crate) const CHUNK_BYTES: usize = 16;

/// A head size as kernels see it: whole chunks, the rest of which are zeros.
pub(crate) fn whole_chunks(size: usize, dtype: DType) -> usize {
    size.next_multiple_of(CHUNK_BYTES / dtype.size())
}

/// See `scores.cuh`.
pub(crate) fn defers_scale(spec: &AttentionSpec) -> bool {
    spec.bias.is_none() && !spec.alibi && !spec.unusual_scale && spec.dtype != DType::F32
}

/// See `value_blocks.cuh`. Wider values leave no registers for it, and hide the softmax anyway.
pub(crate) fn sums_rounded_weights(spec: &AttentionSpec) -> bool {
    spec.fp8_queries && spec.value_dim <= 128
}

/// Registers that the options take, beyond the scores themselves, to work on `scores` of them a thread.
pub(crate) fn option_registers(spec: &AttentionSpec, scores: usize) -> usize {
    let loads = usize::from(spec.bias.is_some()) + usize::from(spec.mask);
    usize::from(loads > 0) * scores / 2
        + loads * (6 + scores / 2)
        + usize::from(spec.dropout) * (6 + scores / 4)
        + usize::from(spec.alibi) * (4 + 4 * loads)
        + usize::from(spec.softcap && spec.backward) * scores
}

pub(crate) fn element(dtype: DType) -> Element {
    match dtype {
        DType::F16 => Element::F16,
        DType::BF16 => Element::Bf16,
        DType::F8E4M3 => Element::E4m3,
        _ => Element::F32,
    }
}

fn spec_declarations(spec: &AttentionSpec, declarations: Declarations) -> Declarations {
    declarations
        .int("DTYPE", type_code(spec.dtype))
        .int("ELEMENT_BYTES", spec.dtype.size())
        .int("HEAD_DIM", whole_chunks(spec.head_dim, spec.dtype))
        .int("VALUE_DIM", whole_chunks(spec.value_dim, spec.dtype))
        .flag("CAUSAL", spec.causal && !spec.window)
        .flag("WINDOW", spec.window)
        .flag("SOFTCAP", spec.softcap)
        .flag("BIAS", spec.bias.is_some())
        .int("BIAS_DTYPE", spec.bias.map_or(0, type_code))
        .flag("MASK", spec.mask)
        .flag("ALIBI", spec.alibi)
        .flag("DROPOUT", spec.dropout)
        .flag("PACKED", spec.packed)
}
