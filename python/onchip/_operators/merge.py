"""``onchip::merge``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _autograd, _calls
from .._arrays.torch import LIBRARY
from .._devices import current_limits
from . import define
from .attention import empty_results


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], device: str | None) -> tuple[Any, ...]:
    """Returns the output and the log-sum-exp."""
    if define.is_transformed():
        stacked = torch.stack(list(outs)), torch.stack(list(lses))
        return _autograd.apply(_STACKED_FUNCTION, *stacked, device)
    return tuple(_MERGE(list(outs), list(lses), device))


def _run(outs: Sequence[Tensor], lses: Sequence[Tensor], device: str | None) -> Any:
    return _calls.merge(LIBRARY, outs, lses, (device, current_limits()))


def _fake(outs: Sequence[Tensor], lses: Sequence[Tensor], device: str | None) -> Any:
    return empty_results(outs[0], outs[0].shape[-1:], outs[0].dtype)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _derivative(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Any, ...]:
    return *_autograd.merge_gradients(ctx.saved_tensors, d_out, d_lse), None


def _save_stacked(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])


def _stacked_derivative(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Any, ...]:
    outs, lses = ctx.saved_tensors
    return *map(torch.stack, _autograd.merge_gradients((*outs, *lses), d_out, d_lse)), None


_MERGE = define.define(
    "merge(Tensor[] outs, Tensor[] lses, str? run_on) -> (Tensor, Tensor)", _run, _fake
)
define.differentiate(_MERGE, _derivative, _save)

# The transforms of torch.func do not look inside lists.
_STACKED = define.define(
    "merge_stacked(Tensor outs, Tensor lses, str? run_on) -> (Tensor, Tensor)", _run, _fake
)
_STACKED_FUNCTION = define.differentiate(_STACKED, _stacked_derivative, _save_stacked)
define.vectorise(_STACKED)
