"""The layer's native calls on arrays of any library, with no autograd.

Each takes a library and a placement, then its arrays, then options of the plain types that an
operator of PyTorch's can carry.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _calls, _native
from .._arrays.base import DTYPE, LOCATION, SHAPE, Library, Raw
from .._calls import Placement, find_queue
from .._rope import Rope
from . import shapes, weights

Tiles = Sequence[int] | None
"""Rows, columns, depth, stages and warps. The device fits those that are 0."""
RopeOptions = tuple[int | None, float | None, bool, str]
"""The rotary size, the base, whether pairs are interleaved, and the scaling dict as its repr."""

_FLOATS = frozenset(("f32", "f16", "bf16"))


class Kernel(NamedTuple):
    """One of the calls. Its first array is never None."""

    name: str
    arrays: tuple[str, ...]
    call: Callable[..., Any]


def _first(library: Library, name: str, array: Any) -> Raw:
    raw = library.describe(name, array)
    if raw[DTYPE] not in _FLOATS:
        raise TypeError(f"{name} is {raw[DTYPE]}; convert it to float32, float16 or bfloat16")
    return raw


def _optional(library: Library, name: str, array: Any) -> Raw | None:
    return None if array is None else library.describe(name, array)


def _matmul(
    library: Library, placement: Placement, a: Any, b: Any, bias: Any, f32_out: bool, tiles: Tiles
) -> Any:
    a, b, bias = _first(library, "a", a), library.describe("b", b), _optional(library, "bias", bias)
    out = library.empty(a, shapes.matmul(a[SHAPE], b[SHAPE]), "f32" if f32_out else a[DTYPE])
    _calls.last_report = _native.matmul(find_queue(library, a, placement), a, b, bias, tiles, out)
    return library.deliver(out)


def _linear(
    library: Library, placement: Placement, x: Any, w: Any, bias: Any, f32_out: bool, tiles: Tiles
) -> Any:
    x, w, bias = _first(library, "x", x), library.describe("w", w), _optional(library, "bias", bias)
    out = library.empty(x, shapes.linear(x[SHAPE], w[SHAPE]), "f32" if f32_out else x[DTYPE])
    _calls.last_report = _native.linear(find_queue(library, x, placement), x, w, bias, tiles, out)
    return library.deliver(out)


def _quantized_linear(
    library: Library,
    placement: Placement,
    x: Any,
    bias: Any,
    key: str,
    f32_out: bool,
    tiles: Tiles,
    int8_activations: bool,
) -> Any:
    x, bias, w = _first(library, "x", x), _optional(library, "bias", bias), weights.find(key)
    queue = find_queue(library, x, placement)
    packed = w._for_call(x[LOCATION], queue[0] if queue[2] else None)
    out = library.empty(x, shapes.linear(x[SHAPE], w._shape), "f32" if f32_out else x[DTYPE])
    _calls.last_report = _native.quantized_linear(
        queue, x, packed, bias, tiles, int8_activations, out
    )
    return library.deliver(out)


def _dequantize(library: Library, placement: Placement, like: Any, key: str) -> Any:
    return weights.find(key)._dequantize(library, like)


def _norm(
    library: Library,
    placement: Placement,
    x: Any,
    weight: Any,
    bias: Any,
    residual: Any,
    centred: bool,
    eps: float,
) -> Any:
    x = _first(library, "x", x)
    out = library.empty(x, x[SHAPE], x[DTYPE])
    total = None if residual is None else library.empty(x, x[SHAPE], x[DTYPE])
    others = _optional(library, "bias", bias), _optional(library, "residual", residual)
    inputs = x, library.describe("weight", weight), *others
    queue = find_queue(library, x, placement)
    _calls.last_report = _native.norm(queue, inputs, centred, eps, out, total)
    return library.deliver(out) if total is None else (library.deliver(out), library.deliver(total))


def _softmax(library: Library, placement: Placement, x: Any) -> Any:
    x = _first(library, "x", x)
    out = library.empty(x, x[SHAPE], x[DTYPE])
    _calls.last_report = _native.softmax(find_queue(library, x, placement), x, out)
    return library.deliver(out)


def _elementwise(function: str, *names: str) -> Kernel:
    def call(library: Library, placement: Placement, a: Any, b: Any = None) -> Any:
        a = _first(library, names[0], a)
        b = a if b is None else library.describe(names[1], b)
        out = library.empty(a, shapes.broadcast(a[SHAPE], b[SHAPE]), a[DTYPE])
        queue = find_queue(library, a, placement)
        _calls.last_report = _native.elementwise(queue, function, a, b, out)
        return library.deliver(out)

    return Kernel(function, names, call)


def _rope(library: Library, placement: Placement, x: Any, positions: Any, *options: Any) -> Any:
    x = _first(library, "x", x)
    rope, positions = _turning("x", x, options), _positions(library, positions)
    out = library.empty(x, x[SHAPE], x[DTYPE])
    _calls.last_report = _native.rotate(find_queue(library, x, placement), rope, positions, x, out)
    return library.deliver(out)


def _rope_in_place(
    library: Library, placement: Placement, q: Any, k: Any, positions: Any, *options: Any
) -> None:
    q, k = library.describe_target("q", q), library.describe_target("k", k)
    rope, positions = _turning("q", q, options), _positions(library, positions)
    distance = (k[0] - q[0]) // (4 if q[DTYPE] == "f32" else 2)
    if shapes.overlap(distance, q[SHAPE], q[4], k[SHAPE], k[4]):
        raise ValueError("q and k share elements; give each its own memory")
    queue = find_queue(library, q, placement)
    _calls.last_report = _native.rotate_in_place(queue, rope, positions, q, k)


def _positions(library: Library, positions: Any) -> Raw:
    raw = library.describe("positions", positions)
    if raw[DTYPE] not in ("i32", "i64"):
        raise TypeError(f"positions is {raw[DTYPE]}; convert it to int32 or int64")
    return raw


def _turning(name: str, x: Raw, options: tuple[Any, ...]) -> _native.Rope:
    if len(x[SHAPE]) != 4:
        raise ValueError(f"{name} has shape {list(x[SHAPE])}; give [batch, tokens, heads, size]")
    return _build_rope(x[SHAPE][3], *options)


@functools.lru_cache(maxsize=64)
def _build_rope(
    head_dim: int, rotary_dim: int | None, base: float | None, interleaved: bool, scaling: str
) -> _native.Rope:
    entries = ast.literal_eval(scaling)
    if rotary_dim is not None and entries.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("rotary_dim and scaling's partial_rotary_factor are both set; give one")
    size = head_dim if rotary_dim is None else rotary_dim
    return Rope(size, base=base, interleaved=interleaved, scaling=entries or None)._native


MATMUL = Kernel("matmul", ("a", "b", "bias"), _matmul)
LINEAR = Kernel("linear", ("x", "w", "bias"), _linear)
QUANTIZED_LINEAR = Kernel("quantized_linear", ("x", "bias"), _quantized_linear)
DEQUANTIZE = Kernel("dequantize", ("like",), _dequantize)
NORM = Kernel("norm", ("x", "weight", "bias", "residual"), _norm)
"""It has no residual, and one result."""
ADD_NORM = NORM._replace(name="add_norm")
SOFTMAX = Kernel("softmax", ("x",), _softmax)
SILU = _elementwise("silu", "x")
SWIGLU = _elementwise("swiglu", "gate", "up")
ADD = _elementwise("add", "a", "b")
MUL = _elementwise("mul", "a", "b")
ROPE = Kernel("rope", ("x", "positions"), _rope)
ROPE_IN_PLACE = Kernel("rope_in_place", ("q", "k", "positions"), _rope_in_place)
