"""The caches that are timed, the call that each side makes on them, and its check.

shape = Decode(16, 4096)
tokens = make_tokens(shape)
cache = paginate(shape, tokens)
calls = [paged(shape, tokens, cache, family="mma"), *dense_peers(tokens)]
check_decode(shape, tokens, cache, calls[0])
seconds = GpuTimer().medians(calls)
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import onchip
from accuracy import WrongResult, error_share
from workload import Inputs, Shape

Call = Callable[[], Tensor]
Stored = Tensor | onchip.QuantizedKv

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Twice what rounding unit-normal numbers costs, as a share of their norm.
STORAGE_ERRORS = {"int16": 1e-4, "int8": 0.012, "fp8": 0.055, "fp8-e5m2": 0.11, "int4": 0.17}


@dataclasses.dataclass(frozen=True)
class Decode:
    """The last `queries` tokens of each sequence, attending causally to its `keys`."""

    batch: int
    keys: int
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    format: str = "bf16"
    page_size: int = 16
    heads_first: bool = False
    """Whether a page's memory is ordered by head, as that of a `KvCache` is."""

    def __str__(self) -> str:
        new = f", {self.queries} new" if self.queries > 1 else ""
        return f"{self.batch} x {self.keys}{new}, {self.format}"

    def flops(self) -> float:
        pairs = self.queries * (self.keys - (self.queries - 1) / 2)
        return 4 * self.batch * self.heads * pairs * self.head_dim


class Tokens(NamedTuple):
    """Unit-normal tensors, each ``[batch, tokens, heads, size]``."""

    q: Tensor
    k: Tensor
    v: Tensor


class Cache(NamedTuple):
    """Pages that an engine owns, with their tables on the same device."""

    k: Stored
    v: Stored
    page_table: Tensor
    kv_lengths: Tensor

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for stored in self[:2] for part in _parts(stored))

    def clone(self) -> Cache:
        return Cache(_each(self.k, torch.clone), _each(self.v, torch.clone), *self[2:])


def make_tokens(shape: Decode, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> Tokens:
    torch.manual_seed(0)
    sizes = (shape.queries, shape.heads), *[(shape.keys, shape.kv_heads)] * 2
    draw = functools.partial(torch.randn, dtype=dtype, device=device)
    return Tokens(*(draw(shape.batch, *size, shape.head_dim) for size in sizes))


def paginate(shape: Decode, tokens: Tokens) -> Cache:
    """Spreads the keys and values over shuffled pages, which they fill exactly."""
    device, pages = tokens.k.device, shape.batch * shape.keys // shape.page_size
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).to(device)
    table = order.int().view(shape.batch, -1)
    lengths = torch.full((shape.batch,), shape.keys, dtype=torch.int32, device=device)
    middle = (shape.page_size, shape.kv_heads)[:: -1 if shape.heads_first else 1]

    def allocate() -> Stored:
        size = pages, *middle, shape.head_dim
        if shape.format in FLOATS:
            stored = torch.empty(size, dtype=FLOATS[shape.format], device=device)
        else:
            stored = onchip.QuantizedKv.zeros(size, shape.format, like=tokens.k)
        return _each(stored, lambda part: part.transpose(1, 2)) if shape.heads_first else stored

    k, v = allocate(), allocate()
    if shape.format in FLOATS:
        for stored, dense in ((k, tokens.k), (v, tokens.v)):
            stored[order] = dense.view(stored.shape).to(stored.dtype)
    else:
        onchip.append_kv(k, v, tokens.k, tokens.v, page_table=table, kv_lengths=lengths)
    return Cache(k, v, table, lengths)


def paged(
    shape: Decode, tokens: Tokens, cache: Cache, batch_invariant: bool = False, **limits: Any
) -> Call:
    """onchip on the pages. `limits` go to `onchip.device_options`."""
    options = {"causal": shape.queries > 1, "batch_invariant": batch_invariant}
    return _limited(limits, tokens.q, **cache._asdict(), **options)


def dense(shape: Decode, tokens: Tokens, **limits: Any) -> Call:
    """onchip on the keys and values as they were before paging."""
    return _limited(limits, *tokens, causal=shape.queries > 1)


