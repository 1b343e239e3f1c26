"""Attention over a cache that the same call extends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._append import append_kv
from .._arrays.torch import is_visible
from .._attention import attention
from .._errors import UnsupportedError
from .._options import flag, whole_number
from . import _pages, _rotary
from ._options import require_axes, require_indices, score_options

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Stores new keys and values in a cache, if there are any, and attends over all that it holds.

    The results carry no gradient. Options that are not listed are those of `flash_attn_func`.

    Args:
        q: ``[batch, queries, heads, head_dim]``.
        k_cache: ``[rows, capacity, kv_heads, head_dim]``, or with a `block_table`,
            ``[pages, page_size, kv_heads, head_dim]`` for any page size.
        v_cache: Likewise.
        k: ``[batch, tokens, kv_heads, head_dim]``, written in place from `cache_seqlens` on.
        v: Likewise.
        rotary_cos: ``[positions, rotary_dim / 2]``. With `rotary_sin` it turns `k` by its place in
            the cache. Queries turn likewise if there is a window or `causal`, and otherwise all
            by the position `cache_seqlens`.
        rotary_sin: Likewise.
        cache_seqlens: Where each sequence ends before this call: a number, or ``[batch]``. It is
            not updated. By default the cache is full.
        cache_batch_idx: ``[batch]``: the row of each sequence. By default they take the first rows.
        cache_leftpad: ``[batch]``: where each sequence starts in its row.
        block_table: ``[batch, pages a sequence]``.
        rotary_interleaved: Pairs neighbouring elements, rather than the halves of `rotary_dim`.
        num_splits: 0 splits the keys as suits the batch. Any other number fixes the order of the
            sums, as ``batch_invariant`` does.
        return_softmax_lse: Returns ``(out, lse)``, with `lse` as ``[batch, heads, queries]``.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["batch_invariant"] = whole_number("num_splits", num_splits, 0) > 0
    options["return_lse"] = flag("return_softmax_lse", return_softmax_lse)
    _check_tensors(q, k_cache, v_cache, k, v)
    rows = _find_rows(q.shape[0], block_table, cache_batch_idx, cache_leftpad)
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    if cache_seqlens is None and k is not None:
        raise ValueError("k and v are to be stored, but there is no cache_seqlens to say where")
    if rows is None and k_cache.shape[0] > q.shape[0]:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    with torch.no_grad():
        if cache_seqlens is None and rows is None:
            _rotary.refuse_lone_tables(rotary_cos, rotary_sin)
            return attention(q, k_cache, v_cache, **options)
        new = 0 if k is None else k.shape[1]
        starts = _find_starts(
            capacity if cache_seqlens is None else cache_seqlens, new, capacity, q
        )
        if k is None:
            _rotary.refuse_lone_tables(rotary_cos, rotary_sin)
        elif rotary_cos is not None or rotary_sin is not None:
            tables = _rotary.check_tables(rotary_cos, rotary_sin, capacity, q.shape[-1])
            interleaved = flag("rotary_interleaved", rotary_interleaved)
            moving = flag("causal", causal) or options["window"] is not None
            q = _rotary.rotate(
                q, tables, _positions(starts, q.shape[1] if moving else 1), interleaved
            )
            k = _rotary.rotate(k, tables, _positions(starts, new), interleaved)
        lengths = starts + new if new else starts
        if rows is not None:
            name = "cache_batch_idx" if block_table is None else "block_table"
            _pages.check_rows(name, rows, lengths, k_cache)
        if cache_leftpad is not None:
            cache_leftpad = _check_leftpad(cache_leftpad, starts)
        keys, values, table = k_cache, v_cache, rows
        if rows is not None and (block_table is None or not _pages.is_page_size(k_cache.shape[1])):
            if k is not None and v is not None and not _pages.rows_adjoin(k_cache, v_cache):
                _pages.scatter((k_cache, v_cache), (k, v), rows, _positions(starts, new))
                k = None
            if k is not None or cache_leftpad is None:
                keys, values, table = _pages.cut(k_cache, v_cache, rows)
        if k is not None:
            # Over whole rows, so that a token beyond the end of one has no place.
            append_kv(keys, values, k, v, kv_lengths=lengths, page_table=table)
        if rows is not None and cache_leftpad is not None:
            # A wrong length must not lead into the next row.
            lengths = lengths.clamp(max=capacity) - cache_leftpad
            keys, values, table = _pages.cut(k_cache, v_cache, rows, cache_leftpad)
        return attention(q, keys, values, kv_lengths=lengths, page_table=table, **options)


def _check_tensors(q: Any, k_cache: Any, v_cache: Any, k: Any, v: Any) -> None:
    require_axes("k_cache", k_cache, "rows", "tokens", "heads", "head size")
    require_axes("v_cache", v_cache, *k_cache.shape[:3], "head size")
    # Attention would refuse these too, but only after the cache has been written.
    require_axes("q", q, "batch", "queries", "heads", k_cache.shape[3])
    if k_cache.shape[2] and q.shape[2] % k_cache.shape[2]:
        raise ValueError(
            f"q has {q.shape[2]} heads; give a multiple of the cache's {k_cache.shape[2]}"
        )
    if (k is None) != (v is None):
        raise ValueError("only one of k and v is given; give both, or neither")
    if k is not None:
        require_axes("k", k, q.shape[0], "tokens", *k_cache.shape[2:])
        require_axes("v", v, *k.shape[:2], *v_cache.shape[2:])
        for name, x in (("k", k), ("v", v)):
            if x.dtype not in _FLOATS:
                raise TypeError(f"{name} is {x.dtype}; convert it to float32, float16 or bfloat16")


def _find_rows(
    batch: int, block_table: Tensor | None, batch_idx: Tensor | None, leftpad: Tensor | None
) -> Tensor | None:
    """The rows of the cache that each sequence runs through, unless it has its own, whole."""
    if block_table is not None:
        if batch_idx is not None or leftpad is not None:
            raise UnsupportedError(
                "block_table cannot go with cache_batch_idx or cache_leftpad; "
                "let the table choose the pages"
            )
        require_indices("block_table", block_table, batch, "pages a sequence")
        return block_table
    if leftpad is not None:
        require_indices("cache_leftpad", leftpad, batch)
    if batch_idx is not None:
        require_indices("cache_batch_idx", batch_idx, batch)
        return batch_idx[:, None]
    if leftpad is not None:
        return torch.arange(batch, dtype=torch.int32, device=leftpad.device)[:, None]
    return None


def _find_starts(cache_seqlens: int | Tensor, new: int, capacity: int, q: Tensor) -> Tensor:
    """Where each sequence's new tokens go. What the host can see to be wrong is refused."""
    batch = q.shape[0]
    if isinstance(cache_seqlens, Tensor):
        starts = cache_seqlens.expand(batch) if cache_seqlens.ndim == 0 else cache_seqlens
        require_indices("cache_seqlens", starts, batch)
        if is_visible(starts):
            for start in starts.tolist():
                _check_room(start, new, capacity)
        return starts
    start = _check_room(cache_seqlens, new, capacity)
    return torch.full((batch,), start, dtype=torch.int32, device=q.device)


def _check_room(given: int, new: int, capacity: int) -> int:
    start = whole_number("cache_seqlens", given, 0)
    if start + new > capacity:
        raise ValueError(
            f"cache_seqlens is {start} and {new} tokens are new, but a sequence has room for "
            f"{capacity}; make the cache larger"
        )
    return start


def _check_leftpad(leftpad: Tensor, starts: Tensor) -> Tensor:
    if is_visible(leftpad) and is_visible(starts) and ((leftpad < 0) | (leftpad > starts)).any():
        raise ValueError("cache_leftpad must be between 0 and cache_seqlens, which counts it too")
    return leftpad.clamp(min=0)


def _positions(starts: Tensor, count: int) -> Tensor:
    return starts[:, None] + torch.arange(count, device=starts.device)
