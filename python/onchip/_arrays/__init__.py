"""Finds the library of an array, without importing any that the caller has not."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from .base import Library

_BY_TYPE: dict[type, Library] = {}
_ARRAY_CLASSES = {"torch": "Tensor", "numpy": "ndarray", "cupy": "ndarray"}


def find_library(value: Any) -> Library | None:
    """The library that reads `value`, or None if it is no array."""
    kind = type(value)
    if kind not in _BY_TYPE:
        for module, name in _ARRAY_CLASSES.items():
            if issubclass(kind, getattr(sys.modules.get(module), name, ())):
                break
        else:
            if not hasattr(kind, "__dlpack__"):
                return None
            module = "dlpack"
        _BY_TYPE[kind] = importlib.import_module(f".{module}", __name__).LIBRARY
    return _BY_TYPE[kind]


def library_of(name: str, array: Any) -> Library:
    """The library of the argument that decides what kind of array a call returns."""
    compiler = sys.modules.get("torch.compiler")
    if compiler is not None and compiler.is_dynamo_compiling():
        # Unlike importlib, torch.compile can follow an import statement.
        from .torch import TRACED

        if isinstance(array, TRACED.array_class):
            return TRACED
    library = _BY_TYPE.get(type(array)) or find_library(array)
    if library is None:
        raise TypeError(
            f"{name} is a {type(array).__name__}; "
            "give a NumPy array, a PyTorch tensor or another array that supports DLPack"
        )
    return library


def owns(library: Library, value: Any) -> bool:
    """Whether `value` is one of the library's arrays."""
    return isinstance(value, library.array_class) or find_library(value) is library


def require(library: Library, name: str, array: Any) -> None:
    """Refuses a mix of libraries, which would lose gradients and the order of streams."""
    if not owns(library, array):
        if array is None:
            raise TypeError(f"{name} is None, but it is required; give a {library.name}")
        raise TypeError(
            f"{name} is a {type(array).__name__}, but the call's first array is a {library.name}; "
            "convert it to one too"
        )
