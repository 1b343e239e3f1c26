"""Ring attention: queries stay where they are, while keys and values visit every rank."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _autocast, _autograd, _calls, _routes
from .._arrays.torch import LIBRARY
from .._calls import NO_EXTRAS, Extras, Placement
from .._devices import NO_LIMITS, current_limits
from .._options import Options, flag, number, window_sides
from ._layout import Block, Layout, blocks, chunk_length, chunks_of
from ._ring import GRADIENTS, KEYS, Ring


class _Call(NamedTuple):
    ring: Ring
    layout: Layout
    options: Options
    placement: Placement


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    layout: Layout = "zigzag",
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    check_ranks: bool = True,
) -> Any:
    """Exact attention of this rank's queries over every rank's keys. It is differentiable.

    Every rank of the group must call it, and then run its backward pass, at the same point. Options
    that are not listed are those of `onchip.attention`, and apply to the whole sequence.

    Args:
        q: This rank's ``[batch, tokens, heads, head_dim]``, as `shard` cuts it.
        k: Its ``[batch, tokens, kv_heads, head_dim]``.
        v: Its ``[batch, tokens, kv_heads, value_dim]``.
        group: The process group. The default is the world.
        layout: In ``"zigzag"``, rank ``r`` of ``n`` holds chunks ``r`` and ``2n - 1 - r``, which
            gives every rank as much causal work. In ``"contiguous"`` it holds chunk ``r`` of ``n``.
        sinks: ``[heads]``, the same on every rank. Its gradient is that of this rank's queries.
        check_ranks: First checks that all ranks have the same shapes and options, without which a
            difference may hang them. On a GPU, the host waits for the answer.

    Returns:
        This rank's ``[batch, tokens, heads, value_dim]``, or ``(out, lse)``.

    Raises:
        ValueError: This rank's or another's arguments are wrong. The group is still usable.
        RuntimeError: Another rank died or failed part of the way. The group is then unusable.
    """
    if torch.compiler.is_dynamo_compiling():
        keywords = {"group": group, "layout": layout, "causal": causal, "window": window}
        keywords |= {"scale": scale, "softcap": softcap, "sinks": sinks, "return_lse": return_lse}
        keywords |= {"deterministic": deterministic, "check_ranks": check_ranks}
        return _routes.untraced(lambda: ring_attention(q, k, v, **keywords))
    ring, checked = Ring(group), flag("check_ranks", check_ranks)
    device = q.device if isinstance(q, Tensor) else torch.device("cpu")
    try:
        q, k, v = _autocast.convert_inputs(q, k, v)
        options: Options = (
            flag("causal", causal),
            True,
            (None, None) if window is None else window_sides(window),
            None if scale is None else number("scale", scale),
            None if softcap is None else number("softcap", softcap),
            0.0,
            0,
            flag("deterministic", deterministic),
        )
        return_lse = flag("return_lse", return_lse)
        call = _Call(ring, layout, options, (None, current_limits()))
        description = _check(call, q, k, v, sinks)
    except Exception:
        if checked:
            ring.agree(None, device)
        raise
    if checked:
        ring.agree(description, device)
    results = _autograd.apply(_RingAttention, call, q, k, v, sinks)
    return results if return_lse else results[0]


def _check(call: _Call, q: Any, k: Any, v: Any, sinks: Any) -> str:
    """Refuses bad arguments before anything is sent, and describes good ones."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; give a PyTorch tensor")
        if x.ndim != 4 or x.shape[1] != q.shape[1]:
            raise ValueError(
                f"{name} has shape {list(x.shape)}; give [batch, tokens, heads, head size], "
                "with as many tokens in q, k and v"
            )
    if sinks is not None and not isinstance(sinks, Tensor):
        raise TypeError(f"sinks is a {type(sinks).__name__}; give a PyTorch tensor")
    causal, _, window, scale, softcap, *_ = call.options
    chunks = len(chunks_of(call.ring.rank, call.ring.size, call.layout))
    if causal or window != (None, None):
        chunk_length("q", q.shape[1], chunks)
    tensors = [x for x in (q, k, v, sinks) if x is not None]
    if any(x.device != q.device for x in tensors):
        places = ", ".join(str(x.device) for x in tensors)
        raise ValueError(f"the tensors are on {places}; put them all in one place")
    # On the host and with no tokens, a call is only its checks.
    no_q, no_k, no_v = (torch.empty_like(x[:, :0], device="cpu") for x in (q, k, v))
    extras = _extras(None if sinks is None else torch.zeros_like(sinks, device="cpu"))
    _calls.attention(LIBRARY, no_q, no_k, no_v, extras, call.options, (None, NO_LIMITS), False)
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return (
        f"q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}, {q.dtype}, {call.layout}, "
        f"{causal=}, {window=}, {scale=}, {softcap=}, sinks={sinks is not None}, "
        f"requires_grad={tracked}"
    )


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> Any:
        with call.ring.breaking_on_failure():
            out, lse = _forward(call, q, k, v, sinks)
        ctx.call = call
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        call, saved = ctx.call, ctx.saved_tensors
        with torch.no_grad(), call.ring.breaking_on_failure():
            gradients = _backward(call, saved, d_out, d_lse)
        if torch.is_grad_enabled():
            reason = _autograd.NO_SECOND_DERIVATIVE
            gradients = _autograd.apply(_autograd.Final, reason, gradients, *saved, d_out, d_lse)
        return None, *gradients


