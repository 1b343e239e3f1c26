"""Turning queries and new keys by the caller's tables of cosines and sines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._options import require_axes


def refuse_lone_tables(cos: Any, sin: Any) -> None:
    if cos is not None or sin is not None:
        raise ValueError(
            "rotary_cos and rotary_sin turn new keys, but there are none; give k and v"
        )


def check_tables(cos: Any, sin: Any, capacity: int, head_dim: int) -> tuple[Tensor, Tensor]:
    require_axes("rotary_cos", cos, "positions", "rotary_dim / 2")
    require_axes("rotary_sin", sin, *cos.shape)
    if cos.shape[0] < capacity or 2 * cos.shape[1] > head_dim:
        raise ValueError(
            f"rotary_cos has shape {list(cos.shape)}; give at least {capacity} positions, which a "
            f"sequence has room for, and at most {head_dim // 2} angles, which is half a head"
        )
    return cos, sin


def rotate(x: Tensor, tables: Sequence[Tensor], positions: Tensor, interleaved: bool) -> Tensor:
    """Tables may hold any angles, so the kernels' own RoPE cannot stand in for them."""
    count, pairs = tables[0].shape
    # A wrong length on a GPU must not read outside the tables.
    positions = positions.clamp(0, count - 1)
    cos, sin = (table[positions][:, :, None].float() for table in tables)
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b, turned = x[..., first], x[..., second], x.clone()
    turned[..., first] = torch.addcmul(a * cos, b, sin, value=-1)
    turned[..., second] = torch.addcmul(a * sin, b, cos)
    return turned
