"""Checks a result before it is timed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from workload import Inputs, Shape

BLOCK_ROWS = 16
BLOCK_TOLERANCE = 0.05


class WrongResult(Exception):
    """A result is not what attention gives."""


def check(
    shape: Shape,
    inputs: Inputs,
    call: Callable[[], Sequence[Tensor]],
    peer: Sequence[Tensor] | None = None,
) -> float:
    """Runs a call from `workload.bind`, and gives its worst error as a share of what is allowed.

    The first head of the first batch entry and the last of the last are held to float64: twice the
    error of plain attention in the same type (gradients: three times), plus two units in the last
    place. Everything else must be finite and, if the peer's results are given, close to those.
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
            _compare_blocks(name, result, peer[index])
    worst = 0.0
    for entry, head in ((0, 0), (shape.batch - 1, shape.heads - 1)):
        sample = [tensor[entry, :, head] for tensor in inputs]
        exact = plain(shape, [tensor.double() for tensor in sample], backward)
        rough = plain(shape, sample, backward)
        for name, result, right, rounded in zip(names, results, exact, rough, strict=True):
            errors = (result[entry, :, head] - right).abs()
            slack = 2 * torch.finfo(result.dtype).eps * right.abs().max()
            allowed = float((3 if backward else 2) * (rounded - right).abs().max() + slack)
            error = float(errors.max())
            if not error <= allowed:
                token, column = _locate(errors)
                raise WrongResult(
                    f"{name}{[entry, token, head, column]} is off by {error:.3g}; "
                    f"{allowed:.3g} is allowed"
                )
            worst = max(worst, error / allowed)
    return worst


def plain(shape: Shape, head: Sequence[Tensor], backward: bool) -> Sequence[Tensor]:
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
        outs.append(scores.softmax(-1) @ v[start:end])
    out = torch.cat(outs)
    return torch.autograd.grad(out, (q, k, v), head[3]) if backward else (out,)


def _compare_blocks(name: str, result: Tensor, peer: Tensor) -> None:
    def norms(tensor: Tensor) -> Tensor:
        return tensor.square().sum(-1).unflatten(1, (-1, BLOCK_ROWS)).sum(2).sqrt()

    wide = peer.float()
    gaps = (norms(result - wide) / norms(wide)).nan_to_num(torch.inf)
    faults = int((gaps > BLOCK_TOLERANCE).sum())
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
