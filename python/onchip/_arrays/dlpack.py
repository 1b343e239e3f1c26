"""The arrays of any other library, through DLPack."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

from .. import _native
from .._devices import Limits, open_device
from .._errors import UnsupportedError
from .base import HOST, LOCATION, OWNER, Library, Raw

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_LEGACY_STREAM = 1
_INTEGERS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64}


class DLPack(Library):
    """Works on CUDA's default stream and waits for it, since the library's own are unknown."""

    name = "DLPack array"

    def describe(self, name: str, array: Any) -> Raw:
        kind, number = array.__dlpack_device__()
        if kind not in (_CPU, _CUDA, _PINNED, _MANAGED):
            raise UnsupportedError(
                f"{name} is on a device of DLPack type {int(kind)}; move it to the CPU or to CUDA"
            )
        location = HOST if kind in (_CPU, _PINNED) else int(number)
        ordering = {} if location == HOST else {"stream": _LEGACY_STREAM}
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **ordering)
        except TypeError:
            capsule = array.__dlpack__(**ordering)
        raw = _native.read_dlpack(capsule, location)
        return (*raw[:OWNER], (array, raw[OWNER]))

    def empty(self, like: Raw, shape: tuple[int, ...], dtype: str) -> Raw:
        location = like[LOCATION]
        stream = None if location == HOST else _LEGACY_STREAM
        result = _native.Array((open_device(location, Limits()), stream, False, None), dtype, shape)
        return result._address(), dtype, location, shape, None, (like[OWNER][0], result)

    def stream(self, location: int) -> int:
        return _LEGACY_STREAM

    def deliver(self, result: Raw) -> Any:
        like, array = result[OWNER]
        array._wait()
        namespace = like.__array_namespace__() if hasattr(like, "__array_namespace__") else None
        package = sys.modules.get(type(like).__module__.partition(".")[0])
        for home in (namespace, type(like), package):
            if adopt := getattr(home, "from_dlpack", None):
                return adopt(array)
        return array

    def offsets_on_device(self, name: str, array: Any) -> Any:
        readable = hasattr(array, "tolist") or array.__dlpack_device__()[0] in (_CPU, _PINNED)
        return None if readable else array

    def to_indices(self, name: str, array: Any) -> Any:
        if array.__dlpack_device__()[0] not in (_CPU, _PINNED):
            raise TypeError(f"{name} is on a GPU, but is not int32; convert it to that")
        return None

    def to_list(self, name: str, array: Any) -> Any:
        if hasattr(array, "tolist"):
            return array.tolist()
        address, dtype, location, shape, strides, _owner = self.describe(name, array)
        if location != HOST or len(shape) != 1 or dtype not in _INTEGERS:
            raise TypeError(f"{name} cannot be read as a row of integers")
        first = ctypes.cast(address, ctypes.POINTER(_INTEGERS[dtype]))
        return [first[index * (strides[0] if strides else 1)] for index in range(shape[0])]


LIBRARY = DLPack()
