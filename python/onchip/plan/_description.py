"""Buffers and programs. Their fields are the keys of a TOML description."""

from __future__ import annotations

import dataclasses
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias


@dataclass(frozen=True)
class Buffer:
    """A named piece of memory to place, or a field of one.

    Give exactly one of ``bytes``, ``barriers``, ``type`` and ``fields``. Sizes, alignments and
    offsets are bytes in shared memory and columns in tensor memory.
    """

    name: str
    bytes: int | str | None = None
    _: KW_ONLY
    barriers: int | None = None
    """This many mbarriers."""
    type: str | None = None
    """An element type, such as ``bf16``, ``int4`` or ``fp8``."""
    fields: Sequence[Buffer] | None = None
    """Makes it a struct."""
    count: int | None = None
    """Makes it an array."""
    shape: Sequence[int] | None = None
    layout: str | None = None
    """A nested shape and strides, such as ``(8,(4,2)):(4,(1,32))``, in place of ``shape``."""
    compute: str | None = None
    """The type that the elements are converted to for arithmetic."""
    pad: int | None = None
    """Unused elements after each row."""
    swizzle: int | Literal["auto"] | tuple[int, int, int] | None = None
    """32, 64 or 128; ``(bits, base, shift)``; or ``auto``, which frees ``access`` of conflicts."""
    access: Sequence[str] | None = None
    space: Literal["shared", "tensor"] | None = None
    stages: int | None = None
    align: int | str | None = None
    live: tuple[int, int] | None = None
    """The first step, and the one after the last. Without it or a program: throughout."""
    gaps: Sequence[tuple[int, int]] | None = None
    """Steps of its lifetime in which others may have its memory."""
    offset: int | str | None = None
    """Fixes its offset: in the memory, or in the buffer that it overlays."""
    overlay: str | None = None
    """The buffer that it lies in on purpose."""
    half: Literal["lower", "upper"] | None = None
    same_half_as: str | None = None


@dataclass(frozen=True)
class Step:
    """One thing that a kernel does to its buffers."""

    name: str
    _: KW_ONLY
    reads: Sequence[str] = ()
    writes: Sequence[str] = ()
    """Buffers that it overwrites whole, so that what they held is dead."""
    updates: Sequence[str] = ()
    asynchronous: str | None = None
    """The barrier that it signals when done. It uses its buffers until that is awaited."""


@dataclass(frozen=True)
class Signal:
    """Arrives at a barrier without waiting."""

    barrier: str


@dataclass(frozen=True)
class Wait:
    """A role's nth wait follows the nth signal of every role that signals the barrier."""

    barrier: str


@dataclass(frozen=True)
class WaitAll:
    """Waits for every asynchronous step that this role has started on the barrier."""

    barrier: str


@dataclass(frozen=True)
class Sync:
    """Signals and waits, so that the roles that do so meet here."""

    barrier: str


@dataclass(frozen=True)
class Loop:
    """A value that crosses its iterations is live throughout it."""

    body: Sequence[Operation]


@dataclass(frozen=True)
class Role:
    """What one group of warps does. Roles that stand next to each other run at once."""

    name: str
    body: Sequence[Operation]


Operation: TypeAlias = Step | Signal | Wait | WaitAll | Sync | Loop | Role

_BARRIER_KEYS = {Signal: "signal", Wait: "wait", WaitAll: "wait_all", Sync: "sync"}


def _plain(value: Any) -> Any:
    """What stands in JSON for a value that the json module does not know."""
    match value:
        case Buffer():
            return {key: item for key, item in vars(value).items() if item is not None}
        case Step():
            keys = {"name": "step", "asynchronous": "async"}
            return {keys.get(key, key): item for key, item in dataclasses.asdict(value).items()}
        case Signal() | Wait() | WaitAll() | Sync():
            return {_BARRIER_KEYS[type(value)]: value.barrier}
        case Loop():
            return {"loop": value.body}
        case Role():
            return {"role": value.name, "do": value.body}
        case Mapping():
            return dict(value)
        case Iterable() if getattr(value, "ndim", 1) > 0:
            return list(value)
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{value!r} has no place in a plan; give a name or an integer") from None


def encode(buffers: Iterable[Buffer], **others: Any) -> bytes:
    """A description in JSON."""
    listed = list(buffers)
    for buffer in listed:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"buffers holds {buffer!r}; give onchip.plan.Buffer objects")
    given = {key: value for key, value in others.items() if value is not None}
    return json.dumps({"version": 1, "buffer": listed, **given}, default=_plain).encode()
