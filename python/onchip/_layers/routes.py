"""Chooses the way of a layer's call on PyTorch's tensors, as `_routes` does for attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from .. import _autocast, _autograd
from .._arrays.torch import LIBRARY
from .._calls import Placement
from .._errors import WrappedTensorError
from .._routes import is_tracked, is_watched, untraced
from . import calls, gradients
from .calls import Kernel

AUTOCAST_ARRAYS = {"matmul": 2, "linear": 2, "quantized_linear": 1}
"""How many leading arrays of a call autocast converts. The others compute in float32."""


def route(kernel: Kernel, arguments: tuple[Any, ...], placement: Placement) -> Any:
    """Goes straight to the native half unless autograd or something else has to see the call."""
    if is_dynamo_compiling():
        return untraced(route, kernel, arguments, placement)
    if _is_any_autocast_enabled():
        arguments = autocast(kernel, arguments)
    if not is_watched():
        try:
            if not is_tracked(arguments[: len(kernel.arrays)]):
                return kernel.call(LIBRARY, placement, *arguments)
            if kernel is calls.ROPE_IN_PLACE:
                return _turn_and_copy(route, arguments, placement)
            return _autograd.apply(_Layer, kernel, placement, *arguments)
        except WrappedTensorError:
            pass
    return through_operator(kernel, arguments, placement[0])


def through_operator(kernel: Kernel, arguments: tuple[Any, ...], device: str | None) -> Any:
    """Makes the call as one of ``torch.ops.onchip``."""
    from .._operators import layers

    if kernel.name == "rope_in_place":
        return _turn_and_copy(through_operator, arguments, device)
    return layers.call(kernel.name, *arguments, device)


def autocast(kernel: Kernel, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments, with the factors of a product in the type that autocast asks for."""
    count = AUTOCAST_ARRAYS.get(kernel.name, 0)
    return *map(_autocast.convert, arguments[:count]), *arguments[count:]


def _turn_and_copy(way: Any, arguments: tuple[Any, ...], place: Any) -> None:
    """RoPE in place, by steps whose derivatives PyTorch knows."""
    q, k, *rest = arguments
    if q is k:
        raise ValueError("q and k are one tensor; give each its own memory")
    turned = [way(calls.ROPE, (x, *rest), place) for x in (q, k)]
    q.copy_(turned[0])
    k.copy_(turned[1])


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, placement: Placement, *arguments: Any) -> Any:
        output = kernel.call(LIBRARY, placement, *arguments)
        gradients.save(kernel, ctx, arguments, output)
        ctx.kernel, ctx.placement = kernel, placement
        return output

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        def run(kernel: Kernel, arguments: tuple[Any, ...]) -> Any:
            return route(kernel, arguments, ctx.placement)

        return (
            None,
            None,
            *gradients.backward(ctx.kernel, ctx, run, ctx.needs_input_grad[2:], given),
        )
