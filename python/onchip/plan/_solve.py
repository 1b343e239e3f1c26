"""Targets, and the calls that place buffers or examine one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from .. import _native
from .._devices import Limits, open_device
from .._options import flag, number, whole_number
from ._description import Buffer, Operation, encode
from ._result import Plan

Access: TypeAlias = str | tuple[int, Sequence[Sequence[int]]]


def _chip(target: str) -> str | _native.Device:
    if not isinstance(target, str):
        raise TypeError(f"target is {target!r}; give a name such as 'sm_90a', or 'cuda:0'")
    if target.partition(":")[0] in ("auto", "cpu", "cuda", "device"):
        return open_device("cuda:0" if target == "device" else target, Limits())
    return target


@dataclass(frozen=True, kw_only=True)
class Target:
    """A chip's on-chip memory."""

    name: str
    bytes_per_block: int
    bytes_per_sm: int | None
    reserved_bytes: int
    """What the driver keeps for each block, which counts toward occupancy."""
    max_threads_per_block: int
    tensor_columns: int

    @classmethod
    def named(cls, name: str) -> Target:
        """The chip of this name, or with ``cuda:N`` the device in hand."""
        return cls(**_native.plan_target(_chip(name)))


def targets() -> list[Target]:
    """Every built-in target."""
    return [Target.named(name) for name in _native.plan_targets()]


def _solve(
    source: bytes | str,
    target: str | None,
    capacity: int | None,
    time_limit: float | None,
    minimize: bool,
    reuse: bool | None,
) -> Plan:
    seconds = None if time_limit is None else number("time_limit", time_limit)
    if seconds is not None and not seconds >= 0:
        raise ValueError(f"time_limit is {time_limit!r}; give seconds, 0 or more")
    native = _native.Plan(
        source,
        None if target is None else _chip(target),
        None if capacity is None else whole_number("capacity", capacity, 0),
        seconds,
        flag("minimize", minimize),
        None if reuse is None else flag("reuse", reuse),
    )
    return Plan(native)


def solve(
    buffers: Iterable[Buffer],
    *,
    target: str | None = None,
    capacity: int | None = None,
    program: Sequence[Operation] | None = None,
    views: Mapping[str, str] | None = None,
    choices: Mapping[str, Sequence[str]] | None = None,
    column_alignment: int | None = None,
    time_limit: float | None = None,
    minimize: bool = False,
    reuse: bool = True,
) -> Plan:
    """Places the buffers, or raises `CannotFitError` or `NotFoundError`.

    Args:
        target: A chip such as ``sm_90a``, ``apple9`` or ``webgpu``, or ``cuda:N``.
        capacity: Bytes of shared memory, in place of the target's.
        program: The steps and barriers that the lifetimes follow from.
        views: Names that steps use for parts of buffers.
        choices: Names that steps use for one of several buffers, picked at run time.
        column_alignment: Of every tile of tensor memory; 4 by default.
        time_limit: Seconds; by default 30 given a target or capacity, and 5 without.
        minimize: Looks for the smallest placement until the limit, even once one fits.
        reuse: False lets no two buffers share memory, to rule out a wrong lifetime.
    """
    description = encode(
        buffers, program=program, views=views, choices=choices, column_alignment=column_alignment
    )
    return _solve(description, target, capacity, time_limit, minimize, reuse)


def solve_file(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    capacity: int | None = None,
    time_limit: float | None = None,
    minimize: bool = False,
    reuse: bool | None = None,
) -> Plan:
    """As `solve`, for a CSV, TOML or JSON file. What is given here overrides the file."""
    return _solve(os.fsdecode(path), target, capacity, time_limit, minimize, reuse)


def _pattern(access: Access) -> Access:
    if isinstance(access, str):
        return access
    elements, lanes = access
    coordinates = [[whole_number("a coordinate", at, 0) for at in lane] for lane in lanes]
    return whole_number("elements per lane", elements, 1), coordinates


def bank_conflicts(buffer: Buffer, access: Access) -> int:
    """The extra passes over the banks that a warp's access to a tensor needs: 0 is the best.

    An access is ``matrix`` (ldmatrix), ``row``, ``column``, ``row:N`` or ``column:N`` for N
    elements a lane, or a pair of N and each lane's coordinates.
    """
    return _native.Tile(encode([buffer])).bank_conflicts(_pattern(access))


def conflict_free_swizzle(buffer: Buffer, *accesses: Access) -> int | tuple[int, int, int]:
    """A value for `Buffer.swizzle` under which no access has a conflict. 0 is no swizzle."""
    tile = _native.Tile(encode([buffer]))
    found = tile.conflict_free_swizzle([_pattern(access) for access in accesses])
    return found[0] if len(found) == 1 else (found[0], found[1], found[2])
