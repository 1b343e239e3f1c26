//! Checks page tables and lengths, for attention and for appending.

use super::operand::Named;
use crate::error::{Result, ensure};
use crate::spec::call::Operand;
use crate::spec::serving::Addressing;
use crate::tensor::{DType, Location, View};

const MAX_PAGE_SIZE: usize = 256;

/// A caller's tensors for [`Addressing`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct AddressingViews<'a> {
    pub page_table: Option<View<'a>>,
    pub lengths: Option<View<'a>>,
    pub token_offsets: Option<View<'a>>,
}

impl AddressingViews<'_> {
    pub fn is_used(&self) -> bool {
        self.page_table.is_some() || self.lengths.is_some() || self.token_offsets.is_some()
    }

    /// Checks them against the first two axes of the cache, and gives the most keys that a sequence can have.
    pub fn check(
        &self,
        batch: usize,
        token_offsets: Option<Operand>,
        cache: &[usize],
        device: Location,
    ) -> Result<(Addressing, usize)> {
        let lengths = self.lengths.as_ref().map(|lengths| {
            indices(Named("kv_lengths", lengths).shaped(&[batch], "one for each sequence")?, device)
        });
        let lengths = lengths.transpose()?;
        let page_table = self
            .page_table
            .as_ref()
            .map(|table| check_table(table, batch, cache, device))
            .transpose()?;
        ensure!(
            page_table.is_none() || lengths.is_some(),
            InvalidInput,
            "page_table needs kv_lengths; give each sequence's length"
        );
        ensure!(
            page_table.is_some() || cache[0] == batch,
            InvalidInput,
            "the cache has shape {cache:?}, but there are {batch} sequences; make its first axis that, or give a page_table"
        );
        let capacity = page_table.map_or(cache[1], |table| table.shape[3].saturating_mul(cache[1]));
        for (sequence, length) in lengths.iter().flat_map(Operand::host_i32s).enumerate() {
            ensure!(
                usize::try_from(length).is_ok_and(|length| length <= capacity),
                InvalidInput,
                "kv_lengths[{sequence}] is {length}, but a sequence has room for 0 to {capacity} tokens; give it more pages or fewer tokens"
            );
            if let Some(table) = page_table {
                check_pages(&table, sequence, (length as usize).div_ceil(cache[1]), cache[0])?;
            }
        }
        Ok((Addressing { page_table, lengths, token_offsets }, capacity))
    }
}

/// An i32 tensor, which may be in host memory whatever the device.
pub(super) fn indices(tensor: Named<'_, '_>, device: Location) -> Result<Operand> {
    let location = if tensor.1.location() == Location::Host { Location::Host } else { device };
    tensor.typed(DType::I32, "")?.at(location)
}

/// One f32 for each sequence and KV head, or fewer that broadcast to that.
pub(super) fn factors(
    name: &str,
    view: Option<&View<'_>>,
    [batch, kv_heads]: [usize; 2],
    device: Location,
) -> Result<Option<Operand>> {
    let Some(view) = view else { return Ok(None) };
    let operand = Named(name, view).typed(DType::F32, "")?.at(device)?;
    ensure!(
        view.shape().len() <= 2
            && [1, batch].contains(&operand.shape[2])
            && [1, kv_heads].contains(&operand.shape[3]),
        InvalidInput,
        "{name} has shape {:?}, which does not broadcast to [batch, KV heads] = [{batch}, {kv_heads}]",
        view.shape()
    );
    Ok(Some(operand))
}

fn check_table(
    table: &View<'_>,
    batch: usize,
    cache: &[usize],
    device: Location,
) -> Result<Operand> {
    ensure!(
        matches!(table.shape(), &[sequences, _] if sequences == batch),
        InvalidInput,
        "page_table has shape {:?}, but it must be [sequences, pages] with {batch} sequences",
        table.shape()
    );
    ensure!(
        cache[1].is_power_of_two() && cache[1] <= MAX_PAGE_SIZE,
        InvalidInput,
        "the cache has shape {cache:?}, so pages of {}; the page size (the second axis) must be a power of two up to {MAX_PAGE_SIZE}",
        cache[1]
    );
    indices(Named("page_table", table), device)
}

fn check_pages(table: &Operand, sequence: usize, used: usize, pages: usize) -> Result<()> {
    let row = Operand { first: table.at([0, 0, sequence, 0]), shape: [1, 1, 1, used], ..*table };
    for (index, page) in row.host_i32s().enumerate() {
        ensure!(
            usize::try_from(page).is_ok_and(|page| page < pages),
            InvalidInput,
            "page_table[{sequence}, {index}] is {page}, but the cache has {pages} pages; give a number from 0 to below that"
        );
    }
    Ok(())
}
