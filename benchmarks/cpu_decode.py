"""The section of cpu.py that times decoding against the speed of memory."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend

import onchip
from report import Columns, Results, Row, last_kernel
from serving import Decode, Tokens, check_decode, dense_peers, make_tokens, paged, paginate
from timing import Timer

SHAPE = Decode(1, 16384, format="f32")
FORMATS = ("f32", "f16", "bf16", "int16", "fp8", "fp8-e5m2", "int8", "int4")
COLUMNS = Columns(
    "milliseconds",
    f"{'onchip':>8}{'peer':>8}{'GB/s':>7}{'memory':>7}{'share':>7}",
    lambda row: (
        f"{row['seconds'] * 1e3:8.2f}{row['peer_seconds'] * 1e3:8.2f}"
        f"{row['bytes_per_second'] / 1e9:7.1f}{row['memory_bytes_per_second'] / 1e9:7.1f}"
        f"{row['bandwidth_share']:7.0%}"
    ),
)


def working_set() -> int:
    """Bytes that are far more than the CPU's caches hold."""
    return max(256 << 20, 8 * max(onchip.devices()[0].caches.values(), default=0))


def run(
    results: Results, timer: Timer, shape: Decode, formats: Sequence[str] | None, **limits: Any
) -> None:
    """Times float32 queries over each format, taking turns with PyTorch and with plain reads."""
    tokens = make_tokens(shape, torch.float32, "cpu")
    memory = torch.ones(working_set() // 4)
    # Whichever of these the machine does faster stands for its bandwidth.
    reads = [memory.sum, functools.partial(torch.dot, *memory.chunk(2))]

    def measure(shape: Decode) -> Row:
        cache = paginate(shape, tokens)
        error = check_decode(shape, tokens, cache, paged(shape, tokens, cache, **limits))
        kernel = last_kernel()
        # As with the layers of a model, each copy has left the CPU's caches when its turn returns.
        copies = [cache, *(cache.clone() for _ in range(memory.nbytes // cache.nbytes))]
        layers = [paged(shape, tokens, copy, **limits) for copy in copies]
        dtype = {"f16": torch.float16, "bf16": torch.bfloat16}.get(shape.format, torch.float32)
        peer = dense_peers(Tokens(*(x.to(dtype) for x in tokens)), SDPBackend.FLASH_ATTENTION)[1]
        total, peer_seconds, *others = timer.medians([lambda: [f() for f in layers], peer, *reads])
        seconds, bandwidth = total / len(layers), memory.nbytes / min(others)
        return {
            "seconds": seconds,
            "peer_seconds": peer_seconds,
            "bytes_per_second": cache.nbytes / seconds,
            "memory_bytes_per_second": bandwidth,
            "bandwidth_share": cache.nbytes / seconds / bandwidth,
            "ratio": peer_seconds / seconds,
            "error_share": error,
            "kernel": kernel,
        }

    shapes = [dataclasses.replace(shape, format=name) for name in formats or FORMATS]
    title = "shuffled pages, beside PyTorch on a dense cache of that type, or of f32 if it has none"
    results.table("decode", title, shapes, measure, columns=COLUMNS)
