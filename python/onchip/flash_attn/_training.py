"""The six differentiable functions: batched or end to end, with q, k and v apart or stacked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _autograd
from .._attention import attention
from ._options import require_axes, score_options
from ._pages import readable_pages

_HEADS = "heads", "head size"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a batch of sequences of one length.

    Args:
        q: ``[batch, queries, heads, head_dim]``.
        k: ``[batch, keys, kv_heads, head_dim]``, where `kv_heads` divides `heads`.
        v: Likewise.
        dropout_p: The chance that a weight is dropped. It applies whenever it is above 0.
        softmax_scale: Multiplies ``q.k``. The default is ``1 / sqrt(head_dim)``.
        causal: Hides the keys after the diagonal, which passes through the last query and key.
        window_size: The keys kept on the left and on the right of the diagonal. -1 keeps all.
        softcap: If above 0, turns a scaled score ``s`` into ``softcap * tanh(s / softcap)``.
        alibi_slopes: ``[heads]`` or ``[batch, heads]``, times the distance from the diagonal.
        deterministic: Makes the backward pass give the same bits every time.
        return_attn_probs: Returns ``(out, lse, None)``, with `lse` as ``[batch, heads, queries]``.
            No matrix of weights is ever stored, so there is none to give.

    Returns:
        ``[batch, queries, heads, head_dim]``. A query that sees no key gets zeros.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with ``kv [batch, keys, 2, kv_heads, head_dim]``."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    require_axes("kv", kv, "batch", "keys", 2, *_HEADS)
    k, v = kv.unbind(2)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with ``qkv [batch, tokens, 3, heads, head_dim]``."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    require_axes("qkv", qkv, "batch", "tokens", 3, *_HEADS)
    q, k, v = qkv.unbind(2)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """As `flash_attn_func`, over sequences that lie end to end with no batch axis.

    The log-sum-exp is ``[heads, tokens]``.

    Args:
        cu_seqlens_q: ``[batch + 1]``: 0, then the running total of the sequences' queries.
        cu_seqlens_k: The same for their keys.
        max_seqlen_q: Not needed: the kernels find each length in the offsets.
        max_seqlen_k: Likewise.
        block_table: ``[batch, pages a sequence]``. `k` and `v` are then
            ``[pages, page_size, kv_heads, head_dim]``, and the backward pass is an error.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["cu_seqlens_q"], options["cu_seqlens_k"] = cu_seqlens_q, cu_seqlens_k
    if block_table is None:
        return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)
    with torch.no_grad():
        keys, values, options["page_table"] = readable_pages(k, v, block_table, cu_seqlens_k)
        result = _attend(q, keys, values, dropout_p, deterministic, return_attn_probs, options)
    if not (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)):
        return result
    reason = "attention with a block_table has no gradient; pass the keys end to end to train"
    results = result if return_attn_probs else (result,)
    results = _autograd.apply(_autograd.Final, reason, results, q, k, v)
    return results if return_attn_probs else results[0]


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with ``kv [keys, 2, kv_heads, head_dim]``."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["cu_seqlens_q"], options["cu_seqlens_k"] = cu_seqlens_q, cu_seqlens_k
    require_axes("kv", kv, "keys", 2, *_HEADS)
    k, v = kv.unbind(1)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with ``qkv [tokens, 3, heads, head_dim]``."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["cu_seqlens_q"], options["cu_seqlens_k"] = cu_seqlens, cu_seqlens
    require_axes("qkv", qkv, "tokens", 3, *_HEADS)
    q, k, v = qkv.unbind(1)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    deterministic: bool,
    with_lse: bool,
    options: dict[str, Any],
) -> Any:
    # Programs pass None for "not asked for", which flash-attn takes.
    deterministic = deterministic or False
    result = attention(
        q, k, v, dropout=dropout, deterministic=deterministic, return_lse=with_lse, **options
    )
    return (*result, None) if with_lse else result
