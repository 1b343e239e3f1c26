"""Brings page tables and lengths, in whatever form they come, to int32."""

from __future__ import annotations

import array
import operator
from typing import Any

from ._arrays import find_library, require
from ._arrays.base import DTYPE, HOST, LARGEST_INDEX, LOCATION, SHAPE, Library, Raw


def describe(library: Library, name: str, indices: Any) -> Raw | None:
    """Finds the memory of `indices`, or of a converted copy that is made where they are."""
    if indices is None:
        return None
    owner = library if isinstance(indices, library.array_class) else find_library(indices)
    if owner is None:
        return _from_lists(name, indices)
    raw = owner.describe(name, indices)
    # Another library's array will do on the host, where no stream orders it.
    if owner is not library and raw[LOCATION] != HOST:
        require(library, name, indices)
    if raw[DTYPE] == "i32":
        return raw
    converted = owner.to_indices(name, indices)
    if converted is None:
        return _from_lists(name, owner.to_list(name, indices))
    return owner.describe(name, converted)


def lengths_between(library: Library, name: str, offsets: Any) -> Any:
    """The lengths whose running totals are `offsets`, found where those are."""
    raw = describe(library, name, offsets)
    if raw is None or len(raw[SHAPE]) != 1 or not raw[SHAPE][0]:
        raise ValueError(f"{name} must be [sequences + 1]: 0, then the lengths' running total")
    if raw[LOCATION] != HOST:
        return offsets[1:] - offsets[:-1]
    owner = find_library(offsets)
    totals = owner.to_list(name, offsets) if owner else list(offsets)
    lengths = list(map(operator.sub, totals[1:], totals))
    if totals[0] != 0 or min(lengths, default=0) < 0:
        raise ValueError(f"{name} must rise from 0; give running totals, not lengths")
    return lengths


def _from_lists(name: str, rows: Any) -> Raw:
    """Rows may differ in length, as the lists of pages that an engine keeps do."""
    try:
        entries = list(rows)
        shape: tuple[int, ...] = (len(entries),)
        if name == "page_table":
            width = max(map(len, entries), default=0)
            shape = len(entries), width
            entries = [entry for row in entries for entry in (*row, *[-1] * (width - len(row)))]
        try:
            flat = array.array("i", entries)
        except OverflowError:
            flat = array.array("i", [min(max(entry, -1), LARGEST_INDEX) for entry in entries])
    except TypeError:
        form = "a list for each sequence" if name == "page_table" else "a list"
        raise TypeError(f"{name} must hold whole numbers; give {form} or an int32 array") from None
    return flat.buffer_info()[0], "i32", HOST, shape, None, flat
