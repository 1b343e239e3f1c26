"""Checks a result before it is timed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from workload import Inputs, Shape

BLOCK_ROWS = 16
BLOCK_TOLERANCE = 0.05
# Rounding the weights to E4M3 alone moves a block by about 0.027 of its norm.
FP8_BLOCK_TOLERANCE = 0.08


class WrongResult(Exception):
    """A result is not what attention gives."""


def check(
    shape: Shape,
    inputs: Inputs,
    call: Callable[[], Sequence[Tensor]],
    peer: Sequence[Tensor] | None = None,
    fp8_weights: bool = False,
) -> float:
    """Runs a call from `workload.bind`, and gives its worst error as a share of what is allowed.

    The first head of the first batch entry and the last of the last are held to float64: twice the
    error of plain attention in the same type (gradients: three times), plus two units in the last
    place. Everything else must be finite and, if the peer's results are given, close to those.
    With `fp8_weights`, plain attention rounds its weights to E4M3, as FP8 tensor cores need.
    """
    # Results come from recycled memory, where a tile that is never written could look right.
    poison = [torch.full_like(tensor, torch.nan) for tensor in inputs]
    del poison
    results = call()
    backward = len(results) == 3
    names = ("d_q", "d_k", "d_v") if backward else ("out",)
    for index, (name, result) in enumerate(zip(names, results, strict=True)):
        faults = ~result.isfinite()
        if faults.any():
            first = _locate(faults.view(torch.uint8))
            raise WrongResult(f"{name} has {int(faults.sum())} NaN or inf, such as at {first}")
        if peer is not None:
            tolerance = FP8_BLOCK_TOLERANCE if fp8_weights else BLOCK_TOLERANCE
            _compare_blocks(name, result, peer[index], tolerance)
    worst = 0.0
    for entry, head in ((0, 0), (-1, -1)):
        q, k, v, d_out = (tensor[entry] for tensor in inputs)
        # The gradients of a KV head come from every query head that shares it.
        members = range(shape.group if backward else 1)
        heads = [head - member if head else member for member in members]
        group = [(q[:, own], k[:, head], v[:, head], d_out[:, own]) for own in heads]
        exact = _join([plain(shape, [x.double() for x in one], backward) for one in group])
        rough = _join([plain(shape, one, backward, fp8_weights) for one in group])
        for name, result, right, rounded in zip(names, results, exact, rough, strict=True):
            where = f"{name}[{entry}, :, {head}]"
            share = error_share(where, result[entry, :, head], right, rounded, 3 if backward else 2)
            worst = max(worst, share)
    return worst


def _join(group: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """The first head's `out` or `d_q`, and the sums of any `d_k` and `d_v`."""
    own, *shared = zip(*group, strict=True)
    return [own[0], *(torch.stack(parts).sum(0) for parts in shared)]


def error_share(name: str, result: Tensor, exact: Tensor, rough: Tensor, times: int = 2) -> float:
    """The largest error as a share of `times` that of `rough` plus two units in the last place."""
    errors = (result - exact).abs()
    slack = 2 * torch.finfo(result.dtype).eps * exact.abs().max()
    error, allowed = float(errors.max()), float(times * (rough - exact).abs().max() + slack)
    if not error <= allowed:
        raise WrongResult(
            f"{name}{_locate(errors)} is off by {error:.3g}; {allowed:.3g} is allowed"
        )
    return error / allowed


def plain(
    shape: Shape, head: Sequence[Tensor], backward: bool, fp8_weights: bool = False
) -> Sequence[Tensor]:
    """Attention by its definition on one head's q, k, v and d_out, each ``[tokens, size]``."""
    q, k, v = (tensor.detach().requires_grad_(backward) for tensor in head[:3])
    outs = []
    for start, end in itertools.pairwise(shape.offsets()):
        scores = q[start:end] @ k[start:end].T * shape.head_dim**-0.5
        if shape.softcap:
            scores = shape.softcap * torch.tanh(scores / shape.softcap)
        if shape.causal:
            visible = torch.ones_like(scores, dtype=torch.bool).tril()
            visible = visible.triu(-shape.window) if shape.window else visible
            scores = torch.where(visible, scores, -torch.inf)
        weights = scores.softmax(-1)
        if fp8_weights:
            unit = weights.amax(-1, keepdim=True) / 256
            weights = (weights / unit).to(torch.float8_e4m3fn).to(unit.dtype) * unit
        outs.append(weights @ v[start:end])
    out = torch.cat(outs)
    return torch.autograd.grad(out, (q, k, v), head[3]) if backward else (out,)


def _compare_blocks(name: str, result: Tensor, peer: Tensor, tolerance: float) -> None:
    def norms(tensor: Tensor) -> Tensor:
        padding = 0, 0, 0, -tensor.shape[1] % BLOCK_ROWS
        rows = torch.nn.functional.pad(tensor.square().sum(-1), padding)
        return rows.unflatten(1, (-1, BLOCK_ROWS)).sum(2).sqrt()

    wide = peer.float()
    gaps = (norms(result - wide) / norms(wide)).nan_to_num(torch.inf)
    faults = int((gaps > tolerance).sum())
    if faults:
        entry, block, head = _locate(gaps)
        raise WrongResult(
            f"{name} differs from the peer's in {faults} of {gaps.numel()} blocks of {BLOCK_ROWS} "
            f"rows, most ({gaps.max():.2g} of its norm) at batch {entry}, "
            f"token {block * BLOCK_ROWS}, head {head}"
        )


def _locate(tensor: Tensor) -> list[int]:
    """The indices of the largest element."""
    flat, indices = int(tensor.argmax()), []
    for size in reversed(tensor.shape):
        flat, index = divmod(flat, size)
        indices.append(index)
    return indices[::-1]
