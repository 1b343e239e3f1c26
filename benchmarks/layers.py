"""The sections of gpu.py and cpu.py that are about the rest of a layer."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import onchip
from accuracy import WrongResult, error_share
from report import Columns, Results, Row, last_kernel, rates
from timing import Call, Timer

SECTIONS = ("gemm", "int4", "norms")
SAMPLED_ROWS = 64
EPS = 1e-5


@dataclasses.dataclass(frozen=True)
class Product:
    """``x [rows, inputs]`` by ``w [outputs, inputs]``, which is quantised if it has a `group`."""

    rows: int
    outputs: int
    inputs: int
    group: int | None = None

    def __str__(self) -> str:
        groups = f", groups of {self.group}" if self.group else ""
        return f"{self.rows} x {self.outputs} x {self.inputs}{groups}"


@dataclasses.dataclass(frozen=True)
class Rows:
    """One of `OPERATIONS` over a matrix."""

    operation: str
    rows: int
    width: int

    def __str__(self) -> str:
        return f"{self.operation} {self.rows} x {self.width}"


@dataclasses.dataclass(frozen=True)
class Operation:
    """Both functions take two matrices, a weight and a bias, and give a tuple of results."""

    ours: Callable[..., tuple[Tensor, ...]]
    plain: Callable[..., tuple[Tensor, ...]]
    matrices: int
    """How many it reads and writes."""


def _rms(x: Tensor, weight: Tensor) -> Tensor:
    if hasattr(functional, "rms_norm"):
        return functional.rms_norm(x, weight.shape, weight, EPS)
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


OPERATIONS = {
    "rms_norm": Operation(
        lambda x, _, w, b: (onchip.rms_norm(x, w, EPS),), lambda x, _, w, b: (_rms(x, w),), 2
    ),
    "layer_norm": Operation(
        lambda x, _, w, b: (onchip.layer_norm(x, w, b, EPS),),
        lambda x, _, w, b: (functional.layer_norm(x, w.shape, w, b, EPS),),
        2,
    ),
    "softmax": Operation(lambda x, *_: (onchip.softmax(x),), lambda x, *_: (x.softmax(-1),), 2),
    "swiglu": Operation(
        lambda x, up, *_: (onchip.swiglu(x, up),), lambda x, up, *_: (functional.silu(x) * up,), 3
    ),
    "add+rms_norm": Operation(
        lambda x, r, w, b: onchip.rms_norm(x, w, EPS, residual=r),
        lambda x, r, w, b: (_rms(total := x + r, w), total),
        4,
    ),
    "add+layer_norm": Operation(
        lambda x, r, w, b: onchip.layer_norm(x, w, b, EPS, residual=r),
        lambda x, r, w, b: (functional.layer_norm(total := x + r, w.shape, w, b, EPS), total),
        4,
    ),
}


@dataclasses.dataclass(frozen=True)
class Grid:
    """The shapes of each section."""

    gemm: Sequence[Product]
    int4: Sequence[Product]
    norms: Sequence[Rows]


GPU_GRID = Grid(
    [Product(8192, 8192, 8192), Product(4096, 4096, 4096), Product(512, 14336, 4096)],
    [Product(rows, 14336, 4096, 128) for rows in (1, 2, 4, 8, 16)],
    [Rows(name, 32768, 4096) for name in OPERATIONS],
)
CPU_GRID = Grid(
    [Product(1024, 1024, 1024), Product(2048, 2048, 2048), Product(512, 1536, 576)],
    [Product(rows, 14336, 4096, 128) for rows in (1, 2, 4, 8, 16)],
    [Rows(name, 1024, 4096) for name in OPERATIONS],
)

WEIGHT_READS = Columns(
    "microseconds",
    f"{'onchip':>9}{'peer':>9}{'GB/s':>7}",
    lambda row: (
        f"{row['seconds'] * 1e6:9.1f}{row['peer_seconds'] * 1e6:9.1f}"
        f"{row['bytes_per_second'] / 1e9:7.0f}"
    ),
)
BANDWIDTH = Columns(
    "GB/s",
    f"{'onchip':>8}{'PyTorch':>8}{'copy':>8}",
    lambda row: "".join(
        f"{row[f'{side}bytes_per_second'] / 1e9:8.1f}" for side in ("", "torch_", "copy_")
    ),
)


@dataclasses.dataclass
class Layers:
    """The sections. `limits` go to `onchip.device_options`."""

    results: Results
    timer: Timer
    grid: Grid
    dtype: torch.dtype
    device: str
    limits: dict[str, Any] = dataclasses.field(default_factory=dict)

    def run(self, name: str) -> None:
        with onchip.device_options(**self.limits):
            {"gemm": self.gemm, "int4": self.int4, "norms": self.norms}[name]()

    @property
    def library(self) -> str:
        return "cuBLAS" if self.device == "cuda" else "PyTorch"

    def gemm(self) -> None:
        @functools.cache
        def factors(shape: Product) -> tuple[Tensor, Tensor]:
            return self._random(shape.rows, shape.inputs), self._weights(shape)

        def ours(shape: Product) -> Call:
            return functools.partial(onchip.linear, *factors(shape))

        def measure(shape: Product) -> Row:
            x, w = factors(shape)
            error = check_product(x, w, ours(shape))
            seconds = self.timer.medians([ours(shape), functools.partial(functional.linear, x, w)])
            return rates(seconds, [2 * shape.rows * shape.outputs * shape.inputs] * 2, error)

        def control(shape: Product) -> list[float]:
            return self.timer.medians([functools.partial(functional.linear, *factors(shape))] * 2)

        self._compile_ahead([ours(shape) for shape in self.grid.gemm])
        self.results.table(
            "gemm", f"x @ w.T, beside {self.library}", self.grid.gemm, measure, control
        )

    def int4(self) -> None:
        @functools.cache
        def weights(shape: Product) -> tuple[onchip.QuantizedWeights, Tensor, Tensor]:
            packed = onchip.quantize(self._weights(shape), "int4", shape.group)
            exact = packed.dequantize()
            return packed, exact, exact.to(self.dtype)

        def factors(shape: Product) -> tuple[Any, ...]:
            return self._random(shape.rows, shape.inputs), *weights(
                dataclasses.replace(shape, rows=0)
            )

        def measure(shape: Product) -> Row:
            x, packed, exact, dense = factors(shape)
            ours = functools.partial(onchip.linear, x, packed)
            error, kernel = check_product(x, exact, ours), last_kernel()
            seconds, peer = self.timer.medians(
                [ours, functools.partial(functional.linear, x, dense)]
            )
            return {
                "seconds": seconds,
                "peer_seconds": peer,
                "bytes_per_second": packed.nbytes / seconds,
                "ratio": peer / seconds,
                "error_share": error,
                "kernel": kernel,
            }

        self._compile_ahead(
            [functools.partial(onchip.linear, *factors(s)[:2]) for s in self.grid.int4]
        )
        title = f"4-bit weights, beside {self.library} on the same weights unquantised"
        self.results.table("int4", title, self.grid.int4, measure, columns=WEIGHT_READS)

    def norms(self) -> None:
        @functools.lru_cache(maxsize=1)
        def inputs(rows: int, width: int) -> list[Tensor]:
            return [self._random(*shape) for shape in [(rows, width)] * 2 + [(width,)] * 2]

        def ours(shape: Rows) -> Call:
            return functools.partial(
                OPERATIONS[shape.operation].ours, *inputs(shape.rows, shape.width)
            )

        def measure(shape: Rows) -> Row:
            operation, tensors = OPERATIONS[shape.operation], inputs(shape.rows, shape.width)
            error, kernel = check_rows(operation, tensors, ours(shape)), last_kernel()
            # The copy allocates its result, as the other two do.
            calls = [ours(shape), functools.partial(operation.plain, *tensors), tensors[0].clone]
            seconds, peer, copy = self.timer.medians(calls)
            moved, copied = operation.matrices * tensors[0].nbytes, 2 * tensors[0].nbytes / copy
            return {
                "seconds": seconds,
                "peer_seconds": peer,
                "bytes_per_second": moved / seconds,
                "torch_bytes_per_second": moved / peer,
                "copy_bytes_per_second": copied,
                "ratio": moved / seconds / copied,
                "error_share": error,
                "kernel": kernel,
            }

        self._compile_ahead([ours(shape) for shape in self.grid.norms])
        title = "the ratio is to the bandwidth of a copy"
        self.results.table("norms", title, self.grid.norms, measure, columns=BANDWIDTH)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def _weights(self, shape: Product) -> Tensor:
        return self._random(shape.outputs, shape.inputs)

    def _compile_ahead(self, calls: Sequence[Call]) -> None:
        """Makes the calls side by side. A failure shows later, in its own row."""

        def warm(call: Call) -> None:
            with onchip.device_options(**self.limits):
                call()

        onchip.devices()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for call in calls:
                pool.submit(warm, call)


def expand(sections: Sequence[str]) -> list[str]:
    """The names, with "layers" standing for all of `SECTIONS`."""
    return [part for name in sections for part in (SECTIONS if name == "layers" else [name])]


def check_product(x: Tensor, w: Tensor, call: Callable[[], Any]) -> float:
    """Holds sampled rows to float64, and the rest to PyTorch. Gives the share of the tolerance."""
    plain = functional.linear(x, w.to(x.dtype))
    rows = _sample(x)
    exact = x[rows].double() @ w.double().T
    return _judge("out", _on_poisoned_memory(call, [plain]), plain, rows, exact)


def check_rows(operation: Operation, tensors: Sequence[Tensor], call: Callable[[], Any]) -> float:
    """As `check_product`."""
    plain, rows = operation.plain(*tensors), _sample(tensors[0])
    exact = operation.plain(*((x[rows] if x.ndim == 2 else x).double() for x in tensors))
    results = zip(("out", "sum"), _on_poisoned_memory(call, plain), plain, exact, strict=False)
    return max(_judge(name, ours, rough, rows, right) for name, ours, rough, right in results)


def _sample(matrix: Tensor) -> Tensor:
    rows = torch.linspace(0, len(matrix) - 1, min(len(matrix), SAMPLED_ROWS), dtype=torch.float64)
    return rows.round().long().to(matrix.device)


def _on_poisoned_memory(call: Callable[[], Any], like: Sequence[Tensor]) -> Any:
    """Results come from recycled memory, where a tile that is never written could look right."""
    poison = [torch.full_like(tensor, torch.nan) for tensor in like]
    del poison
    return call()


def _judge(name: str, result: Tensor, plain: Tensor, rows: Tensor, exact: Tensor) -> float:
    share = error_share(f"sampled {name}", result[rows], exact, plain[rows])
    gaps = (result - plain).abs_().nan_to_num_(torch.inf, torch.inf).amax(-1)
    # Far more than two roundings differ by, and far less than a misplaced element does.
    faults = (gaps > plain.abs().amax(-1) / 16).nonzero()
    if len(faults):
        raise WrongResult(
            f"{name} differs from PyTorch's in {len(faults)} of {len(gaps)} rows, "
            f"from {int(faults[0])} to {int(faults[-1])}"
        )
    return share
