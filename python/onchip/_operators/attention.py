"""``onchip::attention`` and ``onchip::attention_backward``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _autocast, _autograd, _calls, _offsets
from .._arrays.torch import LIBRARY
from .._calls import EXTRA_NAMES, Extras
from .._devices import current_limits, use_limits
from .._options import Options
from . import arguments, define

_TENSORS = 3 + len(EXTRA_NAMES)
_BIAS, _SINKS = (3 + EXTRA_NAMES.index(name) for name in ("bias", "sinks"))


def attention(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, device: str | None
) -> tuple[Any, ...]:
    """Returns the output and the log-sum-exp."""
    flat = arguments.flatten(extras, options, device)
    results: tuple[Any, ...] = define.call(_FORWARD, _FORWARD_FUNCTION, q, k, v, *flat)
    return results


def empty_results(q: Tensor, value_dim: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """An output and a log-sum-exp for these queries."""
    out = q.new_empty((*q.shape[:-1], *value_dim), dtype=dtype)
    return out, q.new_empty(_calls.lse_shape(tuple(q.shape)), dtype=torch.float32)


def output_dtype(q: Tensor) -> torch.dtype:
    """The output's type, unless another is asked for."""
    return torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype


def _forward(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    extras, options, placement = arguments.unflatten(flat)
    extras = _offsets.within(LIBRARY, extras)
    return _calls.attention(LIBRARY, q, k, v, extras, options, placement, True)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    return empty_results(q, v.shape[-1:], output_dtype(q))


def _backward(*inputs: Any) -> tuple[Tensor, ...]:
    given, wanted, qkv = inputs[:4], inputs[4:6], inputs[6:9]
    extras, options, placement = arguments.unflatten(inputs[9:])
    arrays = *qkv, *_offsets.within(LIBRARY, extras)
    options = _autograd.backward_options(options)
    gradients = _calls.attention_backward(LIBRARY, arrays, options, placement, given, *wanted)
    # An operator cannot return None.
    return tuple(qkv[0].new_empty(0) if gradient is None else gradient for gradient in gradients)


def _fake_backward(*inputs: Any) -> tuple[Tensor, ...]:
    (with_bias, with_sinks), forward = inputs[4:6], inputs[6:]
    bias, sinks = forward[_BIAS] if with_bias else None, forward[_SINKS] if with_sinks else None
    sources = *forward[:3], bias, sinks
    return tuple(forward[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in sources)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.numbers, ctx.limits = inputs[_TENSORS:], current_limits()


def _derivative(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    given = out, lse, torch.zeros_like(out) if d_out is None else d_out, d_lse
    wanted = ctx.needs_input_grad[_BIAS], ctx.needs_input_grad[_SINKS]
    with use_limits(ctx.limits):
        found = define.call(_BACKWARD, _BACKWARD_FUNCTION, *given, *wanted, *tensors, *ctx.numbers)
    gradients = [*found[:3], *[None] * arguments.COUNT]
    for index, is_wanted, gradient in zip((_BIAS, _SINKS), wanted, found[3:], strict=True):
        gradients[index] = gradient if is_wanted else None
    return tuple(gradients)


def _is_batch_first(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> bool:
    """Dropout hashes the batch entry, so it would change if batches were joined."""
    extras, options, _ = arguments.unflatten(flat)
    same_batch = q.ndim == k.ndim == v.ndim == 5 and q.shape[1] == k.shape[1] == v.shape[1]
    return same_batch and not options[5] and all(extra is None for extra in extras)


_FORWARD = define.define(
    f"attention(Tensor q, Tensor k, Tensor v, {arguments.SCHEMA}) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
)
_FORWARD_FUNCTION = define.differentiate(_FORWARD, _derivative, _save)
define.autocast(_FORWARD, lambda q, k, v, *flat: (*_autocast.convert_inputs(q, k, v), *flat))
define.vectorise(_FORWARD, _is_batch_first)

_BACKWARD = define.define(
    "attention_backward(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool with_bias, "
    f"bool with_sinks, Tensor q, Tensor k, Tensor v, {arguments.SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
_BACKWARD_FUNCTION = define.refuse_derivative(_BACKWARD, _autograd.NO_SECOND_DERIVATIVE)
define.vectorise(_BACKWARD, lambda *inputs: _is_batch_first(*inputs[6:]))
