"""PyTorch's tensors, read through its Python API so that any version of it works."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._errors import UnsupportedError, WrappedTensorError
from .base import DTYPE, HOST, LARGEST_INDEX, LOCATION, OWNER, SHORT_NAMES, Library, Raw

HAS_OPERATORS = hasattr(torch.library, "register_fake")
"""Whether this PyTorch, as any from 2.4 on, can have onchip's custom operators."""

_NAMES = {getattr(torch, long): short for long, short in SHORT_NAMES.items()}
_TYPES = {short: dtype for dtype, short in _NAMES.items()}

# A view of freed memory has its offset for an address. Most real ones are beyond this.
_LARGEST_OFFSET = 1 << 40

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


def is_visible(indices: Tensor) -> bool:
    """Whether the host can read them, with no wait."""
    return not torch.compiler.is_compiling() and type(indices) is Tensor and indices.is_cpu


def _require_plain(name: str, array: Tensor) -> None:
    """Refuses a subclass that only stands for its elements, as a fake or distributed one does."""
    if type(array).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise WrappedTensorError(f"{name} is a {type(array).__name__}; give a plain tensor")


class PyTorch(Library):
    name = "PyTorch tensor"
    lends_scratch = True
    differentiable = True
    stream = staticmethod(_current_stream)  # type: ignore[assignment]

    def __init__(self, traced: bool) -> None:
        # On the instance, since older releases of torch.compile cannot read these from a class.
        self.traced, self.array_class, self.module = traced, Tensor, torch

    def describe(self, name: str, array: Any) -> Raw:
        if type(array) is not Tensor:
            _require_plain(name, array)
        if array.is_cuda:
            location = array.get_device()
        elif array.is_cpu:
            location = HOST
        elif array.is_meta:
            raise WrappedTensorError(f"{name} is on meta; move it to the CPU or to CUDA")
        else:
            raise UnsupportedError(
                f"{name} is on {array.device}; move it to the CPU or to CUDA "
                '(device="wgpu" sends tensors from the CPU to any other GPU)'
            )
        if array.is_neg():
            array = array.resolve_neg()
        dtype = _NAMES.get(array.dtype) or str(array.dtype)
        try:
            address, strides = array.data_ptr(), array.stride()
        except RuntimeError as error:
            raise TypeError(
                f"{name} is not a plain strided tensor; convert a sparse, nested or batched one"
            ) from error
        if address < _LARGEST_OFFSET and address == array.storage_offset() * array.element_size():
            # Autograd stores no elements for a gradient that it knows to be 0.
            if array._is_zerotensor() and array.numel():
                return self.describe(
                    name,
                    torch.zeros((), dtype=array.dtype, device=array.device).expand(array.shape),
                )
            address = 0
        return address, dtype, location, array.shape, strides, array

    def empty(self, like: Raw, shape: tuple[int, ...], dtype: str) -> Raw:
        location = like[LOCATION]
        if location != HOST and _empty_on_current_gpu and location == _current_gpu():
            sizes, strides = _row_major(shape)
            # A type that onchip does not take is for the native half to refuse.
            array = _empty_on_current_gpu(sizes, strides, _TYPES.get(dtype) or like[OWNER].dtype)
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
        if dtype.startswith("fp8"):  # Older releases cannot fill a tensor of these.
            return like.new_zeros(size=shape, dtype=torch.uint8).view(_TYPES[dtype])
        return like.new_zeros(size=shape, dtype=_TYPES[dtype])

    def to_f32(self, array: Any) -> Any:
        return array.float()

    def constant(self, name: str, like: Raw, value: float) -> Raw:
        array = like[OWNER].new_full((), value, dtype=torch.float32)
        return array.data_ptr(), "f32", like[LOCATION], (), None, array

    def offsets_on_device(self, name: str, array: Any) -> Any:
        return self.to_indices(name, array) if array.is_cuda else None

    def to_indices(self, name: str, array: Any) -> Any:
        if array.dtype is torch.int32:
            return array
        if array.is_floating_point() or array.is_complex() or array.dtype is torch.bool:
            raise TypeError(f"{name} is {array.dtype}; convert it to int32")
        return array.long().clamp(-1, LARGEST_INDEX).int()

    def to_list(self, name: str, array: Any) -> Any:
        if type(array) is not Tensor:
            _require_plain(name, array)
        return array.tolist()

    def draw_seed(self, like: Any) -> Any:
        # Drawn by the device's own generator, which checkpointing restores and graphs advance.
        return torch.randint(2**63 - 1, (), dtype=torch.int64, device=like.device)


LIBRARY = PyTorch(traced=False)
TRACED = PyTorch(traced=HAS_OPERATORS)
