"""The shapes of results. Inputs that do not fit get an empty one, and then a native error."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

Shape = tuple[int, ...]

MISFIT: Shape = (0,)


def broadcast(a: Sequence[int], b: Sequence[int]) -> Shape:
    """As in NumPy."""
    return (*a,) if len(a) == len(b) and a == b else _joined((*a,), (*b,), ())


def matmul(a: Sequence[int], b: Sequence[int]) -> Shape:
    if len(a) < 2 or len(b) < 2 or a[-1] != b[-2]:
        return MISFIT
    if len(a) == len(b) == 2:
        return a[0], b[1]
    return _joined((*a,)[:-2], (*b,)[:-2], (a[-2], b[-1]))


def linear(x: Sequence[int], w: Sequence[int]) -> Shape:
    return (*(*x,)[:-1], w[0]) if x and len(w) == 2 and x[-1] == w[1] else MISFIT


@functools.lru_cache(maxsize=256)
def overlap(
    distance: int, a: Shape, a_strides: Shape | None, b: Shape, b_strides: Shape | None
) -> bool:
    """Whether `b`, which starts `distance` elements after `a`, has an element in common with it.

    It finds that out for row-major arrays, and for slices of one array that keep its strides.
    """
    if 0 in a or 0 in b or len(a) != len(b):
        return False
    if a_strides is None and b_strides is None:
        return -math.prod(b) < distance < math.prod(a)
    a_strides, b_strides = a_strides or _row_major(a), b_strides or _row_major(b)
    if a_strides != b_strides:
        return distance == 0
    # What is left of the distance after a whole number of steps along each axis, coarsest first.
    rests = {distance}
    for stride, a_size, b_size in sorted(
        zip(a_strides, a, b, strict=True), key=lambda x: -abs(x[0])
    ):
        steps = {(rest, rest // stride + up) for rest in rests for up in (0, 1) if stride}
        rests |= {rest - count * stride for rest, count in steps if -b_size < count < a_size}
    return 0 in rests


def _row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _joined(a: Shape, b: Shape, last: Shape) -> Shape:
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    pairs = list(zip(a, b, strict=True))
    if any(left != 1 and right != 1 and left != right for left, right in pairs):
        return MISFIT
    return *(right if left == 1 else left for left, right in pairs), *last
