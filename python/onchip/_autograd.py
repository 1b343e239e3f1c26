"""The derivatives of the native calls, and their direct link to PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from . import _calls
from ._arrays.torch import LIBRARY
from ._calls import Placement
from ._errors import UnsupportedError
from ._options import Options

NO_SECOND_DERIVATIVE = (
    "onchip.attention has no second derivative; use plain attention where one is needed"
)


def apply(function: Any, *arguments: Any) -> tuple[Any, ...]:
    """``function.apply``, with a type."""
    results: tuple[Any, ...] = function.apply(*arguments)
    return results


def backward_options(options: Options) -> Options:
    """Honours PyTorch's switch for determinism, as it stands when the backward pass runs."""
    return (*options[:-1], True) if torch.are_deterministic_algorithms_enabled() else options


def merge_gradients(
    parts: Sequence[Tensor], d_out: Tensor, d_lse: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """The gradients of the outputs and of the log-sum-exps, which `parts` has in that order."""
    count = len(parts) // 2
    outs, lses = parts[:count], torch.stack(list(parts[count:]))
    unseen = lses == -torch.inf
    weights = lses.masked_fill(unseen.all(0), 0).softmax(0).masked_fill(unseen, 0)
    wide = d_out.float()
    dots = torch.stack([(wide * out).sum(-1).mT for out in outs]).masked_fill(unseen, 0)
    d_lses = weights * (d_lse + dots - (weights * dots).sum(0))
    return [(wide * weight.mT.unsqueeze(-1)).to(d_out.dtype) for weight in weights], list(d_lses)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, placement: Placement, *arrays: Any) -> Any:
        q, k, v, *extras = arrays
        out, lse = _calls.attention(LIBRARY, q, k, v, extras, options, placement, True)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, *(a if isinstance(a, Tensor) else None for a in arrays))
        ctx.others = [None if isinstance(a, Tensor) else a for a in arrays]
        ctx.options, ctx.placement = options, placement
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        out, lse, *saved = ctx.saved_tensors
        arrays = [b if a is None else a for a, b in zip(saved, ctx.others, strict=True)]
        if d_out is None:
            d_out = torch.zeros_like(out)
        with_bias, _, _, with_sinks = ctx.needs_input_grad[5:9]
        options, given = backward_options(ctx.options), (out, lse, d_out, d_lse)
        gradients = _calls.attention_backward(
            LIBRARY, arrays, options, ctx.placement, given, with_bias, with_sinks
        )
        if is_grad_enabled():
            gradients = list(apply(Final, NO_SECOND_DERIVATIVE, gradients, *saved, d_out, d_lse))
        d_q, d_k, d_v, d_bias, d_sinks = gradients
        return None, None, d_q, d_k, d_v, d_bias, None, None, d_sinks, None, None, None


class Final(torch.autograd.Function):
    """Ties results to what they came from, so that their derivative is an error, not zero."""

    @staticmethod
    def forward(ctx: Any, reason: str, results: Sequence[Any], *sources: Tensor | None) -> Any:
        ctx.reason = reason
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise UnsupportedError(ctx.reason)


class Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placement: Placement, *parts: Tensor) -> Any:
        ctx.save_for_backward(*parts)
        count = len(parts) // 2
        return _calls.merge(LIBRARY, parts[:count], parts[count:], placement)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        d_outs, d_lses = merge_gradients(ctx.saved_tensors, d_out, d_lse)
        return None, *d_outs, *d_lses
