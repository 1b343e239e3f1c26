"""A solved plan, and the ways of not getting one."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .. import _native
from .._options import whole_number

_LARGEST_COUNT = 2**32 - 1


class NoPlacementError(Exception):
    """The buffers were not placed."""

    def __init__(
        self, message: str, shortfall: int | None = None, peak: Sequence[tuple[str, int]] = ()
    ) -> None:
        super().__init__(message)
        self.shortfall = shortfall
        """The bytes or columns that are lacking."""
        self.peak = dict(peak)
        """The sizes of the buffers that are live when most memory is, largest first."""


class CannotFitError(NoPlacementError):
    """It is proven that no placement fits."""


class NotFoundError(NoPlacementError):
    """The time ran out. A placement may exist."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    """How much of one memory a plan takes, in bytes or columns."""

    used: int
    lower_bound: int
    """It is proven that no placement uses less."""
    peak_load: int
    """The most that is live at one time."""
    capacity: int | None
    optimal: bool


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where one buffer went: bytes in shared memory, columns in tensor memory."""

    name: str
    space: Literal["shared", "tensor"]
    offset: int
    size: int
    """The extent of all stages together."""
    alignment: int
    stages: int
    stage_stride: int
    live: tuple[tuple[int, int | None], ...]
    """Ranges of steps. An end of None is the end of the kernel."""
    holds: str
    fields: Mapping[str, int]
    """The offset of each field of a struct."""
    lane: int | None = None
    """The first lane of a tile of tensor memory: 0 or 16."""
    overlay: str | None = None


@dataclass(frozen=True)
class Occupancy:
    """What one multiprocessor holds at once."""

    blocks: int
    warps: int
    limited_by: str


def _placement(entry: dict[str, Any]) -> Placement:
    entry["live"] = tuple(map(tuple, entry["live"]))
    entry["fields"] = {field["name"]: field["offset"] for field in entry.get("fields", ())}
    return Placement(**entry)


class Plan(Mapping[str, Placement]):
    """A verified placement of every buffer, by name. ``str`` gives it as a table."""

    def __init__(self, native: _native.Plan) -> None:
        self._native = native
        plan = json.loads(native.json())
        self._placements = {entry["name"]: _placement(entry) for entry in plan["buffers"]}
        self.shared_bytes: int = plan["shared_bytes"]
        """The shared memory to ask for at launch."""
        self.shared_alignment: int = plan["shared_alignment"]
        """The alignment that the base of shared memory must have."""
        self.tensor_columns: int = plan["tensor_columns"]
        """The columns to allocate: a power of two from 32 up, or 0 with no tile."""
        self.optimal: bool = plan["optimal"]
        """Whether it is proven that no placement uses less of either memory."""
        self.shared = Usage(**plan["shared"])
        self.tensor = Usage(**plan["tensor"]) if plan["tensor"] else None

    def __getitem__(self, name: str) -> Placement:
        return self._placements[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._placements)

    def __len__(self) -> int:
        return len(self._placements)

    def __str__(self) -> str:
        return self._native.table()

    def __repr__(self) -> str:
        return f"<onchip.plan.Plan: {len(self)} buffers in {self.shared_bytes} shared bytes>"

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def occupancy(self, threads: int, registers: int | None = None) -> Occupancy:
        """The occupancy of blocks with this many threads and registers per thread."""
        threads = whole_number("threads", threads, 1, _LARGEST_COUNT)
        if registers is not None:
            registers = whole_number("registers", registers, 1, _LARGEST_COUNT)
        return Occupancy(*self._native.occupancy(threads, registers))

    def constants(self, language: Literal["cuda", "wgsl", "metal", "rust"] = "cuda") -> str:
        """Every offset and size, as declarations in a kernel's language."""
        return self._native.constants(language)

    def to_json(self) -> str:
        """What ``onchip plan --json`` prints."""
        return self._native.json()

    def to_csv(self) -> str:
        """The columns ``id,lower,upper,size,offset``, if the plan has nothing that they lack."""
        return self._native.csv()

    def to_svg(self) -> str:
        """A drawing of address against time."""
        return self._native.svg()
