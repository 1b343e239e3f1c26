"""Runs 16 queries over a 1 GiB file of keys and values, with a memory budget and without.

It prints each one's peak resident memory, mapped pages included, and its time from start to exit,
with the file in the system's cache and out of it. This is for Linux, and needs no packages.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

KEYS = [1, 131072, 8, 128]
SHAPES = {"q": [1, 16, 8, 128], "k": KEYS, "v": KEYS}
# A process inherits its parent's peak, so this one must stay small.
PIECE_BYTES = 1 << 16
# As the top byte of random bits, each of these makes a float of either sign from 0.5 to 2.
TOP_BYTES = bytes(byte & 0x80 | 0x3F for byte in range(256))


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def write_tensors(path: Path) -> None:
    header, end = {}, 0
    for name, shape in SHAPES.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode().ljust(504)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _ in range(end // PIECE_BYTES):
            piece = bytearray(random.randbytes(PIECE_BYTES))
            piece[3::4] = piece[3::4].translate(TOP_BYTES)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())


def measure(words: list[str], path: Path, is_cached: bool) -> Cost:
    if not is_cached:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(words)} failed")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onchip", default="onchip", help="a release build of the command")
    parser.add_argument("--budget", default="64MiB")
    parser.add_argument("--folder", type=Path, help="on a disk; default: the temporary one")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each side takes")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("give at least 1 for --rounds")

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        path = Path(folder, "in.safetensors")
        write_tensors(path)
        free = [args.onchip, "attention", str(path), "--device", "cpu"]
        held = [*free, "--memory-budget", args.budget]
        if subprocess.run([*held, "--check"]).returncode:
            raise SystemExit("the run within the budget failed its check")

        print(f"{'file':<10}{'within ' + args.budget:>22}{'with no budget':>22}{'time':>7}")
        for label, is_cached in [("cached", True), ("from disk", False)]:
            turns = [
                [measure(words, path, is_cached) for words in (held, free)]
                for _ in range(args.rounds)
            ]
            costs = [
                Cost(statistics.median(x.seconds for x in side), max(x.mebibytes for x in side))
                for side in zip(*turns, strict=True)
            ]
            cells = "".join(f"{cost.seconds:9.2f} s{cost.mebibytes:7.0f} MiB" for cost in costs)
            print(f"{label:<10}{cells}{costs[0].seconds / costs[1].seconds:7.2f}", flush=True)


if __name__ == "__main__":
    main()
