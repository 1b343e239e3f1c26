"""Checks onchip on a CUDA device, and times it beside cuDNN, cuBLAS and PyTorch's own kernels.

    python benchmarks/gpu.py                                 # every section
    python benchmarks/gpu.py forward backward -d 128 -s 4096 --causal yes --json results.json
    python benchmarks/gpu.py decode invariant --batch 1 16 --family mma
    python benchmarks/gpu.py off-grid                        # other lengths, types and heads
    python benchmarks/gpu.py layers                          # gemm, int4 and norms
    python benchmarks/gpu.py wgpu                            # needs the command, or ONCHIP_BIN

A ratio above 1 means that onchip is faster. "error" is the largest error against float64, as a
share of what is allowed. The exit status is 1 if any row failed.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import gpu_serving
import gpu_wgpu
import layers
import onchip
from accuracy import check
from report import Results, Row, compare, last_kernel, rates
from serving import make_tokens, paginate
from timing import Call, GpuTimer, Timer, host_times
from workload import Inputs, Shape, bind, flex, make_inputs, ours, sdpa

TOKENS = 16384
HEAD_DIMS = (64, 128, 256)
MIXED_LENGTHS = (1203, 128, 8192, 517, 3001, 250, 1999, 1094)


def prefill(head_dim: int, length: int, causal: bool = False, group: int = 1) -> Shape:
    batch = max(round(TOKENS / length), 1)
    return Shape(batch, length, 2048 // head_dim, head_dim, causal, group=group)


def prefill_grid(
    head_dims: Sequence[int] = HEAD_DIMS, lengths: Sequence[int] = (4096,), group: int = 1
) -> tuple[Shape, ...]:
    return tuple(
        prefill(head_dim, length, causal, group)
        for head_dim in head_dims
        for causal in (False, True)
        for length in lengths
    )


PREFILL_GRID = prefill_grid(lengths=(1024, 4096, 16384))
FLEX_SHAPES = [
    dataclasses.replace(prefill(128, 4096, True), window=1024),
    dataclasses.replace(prefill(128, 4096, True), softcap=50.0),
]
PACKED_SHAPES = [
    dataclasses.replace(shape, lengths=MIXED_LENGTHS)
    for shape in PREFILL_GRID
    if shape.length == TOKENS
]


@dataclasses.dataclass(frozen=True)
class Grid:
    """A section of dense shapes."""

    title: str
    peer: SDPBackend = SDPBackend.CUDNN_ATTENTION
    backward: bool = False
    deterministic: bool = False
    limits: dict[str, Any] = dataclasses.field(default_factory=dict)
    shapes: tuple[Shape, ...] = ()
    """In place of the prefill grid."""
    dtype: torch.dtype = torch.bfloat16


_FLASH = SDPBackend.FLASH_ATTENTION
_MMA = {"family": "mma"}
_SMALL = {"family": "mma", "shared_memory_limit": 99 << 10}
GRIDS = {
    "forward": Grid("beside cuDNN"),
    "backward": Grid("beside cuDNN", backward=True),
    "deterministic": Grid("backward, beside cuDNN's default", backward=True, deterministic=True),
    "mma-forward": Grid("beside FlashAttention-2", _FLASH, limits=_MMA),
    "mma-backward": Grid("beside FlashAttention-2", _FLASH, True, limits=_MMA),
    "mma99-forward": Grid("in 99 KiB, beside FlashAttention-2", _FLASH, limits=_SMALL),
    "mma99-backward": Grid("in 99 KiB, beside FlashAttention-2", _FLASH, True, limits=_SMALL),
}
_VARIATIONS = {
    "lengths": Grid("beside cuDNN", shapes=prefill_grid(lengths=(1000, 3333, 32768))),
    "f16": Grid("in f16, beside cuDNN", shapes=prefill_grid(), dtype=torch.float16),
    "grouped": Grid("beside cuDNN", shapes=prefill_grid(group=4)),
    "heads": Grid("beside cuDNN", shapes=prefill_grid(head_dims=(96, 192))),
}
OFF_GRID = {
    f"{name}-{direction}": dataclasses.replace(grid, backward=direction == "backward")
    for name, grid in _VARIATIONS.items()
    for direction in ("forward", "backward")
}
GRIDS |= OFF_GRID
SECTIONS = (*GRIDS, "packed-forward", "packed-backward", "flex", "host", "compile")
SECTIONS += (*gpu_serving.SECTIONS, *layers.SECTIONS, "wgpu")

_COLD_COMPILE = """
import sys, time, onchip
device, head_dim, causal, backward = sys.argv[1], *map(int, sys.argv[2:])
onchip.devices()
start = time.perf_counter()
report = onchip.warm("bf16", head_dim, causal=causal, backward=backward, device=device)
print(time.perf_counter() - start, report.kernel)
"""


def compile_ahead(
    shapes: Iterable[Shape],
    backward: bool = False,
    deterministic: bool = False,
    device: str = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    **limits: Any,
) -> None:
    """Compiles the shapes' kernels side by side. A failure shows later, in its own row."""

    def warm(variant: tuple[int, bool, bool, bool, bool, bool]) -> None:
        names = "causal", "window", "softcap", "packed", "backward"
        switches = dict(zip(names, variant[1:], strict=True))
        with onchip.device_options(**limits):
            onchip.warm(dtype, variant[0], deterministic=deterministic, device=device, **switches)

    variants = {
        (s.head_dim, s.causal, bool(s.window), bool(s.softcap), bool(s.lengths), direction)
        for s in shapes
        for direction in {False, backward}
    }
    onchip.devices()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for variant in variants:
            pool.submit(warm, variant)


