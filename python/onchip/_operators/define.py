"""Defining an operator, with all that PyTorch's subsystems ask of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._errors import UnsupportedError

Function = Callable[..., Any]

_LIBRARY: Any = torch.library.Library("onchip", "DEF")  # type: ignore[no-untyped-call]


def define(schema: str, run: Function, fake: Function, *, waits: bool = False) -> Any:
    """Defines an operator for every device. `fake` gives its results' shapes and types alone.

    One that `waits` for the GPU is kept out of the compiler's CUDA graphs, from PyTorch 2.8 on.
    """
    name = schema.partition("(")[0]
    tags = [torch.Tag.pt2_compliant_tag]
    if waits and hasattr(torch.Tag, "cudagraph_unsafe"):
        tags.append(torch.Tag.cudagraph_unsafe)

    def checked_fake(*arguments: Any) -> Any:
        _refuse_forward_mode(name)
        _refuse_some_meta(name, arguments)
        return fake(*arguments)

    def checked_run(*arguments: Any) -> Any:
        _refuse_forward_mode(name)
        return run(*arguments)

    _LIBRARY.define(schema, tags=tuple(tags))
    untraced = torch._disable_dynamo(checked_run)  # type: ignore[attr-defined]
    _LIBRARY.impl(name, untraced, "CompositeExplicitAutograd")
    torch.library.register_fake(f"onchip::{name}", checked_fake, lib=_LIBRARY)
    return getattr(torch.ops.onchip, name).default


def differentiate(operator: Any, backward: Function, save: Function | None = None) -> Any:
    """Gives an operator its derivative. Returns the form of it that `call` needs."""
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_LIBRARY)
    methods = {
        "forward": staticmethod(lambda *arguments: operator(*arguments)),
        "setup_context": staticmethod(save or (lambda ctx, inputs, output: None)),
        "backward": staticmethod(backward),
    }
    return type("Onchip", (torch.autograd.Function,), {**methods, "generate_vmap_rule": True})


def refuse_derivative(operator: Any, reason: str) -> Any:
    """As `differentiate`, for an operator whose derivative is an error."""

    def backward(ctx: Any, *gradients: Any) -> Any:
        raise UnsupportedError(reason)

    return differentiate(operator, backward)


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work, which ignore an operator's own derivative."""
    return not torch.compiler.is_dynamo_compiling() and (
        torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    )


def call(operator: Any, function: Any, *arguments: Any) -> Any:
    """Calls an operator, through the `function` from `differentiate` where that is needed."""
    return function.apply(*arguments) if is_transformed() else operator(*arguments)


def autocast(operator: Any, convert: Function) -> None:
    """Has autocast pass an operator's arguments through `convert`."""
    keys = torch._C.DispatchKey
    both = torch._C.DispatchKeySet(keys.AutocastCPU) | torch._C.DispatchKeySet(keys.AutocastCUDA)

    def run(*arguments: Any) -> Any:
        converted = convert(*arguments)
        with torch._C._ExcludeDispatchKeyGuard(both):
            return operator(*converted)

    for key in ("AutocastCPU", "AutocastCUDA"):
        _LIBRARY.impl(operator, run, key)


def vectorise(operator: Any, is_batch_first: Function = lambda *arguments: False) -> None:
    """Gives an operator a rule for ``vmap``, where PyTorch takes one, and else loops by itself.

    If `is_batch_first` finds that all the tensors of a call start with its batch, the mapped axis
    joins that. Otherwise there is a call for each index.
    """

    def rule(info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
        count = info.batch_size
        spread = [_spread(x, axis, count) for x, axis in zip(arguments, axes, strict=True)]
        if is_batch_first(*spread):
            results = operator(*(x.flatten(0, 1) if torch.is_tensor(x) else x for x in spread))
            return _each(lambda x: x.unflatten(0, (count, x.shape[0] // max(count, 1))), results)
        calls = [
            operator(*(x[index] if torch.is_tensor(x) else x for x in spread))
            for index in range(count)
        ]
        return _each(
            torch.stack, calls if torch.is_tensor(calls[0]) else (*zip(*calls, strict=True),)
        )

    if hasattr(torch.library, "register_vmap"):
        torch.library.register_vmap(operator, rule, lib=_LIBRARY)


def _spread(argument: Any, axis: Any, count: int) -> Any:
    """Puts the mapped axis first, in every tensor."""
    if not torch.is_tensor(argument):
        return argument
    return argument.expand(count, *argument.shape) if axis is None else argument.movedim(axis, 0)


def _each(function: Function, results: Any) -> tuple[Any, Any]:
    if isinstance(results, tuple):
        return tuple(map(function, results)), (0,) * len(results)
    return function(results), 0


def _refuse_forward_mode(name: str) -> None:
    """A graph calls the operator itself, which would drop its inputs' tangents with no word."""
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        raise UnsupportedError(f"onchip's {name} has no forward-mode derivative; use reverse mode")


def _refuse_some_meta(name: str, arguments: Sequence[Any]) -> None:
    """One meta tensor sends a call to its shape function, whose results hold nothing."""
    flat = [x for item in arguments for x in (item if isinstance(item, list) else [item])]
    tensors = [x for x in flat if isinstance(x, Tensor)]
    # Offsets and tables may be on the host, wherever the rest is.
    kinds = {x.device.type for x in tensors if x.is_floating_point() or not x.is_cpu}
    if "meta" in kinds and len(kinds) > 1:
        raise ValueError(
            f"{name} got a tensor on meta beside one on {min(kinds - {'meta'})}; "
            "put them in one place"
        )
