"""Options as operators take them: flat, with tensors in the place of lists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arrays.base import LARGEST_INDEX
from .._calls import EXTRA_NAMES, Extras, Placement
from .._devices import current_limits
from .._options import Options, whole_number

SCHEMA = (
    ", ".join(f"Tensor? {name}" for name in EXTRA_NAMES)
    + ", bool causal, bool top_left, SymInt? window_left, SymInt? window_right, float? scale"
    + ", float? softcap, float dropout, SymInt seed_number, bool deterministic, str? run_on"
)
"""What every kind of attention takes, after its own arguments."""
COUNT = SCHEMA.count(",") + 1


def flatten(extras: Extras, options: Options, device: str | None) -> tuple[Any, ...]:
    """The arguments of `SCHEMA`."""
    causal, top_left, (left, right), scale, softcap, dropout, seed, deterministic = options
    offsets = indices("cu_seqlens_q", extras[-2]), indices("cu_seqlens_k", extras[-1])
    signed = seed if seed < 2**63 else seed - 2**64
    numbers = causal, top_left, left, right, scale, softcap, dropout, signed, deterministic
    return *extras[:-2], *offsets, *numbers, device


def unflatten(arguments: Sequence[Any]) -> tuple[Extras, Options, Placement]:
    """Undoes `flatten`, with the limits that are now in force."""
    extras, numbers = arguments[: len(EXTRA_NAMES)], arguments[len(EXTRA_NAMES) :]
    causal, top_left, left, right, scale, softcap, dropout, seed, deterministic, device = numbers
    options = causal, top_left, (left, right), scale, softcap, dropout, seed % 2**64, deterministic
    return extras, options, (device, current_limits())


def indices(name: str, given: Any) -> Tensor | None:
    """Offsets, lengths or a page table. What was no tensor becomes one on the host."""
    if given is None or isinstance(given, Tensor):
        return given
    if hasattr(given, "shape"):
        return torch.as_tensor(given, device="cpu")
    if name != "page_table":
        return torch.tensor(_row(name, given), dtype=torch.int64, device="cpu")
    rows = [_row(name, row) for row in given]
    width = max([0, *(len(row) for row in rows)])
    padded = [row + [-1] * (width - len(row)) for row in rows]
    return torch.tensor(padded, dtype=torch.int64, device="cpu").view(len(rows), width)


def _row(name: str, entries: Any) -> list[int]:
    return [whole_number(f"an entry of {name}", entry, -LARGEST_INDEX) for entry in entries]
