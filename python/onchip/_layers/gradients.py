"""The derivatives of the layer's calls under PyTorch.

Products, RoPE and part of SwiGLU run onchip's kernels again; the rest is PyTorch's operations in
float32. All of it is differentiable in its turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import calls, weights
from .calls import Kernel

Run = Callable[[Kernel, tuple[Any, ...]], Any]
"""Makes another call where the forward one was made."""
Gradients = tuple[Tensor | None, ...]


class Step(NamedTuple):
    """What a formula knows of the forward call."""

    run: Run
    needs: Sequence[bool]
    kept: Sequence[Any]
    options: Sequence[Any]
    shapes: Sequence[Any]
    dtype: torch.dtype
    """That of the first array."""


class Derivative(NamedTuple):
    formula: Callable[..., Gradients]
    """Takes a `Step` and the results' gradients, and gives those of the leading arrays."""
    keeps: tuple[int, ...]
    """The tensors that it reads, counted through the arrays and then the results."""


def save(kernel: Kernel, ctx: Any, arguments: Sequence[Any], output: Any) -> None:
    """Keeps in `ctx` what `backward` will need."""
    count = len(kernel.arrays)
    tensors = *arguments[:count], *(output if isinstance(output, tuple) else (output,))
    ctx.save_for_backward(*(tensors[index] for index in DERIVATIVES[kernel.name].keeps))
    shapes = [None if array is None else array.shape for array in arguments[:count]]
    ctx.rest = arguments[count:], shapes, arguments[0].dtype
    if kernel is calls.QUANTIZED_LINEAR:
        ctx.weights = weights.find(arguments[count])


def backward(
    kernel: Kernel, ctx: Any, run: Run, needs: Sequence[bool], gradients: Sequence[Tensor]
) -> Gradients:
    """One gradient, or None, for each of `needs`."""
    found = DERIVATIVES[kernel.name].formula(
        Step(run, needs, ctx.saved_tensors, *ctx.rest), *gradients
    )
    return *found, *[None] * (len(needs) - len(found))


def _rows(x: Tensor) -> Tensor:
    return x.unsqueeze(0).flatten(0, -2)


def _column_sums(x: Tensor) -> Tensor:
    return _rows(x).sum(0, dtype=torch.float32)


def _matmul(step: Step, d_out: Tensor) -> Gradients:
    (a, b), narrow = step.kept, d_out.to(step.dtype)

    def product(left: Tensor, right: Tensor, shape: Any) -> Tensor:
        # What a broadcast axis sums is not rounded first.
        summed = shape[:-2] != d_out.shape[:-2]
        result: Tensor = step.run(calls.MATMUL, (left, right, None, summed, None))
        return result.sum_to_size(shape)

    return (
        product(narrow, b.mT, a.shape) if step.needs[0] else None,
        product(a.mT, narrow, b.shape) if step.needs[1] else None,
        _column_sums(d_out) if step.needs[2] else None,
    )


def _linear(step: Step, d_out: Tensor) -> Gradients:
    (x, w), narrow = step.kept, d_out.to(step.dtype)
    plainly = None, False, None
    return (
        step.run(calls.LINEAR, (narrow, w.mT, *plainly)) if step.needs[0] else None,
        step.run(calls.MATMUL, (_rows(narrow).mT, _rows(x), *plainly)) if step.needs[1] else None,
        _column_sums(d_out) if step.needs[2] else None,
    )


def _quantized_linear(step: Step, d_out: Tensor) -> Gradients:
    """Rounding the activations counts as the identity."""
    d_x = None
    if step.needs[0]:
        w = step.run(calls.DEQUANTIZE, (d_out.detach(), step.options[0])).to(step.dtype)
        d_x = step.run(calls.LINEAR, (d_out.to(step.dtype), w.mT, None, False, None))
    return d_x, _column_sums(d_out) if step.needs[1] else None


def _norm(step: Step, d_out: Tensor, d_sum: Tensor | None = None) -> Gradients:
    (x, weight), (centred, eps) = (kept.float() for kept in step.kept), step.options[:2]
    if centred:
        x = x - x.mean(-1, keepdim=True)
    inverse = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit, d_x = x * inverse, None
    if step.needs[0] or step.needs[3]:
        d_unit = d_out * weight
        d_x = d_unit - unit * (d_unit * unit).mean(-1, keepdim=True)
        if centred:
            d_x = d_x - d_unit.mean(-1, keepdim=True)
        d_x = (d_x * inverse if d_sum is None else d_x * inverse + d_sum).to(step.dtype)
    return (
        d_x if step.needs[0] else None,
        _column_sums(d_out * unit) if step.needs[1] else None,
        _column_sums(d_out) if step.needs[2] else None,
        d_x if step.needs[3] else None,
    )


def _softmax(step: Step, d_out: Tensor) -> Gradients:
    out = step.kept[0].float()
    weighted = out * d_out
    return (weighted - out * weighted.sum(-1, keepdim=True),)


def _silu_slope(x: Tensor) -> Tensor:
    x = x.float()
    return x.sigmoid() * (1 + x * (-x).sigmoid())


def _silu(step: Step, d_out: Tensor) -> Gradients:
    return (_silu_slope(step.kept[0]) * d_out,)


def _swiglu(step: Step, d_out: Tensor) -> Gradients:
    gate, up = step.kept
    return (
        _silu_slope(gate) * up * d_out if step.needs[0] else None,
        step.run(calls.SWIGLU, (gate, d_out)) if step.needs[1] else None,
    )


def _add(step: Step, d_out: Tensor) -> Gradients:
    return tuple(d_out.sum_to_size(step.shapes[i]) if step.needs[i] else None for i in (0, 1))


def _mul(step: Step, d_out: Tensor) -> Gradients:
    def gradient(index: int) -> Any:
        return step.run(calls.MUL, (d_out, step.kept[1 - index])).sum_to_size(step.shapes[index])

    return tuple(gradient(index) if step.needs[index] else None for index in (0, 1))


def _rope(step: Step, d_out: Tensor) -> Gradients:
    """The transpose of a turn is the turn back, with the same gain."""
    return (step.run(calls.ROPE, (d_out, -step.kept[0].long(), *step.options[:4])),)


DERIVATIVES = {
    "matmul": Derivative(_matmul, (0, 1)),
    "linear": Derivative(_linear, (0, 1)),
    "quantized_linear": Derivative(_quantized_linear, ()),
    "norm": Derivative(_norm, (0, 1)),
    "add_norm": Derivative(_norm, (5, 1)),
    "softmax": Derivative(_softmax, (1,)),
    "silu": Derivative(_silu, (0,)),
    "swiglu": Derivative(_swiglu, (0, 1)),
    "add": Derivative(_add, ()),
    "mul": Derivative(_mul, (0, 1)),
    "rope": Derivative(_rope, (1,)),
}
