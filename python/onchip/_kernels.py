"""Getting kernels ready ahead of time, and learning which one ran."""

from __future__ import annotations

from typing import Any

from . import _calls, _native
from ._devices import Limits, current_limits, find_nvrtc, open_device
from ._options import flag, format_name, type_name, whole_number


def last_report() -> _native.Report | None:
    """Tells which kernel served the latest attention pass or layer function, of any thread."""
    return _calls.last_report


def warm(
    dtype: Any,
    head_dim: int,
    *,
    value_dim: int | None = None,
    causal: bool = False,
    window: bool = False,
    softcap: bool = False,
    bias: Any = None,
    mask: bool = False,
    alibi: bool = False,
    dropout: bool = False,
    packed: bool = False,
    backward: bool = False,
    deterministic: bool = False,
    kv_format: Any = None,
    rope: bool = False,
    queries: int | None = None,
    group: int = 1,
    batch_invariant: bool = False,
    device: Any = "auto",
    target: str | None = None,
) -> _native.Report:
    """Chooses one variant's kernel and compiles it if need be, so that no later call waits for it.

    `dtype`, and `bias` if there will be one, are types, such as ``"bf16"`` or ``torch.bfloat16``.
    The switches say which options of `attention` the calls will use. `kv_format` is that of a cache
    that is read with ``kv_lengths``, and `packed` then stays False. Decoding has its own kernels:
    give the `queries` that a sequence has, and the `group` of query heads that share a KV head.
    Other lengths and batch sizes never change the kernel. Several threads may compile at once.

    A `target` such as ``"sm_90"`` fills the kernel cache for that chip, which needs no GPU.
    """
    switches = {
        "causal": causal,
        "window": window,
        "softcap": softcap,
        "mask": mask,
        "alibi": alibi,
        "dropout": dropout,
        "packed": packed,
        "backward": backward,
        "deterministic": deterministic,
        "batch_invariant": batch_invariant,
        "rope": rope,
    }
    if rope and kv_format is None:
        raise ValueError("rope goes with a cache's kernels; give kv_format, which may be the dtype")
    group = whole_number("group", group, 1)
    if queries is None and group != 1:
        raise ValueError(
            "group is for decoding, but there is no count of queries; give queries too"
        )
    decode = None if queries is None else (whole_number("queries", queries, 0), group)
    return _native.warm(
        _find_destination(str(device), target),
        type_name(dtype),
        whole_number("head_dim", head_dim, 1),
        whole_number("value_dim", head_dim if value_dim is None else value_dim, 1),
        None if bias is None else type_name(bias),
        (None if kv_format is None else format_name(kv_format), decode),
        [flag(name, value) for name, value in switches.items()],
    )


def _find_destination(device: str, target: str | None) -> _native.Device | tuple[str, Limits]:
    if target is None:
        return open_device(device, current_limits())
    if not isinstance(target, str):
        raise TypeError(f"target is {target!r}; give a chip's name, such as 'sm_90'")
    if device != "auto":
        raise ValueError("both device and target are given; give the one or the other")
    find_nvrtc()
    return target, current_limits()
