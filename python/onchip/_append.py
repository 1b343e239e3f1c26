"""Writing new keys and values into a cache that the caller owns."""

from __future__ import annotations

from typing import Any

from . import _calls, _native, _serving
from ._arrays import library_of, require
from ._arrays.base import Library
from ._devices import current_limits
from ._rope import Rope, native_rope


def append_kv(
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    *,
    kv_lengths: Any = None,
    page_table: Any = None,
    cu_seqlens: Any = None,
    rope: Rope | None = None,
    k_scale: Any = None,
    v_scale: Any = None,
) -> None:
    """Turns, quantises and stores new keys and values in one step, for engines that own a cache.

    What the host can see to be wrong is an error that leaves the cache as it was. With tables on
    a GPU, a token that has no valid place is left out.

    Args:
        k_cache: Written in place: an array of floats, FP8 included, or a `QuantizedKv`. It is
            ``[batch, capacity, kv_heads, size]``, or ``[pages, page_size, kv_heads, size]``.
        v_cache: Likewise, and stored alike. Neither may overlap another argument.
        k: ``[batch, tokens, kv_heads, size]`` in float32, float16 or bfloat16.
        v: Likewise.
        kv_lengths: Each sequence's length *with* the new tokens, which become its last: the same
            array that `attention` then takes. Without it they become its first.
        page_table: As for `attention`.
        cu_seqlens: Where each sequence's new tokens start, if `k` and `v` have them end to end with
            no batch axis.
        rope: Turns each key by its position.
        k_scale: Divides the keys by what `attention` will multiply them by.
        v_scale: Likewise for the values.
    """
    library = library_of("k", k)
    require(library, "v", v)
    _serving.is_stored(library, "k_cache", k_cache)
    _serving.is_stored(library, "v_cache", v_cache)
    if k_cache is v_cache:
        raise ValueError("k_cache and v_cache are one array; give each its own memory")
    arrays = k, v, k_cache, v_cache, k_scale, v_scale
    addressing = page_table, kv_lengths, cu_seqlens
    _serving.infer(library, append, arrays, (library, arrays, addressing, rope), "append_kv")


def append(
    library: Library, arrays: tuple[Any, ...], addressing: tuple[Any, Any, Any], rope: Any
) -> None:
    """The native call, with no autograd."""
    k, v, k_cache, v_cache, k_scale, v_scale = arrays
    first = library.describe("k", k)
    _calls.last_report = _native.append(
        _calls.find_queue(library, first, (None, current_limits())),
        (first, library.describe("v", v)),
        (
            _serving.store(library.describe_target, "k_cache", k_cache),
            _serving.store(library.describe_target, "v_cache", v_cache),
        ),
        _serving.address(library, addressing, "cu_seqlens"),
        native_rope(rope),
        (
            _serving.describe_scale(library, "k_scale", k_scale, first),
            _serving.describe_scale(library, "v_scale", v_scale, first),
        ),
    )
