"""The section of cpu.py that times integer products beside onchip's own float32 ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

import onchip
from report import Results, Row, last_kernel, rates
from timing import Timer
from workload import Inputs, Shape, bind, ours

MOST_RELATIVE_ERROR = 0.04


def run(
    results: Results,
    timer: Timer,
    shapes: Sequence[Shape],
    inputs: Callable[[Shape], Inputs],
    **limits: Any,
) -> None:
    def integers(shape: Shape, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with onchip.device_options(**limits):
            return onchip.attention(q, k, v, causal=shape.causal, compute="int8")

    def measure(shape: Shape) -> Row:
        tensors = inputs(shape)
        sides = functools.partial(integers, shape), ours(shape, **limits)
        calls = [bind(side, tensors) for side in sides]
        (exact,), (rounded,) = calls[1](), calls[0]()
        kernel, error = last_kernel(), float((rounded - exact).norm() / exact.norm())
        if not error <= MOST_RELATIVE_ERROR:
            raise AssertionError(f"the relative error is {error:.3f}")
        row = rates(timer.medians(calls), [shape.flops()] * 2, error / MOST_RELATIVE_ERROR)
        return row | {"kernel": kernel}

    results.table("int8", "beside onchip in float32, with the error against that", shapes, measure)
