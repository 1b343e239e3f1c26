"""Norms, softmax and elementwise operations. All compute in float32, and round once."""

from __future__ import annotations

from typing import Any, TypeVar, overload

from .._options import number
from . import calls
from .dispatch import run

Array = TypeVar("Array")


@overload
def rms_norm(
    x: Array, weight: Any, eps: float = ..., *, residual: None = None, device: Any = None
) -> Array: ...
@overload
def rms_norm(
    x: Array, weight: Any, eps: float = ..., *, residual: Array, device: Any = None
) -> tuple[Array, Array]: ...
def rms_norm(
    x: Any, weight: Any, eps: float = 1e-6, *, residual: Any = None, device: Any = None
) -> Any:
    """``x / sqrt(mean(x**2) + eps) * weight``, along the last axis.

    Args:
        x: float32, float16 or bfloat16.
        weight: One for each element of a row, in any of those types.
        eps: What is added under the root.
        residual: An array like `x`. The norm is then that of ``x + residual``, rounded to their
            type, and the call returns ``(out, x + residual)``.
        device: Sends host arrays to this device, and the results back.
    """
    kernel = calls.NORM if residual is None else calls.ADD_NORM
    return run(kernel, (x, weight, None, residual, False, number("eps", eps)), device)


@overload
def layer_norm(
    x: Array,
    weight: Any,
    bias: Any = None,
    eps: float = ...,
    *,
    residual: None = None,
    device: Any = None,
) -> Array: ...
@overload
def layer_norm(
    x: Array,
    weight: Any,
    bias: Any = None,
    eps: float = ...,
    *,
    residual: Array,
    device: Any = None,
) -> tuple[Array, Array]: ...
def layer_norm(
    x: Any,
    weight: Any,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    residual: Any = None,
    device: Any = None,
) -> Any:
    """``(x - mean) / sqrt(variance + eps) * weight + bias``. The rest is as for `rms_norm`."""
    kernel = calls.NORM if residual is None else calls.ADD_NORM
    return run(kernel, (x, weight, bias, residual, True, number("eps", eps)), device)


def softmax(x: Array, *, device: Any = None) -> Array:
    """``exp(x) / sum(exp(x))``, along the last axis. A row of nothing but -inf gives zeros."""
    result: Array = run(calls.SOFTMAX, (x,), device)
    return result


def silu(x: Array, *, device: Any = None) -> Array:
    """``x / (1 + exp(-x))``."""
    result: Array = run(calls.SILU, (x,), device)
    return result


def swiglu(gate: Array, up: Array, *, device: Any = None) -> Array:
    """``silu(gate) * up``, for arrays of one shape and type."""
    result: Array = run(calls.SWIGLU, (gate, up), device)
    return result


def add(a: Array, b: Array, *, device: Any = None) -> Array:
    """``a + b``, for arrays of one type that broadcast as in NumPy."""
    result: Array = run(calls.ADD, (a, b), device)
    return result


def mul(a: Array, b: Array, *, device: Any = None) -> Array:
    """``a * b``, for arrays of one type that broadcast as in NumPy."""
    result: Array = run(calls.MUL, (a, b), device)
    return result
