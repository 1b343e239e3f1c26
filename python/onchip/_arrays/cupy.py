"""CuPy's arrays, on its current stream and from its memory pool."""

from __future__ import annotations

from typing import Any

import cupy

from .base import DTYPE, LOCATION, LONG_NAMES, OWNER, Library, Raw
from .numpy import element_strides, type_name


class CuPy(Library):
    name = "CuPy array"
    lends_scratch = True

    def describe(self, name: str, array: Any) -> Raw:
        if any(stride % array.itemsize for stride in array.strides):
            raise ValueError(f"{name} has strides that are not whole elements; copy it first")
        strides = element_strides(array)
        return array.data.ptr, type_name(array.dtype), array.device.id, array.shape, strides, array

    def empty(self, like: Raw, shape: tuple[int, ...], dtype: str) -> Raw:
        element = like[OWNER].dtype if dtype == like[DTYPE] else LONG_NAMES[dtype]
        with cupy.cuda.Device(like[LOCATION]):
            array = cupy.empty(shape, element)
        return array.data.ptr, dtype, like[LOCATION], shape, None, array

    def stream(self, location: int) -> int:
        return int(cupy.cuda.get_current_stream(location).ptr)

    def offsets_on_device(self, name: str, array: Any) -> Any:
        if array.dtype.kind not in "iu":
            raise TypeError(f"{name} is {array.dtype}; convert it to int32")
        if array.dtype == cupy.int32:
            return array
        with array.device:
            return array.astype(cupy.int64).clip(0, 2**31 - 1).astype(cupy.int32)


LIBRARY = CuPy()
