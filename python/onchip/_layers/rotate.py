"""RoPE on its own, outside attention and appending."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from .._arrays import library_of
from .._options import flag, number, whole_number
from . import calls
from .dispatch import run

Array = TypeVar("Array")


def rope(
    x: Array,
    positions: Any,
    *,
    base: float | None = None,
    interleaved: bool = False,
    scaling: Mapping[str, Any] | None = None,
    rotary_dim: int | None = None,
    device: Any = None,
) -> Array:
    """Turns each head by its token's position.

    Args:
        x: ``[batch, tokens, heads, size]`` in float32, float16 or bfloat16.
        positions: ``[batch, tokens]``, or ``[tokens]`` for the whole batch: an int32 or int64 array
            where `x` is, or a list or a range.
        base: As for `Rope`: the ``rope_theta`` in `scaling` unless given, or else 10000.
        interleaved: Pairs neighbours, as GPT-J does, rather than the two halves, as Llama does.
        scaling: A Hugging Face ``rope_scaling`` or ``rope_parameters`` dict.
        rotary_dim: Turns only this many leading elements of a head.
        device: Sends host arrays to this device, and the result back.
    """
    options = _options(rotary_dim, base, interleaved, scaling)
    result: Array = run(calls.ROPE, (x, _as_array("x", x, positions), *options), device)
    return result


def rope_in_place(
    q: Any,
    k: Any,
    positions: Any,
    *,
    base: float | None = None,
    interleaved: bool = False,
    scaling: Mapping[str, Any] | None = None,
    rotary_dim: int | None = None,
) -> None:
    """As `rope`, for queries and keys where they are, in one launch.

    They may differ in their number of heads, and be slices of one array, but share no element.
    """
    options = _options(rotary_dim, base, interleaved, scaling)
    run(calls.ROPE_IN_PLACE, (q, k, _as_array("q", q, positions), *options), None)


def _as_array(name: str, x: Any, positions: Any) -> Any:
    # Tuples of types, since PyTorch 2.4 cannot compile a union.
    if not isinstance(positions, (list, tuple, range)):
        return positions
    library = library_of(name, x)
    if library.module is None:
        raise TypeError(f"positions is a list; beside a {library.name}, give an array")
    keywords = {"device": x.device} if library.differentiable else {}
    if not positions:
        keywords["dtype"] = library.module.int64
    return library.module.asarray(list(positions), **keywords)


def _options(rotary_dim: Any, base: Any, interleaved: Any, scaling: Any) -> calls.RopeOptions:
    if scaling is not None and not isinstance(scaling, Mapping):
        raise TypeError(f"scaling is a {type(scaling).__name__}; give a rope_scaling dict")
    return (
        None if rotary_dim is None else whole_number("rotary_dim", rotary_dim, 1),
        None if base is None else number("base", base),
        interleaved is not False and flag("interleaved", interleaved),
        repr({str(key): _literal(key, value) for key, value in scaling.items()})
        if scaling
        else "{}",
    )


def _literal(key: Any, value: Any) -> Any:
    """The value in a form that its repr gives back. A list stands for what RoPE never reads."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str(value)
    if not isinstance(value, (int, float)) and not hasattr(value, "__float__"):
        return []
    result = number(f"scaling[{key!r}]", value)
    if not abs(result) < float("inf"):
        raise ValueError(f"scaling[{key!r}] is {result}; give a finite number")
    return result
