"""The sections of gpu.py that are about serving: paged caches, their formats, and FP8."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.nn.attention import SDPBackend

import onchip
from accuracy import check
from report import Columns, Results, Row, last_kernel, rates
from serving import (
    Call,
    Decode,
    Tokens,
    check_decode,
    compile_decode,
    dense,
    dense_peers,
    fp8,
    fp8_inputs,
    make_tokens,
    paged,
    paginate,
)
from timing import Timer
from workload import Shape, bind, make_inputs, sdpa

DECODE_GRID = [
    Decode(batch, keys)
    for batch, keys in ((1, 4096), (1, 32768), (1, 131072), (16, 4096), (64, 4096), (32, 32768))
]
FORMAT_SHAPES = [
    Decode(32, 32768, format=name, heads_first=True) for name in ("int8", "fp8", "int4")
]
CHUNKED_SHAPES = [Decode(batch, 8192 + 512, queries=512) for batch in (1, 8)]
SECTIONS = ("decode", "decode-formats", "invariant", "chunked", "fp8")

MICROSECONDS = Columns(
    "microseconds",
    f"{'onchip':>8}{'peer':>8}{'GB/s':>7}",
    lambda row: (
        f"{row['seconds'] * 1e6:8.1f}{row['peer_seconds'] * 1e6:8.1f}"
        f"{row['bytes_per_second'] / 1e9:7.0f}"
    ),
)


@dataclasses.dataclass
class Serving:
    """The sections. `limits` go to `onchip.device_options`."""

    results: Results
    timer: Timer
    limits: dict[str, Any] = dataclasses.field(default_factory=dict)
    batches: Sequence[int] | None = None
    device: str = "cuda"
    peer: SDPBackend = SDPBackend.CUDNN_ATTENTION

    def decode(self) -> None:
        def measure(shape: Decode) -> Row:
            tokens = self._tokens(shape)
            return self._race(shape, tokens, dense_peers(tokens, self.peer))

        def control(shape: Decode) -> list[float]:
            return self.timer.medians([dense_peers(self._tokens(shape), self.peer)[1]] * 2)

        title = "shuffled pages of 16, beside cuDNN on a dense cache in the faster of two layouts"
        self.results.table(
            "decode", title, self._ready(DECODE_GRID), measure, control, MICROSECONDS
        )

    def decode_formats(self) -> None:
        @functools.lru_cache(maxsize=1)
        def baseline(shape: Decode) -> tuple[Tokens, Call]:
            tokens = self._tokens(shape)
            return tokens, self._checked(shape, tokens)

        def measure(shape: Decode) -> Row:
            tokens, call = baseline(dataclasses.replace(shape, format="bf16"))
            return self._race(shape, tokens, [call])

        self._ready([*FORMAT_SHAPES, dataclasses.replace(FORMAT_SHAPES[0], format="bf16")])
        title = "shuffled pages in the layout of a KvCache, beside onchip's own bf16"
        shapes = self._select(FORMAT_SHAPES)
        self.results.table("decode-formats", title, shapes, measure, columns=MICROSECONDS)

    def invariant(self) -> None:
        def measure(shape: Decode) -> Row:
            tokens = self._tokens(shape)
            return self._race(shape, tokens, [self._checked(shape, tokens)], batch_invariant=True)

        shapes = self._ready(DECODE_GRID, (False, True))
        title = "decode with batch_invariant, beside onchip without"
        self.results.table("invariant", title, shapes, measure, columns=MICROSECONDS)

    def chunked(self) -> None:
        def measure(shape: Decode) -> Row:
            tokens = self._tokens(shape)
            peer = dense(shape, tokens)
            check_decode(shape, tokens, None, peer)
            row = self._race(shape, tokens, [peer])
            seconds = [row["seconds"], row["peer_seconds"]]
            return rates(seconds, [shape.flops()] * 2, row["error_share"]) | row

        title = "a chunk of a prompt over shuffled pages, beside onchip's dense call"
        self.results.table("chunked", title, self._ready(CHUNKED_SHAPES), measure)

    def fp8(self, shapes: Sequence[Shape]) -> None:
        def warm(head_dim: int, causal: bool) -> None:
            with onchip.device_options(**self.limits):
                onchip.warm("fp8", head_dim, causal=causal, device=self.device)

        def measure(shape: Shape) -> Row:
            keywords, inputs = fp8_inputs(make_inputs(shape, torch.bfloat16, self.device))
            ours, peer = fp8(shape, keywords, **self.limits), bind(sdpa(shape, self.peer), inputs)
            error = check(shape, inputs, lambda: (ours(),), peer(), fp8_weights=True)
            return rates(self.timer.medians([ours, peer]), [shape.flops()] * 2, error)

        onchip.devices()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for variant in {(shape.head_dim, shape.causal) for shape in shapes}:
                pool.submit(warm, *variant)
        self.results.table("fp8", "E4M3 with scales, beside cuDNN in bf16", shapes, measure)

    def _select(self, shapes: Sequence[Decode]) -> list[Decode]:
        return [shape for shape in shapes if not self.batches or shape.batch in self.batches]

    def _ready(
        self, shapes: Sequence[Decode], invariant: Sequence[bool] = (False,)
    ) -> list[Decode]:
        shapes = self._select(shapes)
        compile_decode(shapes, invariant, self.device, **self.limits)
        return shapes

    def _tokens(self, shape: Decode) -> Tokens:
        return make_tokens(shape, torch.bfloat16, self.device)

    def _checked(self, shape: Decode, tokens: Tokens) -> Call:
        cache = paginate(shape, tokens)
        call = paged(shape, tokens, cache, **self.limits)
        check_decode(shape, tokens, cache, call)
        return call

    def _race(
        self, shape: Decode, tokens: Tokens, peers: Sequence[Call], batch_invariant: bool = False
    ) -> Row:
        """Checks onchip on pages, and times it beside the fastest of `peers`."""
        cache = paginate(shape, tokens)
        call = paged(shape, tokens, cache, batch_invariant, **self.limits)
        error = check_decode(shape, tokens, cache, call)
        kernel = last_kernel()
        seconds, *others = self.timer.medians([call, *peers])
        return {
            "seconds": seconds,
            "peer_seconds": min(others),
            "bytes_per_second": cache.nbytes / seconds,
            "ratio": min(others) / seconds,
            "error_share": error,
            "kernel": kernel,
        }
