"""Places a kernel's buffers in shared memory and tensor memory.

>>> from onchip import plan
>>> tile = dict(type="bf16", shape=(128, 128), swizzle=128)
>>> q, out = plan.Buffer("q", **tile, live=(0, 2)), plan.Buffer("out", **tile, live=(2, 3))
>>> plan.solve([q, out], target="sm_90a").shared_bytes
32768
"""

from ._arena import Arena, ArenaStats, Move
from ._description import Buffer, Loop, Role, Signal, Step, Sync, Wait, WaitAll
from ._result import (
    CannotFitError,
    NoPlacementError,
    NotFoundError,
    Occupancy,
    Placement,
    Plan,
    Usage,
)
from ._solve import Target, bank_conflicts, conflict_free_swizzle, solve, solve_file, targets

__all__ = [
    "Arena",
    "ArenaStats",
    "Buffer",
    "CannotFitError",
    "Loop",
    "Move",
    "NoPlacementError",
    "NotFoundError",
    "Occupancy",
    "Placement",
    "Plan",
    "Role",
    "Signal",
    "Step",
    "Sync",
    "Target",
    "Usage",
    "Wait",
    "WaitAll",
    "bank_conflicts",
    "conflict_free_swizzle",
    "solve",
    "solve_file",
    "targets",
]
