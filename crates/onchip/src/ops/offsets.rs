//! Checks the offsets of a packed batch.

use super::addressing::indices;
use super::operand::Named;
use crate::error::{Result, ensure};
use crate::spec::call::Operand;
use crate::tensor::Location;

/// Checks the offsets into the `tokens` of `tensor`, and gives the most that one sequence has. Offsets that
/// the host cannot see count as 1 (or 0) for that.
pub(super) fn check(
    offsets: Named<'_, '_>,
    tensor: &str,
    tokens: usize,
    device: Location,
) -> Result<(Operand, usize)> {
    let Named(name, view) = offsets;
    ensure!(
        matches!(view.shape(), &[count] if count > 0),
        InvalidInput,
        "{name} has shape {:?}, but it must be [sequences + 1]: 0, then the running total of the lengths",
        view.shape()
    );
    let operand = indices(offsets, device)?;
    let on_host = operand.location == Location::Host;
    Ok((operand, if on_host { longest(offsets, tensor, tokens)? } else { tokens.min(1) }))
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
