"""Attention by its definition, in PyTorch, and the accuracy that onchip is held to."""

import contextlib
import gc
import itertools

import torch

import onchip

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")
_GENERATOR = torch.Generator()


def plain(q, k, v, *, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    """Returns out and lse, computed in the type of q. `weight_gain` stands for dropout."""
    if cu_seqlens_q is None:
        return _dense(q, k, v, **options)
    ranges = [itertools.pairwise(map(int, offsets)) for offsets in (cu_seqlens_q, cu_seqlens_k)]
    parts = [
        _dense(q[None, a:b], k[None, c:d], v[None, c:d], **options)
        for (a, b), (c, d) in zip(*ranges, strict=True)
    ]
    return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], -1)


def _dense(
    q,
    k,
    v,
    causal=False,
    align="bottom-right",
    window=(-1, -1),
    scale=None,
    softcap=None,
    bias=None,
    mask=None,
    alibi_slopes=None,
    sinks=None,
    weight_gain=None,
):
    (batch, queries, heads, head_dim), keys = q.shape, k.shape[1]
    k, v = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (head_dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(q.dtype)
    diagonal = torch.arange(queries)[:, None] + (keys - queries if align == "bottom-right" else 0)
    ahead = torch.arange(keys) - diagonal
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes[..., None, None] * ahead.abs()).to(q.dtype)
    visible = scores != -torch.inf
    if causal:
        visible = visible & (ahead <= 0)
    if window[0] >= 0:
        visible = visible & (ahead >= -window[0])
    if window[1] >= 0:
        visible = visible & (ahead <= window[1])
    if mask is not None:
        visible = visible & mask
    # One more column: the sink or, to keep NaN out of a row that sees nothing, a stand-in for it.
    blind = ~visible.any(-1, keepdim=True)
    last = torch.where(blind, 0, -torch.inf) if sinks is None else sinks[:, None, None]
    last = last.to(q.dtype).expand(batch, heads, queries, 1)
    scores = torch.cat([scores.masked_fill(~visible, -torch.inf), last], -1)
    weights, lse = scores.softmax(-1)[..., :-1], scores.logsumexp(-1)
    if sinks is None:
        lse = lse.masked_fill(blind[..., 0], -torch.inf)
    if weight_gain is not None:
        weights = weights * weight_gain.to(q.dtype)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse


def randn(*shape, dtype=torch.float32, device="cpu"):
    """The same numbers on every device, restarted by `qkv` and for each test."""
    return torch.randn(shape, generator=_GENERATOR).to(device, dtype)


def qkv(dtype, device, batch=2, queries=70, keys=133, heads=4, kv_heads=2, dims=(64, 64)):
    """`batch=None` makes packed tensors."""
    restart()
    lead = () if batch is None else (batch,)
    shapes = (queries, heads, dims[0]), (keys, kv_heads, dims[0]), (keys, kv_heads, dims[1])
    return {
        name: randn(*lead, *shape, dtype=dtype, device=device)
        for name, shape in zip("qkv", shapes, strict=True)
    }


def results(function, arguments, backward=True):
    """Out, lse and the gradients of a loss that depends on both, by name."""
    names = [name for name in DIFFERENTIABLE if backward and name in arguments]
    leaves = {name: arguments[name].detach().requires_grad_() for name in names}
    out, lse = function(**arguments | leaves)
    found = {"out": out.detach(), "lse": lse.detach()}
    if backward:
        generator = torch.Generator().manual_seed(1)
        # Rounded so that every type holds exactly the same numbers.
        seeds = [
            (torch.randn(x.shape, generator=generator) * 8).round().div(8).to(x) for x in (out, lse)
        ]
        gradients = torch.autograd.grad([out, lse], list(leaves.values()), seeds)
        found |= {f"d_{name}": gradient for name, gradient in zip(names, gradients, strict=True)}
    return found


def attention(**arguments):
    return onchip.attention(**arguments, return_lse=True)


def assert_accurate(arguments, function=attention, backward=True, **only_plain):
    """Within twice the error of plain attention in the same type (gradients: three times)."""

    def on_cpu(widen):
        def move(x):
            return x.cpu().double() if widen and x.is_floating_point() else x.cpu()

        every = arguments | only_plain
        return {name: move(x) if torch.is_tensor(x) else x for name, x in every.items()}

    ours = results(function, arguments, backward)
    exact, rough = (results(plain, on_cpu(widen), backward) for widen in (True, False))
    q = arguments["q"]
    for name, result in ours.items():
        dtype = {"out": q.dtype, "lse": torch.float32}.get(name) or arguments[name[2:]].dtype
        assert (result.shape, result.dtype, result.device) == (exact[name].shape, dtype, q.device)
        assert_close_to(name, result, exact[name], rough[name])
    return ours


def assert_close_to(name, result, exact, rough):
    """`exact` is from plain attention in float64, and `rough` from it in the type of the result."""
    assert result.shape == exact.shape
    finite = exact.isfinite()
    assert torch.equal(result.cpu()[~finite].double(), exact[~finite]), name
    if finite.any():
        error, plain_error = ((x.cpu() - exact)[finite].abs().max().item() for x in (result, rough))
        slack = 4 * torch.finfo(result.dtype).eps * exact[finite].abs().max().item()
        allowed = (3 if name.startswith("d_") else 2) * plain_error + slack
        assert error <= allowed, f"{name} is off by {error:.3g}; {allowed:.3g} is allowed"


def capture(work):
    """Runs `work` once, then records it: the CUDA graph, and the results that a replay fills."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.synchronize()
    # So that no earlier test's garbage is freed during the capture.
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()
    return graph, results


@contextlib.contextmanager
def no_waiting(device):
    """Makes it an error for PyTorch to wait for a GPU."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def restart():
    """Makes `randn` start from its first number again."""
    _GENERATOR.manual_seed(0)
