"""Finding devices, and the limits that they are opened with."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from . import _native
from ._arrays.base import HOST, place
from ._options import flag, whole_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """What was detected about a device."""

    id: str
    """What ``device=`` takes: ``cpu``, ``cuda:N`` or ``wgpu:N``."""
    name: str = ""
    architecture: str = ""
    families: tuple[str, ...] = ()
    """The kernel families that it can run, best first."""
    units: int = 0
    """The CPU threads, or GPU multiprocessors, that a call spreads over."""
    memory_bytes: int | None = None
    caches: Mapping[str, int] = dataclasses.field(default_factory=dict)
    software: Mapping[str, str] = dataclasses.field(default_factory=dict)
    problem: str | None = None
    """Why it cannot be used, if it cannot. The other details are then empty."""


class Limits(NamedTuple):
    """The arguments of `device_options`."""

    threads: int | None = None
    family: str | None = None
    shared_memory_limit: int | None = None
    memory_reuse: bool = True
    power: str = "balanced"
    memory_budget: int | None = None
    measure: bool = False


NO_LIMITS = Limits()

_process_limits = NO_LIMITS
_scoped_limits: ContextVar[Limits | None] = ContextVar("onchip_limits", default=None)


def current_limits() -> Limits:
    """The limits that a call made here and now gets."""
    return _scoped_limits.get() or _process_limits


@functools.cache
def open_device(which: int | str, limits: Limits) -> _native.Device:
    """Opens a device, given by location or by name, once."""
    if which not in (HOST, "cpu"):
        find_nvrtc()
    # Every name of a device shares its threads and loaded kernels, and a GPU uses no threads.
    if isinstance(which, str):
        return open_device(_native.Device(which, limits).location, limits)
    if which != HOST and limits.threads is not None:
        return open_device(which, limits._replace(threads=None))
    return _native.Device(place(which), limits)


def find_nvrtc() -> None:
    """Lets the compiler be found wherever this interpreter would import NVIDIA's wheels from."""
    for root in sys.path:
        _search_for_nvrtc(root)


@functools.cache
def _search_for_nvrtc(root: str) -> None:
    if os.path.isdir(os.path.join(root, "nvidia")):
        _native.add_search_root(os.path.abspath(root))


def devices() -> list[DeviceInfo]:
    """Lists the CPU and every GPU that a driver reports."""
    threads, power = current_limits().threads, current_limits().power
    found = []
    for name in _native.detect():
        try:
            limits = Limits(threads=threads, power=power) if name == "cpu" else NO_LIMITS
            fields = open_device(name, limits).info()
        except RuntimeError as error:
            found.append(DeviceInfo(id=name, problem=str(error)))
        else:
            found.append(DeviceInfo(id=name, families=tuple(fields.pop("families")), **fields))
    return found


def energy_meter(device: Any = "cpu") -> _native.EnergyMeter | None:
    """Starts to count the energy of a processor or a card, for all programs together.

    It gives None where there is no counter that this process may read: RAPL, hwmon or NVML.
    """
    return _native.energy_meter(open_device(str(device), NO_LIMITS))


def set_num_threads(threads: int | None) -> None:
    """Caps the CPU threads that each later call in this process uses. None lifts the cap.

    A `device_options` block that is already open keeps the cap that it began with.
    """
    global _process_limits
    _process_limits = Limits(None if threads is None else whole_number("threads", threads, 1))


@contextlib.contextmanager
def device_options(
    *,
    threads: int | None = None,
    family: str | None = None,
    shared_memory_limit: int | None = None,
    memory_reuse: bool | None = None,
    power: Literal["saver", "balanced", "performance"] | None = None,
    memory_budget: int | None = None,
    measure: bool | None = None,
) -> Iterator[None]:
    """Limits the calls that this thread makes inside a ``with`` block, and their backward passes.

    What is left out stays as it is outside the block.

    Args:
        threads: Caps the CPU threads of a call.
        family: Uses only this one of `DeviceInfo.families`. A call that it cannot serve is refused.
        shared_memory_limit: Plans GPU kernels as if a block could have only this many bytes.
        memory_reuse: False stops a GPU kernel's buffers from sharing memory, which rules the
            planner out as the cause of a fault.
        power: Which cores a CPU uses, and how its threads wait. A GPU refuses all but "balanced".
        memory_budget: Holds the working memory of each pass of attention on a CPU to so many bytes.
            That is all it allocates beside its results. `Report.memory` tells what was chosen.
        measure: Times each call for `Report.seconds`. A GPU then has its L2 cache flushed before
            each call and is waited for after it, so no graph can be captured.
    """
    limits = current_limits()
    if threads is not None:
        limits = limits._replace(threads=whole_number("threads", threads, 1))
    if family is not None:
        if not isinstance(family, str):
            raise TypeError(f"family is {family!r}; give a name from onchip.devices()")
        limits = limits._replace(family=family)
    if shared_memory_limit is not None:
        size = whole_number("shared_memory_limit", shared_memory_limit, 1)
        limits = limits._replace(shared_memory_limit=size)
    if memory_reuse is not None:
        limits = limits._replace(memory_reuse=flag("memory_reuse", memory_reuse))
    if power is not None:
        if not isinstance(power, str) or power not in ("saver", "balanced", "performance"):
            raise ValueError(f"power is {power!r}; give 'saver', 'balanced' or 'performance'")
        limits = limits._replace(power=power)
    if memory_budget is not None:
        limits = limits._replace(memory_budget=whole_number("memory_budget", memory_budget, 0))
    if measure is not None:
        limits = limits._replace(measure=flag("measure", measure))
    with use_limits(limits):
        yield


@contextlib.contextmanager
def use_limits(limits: Limits) -> Iterator[None]:
    """Puts limits in force for this thread."""
    token = _scoped_limits.set(limits)
    try:
        yield
    finally:
        _scoped_limits.reset(token)
