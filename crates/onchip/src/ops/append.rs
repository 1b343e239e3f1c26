//! Writing new keys and values into a cache.

use super::addressing::{self, AddressingViews};
use super::operand::{self, MAX_SIZE, Named};
use super::{offsets, stored};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::spec::call::{Action, Operand};
use crate::spec::serving::Append;
use crate::spec::{AttentionSpec, Report, Rope};
use crate::tensor::{KvView, KvViewMut, Location, View, ViewMut};

/// Turns, quantises and stores new keys and values in one step, for engines that own their cache.
///
/// `k` and `v` are floats `[batch, tokens, kv_heads, size]`. They become the last tokens of each sequence, up
/// to its [length](Self::kv_lengths); with no lengths they become the first. What the host can see to be wrong
/// is an error that leaves the cache as it was. In GPU memory, a token with no valid place is left out.
#[derive(Debug)]
#[must_use]
pub struct KvAppend<'a> {
    new: [View<'a>; 2],
    addressing: AddressingViews<'a>,
    factors: [Option<View<'a>>; 2],
    rope: Option<&'a Rope>,
    scratch: Option<ViewMut<'a>>,
}

impl<'a> KvAppend<'a> {
    /// The new keys and values.
    pub fn new(k: View<'a>, v: View<'a>) -> Self {
        Self {
            new: [k, v],
            addressing: AddressingViews::default(),
            factors: [None; 2],
            rope: None,
            scratch: None,
        }
    }

    /// Each sequence's length with the new tokens: the tensor that attention then takes.
    pub fn kv_lengths(mut self, lengths: View<'a>) -> Self {
        self.addressing.lengths = Some(lengths);
        self
    }

    /// See [`Attention::page_table`](crate::Attention::page_table).
    pub fn page_table(mut self, table: View<'a>) -> Self {
        self.addressing.page_table = Some(table);
        self
    }

    /// Takes the new tokens end to end, with no batch axis, starting at these i32 `[sequences + 1]` offsets.
    pub fn packed(mut self, cu_seqlens: View<'a>) -> Self {
        self.addressing.token_offsets = Some(cu_seqlens);
        self
    }

    /// Divides the keys by what [`Attention::k_scale`](crate::Attention::k_scale) will multiply them by.
    pub fn k_scale(mut self, scale: View<'a>) -> Self {
        self.factors[0] = Some(scale);
        self
    }

    /// Divides the values by what [`Attention::v_scale`](crate::Attention::v_scale) will multiply them by.
    pub fn v_scale(mut self, scale: View<'a>) -> Self {
        self.factors[1] = Some(scale);
        self
    }

    /// Turns each key by its position before it is stored.
    pub fn rope(mut self, rope: &'a Rope) -> Self {
        self.rope = Some(rope);
        self
    }

    /// Lends u8 memory of at least what [`prepare`](Self::prepare) reports, so that the call allocates none.
    pub fn scratch(mut self, scratch: ViewMut<'a>) -> Self {
        self.scratch = Some(scratch);
        self
    }

    /// Writes into the cache.
    pub fn run_into(
        self,
        device: &Device,
        k_cache: KvViewMut<'_>,
        v_cache: KvViewMut<'_>,
    ) -> Result<Report> {
        let call = self.check(&k_cache.view(), &v_cache.view(), device.location())?;
        device.backend().append(&call, Action::Run)
    }

    /// Does all that [`run_into`](Self::run_into) would but the work: checks, compiles and reports.
    pub fn prepare(
        &self,
        device: &Device,
        k_cache: &KvView<'_>,
        v_cache: &KvView<'_>,
    ) -> Result<Report> {
        device.backend().append(&self.check(k_cache, v_cache, device.location())?, Action::Prepare)
    }

    fn check(
        &self,
        k_cache: &KvView<'_>,
        v_cache: &KvView<'_>,
        device: Location,
    ) -> Result<Append> {
        let cache = stored::check(
            [("k_cache", k_cache), ("v_cache", v_cache)],
            stored::CACHE_AXES,
            device,
        )?;
        let kv_heads = cache.codes[0].shape[2];
        let (rank, axes) = match self.addressing.token_offsets {
            Some(_) => (3, "[tokens, heads, head size]"),
            None => (4, "[batch, tokens, heads, head size]"),
        };
        let [k, v] = &self.new;
        ensure!(
            k.shape().len() == rank,
            InvalidInput,
            "k has shape {:?}, but it must be {axes}",
            k.shape()
        );
        let new = |name, view, size| {
            let mut shape = [k.shape()[0], k.shape()[rank - 3], kv_heads, size];
            shape[..4 - rank].fill(1);
            Named(name, view)
                .float()?
                .shaped(&shape[4 - rank..], "to match k and the cache")?
                .at(device)
        };
        let new = [new("k", k, cache.sizes[0])?, new("v", v, cache.sizes[1])?];
        AttentionSpec::new(k.dtype(), cache.sizes[0]).value_dim(cache.sizes[1]).check()?;

        let [batch, tokens, ..] = new[0].shape;
        let packing = self
            .addressing
            .token_offsets
            .as_ref()
            .map(|view| offsets::check(Named("cu_seqlens", view), "k", tokens, device));
        let token_offsets = packing.transpose()?.map(|(operand, _)| operand);
        let batch = token_offsets.map_or(batch, |offsets| offsets.shape[3] - 1);
        let (addressing, capacity) =
            self.addressing.check(batch, token_offsets, k_cache.codes.shape(), device)?;
        ensure!(
            batch.max(tokens).max(capacity).max(kv_heads) <= MAX_SIZE,
            InvalidInput,
            "the most sequences, tokens or heads in one call is {MAX_SIZE}; split the call"
        );
        check_room(addressing.lengths, token_offsets, [batch, tokens, capacity])?;
        let factor = |name, index: usize| {
            addressing::factors(name, self.factors[index].as_ref(), [batch, kv_heads], device)
        };
        Ok(Append {
            format: cache.format,
            batch,
            new,
            codes: cache.codes,
            block_scales: cache.block_scales,
            addressing,
            factors: [factor("k_scale", 0)?, factor("v_scale", 1)?],
            rope: self.rope.map(|rope| rope.check(cache.sizes[0])).transpose()?,
            scratch: operand::scratch(self.scratch.as_ref(), device)?,
        })
    }
}

/// Refuses new tokens that the host can see to have no place.
fn check_room(
    lengths: Option<Operand>,
    offsets: Option<Operand>,
    [batch, tokens, capacity]: [usize; 3],
) -> Result<()> {
    let counts: Box<dyn Iterator<Item = usize>> = match &offsets {
        Some(offsets) => Box::new(
            offsets
                .host_i32s()
                .zip(offsets.host_i32s().skip(1))
                .map(|(start, end)| (end - start) as usize),
        ),
        None => Box::new(std::iter::repeat_n(tokens, batch)),
    };
    let rooms = lengths
        .iter()
        .flat_map(Operand::host_i32s)
        .map(|length| length as usize)
        .chain(std::iter::repeat(capacity));
    for (sequence, (count, room)) in counts.zip(rooms).enumerate() {
        ensure!(
            count <= room,
            InvalidInput,
            "sequence {sequence} gets {count} new tokens, but is to have at most {room}; count them in kv_lengths, and make room"
        );
    }
    Ok(())
}
