"""PyTorch's tensors, read through its Python API so that any version of it works."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import increment_version

from .._errors import UnsupportedError
from .base import DTYPE, HOST, LARGEST_INDEX, LOCATION, OWNER, SHORT_NAMES, Library, Raw

_NAMES = {getattr(torch, long): short for long, short in SHORT_NAMES.items()}
_TYPES = {short: dtype for dtype, short in _NAMES.items()}

# The public way builds a Stream object, which costs as much as the launch itself.
_current_stream: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)

# What compiled PyTorch code allocates with. It skips the dispatcher, which is most of the cost.
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
_empty_on_current_gpu = getattr(_guards, "_empty_strided_cuda", None)
_current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


@functools.lru_cache(maxsize=256)
def _row_major(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape as a plain tuple, and its strides."""
    sizes = [max(size, 1) for size in shape]
    return tuple(shape), tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(shape)))


class PyTorch(Library):
    name = "PyTorch tensor"
    lends_scratch = True
    differentiable = True
    module = torch

    def describe(self, name: str, array: Any) -> Raw:
        if array.is_cuda:
            location = array.get_device()
        elif array.is_cpu:
            location = HOST
        else:
            raise UnsupportedError(f"{name} is on {array.device}; move it to the CPU or to CUDA")
        if array.is_neg():
            array = array.resolve_neg()
        dtype = _NAMES.get(array.dtype) or str(array.dtype)
        try:
            return array.data_ptr(), dtype, location, array.shape, array.stride(), array
        except RuntimeError as error:
            raise TypeError(
                f"{name} is not a plain strided tensor; convert a sparse or nested one, "
                "and call onchip outside torch.func's transforms"
            ) from error

    def empty(self, like: Raw, shape: tuple[int, ...], dtype: str) -> Raw:
        location = like[LOCATION]
        if location != HOST and _empty_on_current_gpu and location == _current_gpu():
            sizes, strides = _row_major(shape)
            array = _empty_on_current_gpu(sizes, strides, _TYPES[dtype])
        elif dtype == like[DTYPE]:
            array = like[OWNER].new_empty(size=shape)
        else:
            array = like[OWNER].new_empty(size=shape, dtype=_TYPES[dtype])
        return array.data_ptr(), dtype, location, shape, None, array

    def describe_target(self, name: str, array: Any) -> Raw:
        raw = self.describe(name, array)
        if raw[OWNER] is not array:
            raise ValueError(f"{name} is a negated view, which cannot be written; resolve it first")
        # So that autograd notices if it had saved the old contents.
        if not array.is_inference():
            increment_version(array)
        return raw

    def zeros(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return like.new_zeros(size=shape, dtype=_TYPES[dtype])

    def to_f32(self, array: Any) -> Any:
        return array.float()

    def constant(self, name: str, like: Raw, value: float) -> Raw:
        array = like[OWNER].new_full((), value, dtype=torch.float32)
        return array.data_ptr(), "f32", like[LOCATION], (), None, array

    def stream(self, location: int) -> int:
        return _current_stream(location)

    def offsets_on_device(self, name: str, array: Any) -> Any:
        return self.to_indices(name, array) if array.is_cuda else None

    def to_indices(self, name: str, array: Any) -> Any:
        if array.dtype is torch.int32:
            return array
        if array.is_floating_point() or array.is_complex() or array.dtype is torch.bool:
            raise TypeError(f"{name} is {array.dtype}; convert it to int32")
        return array.long().clamp(-1, LARGEST_INDEX).int()

    def draw_seed(self, like: Any) -> Any:
        # Drawn by the device's own generator, which checkpointing restores and graphs advance.
        return torch.randint(2**63 - 1, (), dtype=torch.int64, device=like.device)


LIBRARY = PyTorch()
