//! A block table and running totals, as onchip's page table and lengths.

use candle_core::{DType, Result, Tensor, bail};

use crate::call::Sequences;

const LARGEST_PAGE: usize = 256;

pub fn paged(
    k: &Tensor,
    [seqlens_q, seqlens_k]: [&Tensor; 2],
    block_table: &Tensor,
    block_size: usize,
) -> Result<Sequences> {
    if block_size == 0 || !matches!(*k.dims(), [_, size, _, _] if size == block_size) {
        bail!(
            "k has shape {:?}, but it must be [blocks, page_block_size, heads, head size] with a page_block_size \
             of {block_size}, which is at least 1",
            k.dims()
        );
    }
    // onchip's pages are a power of two, so a block of another size is read as several.
    let page_size = (1 << block_size.trailing_zeros()).min(LARGEST_PAGE);
    let table = match block_size / page_size {
        1 => block_table.clone(),
        pages => split(block_table, pages)?,
    };
    let lengths = if seqlens_k.device().is_cpu() {
        // The subtraction on a CPU would panic where the totals fall.
        Tensor::new(lengths("seqlens_k", seqlens_k)?, seqlens_k.device())?
    } else {
        let sequences = seqlens_k.elem_count() - 1;
        seqlens_k.narrow(0, 1, sequences)?.sub(&seqlens_k.narrow(0, 0, sequences)?)?
    };
    Ok(Sequences::Paged { seqlens_q: seqlens_q.clone(), lengths, table, page_size })
}

/// Each sequence's length, read on the host.
pub fn lengths(name: &str, totals: &Tensor) -> Result<Vec<u32>> {
    let length = |pair: &[u32]| match pair[1].checked_sub(pair[0]) {
        Some(length) => Ok(length),
        None => {
            bail!("{name} falls from {} to {}; give running totals, not lengths", pair[0], pair[1])
        }
    };
    totals.to_vec1()?.windows(2).map(length).collect()
}

/// The table of a cache whose every block is so many pages. candle has no arithmetic on a GPU's i32s.
fn split(table: &Tensor, pages: usize) -> Result<Tensor> {
    let (sequences, blocks) = table.dims2()?;
    let flat = table.flatten_all()?;
    let numbers: Vec<u32> = match table.dtype() {
        DType::I32 => flat.to_vec1()?.into_iter().map(i32::cast_unsigned).collect(),
        _ => flat.to_vec1()?,
    };
    // An unused entry may hold anything, and a number out of range must stay so.
    let pages_of = |block: u32| {
        let first = block.saturating_mul(pages as u32);
        (0..pages as u32).map(move |page| first.saturating_add(page))
    };
    let numbers = numbers.into_iter().flat_map(pages_of).collect();
    Tensor::from_vec(numbers, (sequences, blocks * pages), table.device())
}
