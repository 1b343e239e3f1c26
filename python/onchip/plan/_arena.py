"""Allocation for callers that learn sizes as they go."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .. import _native
from .._options import whole_number


class Move(NamedTuple):
    """Bytes to copy after a compaction. The two ranges may overlap."""

    handle: int
    source: int
    destination: int
    size: int


@dataclass(frozen=True)
class ArenaStats:
    """An arena's figures, in bytes."""

    capacity: int
    used: int
    peak: int
    """The most that ``used`` has been."""
    high_water: int
    """The highest address that an allocation has reached."""
    largest_free: int
    fragmentation: float
    """The share of the free bytes that lie outside the largest free stretch."""
    allocations: int
    failures: int


class Arena:
    """Hands out offsets within a capacity, by best fit. It holds no memory itself."""

    def __init__(self, capacity: int) -> None:
        self._native = _native.Arena(whole_number("capacity", capacity, 0))

    def allocate(self, size: int, alignment: int = 1) -> int:
        """Returns a handle that stays valid until it is freed, or raises `CannotFitError`."""
        size, alignment = whole_number("size", size, 0), whole_number("alignment", alignment, 1)
        return self._native.allocate(size, alignment)

    def free(self, handle: int) -> None:
        """Gives an allocation back."""
        self._native.free(whole_number("handle", handle, 0))

    def offset(self, handle: int) -> int:
        """Where an allocation lies now."""
        return self._native.offset(whole_number("handle", handle, 0))

    def compact(self) -> list[Move]:
        """Slides allocations down, keeping them aligned. Carry out the moves in order."""
        return [Move(*move) for move in self._native.compact()]

    def stats(self) -> ArenaStats:
        """The present figures."""
        return ArenaStats(*self._native.stats())
