"""Checks the keywords that are not arrays. The native half checks the ranges of floats."""

from __future__ import annotations

import operator
from typing import Any

Window = tuple[int | None, int | None]
Options = tuple[bool, bool, Window, float | None, float | None, float, int, bool]
"""Causal, top-left, window, scale, softcap, dropout, seed and deterministic."""

_LARGEST = 2**63 - 1
_FORMATS = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8-e5m2",
}


def flag(name: str, value: Any) -> bool:
    """Takes what equals True or False. Truthiness would read the text "false" as True."""
    if type(value) is bool:
        # The branch makes torch.compile decide a comparison of dynamic sizes.
        return True if value else False  # noqa: SIM210
    if _has_axes(value) or value not in (True, False):
        raise TypeError(f"{name} is {_brief(value)}; give True or False")
    return bool(value)


def whole_number(name: str, value: Any, least: int, most: int = _LARGEST) -> int:
    try:
        # Converting an int would make torch.compile compile anew for each value.
        number = value if type(value) is int else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {_brief(value)}; give a whole number") from None
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise ValueError(f"{name} is {number}; give {bound}")
    return number


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if type(value) is not int:
        if getattr(value, "requires_grad", False):
            raise TypeError(f"{name} requires a gradient, which onchip does not give; pass a float")
        if not hasattr(value, "__float__") or _has_axes(value):
            raise TypeError(f"{name} is {_brief(value)}; give a number")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large; give a finite number") from None


def type_name(dtype: Any) -> str:
    """The name of any library's type, as that library spells it."""
    return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]


def format_name(kv_format: Any) -> str:
    """A KV format, given by its name or by the type of its elements."""
    name = type_name(kv_format)
    return _FORMATS.get(name, name)


def is_top_left(align: Any) -> bool:
    spelling = align.replace("_", "-") if isinstance(align, str) else None
    if spelling not in ("top-left", "bottom-right"):
        raise ValueError(f"align is {_brief(align)}; give 'bottom-right' or 'top-left'")
    return spelling == "top-left"


def is_int8(compute: Any) -> bool:
    if not isinstance(compute, str) or compute not in ("float", "int8"):
        raise ValueError(f"compute is {_brief(compute)}; give 'float' or 'int8'")
    return compute == "int8"


def window_sides(window: Any) -> Window:
    try:
        left, right = window
    except (TypeError, ValueError):
        raise TypeError(
            f"window is {_brief(window)}; give a pair (left, right), with -1 for no bound"
        ) from None
    return _side("the window's left side", left), _side("the window's right side", right)


def seed_value(seed: Any) -> int:
    """Reads a negative seed as its 64 bits, as one stored in an int64 tensor is read."""
    return whole_number("seed", seed, -(2**63), 2**64 - 1) % 2**64


def _side(name: str, side: Any) -> int | None:
    keys = -1 if side is None else whole_number(name, side, -1)
    return None if keys < 0 else keys


def _has_axes(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0))


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"a {type(value).__name__}"
