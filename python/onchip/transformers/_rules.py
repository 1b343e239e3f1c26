"""Learns what a mask function of transformers does, by calling it on symbols.

Such a function says whether query ``q`` sees key ``k``, by comparing the two indices. Symbols turn
the comparisons that kernels have options for into a `Rule`, and raise at any other. So a mask that
is not understood is never misread, and torch.compile can follow the whole of it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Rule:
    """Which keys a query sees: a band around its own position, perhaps within its own sequence."""

    device = None

    def __init__(
        self,
        left: int | None = None,
        right: int | None = None,
        sequences: Tensor | None = None,
        renumbered: bool = False,
    ) -> None:
        self.left, self.right = left, right
        self.sequences = sequences
        """``[batch, tokens]``: the number of each token's sequence, where a row holds several."""
        self.renumbered = renumbered
        """Whether the band was drawn over position ids, which only a sequence keeps in step."""

    def __and__(self, other: Rule) -> Rule:
        if self.sequences is not None and other.sequences is not None:
            raise _UnknownError
        return Rule(
            _tighter(self.left, other.left),
            _tighter(self.right, other.right),
            other.sequences if self.sequences is None else self.sequences,
            self.renumbered or other.renumbered,
        )

    def to(self, device: Any) -> Rule:
        return self


def find_rule(mask_function: Callable[..., Any]) -> Rule | None:
    """The rule that a mask function follows, if it has one."""
    try:
        with _Lookups():
            rule = mask_function(_Index("batch"), _Index("head"), _Index("q"), _Index("k"))
    except (_UnknownError, AttributeError, TypeError):
        return None
    if not isinstance(rule, Rule) or (rule.renumbered and rule.sequences is None):
        return None
    return rule


class _UnknownError(Exception):
    pass


class _Lookups(TorchFunctionMode):
    """Lets a symbol index a tensor, as in ``position_ids[batch, q]``."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        table, index = args
        if not isinstance(index, tuple) or len(index) != 2 or not _is(index[0], "batch"):
            raise _UnknownError
        if not _is(index[1], "q", "k") or index[1].table is not None:
            raise _UnknownError
        return _Index(index[1].role, 0, table)


class _Index:
    """An index less `shift`, or the entry of `table` at one. The role ``distance`` is ``q - k``."""

    __hash__ = object.__hash__

    def __init__(self, role: str, shift: int = 0, table: Tensor | None = None) -> None:
        self.role, self.shift, self.table = role, shift, table

    def new_ones(self, shape: Any, dtype: torch.dtype) -> Rule:
        return Rule()

    def new_zeros(self, shape: Any, dtype: torch.dtype) -> Rule:
        raise _UnknownError

    def __sub__(self, other: Any) -> _Index:
        if isinstance(other, int) and _is(self, "q"):
            return _Index("q", other, self.table)
        if _is(self, "q") and _is(other, "k") and self.table is other.table:
            return _Index("difference", 0, self.table)
        raise _UnknownError

    def __floordiv__(self, other: Any) -> _Index:
        raise _UnknownError

    def __abs__(self) -> _Index:
        if not _is(self, "difference"):
            raise _UnknownError
        return _Index("distance", 0, self.table)

    def __le__(self, other: Any) -> Rule:
        if _is(self, "k") and _is(other, "q") and self.table is other.table:
            return self._band(None, 0)
        if _is(self, "distance") and isinstance(other, int) and other >= 0:
            return self._band(other, other)
        raise _UnknownError

    def __gt__(self, other: Any) -> Rule:
        shifted = isinstance(other, _Index) and other.role == "q" and other.shift > 0
        if _is(self, "k") and shifted and self.table is other.table:
            return self._band(other.shift - 1, None)
        raise _UnknownError

    def __ge__(self, other: Any) -> Rule:
        if _is(self, "q") and isinstance(other, int) and other == 0:
            return self._band(None, None)
        raise _UnknownError

    def __eq__(self, other: Any) -> Any:
        looked_up = _is(self, "q") and _is(other, "k") and self.table is not None
        if looked_up and self.table is other.table:
            return Rule(sequences=self.table)
        raise _UnknownError

    def _band(self, left: int | None, right: int | None) -> Rule:
        return Rule(left, right, renumbered=self.table is not None)


def _is(value: Any, *roles: str) -> bool:
    return isinstance(value, _Index) and value.role in roles and value.shift == 0


def _tighter(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else min(one, other)
