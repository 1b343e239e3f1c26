"""Masks that are the eager implementation's to a model, and a few options to the kernels.

Models may slice a mask, add to it or apply it themselves, so what they get behaves as the full
``[batch, 1, queries, keys]`` of floats. It is only built if they do.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from .._errors import UnsupportedError
from ._rules import Rule, find_rule

# What checkpointing, FSDP, device maps and the compiler ask of every input, besides `is_*`.
_METADATA = {
    *("shape", "ndim", "size", "dim", "numel", "__len__", "stride", "storage_offset", "layout"),
    *("dtype", "element_size", "device", "get_device", "untyped_storage", "names", "has_names"),
    *("requires_grad", "grad", "grad_fn", "grad_dtype", "_base", "_version", "_is_view"),
}


class Pattern:
    """What a mask says, as options of `onchip.attention`."""

    def __init__(
        self,
        *,
        left: int | None = None,
        right: int | None = None,
        keys: int | None = None,
        keep: Tensor | None = None,
        offsets: Tensor | None = None,
        may_be_packed: bool = False,
    ) -> None:
        self.left, self.right = left, right
        self.keys = keys
        """How many keys there are up to the last query's own, if a cache has room for more."""
        self.keep = keep
        """Booleans that broadcast to the scores."""
        self.offsets = offsets
        """Where sequences start among all the batch's tokens, if they are packed."""
        self.may_be_packed = may_be_packed
        """Whether position ids could still split the rows. transformers heeds none with a cache."""
        self._restarts: tuple[Tensor, Tensor | None] | None = None

    def find_restarts(self, positions: Any, batch: int) -> Tensor | None:
        """The offsets of the sequences, if position ids return to 0. Layers share one search."""
        if not (self.may_be_packed and isinstance(positions, Tensor) and positions.ndim == 2):
            return None
        if positions.shape[1] != self.keys or positions.shape[0] not in (1, batch):
            return None
        if _is_recording(positions):
            message = "position ids mark packed sequences here only with use_cache=False"
            torch._assert_async((positions[:, 1:] != 0).all(), message)
            return None
        if self._restarts is None or self._restarts[0] is not positions:
            starts = (positions == 0).expand(batch, -1)
            offsets = _find_offsets(starts.cumsum(1)) if starts[:, 1:].any() else None
            self._restarts = positions, offsets
        return self._restarts[1]


