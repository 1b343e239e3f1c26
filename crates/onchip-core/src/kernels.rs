//! The kernels of one instruction set, chosen at run time.
#![allow(unsafe_code)]

use core::ops::Range;

use crate::attention::forward::{self, Ending};
use crate::attention::{backward, bias_gradient, int8, merge, residuals};
use crate::cache::append;
use crate::integers::with_dots;
use crate::simd::{self, Simd};
use crate::{
    BiasPatch, Block, Gradients, KvMut, NewTokens, Outputs, Partial, Sequence, Tensor, TensorMut,
    Tiling, Turns, Upstream, ceiling,
};

/// An instruction set that has kernels in this build.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Family {
    /// Needs AVX-512 F, VL, BW and DQ, AVX2, FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx512,
    /// Needs AVX2, FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// Needs NEON.
    #[cfg(target_arch = "aarch64")]
    Neon,
    /// Runs anywhere.
    Portable,
}

impl Family {
    /// Its name in lower case, such as `avx2`.
    pub const fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }
}

/// The kernels of a [`Family`] that this CPU can run.
///
/// Each takes at least the scratch memory that its [`Tiling`] states, best aligned to 64 bytes, and
/// needs nothing in it beforehand. It panics if that is too small, or if shapes disagree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernels(Family);

/// Evaluates an expression with `$s` as the instruction set of `$kernels`.
macro_rules! dispatch {
    ($kernels:expr, |$s:ident| $body:expr) => {
        match $kernels.family() {
            #[cfg(target_arch = "x86_64")]
            Family::Avx512 => {
                // SAFETY: whoever made the `Kernels` vouched for the CPU.
                let $s = unsafe { simd::Avx512::new() };
                $body
            }
            #[cfg(target_arch = "x86_64")]
            Family::Avx2 => {
                // SAFETY: as above.
                let $s = unsafe { simd::Avx2::new() };
                $body
            }
            #[cfg(target_arch = "aarch64")]
            Family::Neon => {
                // SAFETY: as above.
                let $s = unsafe { simd::Neon::new() };
                $body
            }
            Family::Portable => {
                let $s: simd::Portable = simd::Portable;
                $body
            }
        }
    };
}
pub(crate) use dispatch;

impl Kernels {
    /// The kernels that run anywhere.
    pub const fn portable() -> Self {
        Self(Family::Portable)
    }

    /// The kernels of `family`.
    ///
    /// # Safety
    /// The CPU must have all that the family needs.
    pub const unsafe fn new(family: Family) -> Self {
        Self(family)
    }

    /// Their instruction set.
    pub const fn family(self) -> Family {
        self.0
    }

    /// The floats across a register tile. Strips of a multiple of this run fastest.
    pub fn register_width(self) -> usize {
        fn width<S: Simd>(_: S) -> usize {
            S::LANES * S::PANEL
        }
        dispatch!(self, |s| width(s))
    }

    /// Writes the block's rows of `outputs`.
    pub fn forward(
        self,
        sequence: &Sequence<'_>,
        tiling: &Tiling,
        block: &Block,
        outputs: &Outputs<'_>,
        scratch: &mut [f32],
    ) {
        self.attend((sequence, tiling, block), Ending::Outputs(outputs), scratch);
    }

