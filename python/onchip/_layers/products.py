"""Matrix products."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from .._options import flag, format_name, whole_number
from . import calls
from .dispatch import run
from .weights import QuantizedWeights

Array = TypeVar("Array")

_TILE_KEYS = ("rows", "columns", "depth", "stages", "warps")


def matmul(
    a: Array,
    b: Any,
    bias: Any = None,
    *,
    out_dtype: Any = None,
    tiles: Mapping[str, int] | None = None,
    device: Any = None,
) -> Array:
    """``a @ b``, summed in float32. For a transpose, pass a transposed view: nothing is copied.

    Args:
        a: ``[..., M, K]`` in float32, float16 or bfloat16. Up to two batch axes broadcast.
        b: ``[..., K, N]`` in the type of `a`, or in any of the three if that is float32.
        bias: ``[N]`` in any of the three, added to each row.
        out_dtype: float32, for a result that is not rounded to the type of `a`.
        tiles: Any of ``rows``, ``columns``, ``depth``, ``stages`` and ``warps``. The device fits
            the rest, and refuses what it cannot honour.
        device: Sends host arrays to this device, and the result back.
    """
    arguments = a, b, bias, out_dtype is not None and _is_f32(out_dtype, "a", a), _tiles(tiles)
    result: Array = run(calls.MATMUL, arguments, device)
    return result


def linear(
    x: Array,
    w: Any,
    bias: Any = None,
    *,
    out_dtype: Any = None,
    tiles: Mapping[str, int] | None = None,
    int8_activations: bool = False,
    device: Any = None,
) -> Array:
    """``x @ w.T + bias``, summed in float32. The other keywords are those of `matmul`.

    Args:
        x: ``[..., K]`` in float32, float16 or bfloat16.
        w: ``[N, K]``: an array like `matmul`'s second, or `QuantizedWeights`.
        bias: ``[N]`` in any of the three types.
        int8_activations: With quantised weights, also rounds `x` to 8 bits in blocks of 32. That is
            faster on a CPU, and moves each element by up to 1/254 of the largest in its block.
    """
    f32_out, sizes = out_dtype is not None and _is_f32(out_dtype, "x", x), _tiles(tiles)
    rounded = int8_activations is not False and flag("int8_activations", int8_activations)
    result: Array
    if isinstance(w, QuantizedWeights):
        result = run(calls.QUANTIZED_LINEAR, (x, bias, w._key, f32_out, sizes, rounded), device)
    elif rounded:
        raise ValueError(
            "int8_activations needs quantised weights; pass onchip.quantize(w, 'int8')"
        )
    else:
        result = run(calls.LINEAR, (x, w, bias, f32_out, sizes), device)
    return result


def _is_f32(out_dtype: Any, name: str, left: Any) -> bool:
    wanted = format_name(out_dtype)
    if wanted != "f32" and wanted != format_name(getattr(left, "dtype", None)):
        raise TypeError(f"out_dtype is {wanted}; a product has the type of {name}, or float32")
    return wanted == "f32"


def _tiles(tiles: Mapping[str, int] | None) -> calls.Tiles:
    if tiles is None:
        return None
    if not isinstance(tiles, Mapping):
        raise TypeError(f"tiles is a {type(tiles).__name__}; give a dict such as {{'rows': 128}}")
    for key in tiles:
        if key not in _TILE_KEYS:
            raise ValueError(f"tiles has the key {key!r}; give any of {', '.join(_TILE_KEYS)}")
    return [
        whole_number(f"tiles[{key!r}]", tiles[key], 1) if key in tiles else 0 for key in _TILE_KEYS
    ]
