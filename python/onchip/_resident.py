"""What the caches that own memory on a device have in common."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from . import _streams
from ._arrays.base import HOST, LOCATION, Library, Raw, place
from ._calls import Queue
from ._devices import current_limits, open_device
from ._errors import UnsupportedError


class Resident:
    """Takes one call at a time, and orders the streams that they come on."""

    def __init__(self, location: int, memory: object) -> None:
        self._location = location
        self._order = _streams.StreamOrder(location)
        # Re-entrant, so that a finalizer that runs inside a call cannot hang it.
        self._lock = threading.RLock()
        if location != HOST:
            weakref.finalize(self, _streams.release, location, memory).atexit = False

    @property
    def device(self) -> str:
        """``cpu``, ``cuda:N`` or ``wgpu:N``."""
        return place(self._location)

    def _queue(self, staged: bool, scratch: Any = None) -> Queue:
        return open_device(self._location, current_limits()), self._order.enter(), staged, scratch

    def _queue_for(self, library: Library, first: Raw) -> Queue:
        location = first[LOCATION]
        if location == HOST:
            return self._queue(self._location != HOST)
        if location != self._location:
            raise ValueError(
                f"the arrays are on {place(location)}, but the cache is on {self.device}; "
                "move them, or make the cache with that device"
            )
        if not library.differentiable:
            raise UnsupportedError(
                f"a KvCache cannot follow the streams of a {library.name}; "
                "use PyTorch, or own the pages and call append_kv and attention"
            )
        return self._queue(False, lambda size: library.empty(first, (size,), "u8"))
