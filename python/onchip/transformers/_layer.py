"""The function that an attention layer of transformers calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from .._errors import UnsupportedError
from ._masks import Pattern

_REFUSED = ("head_mask", "block_indices")


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes heads before tokens. Gives tokens before heads, and None for the weights."""
    _refuse(others, attention_mask)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] == 1 and k.shape[0] != 1:  # Learned queries, which a batch shares.
        q = q.expand(k.shape[0], -1, -1, -1)
    pattern, bias = _read_mask(module, attention_mask, q, k, others)
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    if pattern.keys is not None and pattern.keys != k.shape[1]:
        k, v = k[:, : pattern.keys], v[:, : pattern.keys]
        bias = None if bias is None else bias[..., : pattern.keys]
    causal = pattern.right == 0
    right = None if causal else pattern.right
    options: dict[str, Any] = {
        "causal": causal,
        "window": None if pattern.left is None and right is None else (pattern.left, right),
        "scale": scaling,
        "softcap": softcap,
        "dropout": dropout,
        "sinks": None if s_aux is None else s_aux.flatten(),
        "deterministic": bool(others.get("deterministic")),
        "return_lse": sinks is not None,
    }
    keep, offsets = _beside(q, pattern.keep), _find_offsets(pattern, q, others)
    if offsets is not None and (bias is not None or keep is not None or sinks is not None):
        keep, offsets = _separate(offsets, q, k, keep), None
    if offsets is not None:
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        out = attention(*tokens, cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1], **options)
        return out.unflatten(0, q.shape[:2]), None
    result = attention(q, k, v, bias=bias, mask=keep, **options)
    if sinks is None:
        return result, None
    # Each query has a sink of its own, which takes its share of the whole weight.
    out, lse = result
    return (out * torch.sigmoid(lse.unsqueeze(-1) - sinks).transpose(1, 2)).to(out.dtype), None


def _refuse(others: dict[str, Any], mask: Tensor | None) -> None:
    if others.get("output_attentions"):
        raise UnsupportedError(
            "output_attentions is set, but onchip never forms the weights; "
            'use attn_implementation="eager" to see them'
        )
    # Sparse models put their choice of keys in the mask, and may pass it as `indices` too.
    unmasked = mask is None or getattr(mask, "onchip_pattern", None) is not None
    for name in (*_REFUSED, "indices") if unmasked else _REFUSED:
        if others.get(name) is not None:
            raise UnsupportedError(
                f"this model passes {name} to its attention, which onchip does not take; "
                'use attn_implementation="eager"'
            )


def _read_mask(
    module: torch.nn.Module, mask: Any, q: Tensor, k: Tensor, others: dict[str, Any]
) -> tuple[Pattern, Tensor | None]:
    """Gives the pattern, and any floats to add to the scores."""
    if mask is None:
        causal = others.get("is_causal")
        causal = getattr(module, "is_causal", False) if causal is None else causal
        window = others.get("sliding_window")
        left = None if window is None else window - 1
        return Pattern(left=left, right=0 if causal else left), None
    pattern = getattr(mask, "onchip_pattern", None)
    if pattern is not None and mask.shape[2] == q.shape[1] and mask.shape[3] == k.shape[1]:
        return pattern, None
    if mask.ndim == 2:
        raise UnsupportedError(
            "this model passes its attention a mask of two axes, whose meaning is its own; "
            'use attn_implementation="sdpa" or "eager"'
        )
    # Some models make the mask wider than the keys.
    mask = mask[..., : k.shape[1]]
    return (Pattern(keep=mask), None) if mask.dtype == torch.bool else (Pattern(), mask)


def _find_offsets(
    pattern: Pattern, q: Tensor, others: dict[str, Any]
) -> tuple[Tensor, Tensor] | None:
    """A collator may give the offsets outright."""
    queries, keys = others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k")
    if queries is None or keys is None:
        queries = keys = pattern.offsets
    if queries is None:
        queries = keys = pattern.find_restarts(others.get("position_ids"), q.shape[0])
    return None if queries is None else (_beside(q, queries), _beside(q, keys))


def _separate(offsets: tuple[Tensor, Tensor], q: Tensor, k: Tensor, keep: Tensor | None) -> Tensor:
    """Keeps packed sequences apart by a mask, for a bias that counts from the start of a row."""

    def number(offsets: Tensor, x: Tensor) -> Tensor:
        tokens = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
        return torch.searchsorted(offsets.long(), tokens, right=True)

    same = number(offsets[0], q)[:, None, :, None] == number(offsets[1], k)[:, None, None, :]
    return same if keep is None else same & keep


def _beside(q: Tensor, tensor: Any) -> Any:
    """A model's layers may be on several devices."""
    return tensor if tensor is None or tensor.device == q.device else tensor.to(q.device)
