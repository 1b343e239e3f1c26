//! Checks a pair of keys and values against each other.

use super::operand::Named;
use crate::error::{Result, ensure};
use crate::spec::call::Operand;
use crate::tensor::{KvFormat, KvView, Location};

/// A number of axes, and what they are.
pub(super) type Axes = (usize, &'static str);

pub(super) const CACHE_AXES: Axes =
    (4, "it must be [batch, tokens, heads, head size], or [pages, page size, heads, head size]");

pub(super) struct Stored {
    pub format: KvFormat,
    /// The head sizes of the keys and of the values.
    pub sizes: [usize; 2],
    pub codes: [Operand; 2],
    pub block_scales: Option<[Operand; 2]>,
}

pub(super) fn check(
    pair: [(&str, &KvView<'_>); 2],
    (rank, axes): Axes,
    device: Location,
) -> Result<Stored> {
    for (name, tensor) in pair {
        let shape = tensor.codes.shape();
        ensure!(shape.len() == rank, InvalidInput, "{name} has shape {shape:?}, but {axes}");
    }
    let [(k_name, k), (v_name, v)] = pair;
    let ((format, head_dim), (v_format, value_dim)) = (k.check(k_name)?, v.check(v_name)?);
    ensure!(
        format == v_format && k.scales.is_some() == v.scales.is_some(),
        WrongType,
        "{v_name} is {v_format} and {k_name} is {format}; store them alike, both with block scales or neither"
    );
    let (k_shape, v_shape) = (k.codes.shape(), v.codes.shape());
    ensure!(
        rank == 3 || k_shape[0] == v_shape[0],
        InvalidInput,
        "{k_name} {k_shape:?} and {v_name} {v_shape:?} differ in batch size or pages (the first axis); make them equal"
    );
    ensure!(
        k_shape[..rank - 1] == v_shape[..rank - 1],
        InvalidInput,
        "{k_name} {k_shape:?} and {v_name} {v_shape:?} differ before the last axis; give {v_name} one row for each key and head of {k_name}"
    );
    let scales = |scales| Named("a tensor of block scales", scales).at(device);
    Ok(Stored {
        format,
        sizes: [head_dim, value_dim],
        codes: [Named(k_name, &k.codes).at(device)?, Named(v_name, &v.codes).at(device)?],
        block_scales: k
            .scales
            .as_ref()
            .zip(v.scales.as_ref())
            .map(|(k, v)| Ok::<_, crate::Error>([scales(k)?, scales(v)?]))
            .transpose()?,
    })
}
