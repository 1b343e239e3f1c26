"""Keeps PyTorch's compiler from misplacing a view that an operator writes."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from .._errors import UnsupportedError

_share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]


def protect(view: Any) -> None:
    """Takes a tensor in the shape function of an operator that writes it."""
    if any(_share_storage(x, view) and x.storage_offset() != 0 for x in _inputs(view)):
        raise UnsupportedError(
            "a cache enters compiled code as a view into a larger tensor, which PyTorch may write "
            "in the wrong place; pass that whole and index it inside, or give each cache its own"
        )
    _fix_offset(view)


def _inputs(fake: Any) -> list[torch.Tensor]:
    """Those of the graph that is being traced, if one is."""
    shapes = getattr(getattr(fake, "fake_mode", None), "shape_env", None)
    tracked = getattr(shapes, "tracked_fakes", None) or []
    return [x.fake for x in tracked if isinstance(x.fake, torch.Tensor)]


def _fix_offset(view: Any) -> None:
    """Makes the compiler hold a view's offset constant, and each size that goes into it.

    Inductor takes a written view's symbolic offset for 0, so ``kv[1]`` would land on ``kv[0]``.
    """
    offset = view.storage_offset()
    if symbols := free_symbols(offset):
        for size in (*view.shape, *reversed(view.stride()), offset):
            if free_symbols(size) <= symbols:
                int(size)
