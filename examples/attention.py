"""Causal attention on a real model's tensors. Needs numpy, ml_dtypes and safetensors."""

import sys
from pathlib import Path

import ml_dtypes  # noqa: F401 (gives NumPy its bfloat16)
import numpy as np
from safetensors.numpy import load_file

import onchip

device = sys.argv[1] if len(sys.argv) > 1 else "auto"
tensors = load_file(Path(__file__).with_name("smollm2-attention.safetensors"))
q, k, v = tensors["q"], tensors["k"], tensors["v"]

out = onchip.attention(q, k, v, causal=True, device=device)
print(f"out {out.dtype} {out.shape} from {onchip.last_report().kernel}")

# The last query sees every key, so it can take them in two halves and merge the results.
halves = [
    onchip.attention(q[:, -1:], k[:, keys], v[:, keys], return_lse=True, device=device)
    for keys in (slice(0, 75), slice(75, None))
]
merged, _ = onchip.merge(*zip(*halves, strict=True), device=device)
gap = np.abs(merged.astype(np.float32) - out[:, -1:].astype(np.float32)).max()
print(f"largest difference from the merged halves: {gap:.4f}")
