//! Checks the offsets of a packed batch.

use crate::error::{Result, ensure};
use crate::ops::operand::Named;
use crate::spec::call::{Offsets, Operand, Sizes};
use crate::tensor::{DType, Location, View};

pub(super) struct Packing {
    pub offsets: Offsets,
    /// The most queries, and keys, in one sequence. Offsets that the host cannot see count as 1 (or 0).
    pub longest: [usize; 2],
}

pub(super) fn check(
    queries: &View<'_>,
    keys: &View<'_>,
    sizes: &Sizes,
    device: Location,
) -> Result<Packing> {
    let (queries, keys) = (Named("cu_seqlens_q", queries), Named("cu_seqlens_k", keys));
    ensure!(
        matches!(queries.1.shape(), &[count] if count > 0),
        InvalidInput,
        "cu_seqlens_q has shape {:?}, but it must be [sequences + 1]: 0, then the running total of the lengths",
        queries.1.shape()
    );
    queries.typed(DType::I32, "")?;
    keys.like(queries)?;
    let on_host = queries.1.location() == Location::Host && keys.1.location() == Location::Host;
    let location = if on_host { Location::Host } else { device };
    let offsets = Offsets { queries: queries.at(location)?, keys: keys.at(location)? };
    let longest = match on_host {
        true => [longest(queries, "q", sizes.queries)?, longest(keys, "k", sizes.keys)?],
        false => [sizes.queries.min(1), sizes.keys.min(1)],
    };
    Ok(Packing { offsets, longest })
}

fn longest(Named(name, view): Named<'_, '_>, tensor: &str, tokens: usize) -> Result<usize> {
    let (mut previous, mut longest) = (0, 0);
    for (index, offset) in Operand::new(view).host_i32s().enumerate() {
        ensure!(index > 0 || offset == 0, InvalidInput, "{name} starts at {offset}; put a 0 first");
        ensure!(
            offset >= previous,
            InvalidInput,
            "{name} falls from {previous} to {offset} at index {index}; give running totals, not lengths"
        );
        longest = longest.max((offset - previous) as usize);
        previous = offset;
    }
    ensure!(
        previous as usize == tokens,
        InvalidInput,
        "{name} ends at {previous}, but {tensor} has {tokens} tokens; make the last offset the token count"
    );
    Ok(longest)
}
