"""Converting tensors as ``torch.autocast`` converts those of PyTorch's own attention."""

from __future__ import annotations

from typing import Any

import torch

_CONVERTED = (torch.float32, torch.float16, torch.bfloat16)


def convert(array: Any) -> Any:
    """A tensor in the type that autocast asks for on its device. Anything else is left alone."""
    if not isinstance(array, torch.Tensor) or array.dtype not in _CONVERTED:
        return array
    dtype = _wanted("cuda" if array.is_cuda else "cpu")
    return array if dtype is None else array.to(dtype)


def convert_inputs(q: Any, k: Any, v: Any, over_cache: bool = False) -> tuple[Any, Any, Any]:
    """Converts the tensors of attention. A cache, of any type, serves queries of any."""
    return (convert(q), k, v) if over_cache else (convert(q), convert(k), convert(v))


def _wanted(device: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    # Before PyTorch 2.4.
    if device == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
