//! The sequences of an attention call, however they are addressed.
#![allow(unsafe_code)]

use onchip_core::{Dropout, Sequence};

use super::cache::{self, Side};
use super::tensors::{Part, Place};
use crate::spec::call::{Forward, Inputs, Operand, Seed};
use crate::spec::serving::Serving;

#[derive(Clone, Copy)]
pub(super) struct Batch<'a> {
    pub inputs: &'a Inputs,
    pub serving: Option<&'a Serving>,
}

impl<'a> Batch<'a> {
    pub fn of(call: &'a Forward) -> Self {
        Self { inputs: &call.inputs, serving: call.serving.as_ref() }
    }

    fn query_offsets(self) -> Option<&'a Operand> {
        let alone = || self.serving?.addressing.token_offsets.as_ref();
        self.inputs.offsets.as_ref().map(|offsets| &offsets.queries).or_else(alone)
    }

    fn lengths(self) -> Option<&'a Operand> {
        self.serving?.addressing.lengths.as_ref()
    }

    /// Whether the sequences may differ in shape.
    pub fn is_ragged(self) -> bool {
        self.query_offsets().is_some() || self.lengths().is_some()
    }

    pub fn place(self, index: usize) -> Place {
        let Inputs { sizes, offsets, .. } = self.inputs;
        let queries = self
            .query_offsets()
            .map_or(0..sizes.queries, |offsets| cache::tokens_of(offsets, index));
        let keys = match (offsets, self.lengths()) {
            (Some(offsets), _) => cache::tokens_of(&offsets.keys, index),
            (None, Some(lengths)) => 0..cache::entry(lengths, index),
            (None, None) => 0..sizes.keys,
        };
        Place { index, queries, keys }
    }

    pub fn sequence(self, place: &Place) -> Sequence<'a> {
        let (Self { inputs, serving }, index) = (self, place.index);
        let scores = |operand: &'a Operand| {
            let shape = [place.queries.len(), inputs.sizes.heads, place.keys.len()];
            Part::new(operand, [index, 0, 0, 0], shape, [2, 1, 3]).input()
        };
        let per_head = |operand: &'a Operand| place.heads(operand).input();
        let stored = |side: usize, codes: &'a Operand, size: usize| {
            let scales = serving.and_then(|serving| Some(&serving.block_scales.as_ref()?[side]));
            let page_table = serving.and_then(|serving| serving.addressing.page_table.as_ref());
            Side { codes, scales, page_table, size }.sequence(index, place.keys.clone())
        };
        let (k, v) = (
            stored(0, &inputs.k, inputs.spec.head_dim),
            stored(1, &inputs.v, inputs.spec.value_dim),
        );
        let mut sequence = Sequence::new(place.queries(&inputs.q).input(), k, v, inputs.scale);
        sequence.band = inputs.band;
        sequence.softcap = inputs.softcap;
        sequence.batch_invariant = inputs.spec.batch_invariant;
        sequence.bias = inputs.bias.as_ref().map(scores);
        sequence.mask = inputs.mask.as_ref().map(scores);
        sequence.alibi_slopes = inputs.alibi_slopes.as_ref().map(per_head);
        sequence.sinks = inputs.sinks.as_ref().map(per_head);
        sequence.dropout = inputs.dropout.map(|(probability, seed)| {
            let seed = match seed {
                Seed::Value(seed) => seed,
                // SAFETY: it is one i64 in host memory.
                Seed::Stored(seed) => unsafe { seed.first.cast::<u64>().read() },
            };
            (Dropout { probability, seed }, index as u32)
        });
        if let Some(serving) = serving {
            let factors = |operand| cache::factors(operand, index, inputs.sizes.kv_heads);
            sequence.factors =
                serving.factors.each_ref().map(|operand| operand.as_ref().map(factors));
            sequence.rope = serving.rope.as_ref().map(cache::rope);
        }
        sequence
    }
}