class LazyMask(Tensor):
    """Turns into the full mask in any operation on its elements."""

    onchip_pattern: Pattern | None
    build: Callable[[], Tensor]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "")
        if name in _METADATA or name.startswith(("is_", "_is_")):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        if name == "logical_not":
            raise UnsupportedError(
                "this model takes its attention mask for booleans, but onchip's holds floats, as "
                'eager\'s does; use attn_implementation="sdpa"'
            )
        if name == "detach":
            return args[0]
        if name == "to" and isinstance(args[0], LazyMask) and args[0].onchip_pattern is not None:
            mask, moved = args[0], torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            moved = moved.to(*args[1:], **(kwargs or {}))
            if moved.dtype == mask.dtype and moved.device == mask.device:
                return mask
            if moved.is_floating_point():
                return _lazy(mask.onchip_pattern, mask.shape, moved, lambda: mask.build().to(moved))
        args, kwargs = tree_map_only(LazyMask, LazyMask._fill, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _fill(self) -> Tensor:
        # From now on the elements may be changed in place, which the pattern would not show.
        self.onchip_pattern = None
        return self.build()


def make_mask(*, batch_size: int, kv_length: int, **given: Any) -> Tensor:
    """Takes what transformers gives every mask function."""
    given.update(batch_size=batch_size, kv_length=kv_length)
    given.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    if "cache_position" in given:  # Before transformers 5.
        positions = given["cache_position"]
        queries, first, device = positions.shape[0], positions[0], positions.device
    else:
        queries, first, device = given["q_length"], given.get("q_offset", 0), given.get("device")
    pattern = _find_pattern(given, queries, first)
    if _is_tracing():
        # The compiler leaves out what is never read.
        mask: Any = masking_utils.eager_mask(**given)
        mask.onchip_pattern = pattern
        return mask  # type: ignore[no-any-return]
    # A static cache counts its tokens in place.
    given |= {name: x.clone() for name, x in given.items() if _is_counter(x)}
    like = torch.empty(0, dtype=given.get("dtype", torch.float32), device=device)
    shape = batch_size, 1, queries, kv_length
    return _lazy(pattern, shape, like, lambda: masking_utils.eager_mask(**given))


def _lazy(
    pattern: Pattern | None, shape: Sequence[int], like: Tensor, build: Callable[[], Any]
) -> LazyMask:
    # NaN, so that nothing can read the stand-in unnoticed.
    mask = Tensor._make_subclass(LazyMask, like.new_full((), torch.nan).expand(shape))
    mask.onchip_pattern, mask.build = pattern, functools.cache(build)
    return mask


def _is_tracing() -> bool:
    return is_compiling() or torch._C._is_tracing()


def _is_counter(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _find_pattern(given: dict[str, Any], queries: int, first: Any) -> Pattern:
    rule = None
    # A model's own mask functions are the ones that need vmap.
    if not given.get("use_vmap", False):
        rule = find_rule(given.get("mask_function", masking_utils.causal_mask_function))
    pattern = None if rule is None else _apply(rule, given, queries, first)
    return Pattern(keep=masking_utils.sdpa_mask(**given)) if pattern is None else pattern


def _apply(rule: Rule, given: dict[str, Any], queries: int, first: Any) -> Pattern | None:
    """Places a rule over these queries and keys, if the kernels' diagonal can be put on its own."""
    keys, skipped, padding = (
        given["kv_length"],
        given.get("kv_offset", 0),
        given.get("attention_mask"),
    )
    if rule.sequences is not None:
        if padding is not None or queries != keys or rule.sequences.shape[1] != keys:
            return None
        if _is_capturing(rule.sequences):
            # The count of offsets would have to be read back.
            same = rule.sequences[:, None, :, None] == rule.sequences[:, None, None, :]
            return Pattern(left=rule.left, right=rule.right, keep=same)
        # Sequences are numbered in order, so that each is one run of tokens.
        ordered = (rule.sequences[:, 1:] >= rule.sequences[:, :-1]).all()
        if _is_recording(ordered):
            torch._assert_async(ordered, "the sequences of a packed row are out of order")
        elif not ordered:
            return None
        return Pattern(left=rule.left, right=rule.right, offsets=_find_offsets(rule.sequences))
    if isinstance(skipped, Tensor):
        return None
    end = keys
    if rule.left is not None or rule.right is not None:
        if isinstance(first, Tensor):
            # Reading it would wait for the GPU, and the full mask of one query is small.
            if queries == 1 or _is_recording(first):
                return None
            first = int(first)
        end = first + queries - skipped
        if end > keys or end < 0 or (end < keys and rule.right != 0):
            return None
    # A window that hides nothing would only cost a kernel of its own.
    left = None if rule.left is None or (not is_compiling() and rule.left >= end - 1) else rule.left
    keep = None
    if padding is not None:
        # A static cache's spare room may have no entries.
        keep = torch.nn.functional.pad(padding, (0, max(skipped + end - padding.shape[1], 0)))
        keep = keep[:, None, None, skipped : skipped + end].bool()
        if queries > 1 and not _is_recording(keep) and keep.all():
            keep = None
    is_whole = padding is None and rule.right == 0 and queries > 1 and end == queries
    return Pattern(left=left, right=rule.right, keys=end, keep=keep, may_be_packed=is_whole)


def _is_recording(tensor: Tensor) -> bool:
    """Whether a decision from its elements would be wrongly repeated, or cannot be made."""
    return _is_symbolic(tensor) or _is_capturing(tensor)


def _is_symbolic(tensor: Tensor) -> bool:
    return _is_tracing() or type(tensor) is not Tensor or tensor.is_meta


def _is_capturing(tensor: Tensor) -> bool:
    return not _is_symbolic(tensor) and tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _find_offsets(sequences: Tensor) -> Tensor:
    changes = sequences[:, 1:] != sequences[:, :-1]
    starts = torch.nn.functional.pad(changes, (1, 0), value=True).flatten()
    return torch.nn.functional.pad(starts, (0, 1), value=True).nonzero().flatten().int()
