"""PyTorch's own attention function, computed by onchip.

Importing this also defines the operators in ``torch.ops.onchip``, which a saved program needs.
"""

from __future__ import annotations

import importlib
import math
from typing import Any

import torch
from torch import Tensor

from ._arrays.torch import HAS_OPERATORS, is_visible
from ._attention import attention
from ._errors import UnsupportedError
from ._options import flag, number

if HAS_OPERATORS:
    importlib.import_module("._operators", __package__)

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for ``torch.nn.functional.scaled_dot_product_attention``.

    Args:
        query: ``[..., heads, queries, head_dim]``. All axes before the last two broadcast against
            those of `key` and `value`, and any may be missing. The three may be jagged tensors.
        key: ``[..., kv_heads, keys, head_dim]``.
        value: ``[..., kv_heads, keys, value_dim]``.
        attn_mask: Booleans, of which True keeps a key, or floats that are added to the scores. It
            broadcasts to ``[..., heads, queries, keys]``. It may be one of PyTorch's `CausalBias`.
        dropout_p: The chance that a weight is dropped. It applies whenever it is above 0.
        is_causal: Lets query ``i`` see the keys up to ``i``. With a mask, both apply.
        scale: Multiplies the products. The default is ``1 / sqrt(head_dim)``.
        enable_gqa: Lets each run of ``heads / kv_heads`` query heads share one of the others.

    Returns:
        ``[..., heads, queries, value_dim]``. It is contiguous if `query` is, and otherwise has its
        tokens before its heads in memory.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; give a tensor")
        if tensor.ndim < 2:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; give [..., tokens, head size]"
            )
    dropout = number("dropout_p", dropout_p)
    options: dict[str, Any] = {
        "causal": is_causal,
        "align": "top-left",
        "scale": scale,
        "dropout": 0.0 if dropout == 1 else dropout,
    }
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        rule = _read_causal_bias(attn_mask, is_causal, query, key)
        options, attn_mask = {**options, **rule}, None
    grouped = enable_gqa is not False and flag("enable_gqa", enable_gqa)
    attend = _jagged if query.is_nested or key.is_nested or value.is_nested else _dense
    out = attend(query, key, value, attn_mask, grouped, options)
    return out * 0 if dropout == 1 else out


def _dense(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, grouped: bool, options: dict[str, Any]
) -> Tensor:
    rank, contiguous = max(q.ndim, k.ndim, v.ndim), q.is_contiguous()
    batch: tuple[int, ...] = q.shape[:1]
    usual = q.ndim == k.ndim == v.ndim == 4 and k.shape[:2] == v.shape[:2]
    if not (usual and q.shape[0] == k.shape[0] and (grouped or q.shape[1] == k.shape[1])):
        q, k, v, batch = _broadcast(q, k, v, grouped)
    if mask is not None:
        options = {**options, **_read_mask(mask, batch, rank)}
    sizes = q.shape[:2]
    unshared = mask is None and sizes == k.shape[:2] and q.shape[2] > 1
    if contiguous and unshared and q.is_contiguous() and k.is_contiguous() and v.is_contiguous():
        # With each head as a batch entry, the result is contiguous with no copy.
        q, k, v = (x.view(sizes[0] * sizes[1], x.shape[2], 1, x.shape[3]) for x in (q, k, v))
        out: Tensor = attention(q, k, v, **options).view(*sizes, q.shape[1], v.shape[3])
    else:
        out = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
        out = out.transpose(1, 2).contiguous() if contiguous else out.transpose(1, 2)
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])