    #[inline]
    fn attend(
        self,
        work: (&Sequence<'_>, &Tiling, &Block),
        ending: Ending<'_>,
        scratch: &mut [f32],
    ) {
        match work.0.int8 {
            Some(dots) => with_dots!(dots, |d| int8::run(d, work, ending, scratch)),
            None => dispatch!(self, |s| forward::run(s, work, ending, scratch)),
        }
    }
}

#[doc(hidden)]
impl Kernels {
    /// [`forward`](Self::forward) for a block that has only a share of the keys. It writes its rows of
    /// share number `share.1` in `share.0`, which is f32 `[rows, kv_heads * shares, padded value_dim + 2]`.
    pub fn forward_share(
        self,
        sequence: &Sequence<'_>,
        tiling: &Tiling,
        block: &Block,
        (shares, share): (&TensorMut<'_>, usize),
        scratch: &mut [f32],
    ) {
        self.attend(
            (sequence, tiling, block),
            Ending::Share { shares, share, extends: false },
            scratch,
        );
    }

    /// As [`forward_share`](Self::forward_share), on top of the keys that the share has already. A share
    /// of no keys is all zeros, but for -inf in its last column but one.
    ///
    /// It reads no key or value outside the block's, widened to multiples of 32.
    pub fn extend_share(
        self,
        sequence: &Sequence<'_>,
        tiling: &Tiling,
        block: &Block,
        (shares, share): (&TensorMut<'_>, usize),
        scratch: &mut [f32],
    ) {
        self.attend(
            (sequence, tiling, block),
            Ending::Share { shares, share, extends: true },
            scratch,
        );
    }

    /// Joins the block's rows of all the shares into its rows of `outputs`.
    pub fn join_forward_shares(
        self,
        sequence: &Sequence<'_>,
        tiling: &Tiling,
        block: &Block,
        shares: &TensorMut<'_>,
        outputs: &Outputs<'_>,
        scratch: &mut [f32],
    ) {
        dispatch!(self, |s| {
            forward::join_shares(
                s,
                (sequence, tiling, block),
                shares,
                Ending::Outputs(outputs),
                scratch,
            );
        });
    }

    /// Writes the block's rows of [`Upstream::residuals`], given `lse`. It visits all the keys.
    pub fn residuals(
        self,
        inputs: (&Sequence<'_>, &Tensor<'_>),
        tiling: &Tiling,
        block: &Block,
        residuals: &TensorMut<'_>,
        scratch: &mut [f32],
    ) {
        dispatch!(self, |s| residuals::run(s, inputs, tiling, block, residuals, scratch));
    }

    /// Writes the block's rows of `d_q`, and adds to the gradients of the keys that it sees, a tile at a
    /// time and each in its turn. The block that starts at row 0 zeroes the tiles that no block sees.
    ///
    /// The block's rows must start at a multiple of the tiling's, and its keys at a multiple of a tile.
    pub fn backward(
        self,
        inputs: (&Sequence<'_>, &Upstream<'_>),
        tiling: &Tiling,
        block: &Block,
        gradients: &Gradients<'_>,
        turns: &dyn Turns,
        scratch: &mut [f32],
    ) {
        dispatch!(self, |s| backward::run(s, inputs, tiling, block, (gradients, turns), scratch));
    }

    /// Adds the block's rows of all the [shares](Gradients::share) up into its rows of `d_q`.
    pub fn join_backward_shares(
        self,
        sequence: &Sequence<'_>,
        tiling: &Tiling,
        block: &Block,
        shares: &TensorMut<'_>,
        d_q: &TensorMut<'_>,
        scratch: &mut [f32],
    ) {
        dispatch!(self, |s| {
            backward::join_shares(s, sequence, tiling, block, (shares, d_q), scratch);
        });
    }

    /// Writes a patch of the bias's gradient, summed over all the sequences that the matrix is added to.
    pub fn bias_gradient<'a>(
        self,
        sequences: &mut dyn Iterator<Item = (Sequence<'a>, Upstream<'a>)>,
        tiling: &Tiling,
        patch: &BiasPatch<'_>,
        scratch: &mut [f32],
    ) {
        dispatch!(self, |s| bias_gradient::run(s, sequences, tiling, patch, scratch));
    }

    /// Writes the gradient of one head's sink, summed over the sequences, to `[1, heads, 1]`.
    pub fn sink_gradient<'a>(
        self,
        sequences: &mut dyn Iterator<Item = (Sequence<'a>, Upstream<'a>)>,
        head: usize,
        d_sinks: &TensorMut<'_>,
        scratch: &mut [f32],
    ) {
        let parts = sequences.map(|(sequence, upstream)| {
            dispatch!(self, |s| backward::sink_gradient(s, (&sequence, &upstream), head, scratch))
        });
        d_sinks.set((0, head), 0, parts.fold(0.0, |sum, part| sum + part) as f32);
    }

    /// Writes every head of `queries` in `merged`: the result over the keys of all the parts.
    pub fn merge(self, parts: &[Partial<'_>], queries: Range<usize>, merged: &Outputs<'_>) {
        dispatch!(self, |s| merge::run(s, parts, queries, merged));
    }

    /// Writes the rows of `heads` for a sequence's new tokens, given [`NewTokens::scratch`] floats.
    pub fn append(
        self,
        new: &NewTokens<'_>,
        heads: Range<usize>,
        cache: &KvMut<'_>,
        scratch: &mut [f32],
    ) {
        dispatch!(self, |s| append::run(s, new, heads, cache, scratch));
    }

    /// Does nothing but multiply and add, and returns the number of floating-point operations.
    pub fn multiply_add_loop(self, rounds: u64) -> u64 {
        dispatch!(self, |s| ceiling::multiply_add(s, rounds))
    }

    /// Adds `data` up as fast as it can be read.
    pub fn read_loop(self, data: &[f32]) -> f32 {
        dispatch!(self, |s| ceiling::sum(s, data))
    }
}