def _forward(call: _Call, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> tuple[Tensor, Tensor]:
    # The running result stays in float32, so that more ranks do not mean more rounding.
    out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=torch.float32)
    lse = out.new_empty(_calls.lse_shape(tuple(q.shape)))
    lse.copy_(out.new_full((), -math.inf) if sinks is None else sinks[:, None])
    for keys, values, work in _visits(call, k, v):
        for block in work:
            rows, options = block.queries, _options_of(call.options, block)
            inputs = q[:, rows], keys[:, block.keys], values[:, block.keys]
            part, part_lse = _calls.attention(LIBRARY, *inputs, None, options, call.placement, True)
            outs, lses = (out[:, rows], part.float()), (lse[..., rows], part_lse)
            out[:, rows], lse[..., rows] = _calls.merge(LIBRARY, outs, lses, call.placement)
            del part, outs
    return out.to(q.dtype), lse


def _backward(call: _Call, saved: Sequence[Any], d_out: Tensor, d_lse: Tensor) -> tuple[Any, ...]:
    """With the whole sequence's `out` and `lse`, each block's gradients simply add up."""
    q, k, v, sinks, out, lse = saved
    ring, options = call.ring, _autograd.backward_options(call.options)
    d_q, arriving = torch.zeros_like(q, dtype=torch.float32), None
    for keys, values, work in _visits(call, k, v):
        # The sums for these keys come from the rank before, while this one works out its terms.
        sums = q.new_zeros(_joint_size(k, v), dtype=torch.float32)
        d_k, d_v = _split(sums, k, v)
        for block in work:
            rows, columns = block.queries, block.keys
            arrays = q[:, rows], keys[:, columns], values[:, columns], *NO_EXTRAS
            given = out[:, rows], lse[..., rows], d_out[:, rows], d_lse[..., rows]
            terms = _calls.attention_backward(
                LIBRARY, arrays, _options_of(options, block), call.placement, given, False, False
            )
            for total in (d_q[:, rows], d_k[:, columns], d_v[:, columns]):
                total += terms.pop(0)
        if arriving is not None:
            sums += arriving()
        arriving = ring.pass_on(sums, GRADIENTS) if ring.size > 1 else None
    d_k, d_v = _split(sums if arriving is None else arriving(), k, v)
    d_sinks = None
    if sinks is not None:
        weights = (sinks[:, None] - lse).exp().masked_fill(lse == -math.inf, 0)
        dots = (d_out.float() * out).sum(-1).mT
        d_sinks = (weights * (d_lse - dots)).sum((0, 2)).to(sinks.dtype)
    return d_q.to(q.dtype), d_k.to(k.dtype), d_v.to(v.dtype), d_sinks


def _visits(call: _Call, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor, Iterator[Block]]]:
    """Each rank's keys and values, and the work on them, while the next rank's are on their way."""
    ring, (causal, _, window, *_) = call.ring, call.options
    mine = chunks_of(ring.rank, ring.size, call.layout)
    held = k.new_empty(_joint_size(k, v))
    for part, source in zip(_split(held, k, v), (k, v), strict=True):
        part.copy_(source)
    del part
    for step in range(ring.size):
        arriving = ring.pass_on(held, KEYS) if step + 1 < ring.size else None
        theirs = chunks_of((ring.rank - step) % ring.size, ring.size, call.layout)
        yield *_split(held, k, v), blocks(mine, theirs, k.shape[1], causal, window)
        if arriving is not None:
            held = arriving()


def _joint_size(k: Tensor, v: Tensor) -> int:
    return k.numel() + v.numel()


def _split(joint: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values, or their gradients, travel as one tensor."""
    return joint[: k.numel()].view(k.shape), joint[k.numel() :].view(v.shape)


def _options_of(options: Options, block: Block) -> Options:
    return block.causal, True, block.window, *options[3:]


def _extras(sinks: Tensor | None) -> Extras:
    return [sinks if name == "sinks" else None for name in _calls.EXTRA_NAMES]
