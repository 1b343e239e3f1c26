"""CuPy's arrays, on its current stream and from its memory pool."""

from __future__ import annotations

from typing import Any

import cupy

from .base import DTYPE, LOCATION, OWNER, Library, Raw
from .numpy import clamp_indices, element_strides, element_type, type_name


class CuPy(Library):
    name = "CuPy array"
    lends_scratch = True
    module = cupy

    def describe(self, name: str, array: Any) -> Raw:
        if any(stride % array.itemsize for stride in array.strides):
            raise ValueError(f"{name} has strides that are not whole elements; copy it first")
        strides = element_strides(array)
        return array.data.ptr, type_name(array.dtype), array.device.id, array.shape, strides, array

    def empty(self, like: Raw, shape: tuple[int, ...], dtype: str) -> Raw:
        element = like[OWNER].dtype if dtype == like[DTYPE] else element_type(dtype)
        with cupy.cuda.Device(like[LOCATION]):
            array = cupy.empty(shape, element)
        return array.data.ptr, dtype, like[LOCATION], shape, None, array

    def describe_target(self, name: str, array: Any) -> Raw:
        return self.describe(name, array)

    def zeros(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        with like.device:
            return cupy.zeros(shape, element_type(dtype))

    def constant(self, name: str, like: Raw, value: float) -> Raw:
        with cupy.cuda.Device(like[LOCATION]):
            return self.describe(name, cupy.full((), value, cupy.float32))

    def stream(self, location: int) -> int:
        return int(cupy.cuda.get_current_stream(location).ptr)

    def offsets_on_device(self, name: str, array: Any) -> Any:
        return self.to_indices(name, array)

    def to_indices(self, name: str, array: Any) -> Any:
        if array.dtype == cupy.int32:
            return array
        with array.device:
            return clamp_indices(name, array)


LIBRARY = CuPy()
