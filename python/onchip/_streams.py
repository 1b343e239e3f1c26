"""Keeps the uses of long-lived GPU memory in order, on whichever streams they come."""

from __future__ import annotations

import sys
from typing import Any

from ._arrays.base import HOST
from ._devices import Limits, open_device

_unfreed: list[tuple[StreamOrder, object]] = []


class StreamOrder:
    """Follows PyTorch's current stream, or onchip's own where PyTorch is not using CUDA."""

    def __init__(self, location: int) -> None:
        self._location = location
        self._handle: int | None = None
        self._last: Any = None
        self._used_own = False
        self._torch: Any = None
        self._current: Any = None

    def enter(self) -> int | None:
        """The stream for a use now, which is made to wait for the use before."""
        if self._torch is None and not self._find_torch():
            self._used_own = True
            return None
        handle: int = self._current(self._location)
        if handle != self._handle:
            cuda = self._torch.cuda
            # A capture cannot wait for work outside it, and its replays are the caller's to order.
            if not self._is_capturing():
                stream = cuda.current_stream(self._location)
                if self._last is not None:
                    stream.wait_stream(self._last)
                self._handle, self._last = handle, stream
        return handle

    def release(self, memory: object) -> None:
        """Drops what owns the memory, once no stream can still be using it."""
        _unfreed.append((self, memory))
        free_released()

    def _find_torch(self) -> bool:
        torch = sys.modules.get("torch")
        if self._location == HOST or torch is None or not torch.cuda.is_initialized():
            return False
        from ._arrays.torch import LIBRARY

        if self._used_own:
            open_device(self._location, Limits()).synchronize()
        self._torch, self._current = torch, LIBRARY.stream
        return True

    def _is_capturing(self) -> bool:
        with self._torch.cuda.device(self._location):
            return bool(self._torch.cuda.is_current_stream_capturing())

    def _wait(self) -> bool:
        """Waits for every stream, since a graph may be replayed on any. False during a capture."""
        if self._torch is not None:
            if self._is_capturing():
                return False
            self._torch.cuda.synchronize(self._location)
        return True


def free_released() -> None:
    """Frees what was released, except during a capture, which a wait or a free would spoil."""
    for _ in range(len(_unfreed)):
        try:
            order, memory = _unfreed.pop(0)
        except IndexError:
            return
        if not order._wait():
            _unfreed.append((order, memory))
