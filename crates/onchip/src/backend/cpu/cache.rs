//! A KV cache's operands, as the kernels see them: one sequence at a time.
#![allow(unsafe_code)]

use std::ops::Range;

use onchip_core::{Kv, Pages, Tensor};

use super::tensors::Part;
use crate::spec::Rope;
use crate::spec::call::Operand;

/// One element of a checked i32 operand with one axis.
pub(super) fn entry(operand: &Operand, index: usize) -> usize {
    assert!(index < operand.shape[3]);
    // SAFETY: it is one of the operand's elements, and those of a CPU call are all in host memory.
    unsafe { *operand.at([0, 0, 0, index]).cast::<i32>() as usize }
}

/// The tokens that packed offsets give to a sequence.
pub(super) fn tokens_of(offsets: &Operand, sequence: usize) -> Range<usize> {
    entry(offsets, sequence)..entry(offsets, sequence + 1)
}

/// A cache's keys, or its values.
pub(super) struct Side<'a> {
    pub codes: &'a Operand,
    pub scales: Option<&'a Operand>,
    pub page_table: Option<&'a Operand>,
    /// The elements in a head.
    pub size: usize,
}

impl<'a> Side<'a> {
    pub fn sequence(&self, index: usize, tokens: Range<usize>) -> Kv<'a> {
        let page_size = self.codes.shape[1];
        // An empty sequence needs no page, and the cache may have none.
        let table = self.page_table.filter(|_| !tokens.is_empty());
        let part = |operand: &'a Operand| {
            let (start, length) = match table {
                Some(_) => ([0; 4], page_size),
                None => ([index, tokens.start, 0, 0], tokens.len()),
            };
            Part::new(operand, start, [length, operand.shape[2], operand.shape[3]], [1, 2, 3])
                .input()
        };
        let kv = match self.scales {
            Some(scales) => Kv::quantized(part(self.codes), part(scales), self.size),
            None => part(self.codes).into(),
        };
        let Some(table) = table else { return kv };
        assert!(index < table.shape[2] && tokens.end.div_ceil(page_size) <= table.shape[3]);
        let pages = Pages {
            table: table.at([0, 0, index, 0]).cast(),
            table_stride: table.strides[3],
            count: self.codes.shape[0],
            strides: [self.codes.strides[0], self.scales.map_or(0, |scales| scales.strides[0])],
        };
        // SAFETY: the table's row has just been found long enough, and the pages are the operands' first axis.
        unsafe { kv.paged(pages, tokens.end) }
    }
}

/// A sequence's factor for each KV head.
pub(super) fn factors(operand: &Operand, sequence: usize, kv_heads: usize) -> Tensor<'_> {
    Part::new(operand, [0, 0, sequence, 0], [1, kv_heads, 1], [0, 3, 0]).input()
}

pub(super) fn rope(rope: &Rope) -> onchip_core::Rope<'_> {
    onchip_core::Rope { turns: &rope.turns, gain: rope.gain, interleaved: rope.interleaved }
}
