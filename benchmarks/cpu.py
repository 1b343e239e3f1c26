"""Checks onchip on the CPU, and times it beside PyTorch.

A ratio above 1 means that onchip is faster. "error" is the largest error against float64, as a
share of what is allowed. The exit status is 1 if any row failed. The section "layers" stands for
gemm, int4 and norms. In the section "int8" the peer is onchip itself in float32.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend

import cpu_decode
import cpu_int8
import layers
import onchip
from report import Results, Row, compare
from timing import CpuTimer
from workload import Attend, Inputs, Shape, bind, make_inputs, ours, sdpa

CPU_GRID = [
    Shape(1, 512, 8, 64),
    Shape(1, 2048, 8, 64, causal=True),
    Shape(1, 2048, 8, 128),
    Shape(1, 2048, 8, 128, causal=True),
]
SECTIONS = ("forward", "backward", "decode", "int8", *layers.SECTIONS)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--threads", type=int, help="for both sides; default: all that onchip sees")
    parser.add_argument("--family", help="one of the CPU's kernel families; default: the best")
    parser.add_argument(
        "--heads-first",
        action="store_true",
        help="lay the tensors out [batch, heads, tokens, size]",
    )
    parser.add_argument("--format", nargs="+", choices=cpu_decode.FORMATS, help="for decode")
    parser.add_argument("--seconds", type=float, default=3.0, help="time to spend timing a row")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    flags = parser.parse_args(arguments)
    flags.sections = layers.expand(flags.sections)
    if unknown := [name for name in flags.sections if name not in SECTIONS]:
        parser.error(f"no section is called {unknown[0]}; choose from {', '.join(SECTIONS)}")

    cpu = onchip.devices()[0]
    threads = flags.threads or cpu.units
    torch.set_num_threads(threads)
    timer = CpuTimer(flags.seconds)

    def inputs(shape: Shape) -> Inputs:
        tensors = make_inputs(shape, torch.float32, "cpu")
        if flags.heads_first:
            return Inputs(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors))
        return tensors

    def peer(shape: Shape) -> Attend:
        return sdpa(shape, SDPBackend.FLASH_ATTENTION)

    def measure(backward: bool, shape: Shape) -> Row:
        side = ours(shape, threads=threads, family=flags.family)
        return compare(timer, shape, inputs(shape), side, peer(shape), backward)

    def control(backward: bool, shape: Shape) -> list[float]:
        return timer.medians([bind(peer(shape), inputs(shape), backward)] * 2)

    machine = {
        "device": cpu.name,
        "threads": str(threads),
        "onchip": onchip.__version__,
        "PyTorch": torch.__version__,
        "PyTorch's kernels": torch.backends.cpu.get_cpu_capability()
        + (" with MKL" if torch.backends.mkl.is_available() else ""),
        "type": "f32",
        "layout": "heads first" if flags.heads_first else "tokens first",
    }
    results = Results(machine, "GFLOP/s", flags.json)
    for name in flags.sections or SECTIONS:
        if name in layers.SECTIONS:
            limits = {"threads": threads, "family": flags.family}
            layers.Layers(results, timer, layers.CPU_GRID, torch.float32, "cpu", limits).run(name)
            continue
        if name == "decode":
            shape = dataclasses.replace(cpu_decode.SHAPE, heads_first=flags.heads_first)
            cpu_decode.run(
                results, timer, shape, flags.format, threads=threads, family=flags.family
            )
            continue
        if name == "int8":
            cpu_int8.run(results, timer, CPU_GRID, inputs, threads=threads, family=flags.family)
            continue
        steps = (functools.partial(step, name == "backward") for step in (measure, control))
        results.table(name, "beside PyTorch", CPU_GRID, *steps)
    return int(results.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