@dataclasses.dataclass
class Benchmark:
    """The sections, over the shapes that the filters keep."""

    results: Results
    timer: Timer
    head_dims: Sequence[int] | None = None
    lengths: Sequence[int] | None = None
    causal: bool | None = None
    device: str = "cuda"
    batches: Sequence[int] | None = None
    family: str | None = None

    def run(self, name: str) -> None:
        if name in GRIDS:
            self.grid(name, GRIDS[name])
        elif name.startswith("packed"):
            self.packed(name, name.endswith("backward"))
        elif name in gpu_serving.SECTIONS:
            self.serving(name)
        elif name == "wgpu":
            gpu_wgpu.run(self.results, self.timer, self.family)
        elif name in layers.SECTIONS:
            setting = layers.GPU_GRID, torch.bfloat16, self.device, {"family": self.family}
            layers.Layers(self.results, self.timer, *setting).run(name)
        else:
            {"flex": self.flex, "host": self.host, "compile": self.compile}[name]()

    def select(self, shapes: Iterable[Shape]) -> list[Shape]:
        return [
            shape
            for shape in shapes
            if (not self.head_dims or shape.head_dim in self.head_dims)
            and (not self.lengths or shape.lengths or shape.length in self.lengths)
            and self.causal in (None, shape.causal)
        ]

    def inputs(self, shape: Shape, dtype: torch.dtype = torch.bfloat16) -> Inputs:
        return make_inputs(shape, dtype, self.device)

    def grid(self, name: str, grid: Grid) -> None:
        def measure(shape: Shape) -> Row:
            sides = ours(shape, grid.deterministic, **grid.limits), sdpa(shape, grid.peer)
            return compare(self.timer, shape, self.inputs(shape, grid.dtype), *sides, grid.backward)

        def control(shape: Shape) -> list[float]:
            call = bind(sdpa(shape, grid.peer), self.inputs(shape, grid.dtype), grid.backward)
            return self.timer.medians([call, call])

        shapes = self.select(grid.shapes or PREFILL_GRID)
        compile_ahead(
            shapes, grid.backward, grid.deterministic, self.device, grid.dtype, **grid.limits
        )
        self.results.table(name, grid.title, shapes, measure, control)

    def packed(self, name: str, backward: bool) -> None:
        def dense(shape: Shape) -> Shape:
            return dataclasses.replace(shape, batch=4, length=shape.length // 4, lengths=None)

        def measure(shape: Shape) -> Row:
            pair = shape, dense(shape)
            inputs = [self.inputs(one) for one in pair]
            calls = [bind(ours(s), x, backward) for s, x in zip(pair, inputs, strict=True)]
            check(pair[1], inputs[1], calls[1])
            error = check(shape, inputs[0], calls[0])
            kernel = {"kernel": last_kernel()}
            flops = [one.flops(backward) for one in pair]
            return rates(self.timer.medians(calls), flops, error) | kernel

        shapes = self.select(PACKED_SHAPES)
        compile_ahead([*shapes, *map(dense, shapes)], backward, device=self.device)
        self.results.table(name, "beside onchip's dense rate at S 4096", shapes, measure)

    def flex(self) -> None:
        def measure(shape: Shape) -> Row:
            sides = ours(shape), flex(shape, self.device)
            return compare(self.timer, shape, self.inputs(shape), *sides, backward=False)

        shapes = self.select(FLEX_SHAPES)
        compile_ahead(shapes, device=self.device)
        self.results.table("flex", "forward, beside compiled FlexAttention", shapes, measure)

    def serving(self, name: str) -> None:
        limits, peer = {"family": self.family}, GRIDS["forward"].peer
        sections = gpu_serving.Serving(
            self.results, self.timer, limits, self.batches, self.device, peer
        )
        if name == "fp8":
            sizes = {"head_dims": self.head_dims or [128], "lengths": self.lengths or [TOKENS]}
            sections.fp8(dataclasses.replace(self, **sizes).select(PREFILL_GRID))
        else:
            getattr(sections, name.replace("-", "_"))()

    def host(self) -> None:
        def measure(call: Call, tensors: Sequence[Tensor], **options: Any) -> Row:
            views = [tensor.transpose(1, 2) for tensor in tensors]
            peer = torch.nn.functional.scaled_dot_product_attention
            calls = [call, functools.partial(peer, *views, **options)]
            with sdpa_kernel(GRIDS["forward"].peer):
                seconds = host_times(calls, torch.get_device_module(self.device).synchronize)
            return {"seconds": seconds[0], "peer_seconds": seconds[1]}

        def plain(**options: Any) -> Row:
            tensors = self.inputs(Shape(1, 128, 2, 128))[:3]
            call = functools.partial(onchip.attention, *tensors, causal=True, **options)
            return measure(call, tensors, is_causal=True)

        def decode() -> Row:
            shape = gpu_serving.DECODE_GRID[0]
            tokens = make_tokens(shape, torch.bfloat16, self.device)
            k, v, table, lengths = paginate(shape, tokens)
            tables = {"page_table": table, "kv_lengths": lengths}
            call = functools.partial(onchip.attention, tokens.q, k, v, **tables)
            return measure(call, tokens, enable_gqa=True)

        def show(row: Row) -> str:
            return f"{row['seconds'] * 1e6:7.1f}{row['peer_seconds'] * 1e6:7.1f}"

        self.results.section("host", "microseconds of host time a warm call, onchip and cuDNN")
        self.results.attempt("out", plain, show)
        self.results.attempt("out and lse", lambda: plain(return_lse=True), show)
        self.results.attempt("paged decode", decode, show)

    def compile(self) -> None:
        def measure(head_dim: int, causal: bool, backward: bool) -> Row:
            variant = [str(int(value)) for value in (head_dim, causal, backward)]
            with tempfile.TemporaryDirectory() as empty:
                child = subprocess.run(
                    [sys.executable, "-c", _COLD_COMPILE, self.device, *variant],
                    env=os.environ | {"ONCHIP_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"},
                    capture_output=True,
                    text=True,
                )
            if child.returncode:
                raise RuntimeError(child.stderr[-1000:])
            seconds, kernel = child.stdout.strip().split(" ", 1)
            return {"seconds": float(seconds), "kernel": kernel}

        self.results.section("compile", "seconds for a kernel, in a new process with no cache")
        # Causal kernels have the most code, so they stand for both unless the filter says not.
        causal = self.causal is not False
        for head_dim in self.head_dims or HEAD_DIMS:
            for backward in (False, True):
                self.results.attempt(
                    f"D {head_dim}{' causal' * causal} {'backward' if backward else 'forward'}",
                    functools.partial(measure, head_dim, causal, backward),
                    lambda row: f"{row['seconds']:7.2f}  {row['kernel']}",
                )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("-d", "--head-dim", type=int, nargs="+")
    parser.add_argument("-s", "--length", type=int, nargs="+")
    parser.add_argument("--causal", choices=("yes", "no"))
    parser.add_argument("--batch", type=int, nargs="+", help="keeps these batch sizes of caches")
    parser.add_argument("--family", help="the kernel family, for serving, layers and wgpu")
    parser.add_argument("--seconds", type=float, default=0.15, help="time to spend timing a row")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    flags = parser.parse_args(arguments)
    named = layers.expand(flags.sections)
    flags.sections = [
        part for name in named for part in (OFF_GRID if name == "off-grid" else [name])
    ]
    if unknown := [name for name in flags.sections if name not in SECTIONS]:
        parser.error(f"no section is called {unknown[0]}; choose from {', '.join(SECTIONS)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device; benchmarks/cpu.py needs none")

    machine = {
        "device": torch.cuda.get_device_name(),
        "onchip": onchip.__version__,
        "PyTorch": torch.__version__,
        "cuDNN": str(torch.backends.cudnn.version()),
        "type": "bf16",
    }
    results = Results(machine, "TFLOP/s", flags.json)
    causal = flags.causal and flags.causal == "yes"
    benchmark = Benchmark(results, GpuTimer(flags.seconds), flags.head_dim, flags.length, causal)
    benchmark.batches, benchmark.family = flags.batch, flags.family
    for name in flags.sections or SECTIONS:
        benchmark.run(name)
    return int(results.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
