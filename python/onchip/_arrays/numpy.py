"""NumPy's arrays, with bfloat16 from ml_dtypes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .base import DTYPE, HOST, LONG_NAMES, OWNER, SHORT_NAMES, Library, Raw


@functools.lru_cache(maxsize=64)
def type_name(dtype: np.dtype[Any]) -> str:
    """Cached because NumPy works a type's name out anew each time."""
    return SHORT_NAMES.get(dtype.name, dtype.name)


def element_strides(array: Any) -> tuple[int, ...] | None:
    if array.flags.c_contiguous:
        return None
    return tuple(stride // (array.itemsize or 1) for stride in array.strides)


class NumPy(Library):
    name = "NumPy array"

    def describe(self, name: str, array: Any) -> Raw:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; fill it, and hide keys with mask=")
        dtype = array.dtype
        if not (dtype.isnative and array.flags.aligned):
            array = np.array(array, dtype.newbyteorder("="), order="C")
        return array.ctypes.data, type_name(dtype), HOST, array.shape, element_strides(array), array

    def empty(self, like: Raw, shape: tuple[int, ...], dtype: str) -> Raw:
        array = np.empty(shape, like[OWNER].dtype if dtype == like[DTYPE] else LONG_NAMES[dtype])
        return array.ctypes.data, dtype, HOST, shape, None, array


LIBRARY = NumPy()
