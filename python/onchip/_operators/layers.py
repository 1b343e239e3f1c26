"""The layer's operators: ``onchip::matmul``, ``onchip::norm`` and the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._arrays.torch import LIBRARY
from .._devices import current_limits
from .._layers import calls, gradients, routes, shapes, weights
from .._layers.calls import Kernel
from . import define

_DEFINED: dict[str, tuple[Any, Any]] = {}


def call(name: str, *arguments: Any) -> Any:
    """Calls the operator of a kernel. The last argument is the caller's ``device=``."""
    return define.call(*_DEFINED[name], *arguments)


def _define(
    kernel: Kernel, parameters: str, fake: Callable[..., Any], results: str = "Tensor"
) -> None:
    def run(*arguments: Any) -> Any:
        return kernel.call(LIBRARY, (arguments[-1], current_limits()), *arguments[:-1])

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        gradients.save(kernel, ctx, inputs, output)
        ctx.run_on = inputs[-1]

    def backward(ctx: Any, *given: Tensor) -> Any:
        def again(other: Kernel, arguments: tuple[Any, ...]) -> Any:
            return call(other.name, *arguments, ctx.run_on)

        return gradients.backward(kernel, ctx, again, ctx.needs_input_grad, given)

    schema = f"{kernel.name}({parameters}, str? run_on) -> {results}"
    operator = define.define(schema, run, fake, waits=kernel is calls.DEQUANTIZE)
    if kernel.name in gradients.DERIVATIVES:
        function = define.differentiate(operator, backward, save)
    else:
        function = define.refuse_derivative(operator, "quantised weights have no gradient")
    if kernel.name in routes.AUTOCAST_ARRAYS:
        define.autocast(operator, lambda *arguments: routes.autocast(kernel, arguments))
    define.vectorise(operator)
    _DEFINED[kernel.name] = operator, function


def _product(
    left: Tensor, right: Sequence[int], shape_of: Callable[..., Any], f32_out: bool
) -> Tensor:
    shape = shape_of(left.shape, right)
    if shape is shapes.MISFIT:
        raise ValueError(
            f"shapes {list(left.shape)} and {list(right)} do not fit; check their order"
        )
    return left.new_empty(shape, dtype=torch.float32 if f32_out else left.dtype)


def _like(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


_PRODUCT = "bool f32_out, int[]? tiles"
_NORM = "Tensor x, Tensor weight, Tensor? bias, Tensor? residual, bool centred, float eps"

_define(
    calls.MATMUL,
    f"Tensor a, Tensor b, Tensor? bias, {_PRODUCT}",
    lambda a, b, bias, f32_out, *_: _product(a, b.shape, shapes.matmul, f32_out),
)
_define(
    calls.LINEAR,
    f"Tensor x, Tensor w, Tensor? bias, {_PRODUCT}",
    lambda x, w, bias, f32_out, *_: _product(x, w.shape, shapes.linear, f32_out),
)
_define(
    calls.QUANTIZED_LINEAR,
    f"Tensor x, Tensor? bias, str key, {_PRODUCT}, bool int8_activations",
    lambda x, bias, key, f32_out, *_: _product(x, weights.find(key).shape, shapes.linear, f32_out),
)
_define(
    calls.DEQUANTIZE,
    "Tensor like, str key",
    lambda like, key, _: like.new_empty(weights.find(key).shape, dtype=torch.float32),
)
_define(calls.NORM, _NORM, _like)
_define(calls.ADD_NORM, _NORM, lambda x, *_: (_like(x), _like(x)), "(Tensor, Tensor)")
_define(calls.SOFTMAX, "Tensor x", _like)
_define(calls.SILU, "Tensor x", _like)
_define(calls.SWIGLU, "Tensor gate, Tensor up", _like)
for _kernel in (calls.ADD, calls.MUL):
    _define(
        _kernel, "Tensor a, Tensor b", lambda a, b, _: _product(a, b.shape, shapes.broadcast, False)
    )
_define(
    calls.ROPE,
    "Tensor x, Tensor positions, int? rotary_dim, float? base, bool interleaved, str scaling",
    _like,
)
