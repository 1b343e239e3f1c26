"""The calls that are for inference only: over caches, in FP8, with RoPE, or batch-invariant."""

from __future__ import annotations

import array
import math
from collections.abc import Callable, Sequence
from typing import Any

from . import _calls, _indices, _native, _offsets
from ._arrays import find_library, require
from ._arrays.base import DTYPE, HOST, LOCATION, SHAPE, Library, Raw
from ._calls import Extras, Placement, Queue
from ._options import Options, format_name, number
from ._rope import native_rope

Stored = tuple[Raw, tuple[Raw, int] | None]
"""Floats, or codes with their block scales and the head size."""

_LARGEST_F32 = 3.4e38
_GUARDS: dict[Library, Callable[..., Any]] = {}


class Blocks:
    """What `QuantizedKv` holds."""

    def __init__(self, codes: Any, scales: Any, head_dim: int) -> None:
        self._codes, self._scales, self._head_dim = codes, scales, head_dim


class Layer:
    """Stands for both `k` and `v` in `attention`: a layer of a `KvCache`, or a `RawKvFile`."""

    def __init__(
        self,
        cache: _native.KvCache | _native.RawKvFile,
        index: int,
        value_dim: int,
        find_queue: Callable[[Library, Raw], Queue],
    ) -> None:
        self.cache, self.index, self.value_dim = cache, index, value_dim
        self.find_queue = find_queue


def is_stored(library: Library, name: str, kv: Any) -> bool:
    """Whether keys or values are more than an array. Any arrays must be of `library`."""
    if type(kv) is Layer:
        return True
    quantized = isinstance(kv, Blocks)
    require(library, name, kv._codes if quantized else kv)
    return quantized


def is_over_cache(k: Any, cu_seqlens_k: Any, page_table: Any, kv_lengths: Any) -> bool:
    """Whether offsets pack the queries alone."""
    if page_table is not None or kv_lengths is not None:
        return True
    return cu_seqlens_k is None and len(getattr(k, "shape", ())) == 4


def _find_lengths(library: Library, cu_seqlens_k: Any, page_table: Any, kv_lengths: Any) -> Any:
    """The lengths of a cache, which have come as running totals."""
    if kv_lengths is not None or page_table is None:
        raise ValueError(
            "cu_seqlens_k cannot go with kv_lengths; give cu_seqlens_q alone to pack the queries"
        )
    return _indices.lengths_between(library, "cu_seqlens_k", cu_seqlens_k)


def infer(
    library: Library,
    function: Callable[..., Any],
    arrays: Sequence[Any],
    arguments: Sequence[Any],
    operator: str | None = None,
) -> Any:
    """Calls ``function(*arguments)``, unless one of `arrays` asks for a gradient.

    `operator` names the function of `_operators.serving` that stands in when PyTorch is tracing.
    """
    guard = (None if library.traced else _GUARDS.get(library)) or _find_guard(library)
    return guard(function, arrays, arguments, operator)


def _find_guard(library: Library) -> Callable[..., Any]:
    if library.differentiable:
        from . import _routes

        return _routes.infer if library.traced else _GUARDS.setdefault(library, _routes.infer)
    return _GUARDS.setdefault(library, lambda function, _, arguments, __: function(*arguments))


