"""The rest of a transformer layer: products, norms, softmax, RoPE and elementwise operations."""

from .products import linear, matmul
from .rotate import rope, rope_in_place
from .rows import add, layer_norm, mul, rms_norm, silu, softmax, swiglu
from .weights import QuantizedWeights, quantize

__all__ = [
    "QuantizedWeights",
    "add",
    "layer_norm",
    "linear",
    "matmul",
    "mul",
    "quantize",
    "rms_norm",
    "rope",
    "rope_in_place",
    "silu",
    "softmax",
    "swiglu",
]
