"""NumPy's arrays, with bfloat16 and FP8 from ml_dtypes."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np

from .base import DTYPE, HOST, LARGEST_INDEX, LONG_NAMES, OWNER, SHORT_NAMES, Library, Raw


@functools.lru_cache(maxsize=64)
def type_name(dtype: np.dtype[Any]) -> str:
    """Cached because NumPy works a type's name out anew each time."""
    return SHORT_NAMES.get(dtype.name, dtype.name)


@functools.cache
def element_type(dtype: str) -> Any:
    name = LONG_NAMES[dtype]
    if hasattr(np, name) or name == "bool":
        return np.dtype(name)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except ImportError:
        raise TypeError(f"NumPy has no {name} of its own; install ml_dtypes") from None


def clamp_indices(name: str, array: Any) -> Any:
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} is {array.dtype}; convert it to int32")
    return array.astype("int64").clip(-1, LARGEST_INDEX).astype("int32")


def element_strides(array: Any) -> tuple[int, ...] | None:
    if array.flags.c_contiguous:
        return None
    return tuple(stride // (array.itemsize or 1) for stride in array.strides)


class NumPy(Library):
    name = "NumPy array"
    module = np

    def describe(self, name: str, array: Any) -> Raw:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; fill it, and hide keys with mask=")
        dtype = array.dtype
        if not (dtype.isnative and array.flags.aligned):
            array = np.array(array, dtype.newbyteorder("="), order="C")
        return array.ctypes.data, type_name(dtype), HOST, array.shape, element_strides(array), array

    def empty(self, like: Raw, shape: tuple[int, ...], dtype: str) -> Raw:
        array = np.empty(shape, like[OWNER].dtype if dtype == like[DTYPE] else element_type(dtype))
        return array.ctypes.data, dtype, HOST, shape, None, array

    def describe_target(self, name: str, array: Any) -> Raw:
        raw = self.describe(name, array)
        if raw[OWNER] is not array or not array.flags.writeable:
            raise ValueError(f"{name} is read-only, unaligned or byte-swapped; write into a copy")
        return raw

    def zeros(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return np.zeros(shape, element_type(dtype))

    def to_indices(self, name: str, array: Any) -> Any:
        return np.asarray(clamp_indices(name, array))


LIBRARY = NumPy()
