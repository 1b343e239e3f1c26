"""The section of gpu.py that times the wgpu back end, in f16, beside the CUDA peers on one card.

Python reaches wgpu only through host arrays, so onchip's side is the command's `bench`, which
checks each result against float64 and times it by the GPU's clock, with L2 flushed. The peer is
timed before and after it.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import statistics
import subprocess
from collections.abc import Callable

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend

from report import Results, Row
from timing import Call, Timer
from workload import Shape, bind, make_inputs, sdpa

NORMS = "rms-norm", "rms-norm-residual", "layer-norm", "layer-norm-residual", "softmax", "swiglu"
COPY_BYTES = 1 << 28


@dataclasses.dataclass(frozen=True)
class Case:
    """With no `peer`, the ratio is to the bandwidth of a CUDA copy."""

    label: str
    arguments: str
    peer_name: str = "a copy"
    peer: Callable[[], Call] | None = None


def _linear(rows: int, outputs: int, dtype: torch.dtype) -> Call:
    x, w = (torch.randn(size, 4096, dtype=dtype, device="cuda") for size in (rows, outputs))
    return functools.partial(functional.linear, x, w)


def _attention(causal: bool) -> Call:
    shape = Shape(4, 4096, 16, 128, causal)
    return bind(sdpa(shape, SDPBackend.FLASH_ATTENTION), make_inputs(shape, torch.float16, "cuda"))


def _copy() -> Call:
    return torch.zeros(COPY_BYTES, dtype=torch.uint8, device="cuda").clone


CASES = [
    Case(
        "4096 x 4096 x 4096",
        "linear --rows 4096",
        "cuBLAS",
        functools.partial(_linear, 4096, 4096, torch.float16),
    ),
    *(
        Case(
            f"{rows} x 14336 x 4096, INT4",
            f"linear --rows {rows} --outputs 14336 --weights int4-g128",
            "cuBLAS in bf16",
            functools.partial(_linear, rows, 14336, torch.bfloat16),
        )
        for rows in (1, 4)
    ),
    *(
        Case(
            f"D 128 S 4096{' causal' * causal}",
            f"attention --batch 4 --queries 4096 --heads 16{' --causal' * causal}",
            "FlashAttention-2",
            functools.partial(_attention, causal),
        )
        for causal in (False, True)
    ),
    Case("decode 32 x 32768", "decode --batch 32 --keys 32768"),
    Case("32768 x 4096", f"norm --op {','.join(NORMS)}"),
]


def _bench(arguments: str, family: str | None) -> list[Row]:
    command = [os.environ.get("ONCHIP_BIN", "onchip"), "bench", *arguments.split()]
    command += ["--device", "wgpu", "--dtype", "f16", "--json"]
    command += ["--family", family] if family else []
    child = subprocess.run(command, capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(child.stderr[-1000:])
    printed = json.loads(child.stdout)
    if printed["device_name"] != torch.cuda.get_device_name():
        raise RuntimeError(f"wgpu ran on {printed['device_name']}, which is not PyTorch's card")
    rows: list[Row] = printed.get("shapes") or printed["operations"]
    return rows


def run(results: Results, timer: Timer, family: str | None) -> None:
    @functools.cache
    def measure_all(case: Case) -> list[Row]:
        peer = (case.peer or _copy)()
        before = timer.medians([peer])
        rows = _bench(case.arguments, family)
        peer_seconds = statistics.mean(before + timer.medians([peer]))
        for row in rows:
            if not case.peer:
                moved = row["bytes_per_s"] * row["seconds"]
                row["peer_seconds"] = peer_seconds * moved / (2 * COPY_BYTES)
            row["ratio"] = row.setdefault("peer_seconds", peer_seconds) / row["seconds"]
            row["peer"] = case.peer_name
        return rows

    def measure(case: Case, index: int) -> Row:
        return measure_all(case)[index]

    def show(row: Row) -> str:
        times = f"{row['seconds'] * 1e6:9.1f}{row['peer_seconds'] * 1e6:9.1f}"
        return f"{times}{row['ratio']:7.3f}  {row['peer']:<18}{row['kernel']}"

    results.section("wgpu", "f16 on the wgpu device; microseconds of onchip and of a CUDA peer")
    for case in CASES:
        names = NORMS if case.arguments.startswith("norm") else [""]
        for index, name in enumerate(names):
            label = f"{name} {case.label}".strip()
            results.attempt(label, functools.partial(measure, case, index), show)
