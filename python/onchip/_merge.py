"""Joining attention that was computed over separate ranges of keys."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from . import _calls
from ._arrays import library_of, require
from ._devices import NO_LIMITS, current_limits

Array = TypeVar("Array")


def merge(
    outs: Iterable[Array], lses: Iterable[Array], *, device: Any = None
) -> tuple[Array, Array]:
    """Joins the results of the same queries over separate keys into the result over all of them.

    A part whose log-sum-exp is -inf saw no key and counts for nothing. Give sinks to one part only.
    Differentiable under PyTorch.

    Args:
        outs: Each part's output, as `attention` returned it: a list, or one array of them stacked.
        lses: Each part's log-sum-exp, likewise.
        device: As for `attention`.

    Returns:
        ``(out, lse)``, shaped as each part is.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"merge got {len(outs)} outs and {len(lses)} lses; give as many of each, at least one"
        )
    library = library_of("outs[0]", outs[0])
    for name, parts in (("outs", outs), ("lses", lses)):
        for index, part in enumerate(parts):
            require(library, f"{name}[{index}]", part)
    limits = NO_LIMITS if library.traced else current_limits()
    placement = None if device is None else str(device), limits
    if not library.differentiable:
        return _calls.merge(library, outs, lses, placement)
    from . import _routes

    return (_routes.dispatch_merge if library.traced else _routes.merge)(outs, lses, placement)


def _parts(name: str, parts: Iterable[Array]) -> list[Array]:
    try:
        return list(parts)
    except TypeError:
        raise TypeError(f"{name} is a {type(parts).__name__}; give a list of arrays") from None
