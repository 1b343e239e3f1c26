"""Measures what KV formats and integer products cost in accuracy on a model's own activations.

The model reads a text in float32. Each layer's queries, keys (after RoPE) and values then go
through an `onchip.KvCache`, and the output is compared with float64 attention on the originals.
It needs PyTorch and transformers. The default text, prose.txt, was written for this project.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import onchip

FORMATS = ("f32", "f16", "bf16", "int16", "int8", "fp8", "fp8-e5m2", "int4")
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
COMPUTE = "compute"
"""Stands among the formats for ``compute="int8"`` on the tensors themselves."""
BOUNDS = {"int8": 0.02, COMPUTE: 0.04}


class Layer(NamedTuple):
    """One layer's attention, with tensors as ``[1, tokens, heads, head size]``."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    exact: Tensor

    @classmethod
    def of(cls, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Layer:
        """Takes tensors in PyTorch's order, with heads before tokens."""
        exact = scaled_dot_product_attention(
            q.double(), k.double(), v.double(), is_causal=True, scale=scale, enable_gqa=True
        )
        q, k, v, exact = (x.transpose(1, 2) for x in (q, k, v, exact))
        return cls(q, k, v, scale, exact)


def record(name: str, text: str, tokens: int) -> list[Layer]:
    """Runs the model over the first `tokens` of the text."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    layers: list[Layer] = []

    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
        for option in ("sliding_window", "softcap", "s_aux"):
            if options.get(option) is not None:
                raise SystemExit(f"{name} uses {option}; give a model with plain causal attention")
        layers.append(Layer.of(q, k, v, options.get("scaling")))
        return layers[-1].exact.float().contiguous(), None

    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    if not 0 < tokens <= ids.shape[1]:
        raise SystemExit(f"--tokens is {tokens}, but the text has {ids.shape[1]}")
    AttentionInterface.register("recorded", attend)
    model = AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="recorded")
    with torch.no_grad():
        model(ids[:, :tokens], use_cache=False)
    return layers


def error(layer: Layer, format: str, dtype: torch.dtype, device: str) -> float:
    """The relative L2 error of the output, with that of rounding every tensor to `dtype`."""
    q, k, v = (x.to(device, dtype) for x in (layer.q, layer.k, layer.v))
    if format == COMPUTE:
        out = onchip.attention(q, k, v, causal=True, scale=layer.scale, compute="int8")
        return distance(out, layer)
    _, tokens, kv_heads, head_dim = k.shape
    cache = onchip.KvCache(
        format, kv_heads, head_dim, value_dim=v.shape[3], pages=tokens // 16 + 1, device=device
    )
    sequence = cache.add_sequence()
    cache.append(sequence, k, v)
    return distance(cache.attention(sequence, q, causal=True, scale=layer.scale), layer)


def distance(out: Tensor, layer: Layer) -> float:
    return float((out.cpu().double() - layer.exact).norm() / layer.exact.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("prose.txt"))
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="of q, k, v and the output")
    parser.add_argument("--formats", nargs="+", choices=(*FORMATS, COMPUTE), default=FORMATS)
    args = parser.parse_args()

    def row(label: object, cells: list[str]) -> None:
        print(f"{label:>6}", *(f"{cell:>9}" for cell in cells), flush=True)

    layers = record(args.model, args.text.read_text(encoding="utf-8-sig"), args.tokens)
    print(f"{args.model}, {args.tokens} tokens of {args.text.name}, {args.dtype} on {args.device}")
    errors: dict[str, list[float]] = {format: [] for format in args.formats}
    row("layer", list(errors))
    for index, layer in enumerate(layers):
        for format, column in errors.items():
            column.append(error(layer, format, DTYPES[args.dtype], args.device))
        row(index, [f"{column[-1]:.2e}" for column in errors.values()])
    for label, summary in (("mean", statistics.fmean), ("worst", max)):
        row(label, [f"{summary(column):.2e}" for column in errors.values()])
    for format, bound in BOUNDS.items():
        if not all(found <= bound for found in errors.get(format, [])):
            raise SystemExit(f"{format} is off by more than {bound} in some layer")


if __name__ == "__main__":
    main()
