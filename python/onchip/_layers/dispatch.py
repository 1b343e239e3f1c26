"""Sends a call of the layer to the native half, by way of PyTorch if its arrays are tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._arrays import library_of, require
from .._devices import current_limits
from .calls import Kernel

_OPTIONAL = ("bias", "residual")
_route: Callable[..., Any] | None = None


def run(kernel: Kernel, arguments: tuple[Any, ...], device: Any) -> Any:
    """`arguments` is the kernel's arrays, then its options."""
    global _route
    names, first = kernel.arrays, arguments[0]
    library = library_of(names[0], first)
    for index in range(1, len(names)):
        array = arguments[index]
        if type(array) is not type(first) and not (array is None and names[index] in _OPTIONAL):
            require(library, names[index], array)
    name = None if device is None else str(device)
    if not library.differentiable:
        return kernel.call(library, (name, current_limits()), *arguments)
    if library.traced:
        from .routes import through_operator

        return through_operator(kernel, arguments, name)
    if _route is None:
        from .routes import route as _route
    return _route(kernel, arguments, (name, current_limits()))  # type: ignore[misc]
