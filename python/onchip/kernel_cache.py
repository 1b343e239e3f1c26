"""The compiled GPU kernels on disk. `onchip.warm` fills the cache ahead of any call."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from . import _native
from ._options import flag

__all__ = ["Entry", "allow_compiling", "clear", "directory", "entries"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """One compiled kernel."""

    name: str
    """The kernel, and the architecture that it was compiled for."""
    path: Path
    nbytes: int


def directory() -> Path | None:
    """``ONCHIP_CACHE_DIR``, or ``onchip`` in the user's cache folder, if there is one."""
    return _native.cache_directory()


def entries() -> list[Entry]:
    """Lists the kernels, by name."""
    return _entries(clear=False)


def clear() -> list[Entry]:
    """Removes the kernels, and no other file, and returns what they were."""
    return _entries(clear=True)


def allow_compiling(allowed: bool) -> None:
    """With False, any later compile in this process is a `RuntimeError`. Cached kernels still load.

    Until this is called, compiling is allowed unless ``ONCHIP_NO_COMPILE`` is set, and not to 0.
    """
    _native.allow_compiling(flag("allowed", allowed))


def _entries(clear: bool) -> list[Entry]:
    found = _native.cache_entries(clear)
    return [Entry(name=name, path=path, nbytes=size) for name, path, size in found]
