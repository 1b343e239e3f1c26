"""Rotary position embeddings."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

from . import _native
from ._options import flag, number, whole_number


class Rope:
    """How the leading elements of a head turn with a token's position. It serves every device.

    Args:
        rotary_dim: How many elements turn. If `scaling` has a ``partial_rotary_factor``, give the
            head size instead, of which that share turns.
        base: Pair ``i`` turns by ``base ** (-2 * i / rotary_dim)`` radians a position. The default
            is the ``rope_theta`` in `scaling`, or else 10000.
        interleaved: Pairs neighbours, as GPT-J does, rather than the two halves, as Llama does.
        scaling: A Hugging Face ``rope_scaling`` or ``rope_parameters`` dict, of type ``default``,
            ``linear``, ``llama3`` or ``yarn``. A key that is not understood is refused.
    """

    __module__ = "onchip"

    def __init__(
        self,
        rotary_dim: int,
        *,
        base: float | None = None,
        interleaved: bool = False,
        scaling: Mapping[str, Any] | None = None,
    ) -> None:
        if scaling is not None and not isinstance(scaling, Mapping):
            raise TypeError(f"scaling is a {type(scaling).__name__}; give a rope_scaling dict")
        entries = {str(key): value for key, value in (scaling or {}).items()}
        base = None if base is None else number("base", base)
        if base is not None and entries.get("rope_theta") not in (None, base):
            raise ValueError(
                f"base is {base:g}, but scaling has a rope_theta of {entries['rope_theta']}; "
                "give only one of them"
            )
        self._size = whole_number("rotary_dim", rotary_dim, 1)
        self._interleaved = flag("interleaved", interleaved)
        self._keywords: dict[str, Any] = {
            "base": base,
            "interleaved": self._interleaved,
            "scaling": entries,
        }
        self._native = _native.Rope(
            self._size, 1e4 if base is None else base, self._interleaved, list(entries.items())
        )
        # An operator takes no objects, and an exported program must outlive this one.
        self._text = json.dumps({"rotary_dim": self._size, **self._keywords}, default=_plain)

    @property
    def rotary_dim(self) -> int:
        """How many elements of a head turn."""
        return 2 * len(self._native.frequencies)

    @property
    def interleaved(self) -> bool:
        """Whether neighbouring elements are paired."""
        return self._interleaved

    @property
    def frequencies(self) -> tuple[float, ...]:
        """Each pair's angle a position, in radians."""
        return tuple(self._native.frequencies)

    @property
    def gain(self) -> float:
        """What the turned elements are multiplied by: YaRN's attention factor, and otherwise 1."""
        return self._native.gain

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Rope, **self._keywords), (self._size,)

    def __repr__(self) -> str:
        given = [f", {name}={value!r}" for name, value in self._keywords.items() if value]
        return f"Rope({self._size}{''.join(given)})"


def native_rope(rope: Any) -> _native.Rope | None:
    """What a ``rope=`` argument holds."""
    if rope is None:
        return None
    return (rope if type(rope) is Rope else _checked(rope))._native


def rope_to_text(rope: Any) -> str | None:
    """A ``rope=`` argument as an operator takes it."""
    return None if rope is None else _checked(rope)._text


@functools.lru_cache(maxsize=64)
def rope_from_text(text: str | None) -> Rope | None:
    """Undoes `rope_to_text`."""
    return None if text is None else Rope(**json.loads(text))


def _checked(rope: Any) -> Rope:
    if not isinstance(rope, Rope):
        raise TypeError(f"rope is a {type(rope).__name__}; give an onchip.Rope")
    return rope


def _plain(value: Any) -> float | None:
    return float(value) if hasattr(value, "__float__") else None
