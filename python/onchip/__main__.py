"""``python -m onchip cache``: the kernel cache's commands, for an install that has no Rust."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import __version__, device_options, kernel_cache, warm

Result = tuple[str, dict[str, Any]]
"""What a command prints, as text and as JSON."""

_SWITCHES = {
    "backward": "the backward pass, and its forward one",
    "deterministic": "the backward pass that always gives the same bits",
    "causal": "with a causal mask",
    "window": "with a window",
    "softcap": "with capped scores",
    "mask": "with a boolean mask",
    "alibi": "with ALiBi slopes",
    "dropout": "with dropout",
    "packed": "with sequences packed end to end",
    "rope": "with RoPE on the queries",
    "batch_invariant": "with the same bits in any batch",
}
_VALUES: dict[str, tuple[type, str]] = {
    "value_dim": (int, "the size of a value head, if not that of a key head"),
    "bias": (str, "with an additive bias of this type"),
    "kv_format": (str, "over a cache of this format"),
    "queries": (int, "for decoding, with this many queries a sequence"),
    "group": (int, "for decoding, the query heads that share a KV head"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    args = _parser().parse_args(arguments)
    try:
        text, fields = args.run(args)
    except (TypeError, ValueError, OSError, RuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RuntimeError) and not isinstance(error, ValueError) else 2
    folder = kernel_cache.directory()
    fields = {"directory": folder and str(folder), **fields}
    print(json.dumps(fields) if getattr(args, "json", False) else text)
    return 0


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser = argparse.ArgumentParser("python -m onchip", parents=[common])
    parser.add_argument("--version", action="version", version=f"onchip {__version__}")
    cache = parser.add_subparsers(dest="command", required=True).add_parser(
        "cache", parents=[common], help="list, warm or clear the compiled kernels"
    )
    cache.set_defaults(run=_list)
    commands = cache.add_subparsers()
    commands.add_parser("list", parents=[common], help="list the compiled kernels (the default)")
    commands.add_parser("clear", parents=[common], help="remove them").set_defaults(run=_clear)
    warming = commands.add_parser("warm", parents=[common], help="compile kernels now")
    warming.set_defaults(run=_warm)
    add = warming.add_argument
    add("--target", "--device", default="cuda", help="a chip such as sm_90, or cuda:N in hand")
    add("--head-dim", type=sizes, default=[64, 128, 256], metavar="D,...", help="the head sizes")
    add("--dtype", default="bf16", metavar="DTYPE,...", help="the types")
    add("--family", help="use only this kernel family")
    add("--shared-memory-limit", type=size, help="plan as if a block had only this, such as 99KiB")
    for name, text in _SWITCHES.items():
        add(f"--{name.replace('_', '-')}", action="store_true", help=text)
    for name, (kind, text) in _VALUES.items():
        add(f"--{name.replace('_', '-')}", type=kind, help=text)
    return parser


def sizes(text: str) -> list[int]:
    """Reads ``64,128``."""
    return [int(part) for part in text.split(",")]


def size(text: str) -> int:
    """Reads ``4096`` or ``99KiB``."""
    match = re.fullmatch(r"(\d+)\s*(|KiB|MiB)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is no size; give one such as 4096 or 99KiB")
    return int(match[1]) << {"": 0, "KiB": 10, "MiB": 20}[match[2]]


def _list(args: argparse.Namespace) -> Result:
    entries = kernel_cache.entries()
    lines = [f"{entry.nbytes:>10}  {entry.path.name}" for entry in entries]
    listed = [{"name": x.name, "file": x.path.name, "bytes": x.nbytes} for x in entries]
    return "\n".join([*lines, _summary(entries)]), {"bytes": _total(entries), "entries": listed}


def _clear(args: argparse.Namespace) -> Result:
    entries = kernel_cache.clear()
    return f"removed {_summary(entries)}", {"removed": len(entries), "bytes": _total(entries)}


def _warm(args: argparse.Namespace) -> Result:
    if args.deterministic and not args.backward:
        raise ValueError("--deterministic concerns the backward pass; add --backward")
    given = {name: getattr(args, name) for name in (*_SWITCHES, *_VALUES)}
    variant = {name: value for name, value in given.items() if value is not None}
    del variant["backward"]
    variant["device" if args.target.startswith("cuda") else "target"] = args.target

    def compile_one(job: tuple[str, int, bool]) -> str:
        dtype, head_dim, backward = job
        with device_options(family=args.family, shared_memory_limit=args.shared_memory_limit):
            name = warm(dtype, head_dim, backward=backward, **variant).kernel
        print(name, file=sys.stderr)
        return name

    before = len(kernel_cache.entries())
    passes = (True, False) if args.backward else (False,)
    jobs = itertools.product(args.dtype.split(","), args.head_dim, passes)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        names = list(pool.map(compile_one, jobs))
    entries = kernel_cache.entries()
    if not entries:
        raise RuntimeError("no kernel could be stored; set ONCHIP_CACHE_DIR to a writable folder")
    added = max(len(entries) - before, 0)
    fields = {"target": args.target, "kernels": names, "added": added}
    return f"added {added}; now {_summary(entries)}", fields


def _total(entries: Sequence[kernel_cache.Entry]) -> int:
    return sum(entry.nbytes for entry in entries)


def _summary(entries: Sequence[kernel_cache.Entry]) -> str:
    folder = kernel_cache.directory() or "no folder; set ONCHIP_CACHE_DIR"
    kernels = "kernel" if len(entries) == 1 else "kernels"
    return f"{len(entries)} {kernels}, {_total(entries)} bytes, in {folder}"


if __name__ == "__main__":
    sys.exit(main())
