"""Joins the native calls to PyTorch's autograd. Imported when the first tensor is seen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _calls
from ._arrays.torch import LIBRARY
from ._calls import EXTRA_NAMES, Extras, Placement
from ._errors import UnsupportedError
from ._options import Options

Results = tuple[Any, Any]

_NO_EXTRAS = (None,) * len(EXTRA_NAMES)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras | None,
    options: Options,
    placement: Placement,
    with_lse: bool,
) -> Results:
    if is_dynamo_compiling():
        return _untraced(attention, q, k, v, extras, options, placement, with_lse)
    if not _is_tracked((q, k, v) if extras is None else (q, k, v, *extras)):
        return _calls.attention(LIBRARY, q, k, v, extras, options, placement, with_lse)
    extras = extras or _NO_EXTRAS
    if is_grad_enabled() and getattr(extras[2], "requires_grad", False):
        raise UnsupportedError(
            "alibi_slopes requires a gradient, which onchip does not give; "
            "detach it, or pass the distances times the slopes as bias"
        )
    return _apply(_Attention, options, placement, q, k, v, *extras)


def merge(outs: Sequence[Any], lses: Sequence[Any], placement: Placement) -> Results:
    if is_dynamo_compiling():
        return _untraced(merge, outs, lses, placement)
    if not _is_tracked((*outs, *lses)):
        return _calls.merge(LIBRARY, outs, lses, placement)
    return _apply(_Merge, placement, *outs, *lses)


def infer(function: Callable[..., Any], arrays: Sequence[Any], arguments: Sequence[Any]) -> Any:
    """Calls something that has no derivative, unless one of `arrays` asks for one."""
    if is_dynamo_compiling():
        return _untraced(infer, function, arrays, arguments)
    if _is_tracked(arrays):
        raise UnsupportedError(
            "a tensor requires a gradient, but KV caches, scales, rope= and batch_invariant are "
            "for inference and give none; call under torch.no_grad(), or detach it"
        )
    return function(*arguments)


def _untraced(function: Any, *arguments: Any) -> Results:
    """Keeps torch.compile out: it cannot see that a native call writes through addresses."""
    disable: Callable[[Any], Callable[..., Results]] = torch.compiler.disable
    return disable(function)(*arguments)


def _is_tracked(arrays: Sequence[Any]) -> bool:
    """Whether a call has to go through autograd, which costs more than all the rest of it."""
    if is_grad_enabled():
        for array in arrays:
            if array is not None and getattr(array, "requires_grad", False):
                return True
    # Tangents of forward-mode differentiation must be refused there, not dropped here.
    return getattr(forward_ad, "_current_level", -1) >= 0


def _apply(function: Any, *arguments: Any) -> Results:
    results: Results = function.apply(*arguments)
    return results


class _Attention(torch.autograd.Function):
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
        options = ctx.options
        if torch.are_deterministic_algorithms_enabled():
            options = (*options[:-1], True)
        with_bias, _, _, with_sinks = ctx.needs_input_grad[5:9]
        given = out, lse, d_out, d_lse
        gradients = _calls.attention_backward(
            LIBRARY, arrays, options, ctx.placement, given, with_bias, with_sinks
        )
        if is_grad_enabled():
            sources = [t for t in (*saved, d_out, d_lse) if t is not None]
            gradients = list(_apply(_Final, gradients, *sources))
        d_q, d_k, d_v, d_bias, d_sinks = gradients
        return None, None, d_q, d_k, d_v, d_bias, None, None, d_sinks, None, None, None


class _Final(torch.autograd.Function):
    """Ties gradients to what they came from, so that a second derivative is an error, not zero."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *sources: Tensor) -> Any:
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise UnsupportedError(
            "onchip.attention has no second derivative; use plain attention where one is needed"
        )


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placement: Placement, *parts: Tensor) -> Any:
        ctx.save_for_backward(*parts)
        count = len(parts) // 2
        return _calls.merge(LIBRARY, parts[:count], parts[count:], placement)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        parts = ctx.saved_tensors
        count = len(parts) // 2
        outs, lses = parts[:count], torch.stack(parts[count:])
        unseen = lses == -torch.inf
        weights = lses.masked_fill(unseen.all(0), 0).softmax(0).masked_fill(unseen, 0)
        wide = d_out.float()
        dots = torch.stack([(wide * out).sum(-1).mT for out in outs]).masked_fill(unseen, 0)
        d_lses = weights * (d_lse + dots - (weights * dots).sum(0))
        d_outs = [(wide * weight.mT.unsqueeze(-1)).to(d_out.dtype) for weight in weights]
        return None, *d_outs, *d_lses
