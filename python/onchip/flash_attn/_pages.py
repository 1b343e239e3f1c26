"""Shows flash-attn's caches to the kernels as pages that they take, mostly with no copy.

A row is one entry of a cache's first axis: a sequence's room, or a page of any size. Cut into small
pages, the rows can be reordered or entered part of the way along by a table alone.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._arrays.torch import is_visible
from ._options import require_axes, require_indices

_PAGE_SIZES = (256, 128, 64, 32, 16, 8, 4, 2, 1)


def is_page_size(size: int) -> bool:
    """Whether the kernels take pages of this size as they are."""
    return any(size == known for known in _PAGE_SIZES)


def rows_adjoin(k: Tensor, v: Tensor) -> bool:
    """Whether each row starts where the one before ends. Only then can its pages be written."""
    return all(x.shape[0] <= 1 or x.stride(0) == x.shape[1] * x.stride(1) for x in (k, v))


def check_rows(name: str, rows: Tensor, lengths: Tensor, cache: Tensor) -> None:
    """Refuses a row that is in use and does not exist. Those beyond a sequence's end may be any."""
    if not (is_visible(rows) and is_visible(lengths)):
        return
    count, length = cache.shape[:2]
    is_used = torch.arange(rows.shape[1], device="cpu") * length < lengths[:, None]
    if wrong := (is_used & ((rows < 0) | (rows >= count))).nonzero().tolist():
        sequence, index = wrong[0]
        raise ValueError(
            f"{name} has {int(rows[sequence, index])} for sequence {sequence}, but the cache's "
            f"first axis has {count} entries; give 0 to {count - 1}"
        )


def readable_pages(
    k: Tensor, v: Tensor, block_table: Tensor, cu_seqlens_k: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A paged cache and its table, in pages that the kernels take."""
    for name, cache in (("k", k), ("v", v)):
        require_axes(name, cache, "pages", "page size", "heads", "head size")
    require_indices("block_table", block_table, "batch", "pages a sequence")
    require_indices("cu_seqlens_k", cu_seqlens_k, block_table.shape[0] + 1)
    if is_visible(cu_seqlens_k):
        check_rows("block_table", block_table, cu_seqlens_k.diff(), k)
    return (k, v, block_table) if is_page_size(k.shape[1]) else cut(k, v, block_table)


def cut(
    k: Tensor, v: Tensor, rows: Tensor, skipped: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives pages of keys and values, and a table that visits `rows` ``[batch, count]`` in order.

    With `skipped` ``[batch]``, each sequence starts that many tokens into its only row.
    """
    count, length = k.shape[:2]
    pitch = _pitch(k, v)
    if pitch is None:
        k, v, pitch = k.contiguous(), v.contiguous(), length
    sizes = _PAGE_SIZES if skipped is None else (1,)
    size = next(size for size in sizes if length % size == 0 and pitch % size == 0)
    pages = ((count - 1) * pitch + length) // size
    within = torch.arange(length // size, dtype=torch.int32, device=rows.device)
    if skipped is not None:
        within = within + skipped[:, None, None]
    # A row that does not exist must not turn into one that does.
    table = rows[..., None].clamp(-1, count) * (pitch // size) + within

    def view(x: Tensor) -> Tensor:
        shape = pages, size, *x.shape[2:]
        if pitch == length:
            return x.view(shape)
        return x.as_strided(shape, (size * x.stride(1), *x.stride()[1:]))

    return view(k), view(v), table.flatten(1)


def scatter(
    caches: Sequence[Tensor], tokens: Sequence[Tensor], rows: Tensor, positions: Tensor
) -> None:
    """Stores new tokens in caches whose pages can be read but not written.

    A token with no valid place is left out, and the host need not wait to learn which those are.
    """
    count, length = caches[0].shape[:2]
    if not (positions.numel() and rows.numel() and length):
        return
    inside = positions.clamp(0, rows.shape[1] * length - 1)
    row = rows.gather(1, inside // length)
    is_valid = ((inside == positions) & (row >= 0) & (row < count)).flatten()
    # Such a token repeats a valid one's write or, if there is none, stores what is there already.
    own = torch.arange(is_valid.shape[0], device=is_valid.device)
    source = torch.where(is_valid, own, is_valid.int().argmax())
    where = row.flatten()[source].clamp(0, count - 1), inside.flatten()[source] % length
    for cache, new in zip(caches, tokens, strict=True):
        values = new.flatten(0, 1)[source].float()
        if cache.element_size() == 1:
            # The kernels saturate FP8 too.
            values = values.clamp(torch.finfo(cache.dtype).min, torch.finfo(cache.dtype).max)
        cache[where] = torch.where(is_valid.any(), values, cache[where].float()).to(cache.dtype)


def _pitch(k: Tensor, v: Tensor) -> int | None:
    """How many tokens' strides lie between the starts of two rows, if both caches agree."""
    if rows_adjoin(k, v):
        return k.shape[1]
    # Compiled code does not promise the gaps between the rows.
    if torch.compiler.is_compiling() or not k.stride(1):
        return None
    pitch = k.stride(0) // k.stride(1)
    agree = all(x.stride(0) == pitch * x.stride(1) for x in (k, v))
    return pitch if agree and pitch >= k.shape[1] else None
