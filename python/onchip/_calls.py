"""The native calls on arrays of any library, with no autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from . import _native, _offsets
from ._arrays.base import DTYPE, HOST, LOCATION, SHAPE, Library, Raw, place
from ._devices import NO_LIMITS, Limits, open_device
from ._options import Options

Queue = tuple[_native.Device, int | None, bool, Callable[[int], Raw] | None]
"""The device, its stream, whether host arrays are sent there and back, and a source of scratch."""
Placement = tuple[str | None, Limits]
"""The caller's ``device=``, and the limits in force when the call was made."""
Extras = Sequence[Any]
"""The bias, mask, ALiBi slopes, sinks, stored seed and both offsets. Any may be None."""

EXTRA_NAMES = ("bias", "mask", "alibi_slopes", "sinks", "seed", "cu_seqlens_q", "cu_seqlens_k")
NO_EXTRAS = (None,) * len(EXTRA_NAMES)

last_report: _native.Report | None = None


def attention(
    library: Library,
    q: Any,
    k: Any,
    v: Any,
    extras: Extras | None,
    options: Options,
    placement: Placement,
    with_lse: bool,
) -> tuple[Any, Any]:
    """Returns the output, and the log-sum-exp if it is asked for."""
    global last_report
    describe = library.describe
    first, keys, values = describe("q", q), describe("k", k), describe("v", v)
    inputs = first, keys, values, None if extras is None else describe_extras(library, extras)
    queue = find_queue(library, first, placement)
    shape, dtype = first[SHAPE], first[DTYPE]
    if shape != values[SHAPE]:
        shape = (*shape,)[:-1] + (*values[SHAPE],)[-1:]
    out = library.empty(first, shape, "bf16" if dtype == "fp8" else dtype)
    lse = library.empty(first, lse_shape((*shape,)), "f32") if with_lse else None
    last_report = _native.attention(queue, inputs, options, out, lse)
    return library.deliver(out), lse and library.deliver(lse)


def attention_backward(
    library: Library,
    arrays: Sequence[Any],
    options: Options,
    placement: Placement,
    given: tuple[Any, Any, Any, Any],
    with_bias: bool,
    with_sinks: bool,
) -> list[Any]:
    """Returns the gradients of q, k, v, the bias and the sinks.

    `arrays` is q, k, v and the extras; `given` is out, lse and their gradients.
    """
    global last_report
    q, k, v, *extras = arrays
    describe, described_extras = library.describe, describe_extras(library, extras)
    inputs = describe("q", q), describe("k", k), describe("v", v), described_extras
    bias, _, _, sinks, *_ = described_extras
    out, lse, d_out, d_lse = given

    def gradient(of: Raw) -> Raw:
        return library.empty(of, of[SHAPE], of[DTYPE])

    wanted = (
        gradient(inputs[0]),
        gradient(inputs[1]),
        gradient(inputs[2]),
        gradient(bias) if bias and with_bias else None,
        gradient(sinks) if sinks and with_sinks else None,
    )
    described = (
        library.describe("out", out),
        library.describe("lse", lse),
        library.describe("d_out", d_out),
        None if d_lse is None else library.describe("d_lse", d_lse),
    )
    queue = find_queue(library, inputs[0], placement)
    last_report = _native.attention_backward(queue, inputs, options, described, wanted)
    return [result and library.deliver(result) for result in wanted]


def merge(
    library: Library, outs: Sequence[Any], lses: Sequence[Any], placement: Placement
) -> tuple[Any, Any]:
    global last_report
    parts = [
        (library.describe(f"outs[{index}]", out), library.describe(f"lses[{index}]", lse))
        for index, (out, lse) in enumerate(zip(outs, lses, strict=True))
    ]
    first = parts[0][0]
    queue = find_queue(library, first, placement)
    out = library.empty(first, first[SHAPE], first[DTYPE])
    lse = library.empty(first, lse_shape(tuple(first[SHAPE])), "f32")
    last_report = _native.merge(queue, parts, out, lse)
    return library.deliver(out), library.deliver(lse)


def describe_extras(library: Library, extras: Extras) -> list[Raw | None]:
    return [
        None if array is None else _offsets.describe(library, EXTRA_NAMES[index], array)
        for index, array in enumerate(extras)
    ]


def lse_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Swaps tokens and heads. Slices let a wrong rank through to the native half's error."""
    if len(shape) == 4:
        return shape[0], shape[2], shape[1]
    return shape[:-3] + shape[-2:-1] + shape[-3:-2]


def find_queue(library: Library, first: Raw, placement: Placement) -> Queue:
    name, limits = placement
    location = first[LOCATION]
    if location == HOST and name is not None:
        device = open_device(name, limits)
        return device, None, device.location != HOST, None
    device = _open_freely(location) if limits is NO_LIMITS else open_device(location, limits)
    if location == HOST:
        return device, None, False, None
    if name not in (None, "auto", "cuda") and open_device(name, limits).location != location:
        raise ValueError(
            f"device is {name!r}, but the arrays are on {place(location)}; "
            "only host arrays are sent elsewhere, so move them or leave device out"
        )
    scratch = (lambda size: library.empty(first, (size,), "u8")) if library.lends_scratch else None
    return device, library.stream(location), False, scratch


@functools.cache
def _open_freely(location: int) -> _native.Device:
    """The usual device, found without hashing its limits."""
    return open_device(location, NO_LIMITS)