def dense_peers(tokens: Tokens, backend: SDPBackend = SDPBackend.CUDNN_ATTENTION) -> list[Call]:
    """PyTorch, for one query, on a dense cache with tokens first and on one with heads first."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return out.transpose(1, 2)

    views = [tensor.transpose(1, 2) for tensor in tokens]
    copies = [view.contiguous() for view in views]
    return [functools.partial(attend, *layout) for layout in (views, copies)]


def check_decode(shape: Decode, tokens: Tokens, cache: Cache | None, call: Call) -> float:
    """Holds a call's whole result to float64 on what the cache stores, as `accuracy.check` does."""
    # Results come from recycled memory, where a row that is never written could look right.
    poison = torch.full_like(tokens.q, torch.nan)
    del poison
    out, worst = call(), 0.0
    for entry, (q, k, v) in enumerate(zip(*tokens, strict=True)):
        if cache is not None:
            pages = cache.page_table[entry].long()
            k, v = _read(shape, cache.k, pages, k), _read(shape, cache.v, pages, v)
        exact, rough = (_plain(q.to(t), k.to(t), v.to(t)) for t in (torch.float64, q.dtype))
        worst = max(worst, error_share(f"out[{entry}]", out[entry], exact, rough))
    return worst


def fp8_inputs(inputs: Inputs) -> tuple[dict[str, Tensor], Inputs]:
    """Rounds q, k and v to E4M3: keywords for `onchip.attention`, and their values in bf16."""
    batch, _, heads, _ = inputs.q.shape
    keywords, same = {}, []
    for shift, name in enumerate("qkv"):
        index = torch.arange(batch * heads, device=inputs.q.device).view(batch, heads)
        # Powers of two, so that bf16 holds the products exactly; unequal, so that a mix-up shows.
        scale = torch.where((index + shift) % 3 == 0, 2.0**-5, 2.0**-6).float()
        spread = scale[:, None, :, None]
        codes = (inputs[shift] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        keywords |= {name: codes, f"{name}_scale": scale}
        same.append((codes.float() * spread).to(inputs.q.dtype))
    return keywords, Inputs(*same, inputs.d_out)


def fp8(shape: Shape, keywords: dict[str, Tensor], **limits: Any) -> Call:
    """onchip on what `fp8_inputs` gave."""
    return _limited(limits, **keywords, causal=shape.causal)


def compile_decode(
    shapes: Iterable[Decode],
    invariant: Iterable[bool] = (False,),
    device: str = "cuda",
    **limits: Any,
) -> None:
    """Compiles side by side, by running small calls. A failure shows later, in its own row."""

    def run(shape: Decode, batch_invariant: bool) -> None:
        tokens = make_tokens(shape, torch.bfloat16, device)
        paged(shape, tokens, paginate(shape, tokens), batch_invariant, **limits)()

    small = {dataclasses.replace(s, batch=1, keys=256 * (s.queries // 256 + 2)) for s in shapes}
    torch.zeros(1, device=device)
    onchip.devices()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for batch_invariant in invariant:
            for shape in small:
                pool.submit(run, shape, batch_invariant)


def _limited(limits: dict[str, Any], *arrays: Tensor, **keywords: Any) -> Call:
    def call() -> Tensor:
        with onchip.device_options(**limits):
            return onchip.attention(*arrays, **keywords)

    return call


def _parts(stored: Stored) -> list[Tensor]:
    return [stored] if isinstance(stored, Tensor) else [stored.codes, stored.scales]


def _each(stored: Stored, change: Callable[[Tensor], Tensor]) -> Stored:
    if isinstance(stored, Tensor):
        return change(stored)
    return onchip.QuantizedKv(*map(change, _parts(stored)), stored.format, stored.head_dim)


def _read(shape: Decode, stored: Stored, pages: Tensor, source: Tensor) -> Tensor:
    """One sequence's ``[keys, kv_heads, size]``, which must be close to what was stored."""
    # As bytes, since not every version of PyTorch can gather FP8.
    held = _each(stored, lambda part: part.view(torch.uint8)[pages].view(part.dtype))
    if isinstance(held, Tensor):
        return held.flatten(0, 1)
    floats = held.dequantize().flatten(0, 1)
    error = float((floats - source).norm() / source.float().norm())
    if not error <= STORAGE_ERRORS[shape.format]:
        raise WrongResult(f"the cache differs from what was appended by {error:.3g} of its norm")
    return floats


def _plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention by its definition on one sequence's ``[tokens, heads, size]``."""
    queries, keys, kv_heads = len(q), len(k), k.shape[1]
    scores = torch.einsum("ihgd,jhd->hgij", q.unflatten(1, (kv_heads, -1)), k) * q.shape[2] ** -0.5
    hidden = torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(keys - queries + 1)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("hgij,jhd->ihgd", weights, v).flatten(1, 2)
