"""Draws the README's chart from the prefill table of docs/performance.md.

python benchmarks/chart.py    # rewrites docs/speed.svg
"""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).resolve().parent.parent / "docs"
PASSES = "forward", "backward"
COLOURS = {"onchip": "#0b6bcb", "cuDNN": "#b4bcc6"}
WIDTH, PANEL, LEFT, PLOT = 880, 250, 56, 160
TOP_RATE, RATE_STEP = 900, 300


class Shape(NamedTuple):
    """A row of the table. `rates` has onchip's and cuDNN's TFLOP/s for each pass."""

    kind: str
    length: int
    rates: dict[str, tuple[int, ...]]


def read_shapes(page: str) -> list[Shape]:
    table = page[page.index("| D | Causal | S |") :].splitlines()
    names, _, *rows = (
        [cell.strip(" `") for cell in line.strip("|").split("|")]
        for line in itertools.takewhile(lambda line: line.startswith("|"), table)
    )
    cells = [dict(zip(names, row, strict=True)) for row in rows if row[0].isdigit()]
    return [
        Shape(
            f"D {row['D']}{', causal' * (row['Causal'] == 'yes')}",
            int(row["S"].replace(",", "")),
            {name: tuple(map(int, row[name].split("/"))) for name in PASSES},
        )
        for row in cells
    ]


def _text(x: float, y: float, words: object, anchor: str = "middle", size: int = 11) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{words}</text>'


def _bar(x: float, base: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.0f}" height="{height:.1f}"'
    return f'<rect x="{x:.0f}" y="{base - height:.1f}" {size} fill="{colour}"/>'


def _panel(shapes: list[Shape], name: str, top: int) -> list[str]:
    base, pitch = top + 40 + PLOT, (WIDTH - LEFT - 8) / len(shapes)
    parts = [_text(LEFT, top + 24, f"Attention {name} on an H100, bf16, TFLOP/s", "start", 14)]
    for index, (side, colour) in enumerate(COLOURS.items()):
        x = WIDTH - 160 + 80 * index
        parts += [_bar(x, top + 24, 11, 11, colour), _text(x + 16, top + 23, side, "start", 12)]
    for rate in range(0, TOP_RATE + 1, RATE_STEP):
        y = base - PLOT * rate / TOP_RATE
        parts += [
            _bar(LEFT, y, WIDTH - LEFT - 8, 1, "#e3e6ea"),
            _text(LEFT - 8, y + 4, rate, "end"),
        ]
    for index, shape in enumerate(shapes):
        x, (ours, peer) = LEFT + pitch * (index + 0.5), shape.rates[name]
        parts += [
            _bar(x - 15, base, 15, PLOT * ours / TOP_RATE, COLOURS["onchip"]),
            _bar(x, base, 15, PLOT * peer / TOP_RATE, COLOURS["cuDNN"]),
            _text(x, base - PLOT * max(ours, peer) / TOP_RATE - 5, f"{ours / peer:.2f}x"),
            _text(x, base + 15, f"{shape.length // 1024}k"),
        ]
    for kind, run in itertools.groupby(enumerate(shapes), lambda pair: pair[1].kind):
        places = [index + 0.5 for index, _ in run]
        parts.append(_text(LEFT + pitch * sum(places) / len(places), base + 33, kind, size=12))
    return parts


def draw(shapes: list[Shape]) -> str:
    height = PANEL * len(PASSES)
    panels = (_panel(shapes, name, PANEL * index) for index, name in enumerate(PASSES))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        'font-family="sans-serif" fill="#1f2328">',
        _bar(0, height, WIDTH, height, "#ffffff"),
        *itertools.chain(*panels),
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def chart() -> str:
    return draw(read_shapes((DOCS / "performance.md").read_text(encoding="utf-8")))


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(), encoding="utf-8")