def _broadcast(
    q: Tensor, k: Tensor, v: Tensor, grouped: bool
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """Brings the tensors to four axes. Also gives the batch's own shape."""
    given = q, k, v
    rank = max(4, q.ndim, k.ndim, v.ndim)
    q, k, v = (x[(None,) * (rank - x.ndim)] for x in given)
    batch = [_common_size(*(x.shape[axis] for x in (q, k, v))) for axis in range(rank - 3)]
    heads, key_heads, value_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    kv_heads = _common_size(key_heads, value_heads)
    if grouped and kv_heads < 0 and key_heads and value_heads:
        kv_heads = math.lcm(key_heads, value_heads)
        k, v = (x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (k, v))
    if not grouped and kv_heads >= 0:
        heads = _common_size(heads, kv_heads)
    if any(size < 0 for size in (*batch, heads, kv_heads)):
        raise ValueError(
            f"query, key and value have shapes {[list(x.shape) for x in given]}, which do not "
            "broadcast; if several query heads share a key head, pass enable_gqa=True"
        )

    def fold(x: Tensor, heads: int) -> Tensor:
        return x.expand(*batch, heads, *x.shape[-2:]).flatten(0, -4)

    return fold(q, heads), fold(k, kv_heads), fold(v, kv_heads), tuple(batch)


def _common_size(*sizes: int) -> int:
    """What the sizes broadcast to, or -1."""
    others = [size for size in sizes if size != 1]
    if any(size != others[0] for size in others):
        return -1
    return others[0] if others else 1


def _read_mask(mask: Any, batch: tuple[int, ...], rank: int) -> dict[str, Tensor]:
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask is a {type(mask).__name__}; give a tensor")
    lead = mask.shape[:-3]
    pairs = zip(lead[::-1], batch[::-1], strict=False)
    if mask.ndim > rank or any(size != 1 and size != whole for size, whole in pairs):
        raise ValueError(
            f"attn_mask has shape {list(mask.shape)}, which does not broadcast to the scores; "
            f"they have {rank} axes, and a batch of {list(batch)}"
        )
    if len(batch) > 1 and lead:
        shared = all(size == 1 for size in lead)
        mask = (mask if shared else mask.expand(*batch, *mask.shape[-3:])).flatten(0, -4)
    return {"mask" if mask.dtype == torch.bool else "bias": mask}


def _read_causal_bias(bias: Any, is_causal: bool, q: Tensor, k: Tensor) -> dict[str, Any]:
    """A `CausalBias` is a tensor in name only: its elements mean nothing."""
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, and is_causal is set too; give only one")
    top_left = bias.variant.name == "UPPER_LEFT"
    if not (top_left or q.is_nested or k.is_nested):
        made, given = [bias.seq_len_q, bias.seq_len_kv], [q.shape[-2], k.shape[-2]]
        if made != given:
            raise ValueError(f"attn_mask was made for {made} queries and keys; give {given}")
    return {"causal": True, "align": "top-left" if top_left else "bottom-right"}


def _jagged(q: Any, k: Any, v: Any, mask: Any, grouped: bool, options: dict[str, Any]) -> Tensor:
    if mask is not None or any(x.layout != torch.jagged or x.ndim != 4 for x in (q, k, v)):
        raise UnsupportedError(
            "nested tensors must all be jagged [batch, heads, tokens, size], with no attn_mask; "
            "pad any others"
        )
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if any(x.lengths() is not None or x._ragged_idx != 1 for x in (q, k, v)):
        raise UnsupportedError(
            "a jagged tensor has gaps, or is ragged in another axis than its tokens; "
            "make it contiguous with its tokens second, then transpose"
        )
    if not grouped and k.shape[2] != 1 and k.shape[2] != q.shape[2]:
        raise ValueError("query and key differ in their heads; pass enable_gqa=True to share them")
    if is_visible(k.offsets()) and not torch.equal(k.offsets(), v.offsets()):
        raise ValueError("key and value differ in their sequences' lengths; give them the same")
    offsets = {"cu_seqlens_q": q.offsets(), "cu_seqlens_k": k.offsets()}
    out = attention(q.values(), k.values(), v.values(), **offsets, **options)
    nested: Tensor = torch.nested.nested_tensor_from_jagged(out, q.offsets())
    return nested.transpose(1, 2)
