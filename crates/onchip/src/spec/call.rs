//! Calls that have been checked, in the one form that back ends read.
//!
//! A back end may rely on all that is written here. The types borrow nothing, so they are made only
//! for the length of a call, while the views that they came from are alive.

use onchip_core::Band;

use super::serving::Serving;
use super::{AttentionSpec, Progress, RawKvFile};
use crate::tensor::{DType, Location, View};

/// A checked view with four axes. An axis of size 1 has stride 0, so that it broadcasts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    /// The element whose indices are all zero.
    pub first: *mut u8,
    pub dtype: DType,
    pub location: Location,
    pub shape: [usize; 4],
    /// In elements; may be zero or negative.
    pub strides: [isize; 4],
}

impl Operand {
    /// Puts axes of size 1 before those of `view`, which has at most four.
    #[inline]
    pub fn new(view: &View<'_>) -> Self {
        let (sizes, steps) = (view.shape(), view.strides());
        let (shape, steps) = (four_axes(sizes, 1), four_axes(steps, 0));
        let step = |axis: usize| if shape[axis] == 1 { 0 } else { steps[axis] };
        let strides = [step(0), step(1), step(2), step(3)];
        Self {
            first: view.as_ptr().cast_mut(),
            dtype: view.dtype(),
            location: view.location(),
            shape,
            strides,
        }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The elements along the last axis of an i32 operand in host memory; none for any other operand.
    #[allow(unsafe_code)]
    pub fn host_i32s(&self) -> impl Iterator<Item = i32> {
        let readable =
            self.location == Location::Host && self.dtype == DType::I32 && self.count() > 0;
        // SAFETY: these are aligned, readable elements of a view that is alive.
        (0..if readable { self.shape[3] } else { 0 })
            .map(|index| unsafe { *self.at([0, 0, 0, index]).cast() })
    }

    /// The address of one element. An axis of size 1 takes any index.
    pub fn at(&self, index: [usize; 4]) -> *mut u8 {
        let offset: isize =
            index.iter().zip(self.strides).map(|(&i, stride)| i as isize * stride).sum();
        self.first.wrapping_offset(offset * self.dtype.size() as isize)
    }
}

/// The last four of `values`, after as many of `filler` as that takes.
#[inline]
fn four_axes<T: Copy>(values: &[T], filler: T) -> [T; 4] {
    match *values {
        [.., a, b, c, d] => [a, b, c, d],
        [b, c, d] => [filler, b, c, d],
        [c, d] => [filler, filler, c, d],
        [d] => [filler, filler, filler, d],
        [] => [filler; 4],
    }
}

/// Whether a back end is to launch a call, or only to get its kernel ready and report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Prepare,
    Run,
}

/// The caller's scratch memory, on the device. The back end checks its size and aligns it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scratch {
    pub first: *mut u8,
    pub bytes: usize,
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
impl Scratch {
    /// Its address, if it has room for so many bytes.
    pub fn holding(self, needed: usize) -> crate::Result<usize> {
        let bytes = self.bytes;
        crate::error::ensure!(
            bytes >= needed,
            InvalidInput,
            "scratch has {bytes} bytes, but this call needs {needed}; ask prepare for the size"
        );
        Ok(self.first.addr())
    }
}

/// Any of these but `kv_heads` may be 0. None is above 2^29.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// Batch entries, or packed sequences.
    pub batch: usize,
    /// When packed, those of all sequences together.
    pub queries: usize,
    /// When packed, those of all sequences together.
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
}

/// Where packed sequences start: i32 `[1, 1, 1, batch + 1]`.
///
/// In host memory they rise from 0 to the token count, and `bias` and `mask` cover the longest sequence.
/// In device memory they are unchecked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offsets {
    pub queries: Operand,
    pub keys: Operand,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Seed {
    Value(u64),
    /// One i64 on the device.
    Stored(Operand),
}

/// What forward and backward both read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Inputs {
    pub spec: AttentionSpec,
    pub sizes: Sizes,
    /// `[batch, queries, heads, head_dim]`; when packed, the first axis of this and its like is 1.
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    /// The causal mask and the window together; neither side is above 2^30.
    pub band: Band,
    /// Finite.
    pub scale: f32,
    /// Finite and above 0.
    pub softcap: Option<f32>,
    /// Floats, `[batch, heads, queries, keys]` with 1 for any axis; indices count within a sequence.
    pub bias: Option<Operand>,
    /// Booleans, shaped as `bias` is.
    pub mask: Option<Operand>,
    /// Floats, `[1, 1, batch or 1, heads]`.
    pub alibi_slopes: Option<Operand>,
    /// Floats, `[1, 1, 1, heads]`.
    pub sinks: Option<Operand>,
    pub offsets: Option<Offsets>,
    /// A probability above 0 and below 1, and its seed.
    pub dropout: Option<(f32, Seed)>,
    pub control: Control,
}

/// How a call is to be run, apart from what it computes. Only a CPU is ever given any of these.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Control {
    /// The most bytes of working memory.
    pub budget: Option<usize>,
    /// Where `k` and `v` really are; their operands then have only shapes. There are no pages.
    pub file: Option<*const RawKvFile>,
    pub progress: Option<*const Progress>,
}

#[allow(unsafe_code)]
impl Control {
    pub fn progress(&self) -> Option<&Progress> {
        // SAFETY: the call borrows it.
        self.progress.map(|progress| unsafe { &*progress })
    }
}

/// A short part of a forward call. All the parts must be given the same call, with scratch memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    /// 0, or what the step before returned.
    pub from: usize,
    /// No further block is started after this.
    pub until: std::time::Instant,
}

/// Every element of the outputs is to be written.
#[derive(Clone, Debug)]
pub(crate) struct Forward {
    pub inputs: Inputs,
    pub serving: Option<Serving>,
    /// `[batch, queries, heads, value_dim]`.
    pub out: Operand,
    /// f32 `[1, batch, heads, queries]`; when packed, `[1, 1, heads, queries]`.
    pub lse: Option<Operand>,
    pub scratch: Option<Scratch>,
}

/// Each gradient has the shape and type of its tensor, and is overwritten, not added to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backward {
    pub inputs: Inputs,
    pub out: Operand,
    pub lse: Operand,
    pub d_out: Operand,
    pub d_lse: Option<Operand>,
    pub d_q: Operand,
    pub d_k: Operand,
    pub d_v: Operand,
    /// Where `d_k` and `d_v` really are, only ever beside the inputs' file. Their operands then have only shapes.
    pub gradient_file: Option<*const RawKvFile>,
    /// Summed over the axes on which `bias` has size 1. Only present with a bias.
    pub d_bias: Option<Operand>,
    /// Only present with sinks.
    pub d_sinks: Option<Operand>,
    pub scratch: Option<Scratch>,
}

/// An output and its log-sum-exp, shaped as in [`Forward`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Partial {
    pub out: Operand,
    pub lse: Operand,
}

/// Where a part's `lse` is -inf, its `out` is ignored whatever it holds.
#[derive(Clone, Debug)]
pub(crate) struct Merge {
    /// At least one, all of one shape and type.
    pub parts: Vec<Partial>,
    pub merged: Partial,
}
