"""Chooses the way of a call on PyTorch's tensors. Imported when the first tensor is seen.

The dispatcher costs more than all the rest of a call. So a call goes straight to the native half,
or through autograd to it, unless something in PyTorch has to see it as an operator.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _autocast, _autograd, _calls, _offsets, _serving
from ._arrays.torch import HAS_OPERATORS, LIBRARY
from ._calls import NO_EXTRAS, Extras, Placement
from ._errors import UnsupportedError, WrappedTensorError
from ._options import Options

Results = tuple[Any, ...]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras | None,
    options: Options,
    placement: Placement,
    with_lse: bool,
) -> Results:
    if is_dynamo_compiling():
        return untraced(attention, q, k, v, extras, options, placement, with_lse)
    if _is_any_autocast_enabled():
        q, k, v = _autocast.convert_inputs(q, k, v)
    if _is_tracing() or (_len_torch_dispatch_stack() and is_watched()):
        return dispatch_attention(q, k, v, extras, options, placement, with_lse)
    try:
        if extras is None:
            wanted = is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
            if not wanted and forward_ad._current_level < 0:
                return _calls.attention(LIBRARY, q, k, v, None, options, placement, with_lse)
            ready: Extras = NO_EXTRAS
        else:
            ready = _offsets.within(LIBRARY, extras)
            if not is_tracked((q, k, v, *ready)):
                return _calls.attention(LIBRARY, q, k, v, ready, options, placement, with_lse)
            _check_slopes(ready)
        return _autograd.apply(_autograd.Attention, options, placement, q, k, v, *ready)
    except (TypeError, ValueError, RuntimeError) as error:
        if not _was_wrapped(error):
            raise
    return dispatch_attention(q, k, v, extras, options, placement, with_lse)


def dispatch_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras | None,
    options: Options,
    placement: Placement,
    with_lse: bool,
) -> Results:
    from ._operators import attention as operators

    extras = NO_EXTRAS if extras is None else extras
    _check_slopes(extras)
    return operators.attention(q, k, v, extras, options, placement[0])


def merge(outs: Sequence[Any], lses: Sequence[Any], placement: Placement) -> Results:
    if is_dynamo_compiling():
        return untraced(merge, outs, lses, placement)
    if not is_watched():
        try:
            if not is_tracked((*outs, *lses)):
                return _calls.merge(LIBRARY, outs, lses, placement)
            return _autograd.apply(_autograd.Merge, placement, *outs, *lses)
        except WrappedTensorError:
            pass
    return dispatch_merge(outs, lses, placement)


def dispatch_merge(outs: Sequence[Any], lses: Sequence[Any], placement: Placement) -> Results:
    from ._operators import merge as operators

    return operators.merge(outs, lses, placement[0])


def infer(
    function: Callable[..., Any],
    arrays: Sequence[Any],
    arguments: Sequence[Any],
    operator: str | None,
) -> Any:
    """Calls something that has no derivative, unless one of `arrays` asks for one."""
    compiling = is_dynamo_compiling()
    # A KvCache keeps state that no operator could carry.
    stateful = operator is None or type(arrays[1]) is _serving.Layer
    if compiling and (stateful or not HAS_OPERATORS):
        return untraced(infer, function, arrays, arguments, operator)
    if is_tracked(arrays):
        raise UnsupportedError(
            "a tensor requires a gradient, but KV caches, scales, rope=, int8 and batch_invariant "
            "are for inference and give none; call under torch.no_grad(), or detach it"
        )
    if not compiling:
        if _is_any_autocast_enabled() and operator == "attention":
            arguments = _convert_queries(*arguments)
        if stateful:
            _refuse_recording()
            return function(*arguments)
        if not (_is_tracing() or (_len_torch_dispatch_stack() and is_watched())):
            try:
                return function(*arguments)
            except (TypeError, ValueError, RuntimeError) as error:
                if not _was_wrapped(error):
                    raise
    from ._operators import serving

    return getattr(serving, str(operator))(*arguments[1:])


def untraced(function: Any, *arguments: Any) -> Results:
    """Keeps torch.compile out: it cannot see that a native call writes through addresses."""
    disable: Callable[[Any], Callable[..., Results]] = torch.compiler.disable
    return disable(function)(*arguments)


def is_watched() -> bool:
    """Whether a dispatch mode, one of torch.func's transforms or torch.jit.trace is at work."""
    if _len_torch_dispatch_stack():
        # With no operators to show it, a mode that only looks on must not stop the call.
        return HAS_OPERATORS or _is_recording()
    return _are_functorch_transforms_active() or _is_tracing()


def _was_wrapped(error: Exception) -> bool:
    """torch.func's tensors have no address, so the hottest calls ask about it only if they fail."""
    return isinstance(error, WrappedTensorError) or _are_functorch_transforms_active()


def _is_recording() -> bool:
    return _is_tracing() or (
        _len_torch_dispatch_stack() > 0
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def _refuse_recording() -> None:
    if _is_recording():
        raise UnsupportedError(
            "a KvCache cannot be traced or exported; own the pages, and use append_kv"
        )


def is_tracked(arrays: Sequence[Any]) -> bool:
    """Whether a call has to go through autograd."""
    if is_grad_enabled():
        for array in arrays:
            if array is not None and isinstance(array, Tensor) and array.requires_grad:
                return True
    # Tangents of forward-mode differentiation must be refused there, not dropped here.
    return forward_ad._current_level >= 0


def _check_slopes(extras: Extras) -> None:
    if extras[2] is not None and extras[2].requires_grad and is_grad_enabled():
        raise UnsupportedError(
            "alibi_slopes requires a gradient, which onchip does not give; "
            "detach it, or pass the distances times the slopes as bias"
        )


def _convert_queries(library: Any, arrays: Any, addressing: Any, *rest: Any) -> Sequence[Any]:
    q, k, v, extras = arrays
    over_cache = any(part is not None for part in addressing)
    return library, (*_autocast.convert_inputs(q, k, v, over_cache), extras), addressing, *rest
