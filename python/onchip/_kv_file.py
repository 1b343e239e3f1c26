"""Keys and values that stay in a file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import _native, _serving
from ._arrays.base import Library, Raw
from ._attention import attention
from ._calls import Queue, find_queue
from ._devices import current_limits
from ._options import format_name, whole_number
from ._saved import Path


class RawKvFile:
    """Two row-major tensors anywhere in one file, as a safetensors file holds them.

    A CPU reads them a piece at a time, each while it works on the one before, and within
    ``device_options(memory_budget=...)`` if that is given.

    Args:
        path: The file, which must stay as it is during a call.
        dtype: float32, float16, bfloat16 or either kind of FP8, whatever the type of the queries.
        k: The offset of the keys' first byte, and their shape.
        v: The same for the values.
    """

    __module__ = "onchip"

    def __init__(
        self, path: Path, dtype: Any, *, k: tuple[int, Sequence[int]], v: tuple[int, Sequence[int]]
    ) -> None:
        keys, values = _place("k", k), _place("v", v)
        file = _native.RawKvFile(path, format_name(dtype), keys, values)
        self._source = _serving.Layer(file, 0, values[1][-1] if values[1] else 0, _queue)

    def attention(self, q: Any, **options: Any) -> Any:
        """`onchip.attention` over these keys and values, with no gradient."""
        for name in sorted({"page_table", "kv_lengths", "device"}.intersection(options)):
            raise TypeError(f"a RawKvFile takes no {name}; leave it out")
        return attention(q, self._source, self._source, **options)


def _place(name: str, place: Any) -> tuple[int, list[int]]:
    try:
        offset, (*shape,) = place
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {place!r}; give (offset, shape)") from None
    sizes = [whole_number(f"each size of {name}", size, 0) for size in shape]
    return whole_number(f"the offset of {name}", offset, 0), sizes


def _queue(library: Library, first: Raw) -> Queue:
    return find_queue(library, first, (None, current_limits()))
