"""Brings the offsets of a packed batch, in whatever form they come, to int32."""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any

from ._arrays import find_library, owns
from ._arrays.base import HOST, Library, Raw


def within(library: Library, extras: Sequence[Any]) -> Sequence[Any]:
    """Leaves the offsets on the GPU if both are there, and otherwise copies them to the host."""
    bias, mask, slopes, sinks, seed, queries, keys = extras
    if queries is None or keys is None:
        if queries is keys:
            return extras
        name = "cu_seqlens_q" if queries is None else "cu_seqlens_k"
        raise ValueError(f"{name} is missing; a packed batch needs both kinds of offsets")
    if owns(library, queries) and owns(library, keys):
        there = library.offsets_on_device("cu_seqlens_q", queries)
        if there is not None:
            keys_there = library.offsets_on_device("cu_seqlens_k", keys)
            if keys_there is not None:
                return bias, mask, slopes, sinks, seed, there, keys_there
    on_host = _on_host("cu_seqlens_q", queries), _on_host("cu_seqlens_k", keys)
    return bias, mask, slopes, sinks, seed, *on_host


def describe(library: Library, name: str, offsets: Any) -> Raw:
    """Finds the memory of one of the extras that `within` returned."""
    if isinstance(offsets, array.array):
        address, count = offsets.buffer_info()
        return address, "i32", HOST, (count,), None, offsets
    return library.describe(name, offsets)


def _on_host(name: str, offsets: Any) -> array.array[int]:
    shape = getattr(offsets, "shape", None)
    if shape is not None and len(shape) != 1:
        raise ValueError(f"{name} has shape {list(shape)}, but it must be [sequences + 1]")
    library = find_library(offsets)
    entries = library.to_list(name, offsets) if library else offsets
    try:
        return array.array("i", list(entries))
    except OverflowError:
        raise ValueError(f"{name} does not fit in int32; split the batch") from None
    except TypeError:
        raise TypeError(f"{name} must hold whole numbers; give a list or an int32 array") from None
