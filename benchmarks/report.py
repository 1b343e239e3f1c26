"""Checks, times and prints rows of onchip beside a peer, and keeps them as JSON."""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import onchip
from accuracy import check
from timing import Timer
from workload import Attend, Inputs, Shape, bind

Row = dict[str, Any]
AnyShape = TypeVar("AnyShape")


class Columns(NamedTuple):
    """What a table shows before each ratio."""

    unit: str
    heading: str
    show: Callable[[Row], str]


def last_kernel() -> str | None:
    return getattr(onchip.last_report(), "kernel", None)


def compare(
    timer: Timer, shape: Shape, inputs: Inputs, ours: Attend, peer: Attend, backward: bool
) -> Row:
    """Checks onchip's result, then times both sides."""
    calls = [bind(side, inputs, backward) for side in (ours, peer)]
    error = check(shape, inputs, calls[0], calls[1]())
    return rates(timer.medians(calls), [shape.flops(backward)] * 2, error)


def rates(seconds: list[float], flops: list[float], error: float) -> Row:
    """The row for onchip's and the peer's times."""
    ours, peer = (work / time for work, time in zip(flops, seconds, strict=True))
    return {
        "seconds": seconds[0],
        "peer_seconds": seconds[1],
        "flops": ours,
        "peer_flops": peer,
        "ratio": ours / peer,
        "error_share": error,
        "kernel": last_kernel(),
    }


class Results:
    """Prints each row as it comes. A row that fails is recorded, and the others still run."""

    def __init__(self, machine: dict[str, str], unit: str, path: Path | None) -> None:
        self.document: dict[str, Any] = {"machine": machine, "sections": {}}
        self.unit, self.path, self.failures = unit, path, 0
        print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)

    def section(self, name: str, title: str) -> dict[str, Any]:
        print(f"\n{name}: {title}", flush=True)
        self.current = self.document["sections"][name] = {"title": title, "rows": []}
        return self.current

    def attempt(self, label: str, measure: Callable[[], Row], show: Callable[[Row], str]) -> Row:
        """Measures and prints one row of the current section."""
        try:
            row = measure()
            text = show(row)
        except Exception as error:
            row = {"failure": f"{type(error).__name__}: {error}"}
            text = f"FAILED {row['failure'][:1500]}"
            self.failures += 1
        print(f"  {label:<34}{text}", flush=True)
        row["label"] = label
        self.current["rows"].append(row)
        self.save()
        return row

    def table(
        self,
        name: str,
        title: str,
        shapes: Iterable[AnyShape],
        measure: Callable[[AnyShape], Row],
        control: Callable[[AnyShape], list[float]] | None = None,
        columns: Columns | None = None,
    ) -> None:
        """A section of ratios. `control` times the peer against itself, on the first shape."""
        shapes = list(shapes)
        if not shapes:
            return
        section = self.section(name, title)
        unit, heading, speeds = columns or (self.unit, f"{'onchip':>7}{'peer':>7}", self._flops)
        print(f"  {unit:<34}{heading}{'ratio':>7}{'error':>7}  kernel")

        def show(row: Row) -> str:
            return f"{speeds(row)}{row['ratio']:7.3f}{row['error_share']:7.2f}  {row['kernel']}"

        ratios = []
        for shape in shapes:
            fields = {"shape": dataclasses.asdict(shape)}
            row = self.attempt(str(shape), lambda s=shape, f=fields: f | measure(s), show)
            ratios += [row["ratio"]] if "ratio" in row else []
        if ratios:
            mean = section["geometric_mean"] = statistics.geometric_mean(ratios)
            count = f"{len(ratios)} of {len(shapes)} shapes"
            print(f"  geometric mean {mean:.3f}, least {min(ratios):.3f}, over {count}", flush=True)
        if control and ratios:

            def against_itself() -> Row:
                first, second = control(shapes[0])
                return {"control": second / first}

            self.attempt("peer against itself", against_itself, lambda r: f"{r['control']:21.3f}")
        self.save()

    def save(self) -> None:
        if self.path:
            self.path.write_text(json.dumps(self.document, indent=1) + "\n")

    def _flops(self, row: Row) -> str:
        scale = {"GFLOP/s": 1e9, "TFLOP/s": 1e12}[self.unit]
        return f"{row['flops'] / scale:7.0f}{row['peer_flops'] / scale:7.0f}"
