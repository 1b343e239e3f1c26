"""Keeps the uses of long-lived GPU memory in order, on whichever streams they come."""

from __future__ import annotations

import sys
from typing import Any

from ._arrays.base import HOST
from ._devices import Limits, open_device

_unfreed: list[tuple[int, object]] = []


class StreamOrder:
    """Follows PyTorch's current stream, or onchip's own where PyTorch is not using CUDA."""

    def __init__(self, location: int) -> None:
        self._location = location
        self._handle: int | None = None
        self._last: Any = None
        self._used_own = False
        self._cuda: Any = None
        self._current: Any = None

    def enter(self) -> int | None:
        """The stream for a use now, which is made to wait for the use before."""
        if self._cuda is None and not self._find_torch():
            self._used_own = True
            return None
        handle: int = self._current(self._location)
        if handle != self._handle:
            cuda = self._cuda
            # A capture cannot wait for work outside it, and its replays are the caller's to order.
            if not _is_capturing(cuda, self._location):
                stream = cuda.current_stream(self._location)
                if self._last is not None:
                    stream.wait_stream(self._last)
                self._handle, self._last = handle, stream
        return handle

    def _find_torch(self) -> bool:
        if self._location <= HOST or not (cuda := _torch_cuda()):
            return False
        from ._arrays.torch import LIBRARY

        if self._used_own:
            open_device(self._location, Limits()).synchronize()
        self._cuda, self._current = cuda, LIBRARY.stream
        return True


def release(location: int, memory: object) -> None:
    """Drops what owns memory on a GPU, once no stream can still be using it."""
    # wgpu has one queue, which keeps what it uses.
    if location > HOST:
        _unfreed.append((location, memory))
    free_released()


def free_released() -> None:
    """Frees what was released, except during a capture, which a wait or a free would spoil."""
    cuda = _torch_cuda()
    for _ in range(len(_unfreed)):
        try:
            location, memory = _unfreed.pop(0)
        except IndexError:
            return
        if cuda and _is_capturing(cuda, location):
            _unfreed.append((location, memory))
        elif cuda:
            # Every stream, since a graph may be replayed on any.
            cuda.synchronize(location)


def _torch_cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda and cuda.is_initialized() else None


def _is_capturing(cuda: Any, location: int) -> bool:
    with cuda.device(location):
        return bool(cuda.is_current_stream_capturing())
