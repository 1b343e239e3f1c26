"""Brings the offsets of a packed batch, in whatever form they come, to int32."""

from __future__ import annotations

import array
from typing import Any

from ._arrays import find_library
from ._arrays.base import HOST, Library, Raw


def normalise(library: Library, queries: Any, keys: Any) -> tuple[Any, Any]:
    """Leaves offsets on the GPU if both are there, and otherwise takes a copy on the host."""
    named = {"cu_seqlens_q": queries, "cu_seqlens_k": keys}
    for name, offsets in named.items():
        if offsets is None:
            raise ValueError(f"{name} is missing; a packed batch needs both kinds of offsets")
    if find_library(queries) is library and find_library(keys) is library:
        queries, keys = (library.offsets_on_device(*item) for item in named.items())
        if queries is not None and keys is not None:
            return queries, keys
    queries, keys = (_on_host(*item) for item in named.items())
    return queries, keys


def describe(library: Library, name: str, offsets: Any) -> Raw:
    """Finds the memory of what `normalise` returned."""
    if isinstance(offsets, array.array):
        address, count = offsets.buffer_info()
        return address, "i32", HOST, (count,), None, offsets
    return library.describe(name, offsets)


def _on_host(name: str, offsets: Any) -> array.array[int]:
    shape = getattr(offsets, "shape", None)
    if shape is not None and len(shape) != 1:
        raise ValueError(f"{name} has shape {list(shape)}, but it must be [sequences + 1]")
    library = find_library(offsets)
    try:
        return array.array("i", library.to_list(name, offsets) if library else list(offsets))
    except OverflowError:
        raise ValueError(f"{name} does not fit in int32; split the batch") from None
    except TypeError:
        raise TypeError(f"{name} must hold whole numbers; give a list or an int32 array") from None
