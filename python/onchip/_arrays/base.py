"""What onchip needs of an array library."""

from __future__ import annotations

import abc
import secrets
from typing import Any, Final

from .._errors import UnsupportedError

Raw = tuple[int, str, int, tuple[int, ...], tuple[int, ...] | None, Any]
"""Address, type name, location, shape, strides in elements (None: row-major) and owner.

The native half trusts it: the owner must keep alive all the memory that the rest describes.
"""
DTYPE: Final = 1
LOCATION: Final = 2
SHAPE: Final = 3
OWNER: Final = 5

HOST = -1
"""The location of ordinary memory. A CUDA device's location is its number; wgpu:N's is -2 - N."""

LARGEST_INDEX = 2**31 - 1
"""Wider indices are clamped between -1 and this, which keeps a wrong one wrong."""

SHORT_NAMES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8-e5m2",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
    "bool": "bool",
}
LONG_NAMES = {short: long for long, short in SHORT_NAMES.items()}


class Library(abc.ABC):
    """Reads and makes the arrays of one library."""

    name: str
    """What its arrays are called in errors."""
    lends_scratch = False
    """Whether working memory on a GPU comes from `empty` too."""
    differentiable = False
    traced = False
    """Whether ``torch.compile`` is reading the call. It must then touch no state of onchip's."""
    array_class: Any = ()
    """A class whose instances are sure to be its arrays, which saves looking their library up."""
    module: Any = None
    """Has its ``stack``, if it is a library whose arrays onchip can compute with."""

    @abc.abstractmethod
    def describe(self, name: str, array: Any) -> Raw:
        """Finds the memory of the argument called `name`."""

    @abc.abstractmethod
    def empty(self, like: Raw, shape: tuple[int, ...], dtype: str) -> Raw:
        """Makes a row-major array, with any contents, where `like` is."""

    def describe_target(self, name: str, array: Any) -> Raw:
        """As `describe`, for an array that is about to be written."""
        raise UnsupportedError(
            f"{name} is a {self.name}, which may be immutable; use NumPy, PyTorch or CuPy for it"
        )

    def zeros(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        """Makes an array of zeros where the array `like` is."""
        raise UnsupportedError(f"a {self.name} cannot be quantised; use NumPy, PyTorch or CuPy")

    def to_f32(self, array: Any) -> Any:
        """The elements as float32."""
        return array.astype("float32")

    def constant(self, name: str, like: Raw, value: float) -> Raw:
        """Makes one float32 on the GPU where `like` is, without waiting for it."""
        raise UnsupportedError(f"{name} is a number; beside a {self.name} on a GPU, give an array")

    def to_indices(self, name: str, array: Any) -> Any:
        """Converts integers to int32 where they are. None if they are to be read as a list."""
        return None

    def stream(self, location: int) -> int | None:
        """The CUDA stream on which the library's own next operation would run."""
        return None

    def deliver(self, result: Raw) -> Any:
        """The array to return for something from `empty` whose work is queued."""
        return result[OWNER]

    def offsets_on_device(self, name: str, array: Any) -> Any:
        """Converts integers on a GPU to int32 there. None if they are to be read to the host."""
        return None

    def to_list(self, name: str, array: Any) -> Any:
        """The elements, as Python's numbers."""
        return array.tolist()

    def draw_seed(self, like: Any) -> Any:
        """A fresh seed for dropout: a number, or an array of one int64 where `like` is."""
        return secrets.randbits(64)


def place(location: int) -> str:
    """A location as ``device=`` spells it."""
    if location < HOST:
        return f"wgpu:{HOST - 1 - location}"
    return "cpu" if location == HOST else f"cuda:{location}"
