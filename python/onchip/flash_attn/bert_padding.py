"""From a padded batch to sequences laid end to end, and back. Each function is differentiable."""

from __future__ import annotations

import torch
from torch import Tensor

from ._options import require_axes

__all__ = ["index_first_axis", "index_put_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """So many rows of zeros, but for `values` at `indices`."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Drops the padding of a batch. On a GPU, the host waits to learn the sizes.

    Args:
        hidden_states: ``[batch, tokens, ...]``.
        attention_mask: ``[batch, tokens]``, not 0 at the real tokens.
        unused_mask: Likewise, at the slots that are kept although they hold no token.

    Returns:
        The kept rows, their indices among all ``batch * tokens``, their offsets as `cu_seqlens`,
        the most that a sequence has, and each sequence's count of real tokens.
    """
    require_axes("attention_mask", attention_mask, *hidden_states.shape[:2])
    kept = real = attention_mask.bool()
    if unused_mask is not None:
        require_axes("unused_mask", unused_mask, *real.shape)
        kept = real | unused_mask.bool()
    lengths = torch.cat([kept.new_zeros(1, dtype=torch.int64), kept.sum(1)])
    (indices,) = kept.flatten().nonzero(as_tuple=True)
    rows = index_first_axis(hidden_states.flatten(0, 1), indices)
    return rows, indices, lengths.cumsum(0).int(), int(lengths.max()), real.sum(1).int()


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])
