"""Times a language model on the CPU, in turns with llama.cpp, and prints the ratios.

Each GGUF file must be the same model as --model, in Q8_0 or in Q4_0. onchip's int4 keeps the output
matrix in 8 bits, so it reads more bytes than a file with every matrix in Q4_0. llama.cpp is timed
with flash attention on and off, and its better figure counts. This needs no packages.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

PROMPT_TOKENS, NEW_TOKENS = 512, 64


class Rates(NamedTuple):
    """Tokens a second."""

    prompt: float
    generation: float


def output_of(*words: object) -> Any:
    # So that the last side's threads have stopped spinning.
    time.sleep(0.2)
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{words[0]} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def time_onchip(args: argparse.Namespace, weights: str, depth: int) -> Rates:
    flags = f"--device cpu --weights {weights} --depth {depth} --threads {args.threads} --json"
    flags += f" --prompt-tokens {PROMPT_TOKENS} --new-tokens {NEW_TOKENS} --repeat {args.repeat}"
    result = output_of(args.onchip, "bench", "model", args.model, *flags.split())
    return Rates(result["prefill_tokens_per_s"], result["decode_tokens_per_s"])


def time_peer(args: argparse.Namespace, gguf: Path, depth: int, flash: str) -> Rates:
    flags = f"-p {PROMPT_TOKENS} -n {NEW_TOKENS} -d {depth} -t {args.threads} -r {args.repeat}"
    tests = output_of(
        args.llama_bench, "-m", gguf, *flags.split(), "-ngl", 0, "-fa", flash, "-o", "json"
    )
    rates = {test["n_prompt"] > 0: statistics.median(test["samples_ts"]) for test in tests}
    return Rates(prompt=rates[True], generation=rates[False])


def compare(args: argparse.Namespace, weights: str, gguf: Path, depth: int) -> list[Rates]:
    """The medians of onchip, and of llama.cpp with flash attention on and off."""
    sides = [
        lambda: time_onchip(args, weights, depth),
        lambda: time_peer(args, gguf, depth, "on"),
        lambda: time_peer(args, gguf, depth, "off"),
    ]
    samples: list[list[Rates]] = [[] for _ in sides]
    turns = list(zip(sides, samples, strict=True))
    for _ in range(args.rounds):
        for side, rates in turns:
            rates.append(side())
        turns.reverse()
    return [Rates(*map(statistics.median, zip(*rates, strict=True))) for rates in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "llama_bench", type=Path, help="llama.cpp's llama-bench, built for this CPU"
    )
    parser.add_argument("--q8", type=Path, metavar="GGUF", help="the model in Q8_0")
    parser.add_argument("--q4", type=Path, metavar="GGUF", help="the model in Q4_0")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--onchip", default="onchip", help="a release build of the command")
    parser.add_argument("--depth", type=int, nargs="+", default=[0, 4096], help="cached tokens")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=2, help="turns that each side takes")
    parser.add_argument("--repeat", type=int, default=3, help="runs in each turn")
    args = parser.parse_args()
    files = {weights: gguf for weights, gguf in [("int8", args.q8), ("int4", args.q4)] if gguf}
    if not files or min(args.rounds, args.repeat) < 1:
        parser.error("give --q8 or --q4, and at least 1 for --rounds and --repeat")

    print(f"tokens/s on {args.threads} threads; llama.cpp with flash attention on and off")
    print(f"{'weights':<9}{'cached':>7}  {'':<11}{'onchip':>9}{'on':>9}{'off':>9}{'ratio':>7}")
    for depth in args.depth:
        for weights, gguf in files.items():
            for name, ours, on, off in zip(
                Rates._fields, *compare(args, weights, gguf, depth), strict=True
            ):
                figures = f"{ours:9.1f}{on:9.1f}{off:9.1f} {ours / max(on, off):6.2f}"
                print(f"{weights:<9}{depth:>7}  {name:<11}{figures}", flush=True)


if __name__ == "__main__":
    main()
