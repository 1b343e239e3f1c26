"""Which tokens a rank holds, and which of its queries see which keys of another rank."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._options import Window
from ._ring import Ring

Layout = Literal["zigzag", "contiguous"]


class Block(NamedTuple):
    """One call of attention, whose diagonal starts at its first query and key."""

    queries: slice
    keys: slice
    causal: bool = False
    window: Window = (None, None)


def chunks_of(rank: int, ranks: int, layout: Layout) -> tuple[int, ...]:
    """The equal chunks of the whole sequence that a rank holds, in order."""
    if layout not in ("zigzag", "contiguous"):
        raise ValueError(f"layout is {layout!r}; give 'zigzag' or 'contiguous'")
    return (rank, 2 * ranks - 1 - rank) if layout == "zigzag" else (rank,)


def shard(x: Tensor, *, group: Any = None, dim: int = 1, layout: Layout = "zigzag") -> Tensor:
    """Copies out this rank's share of a whole sequence: of tokens, positions, labels or any other.

    It is differentiable, and does not communicate.

    Args:
        x: Its tokens are a multiple of twice the ranks or, if contiguous, of the ranks.
        group: The process group. The default is the world.
        dim: The axis of the tokens.
        layout: As for `ring_attention`.
    """
    ring = Ring(group)
    mine = chunks_of(ring.rank, ring.size, layout)
    count = len(mine) * ring.size
    length = chunk_length("x", x.shape[dim], count)
    return torch.cat([x.narrow(dim, chunk * length, length) for chunk in mine], dim)


def unshard(x: Tensor, *, group: Any = None, dim: int = 1, layout: Layout = "zigzag") -> Tensor:
    """Undoes `shard`: every rank gives its share, and gets the whole, which has no gradient."""
    ring = Ring(group)
    holdings = [chunks_of(rank, ring.size, layout) for rank in range(ring.size)]
    length = chunk_length("x", x.shape[dim], len(holdings[0]))
    shares = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in holdings]
    dist.all_gather(shares, x.detach().contiguous(), group=group)
    chunks = {
        chunk: share.narrow(dim, index * length, length)
        for share, held in zip(shares, holdings, strict=True)
        for index, chunk in enumerate(held)
    }
    return torch.cat([chunks[chunk] for chunk in sorted(chunks)], dim)


def chunk_length(name: str, tokens: int, count: int) -> int:
    """The length of each of `count` chunks."""
    if tokens % count:
        raise ValueError(
            f"{name} has {tokens} tokens, which do not make {count} equal chunks; "
            f"pad them to a multiple of {count}"
        )
    return tokens // count


def blocks(
    mine: tuple[int, ...], theirs: tuple[int, ...], tokens: int, causal: bool, window: Window
) -> Iterator[Block]:
    """The work of the queries in the chunks `mine` over the keys in the chunks `theirs`."""
    length, everything = tokens // len(mine), slice(None)
    if window != (None, None):
        for row, query_chunk in enumerate(mine):
            for column, key_chunk in enumerate(theirs):
                ahead = (key_chunk - query_chunk) * length
                sides = window[0], 0 if causal else window[1]
                yield from _band(row * length, column * length, length, ahead, sides)
    elif not causal or mine == theirs:
        yield Block(everything, everything, causal)
    else:
        # In both layouts, the later of these queries see all the earlier of those keys.
        first = sum(chunk < theirs[0] for chunk in mine)
        count = len(theirs) if first else 1
        if first < len(mine):
            yield Block(slice(first * length, None), slice(count * length))


def _band(row: int, column: int, length: int, ahead: int, sides: Window) -> Iterator[Block]:
    """A window over one chunk of keys, which starts `ahead` tokens after the chunk of queries."""
    # Query i sees key j where low <= j - i <= high.
    low = -length if sides[0] is None else max(-sides[0] - ahead, -length)
    high = length if sides[1] is None else min(sides[1] - ahead, length)
    if low >= length or high <= -length:
        return
    # A window holds its own diagonal, so keys or queries that nothing reaches are cut off first.
    skipped_keys, skipped_queries = max(low, 0), max(-high, 0)
    shift = skipped_keys - skipped_queries
    queries = slice(row + skipped_queries, row + length - skipped_keys)
    keys = slice(column + skipped_keys, column + length - skipped_queries)
    yield Block(queries, keys, False, (shift - low, high - shift))