def attention(
    library: Library,
    arrays: tuple[Any, Any, Any, Extras | None],
    addressing: tuple[Any, Any, Any, Any],
    keywords: tuple[Any, bool, Any, Any, Any, Any, bool],
    options: Options,
    placement: Placement,
    with_lse: bool,
) -> tuple[Any, Any]:
    """As `_calls.attention`.

    `addressing` is a cache's table, its lengths and both offsets. `keywords` is RoPE, batch
    invariance, the scales, the out type and whether the products are of integers.
    """
    q, k, v, extras = arrays
    rope, batch_invariant, q_scale, k_scale, v_scale, out_dtype, int8 = keywords
    first = library.describe("q", q)
    shape = tuple(first[SHAPE])
    scales: tuple[Raw | None, Raw | None, Raw | None] = None, None, None
    if not (q_scale is None and k_scale is None and v_scale is None):
        options, q_scale, k_scale = _fold(options, shape, q_scale, k_scale)
        scales = (
            describe_scale(library, "q_scale", q_scale, first),
            describe_scale(library, "k_scale", k_scale, first),
            describe_scale(library, "v_scale", v_scale, first),
        )
    serve: Any
    inputs: tuple[Any, ...]
    value_dim: tuple[int, ...]
    if type(k) is Layer:
        serve, inputs, value_dim = k.cache.serve, (first, k.index), (k.value_dim,)
        queue = k.find_queue(library, first)
    else:
        describe = library.describe
        if type(k) is type(v) is type(q):
            keys: Stored = describe("k", k), None
            values: Stored = describe("v", v), None
        else:
            keys, values = store(describe, "k", k), store(describe, "v", v)
        table, lengths, query_offsets, key_offsets = addressing
        if key_offsets is not None:
            lengths = _find_lengths(library, key_offsets, table, lengths)
        where = address(library, (table, lengths, query_offsets), "cu_seqlens_q")
        serve, inputs = _native.serve, (first, keys, values, where)
        value_dim = (values[1][1],) if values[1] else tuple(values[0][SHAPE])[-1:]
        queue = _calls.find_queue(library, first, placement)
    dtype = first[DTYPE]
    if out_dtype is not None or dtype == "fp8":
        dtype = output_type(out_dtype)
    out = library.empty(first, shape[:-1] + value_dim, dtype)
    lse = library.empty(first, _calls.lse_shape(shape), "f32") if with_lse else None
    described = extras and _calls.describe_extras(library, _offsets.within(library, extras))
    modifiers = None if rope is None else native_rope(rope), batch_invariant, int8, *scales
    _calls.last_report = serve(queue, inputs, described, options, modifiers, (out, lse))
    return library.deliver(out), lse and library.deliver(lse)


def store(describe: Callable[[str, Any], Raw], name: str, kv: Any) -> Stored:
    """Finds the memory of keys or values, quantised or not."""
    if isinstance(kv, Blocks):
        return describe(name, kv._codes), (describe(name, kv._scales), kv._head_dim)
    return describe(name, kv), None


def address(
    library: Library, addressing: tuple[Any, Any, Any], offsets_name: str
) -> tuple[Raw | None, Raw | None, Raw | None]:
    """Finds the memory of a page table, lengths and offsets."""
    table, lengths, offsets = addressing
    return (
        _indices.describe(library, "page_table", table),
        _indices.describe(library, "kv_lengths", lengths),
        None if offsets is None else _indices.describe(library, offsets_name, offsets),
    )


def describe_scale(library: Library, name: str, scale: Any, like: Raw) -> Raw | None:
    """Finds the memory of a scale, putting a number where `like` is."""
    if scale is None:
        return None
    if find_library(scale):
        require(library, name, scale)
        return library.describe(name, scale)
    value = _finite(name, scale)
    if value == 1:
        return None
    if like[LOCATION] != HOST:
        return library.constant(name, like, value)
    held = array.array("f", [value])
    return held.buffer_info()[0], "f32", HOST, (), None, held


def _fold(
    options: Options, shape: tuple[int, ...], q_scale: Any, k_scale: Any
) -> tuple[Options, Any, Any]:
    """Moves the scales that are numbers into that of the scores, where they cost nothing."""
    product, rest = 1.0, []
    for name, scale in (("q_scale", q_scale), ("k_scale", k_scale)):
        is_number = scale is not None and not find_library(scale)
        product *= _finite(name, scale) if is_number else 1.0
        rest.append(None if is_number else scale)
    if product != 1:
        default = 1 / math.sqrt(max(shape[-1], 1) if shape else 1)
        scale = product * (default if options[3] is None else options[3])
        options = (*options[:3], scale, *options[4:])
    return options, rest[0], rest[1]


def _finite(name: str, scale: Any) -> float:
    value = number(name, scale)
    if not abs(value) <= _LARGEST_F32:
        raise ValueError(f"{name} is {value}; give a number that is finite in float32")
    return value


def output_type(out_dtype: Any) -> str:
    """The name of the type that ``out_dtype=`` asks for."""
    name = "bf16" if out_dtype is None else format_name(out_dtype)
    if name not in ("f32", "f16", "bf16"):
        raise TypeError(f"out_dtype is {out_dtype!r}; give bfloat16 or float16")
    return name
