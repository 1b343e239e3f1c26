"""The shapes that are timed, their inputs, and the call that each side makes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import onchip

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""One side's attention, from and to ``[batch, tokens, heads, size]``."""


@dataclasses.dataclass(frozen=True)
class Shape:
    """Self-attention on a dense batch or, with `lengths`, on a packed one of `length` tokens."""

    batch: int
    length: int
    heads: int
    head_dim: int
    causal: bool = False
    window: int | None = None
    """How many keys before its own a causal query sees."""
    softcap: float | None = None
    lengths: tuple[int, ...] | None = None
    group: int = 1
    """How many query heads share a KV head."""

    def __str__(self) -> str:
        size = f"{min(self.lengths)}..{max(self.lengths)}" if self.lengths else self.length
        words = [f"D {self.head_dim}", f"S {size}"]
        words += ["causal"] if self.causal else []
        words += [f"window {self.window}"] if self.window else []
        words += [f"softcap {self.softcap:g}"] if self.softcap else []
        words += [f"groups of {self.group}"] if self.group > 1 else []
        return " ".join(words)

    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths or [self.length])]

    def flops(self, backward: bool = False) -> float:
        """Counts visible pairs only, with causal as half."""

        def pairs(length: int) -> float:
            hidden = max(length - self.window, 0) if self.window else 0
            return (length**2 - hidden**2) / 2 if self.causal else length**2

        visible = self.batch * self.heads * sum(map(pairs, self.lengths or [self.length]))
        return (10 if backward else 4) * visible * self.head_dim


class Inputs(NamedTuple):
    """Unit-normal tensors, each ``[batch, tokens, heads, size]``."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor


def make_inputs(shape: Shape, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> Inputs:
    kv_heads = shape.heads // shape.group
    sizes = [
        (shape.batch, shape.length, heads, shape.head_dim)
        for heads in (shape.heads, kv_heads, kv_heads, shape.heads)
    ]
    torch.manual_seed(0)
    return Inputs(*(torch.randn(size, dtype=dtype, device=device) for size in sizes))


def ours(shape: Shape, deterministic: bool = False, **limits: Any) -> Attend:
    """onchip's side. `limits` go to `onchip.device_options`."""
    options: dict[str, Any] = {
        "causal": shape.causal,
        "window": (shape.window, 0) if shape.window else None,
        "softcap": shape.softcap,
        "deterministic": deterministic,
    }

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with onchip.device_options(**limits):
            if not shape.lengths:
                return onchip.attention(q, k, v, **options)
            if "cu_seqlens_q" not in options:
                offsets = torch.tensor(shape.offsets(), dtype=torch.int32, device=q.device)
                options.update(cu_seqlens_q=offsets, cu_seqlens_k=offsets)
            # Unlike indexing, these views launch no kernel in the backward pass.
            packed = q.squeeze(0), k.squeeze(0), v.squeeze(0)
            return onchip.attention(*packed, **options).unsqueeze(0)

    return attend


def sdpa(shape: Shape, backend: SDPBackend = SDPBackend.CUDNN_ATTENTION) -> Attend:
    """PyTorch's side, held to one back end, on the same memory as onchip's."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            views = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            return torch.nn.functional.scaled_dot_product_attention(
                *views, is_causal=shape.causal, enable_gqa=shape.group > 1
            ).transpose(1, 2)

    return attend


def flex(shape: Shape, device: str = "cuda") -> Attend:
    """Compiled FlexAttention on a causal shape, with its block mask built ahead."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    window, softcap = shape.window, shape.softcap

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key <= window) if window else key <= query

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    blocks = create_block_mask(visible, None, None, shape.length, shape.length, device=device)
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    score_mod = capped if softcap else None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        views = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return compiled(*views, score_mod=score_mod, block_mask=blocks).transpose(1, 2)

    return attend


def bind(
    attend: Attend, inputs: Inputs, backward: bool = False
) -> Callable[[], tuple[Tensor, ...]]:
    """The call to time: it gives ``(out,)``, or ``(d_q, d_k, d_v)`` of a forward pass run here."""
    q, k, v, d_out = inputs
    if not backward:
        return lambda: (attend(q, k, v),)
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = attend(*leaves)
    return lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)
