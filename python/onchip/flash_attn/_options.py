"""From flash-attn's way of giving options to that of `onchip.attention`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._options import number, whole_number


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """A negative side of the window has no bound, and a cap that is not above 0 is none."""
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise TypeError("window_size must be a pair (left, right), with -1 for no bound") from None
    left = whole_number("the left side of window_size", left, -(2**63))
    right = whole_number("the right side of window_size", right, -(2**63))
    cap = number("softcap", softcap)
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": None if left < 0 and right < 0 else (max(left, -1), max(right, -1)),
        "softcap": None if cap <= 0 else cap,
        "alibi_slopes": alibi_slopes,
    }


def require_axes(name: str, tensor: Any, *axes: str | int) -> None:
    """Refuses anything but a tensor with these axes, of which a number is a fixed size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; give a PyTorch tensor")
    if tensor.ndim != len(axes) or any(
        isinstance(axis, int) and tensor.shape[index] != axis for index, axis in enumerate(axes)
    ):
        layout = ", ".join(map(str, axes))
        raise ValueError(f"{name} has shape {list(tensor.shape)}; give [{layout}]")


def require_indices(name: str, tensor: Any, *axes: str | int) -> None:
    """As `require_axes`. Sums and products of narrower indices would wrap around."""
    require_axes(name, tensor, *axes)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {tensor.dtype}; convert it to int32")
