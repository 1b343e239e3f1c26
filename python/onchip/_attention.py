"""Exact attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, overload

from . import _calls, _offsets, _serving
from ._arrays import find_library, library_of, require
from ._arrays.base import Library
from ._devices import NO_LIMITS, current_limits
from ._options import Options, flag, is_int8, is_top_left, number, seed_value, window_sides
from ._rope import Rope

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")
Runner = Callable[..., tuple[Any, Any]]

_RUNNERS: dict[Library, Runner] = {}


class _Keywords(TypedDict, total=False):
    causal: bool
    align: Literal["bottom-right", "top-left"]
    window: Sequence[int | None] | None
    scale: float | None
    softcap: float | None
    bias: Any
    mask: Any
    alibi_slopes: Any
    sinks: Any
    dropout: float
    seed: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    page_table: Any
    kv_lengths: Any
    rope: Rope | None
    q_scale: Any
    k_scale: Any
    v_scale: Any
    out_dtype: Any
    deterministic: bool
    batch_invariant: bool
    compute: Literal["float", "int8"]
    device: Any


@overload
def attention(
    q: Array, k: Any, v: Any, *, return_lse: Literal[False] = ..., **rest: Unpack[_Keywords]
) -> Array: ...
@overload
def attention(
    q: Array, k: Any, v: Any, *, return_lse: Literal[True], **rest: Unpack[_Keywords]
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Any, v: Any, *, return_lse: bool, **rest: Unpack[_Keywords]
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    align: Literal["bottom-right", "top-left"] = "bottom-right",
    window: Sequence[int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Any = None,
    mask: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    page_table: Any = None,
    kv_lengths: Any = None,
    rope: Rope | None = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    out_dtype: Any = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
    compute: Literal["float", "int8"] = "float",
    return_lse: bool = False,
    device: Any = None,
) -> Any:
    """Computes exact attention without ever storing the scores. Differentiable under PyTorch.

    A score is ``scale * q.k``, then capped, plus the bias, minus the ALiBi term; then the masks
    apply. A query that sees no key gets an output of 0 and a log-sum-exp of -inf (or its sink).
    Caches, FP8, `rope`, the three scales, `batch_invariant` and int8 are for inference, with no
    gradient.

    Args:
        q: ``[batch, queries, heads, head_dim]`` in float32, float16, bfloat16 or E4M3.
        k: ``[batch, keys, kv_heads, head_dim]``. Each run of ``heads / kv_heads`` query heads
            shares one of these heads. It and `v` may be FP8, or each a `QuantizedKv`.
        v: ``[batch, keys, kv_heads, value_dim]``.
        causal: Hides the keys after the diagonal.
        align: Where the diagonal lies for `causal`, `window` and ALiBi: through the last query and
            key, or through the first, as in PyTorch's ``is_causal``.
        window: ``(left, right)`` keeps that many keys on each side of the diagonal, and the key on
            it. -1 or None keeps all.
        scale: Multiplies ``q.k``. The default is ``1 / sqrt(head_dim)``.
        softcap: Replaces each scaled score ``s`` with ``softcap * tanh(s / softcap)``.
        bias: Floats that broadcast to ``[batch, heads, queries, keys]``. -inf hides a key.
        mask: Booleans that broadcast likewise. True keeps a key.
        alibi_slopes: ``[heads]`` or ``[batch, heads]``, times the distance from the diagonal.
        sinks: ``[heads]``: one more logit in each softmax's denominator, with no value row.
        dropout: The chance that a weight is dropped, at least 0 and below 1.
        seed: Fixes which weights are dropped: a number, or an array of one int64 where `q` is.
            By default it is drawn from PyTorch's generator for tensors, and at random otherwise.
        cu_seqlens_q: Where each sequence of a packed batch starts, and the token count last. The
            arrays then have no batch axis. Offsets on the host are checked; on a GPU, clamped.
        cu_seqlens_k: The same for the keys. Leave it out if they are in a cache, which keeps its
            four axes. With a `page_table`, it can stand for `kv_lengths`.
        page_table: ``[batch, pages a sequence]``. `k` and `v` are then
            ``[pages, page_size, kv_heads, size]``, with a page size that is a power of two to 256.
        kv_lengths: How many keys each sequence has, its queries' own included. On the host, this
            and the table are checked; on a GPU they are never read back, and a fault is harmless.
        rope: Turns each query by the position of its diagonal. The keys must be turned already.
        q_scale: Multiplies `q`: a number, or float32 that broadcasts to ``[batch, kv_heads]``.
        k_scale: Likewise for `k`.
        v_scale: Likewise for `v`.
        out_dtype: The output's type when `q` is FP8: bfloat16, the default, or float16.
        deterministic: Makes the backward pass give the same bits every time, as the forward does.
        batch_invariant: Gives each token the same bits whatever shares its batch and, over a
            cache, whatever the page size. It costs some speed.
        compute: ``"int8"`` rounds `q`, `k`, `v` and the weights to 8 bits during the call, and
            multiplies them as integers. It runs on a CPU, and is off by a percent or two.
        return_lse: Also returns the natural log-sum-exp, float32 ``[batch, heads, queries]``.
        device: Sends host arrays to ``"cuda[:N]"``, ``"wgpu[:N]"`` or ``"auto"``, and results back.

    Returns:
        ``[batch, queries, heads, value_dim]``, of the kind and type of `q`, or ``(out, lse)``.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A shape or value is wrong, or (`UnsupportedError`) cannot be honoured here.
        MemoryError: Memory ran out.
        RuntimeError: A device, its driver or its compiler is missing or failed.
    """
    # Defaults are recognised by identity, so that a call pays only for the options that it uses.
    library = library_of("q", q)
    scaled = not (q_scale is None and k_scale is None and v_scale is None and out_dtype is None)
    serving = scaled or not (page_table is None and kv_lengths is None and rope is None)
    if type(k) is not type(q) or type(v) is not type(q):
        serving |= _serving.is_stored(library, "k", k) | _serving.is_stored(library, "v", v)
    if batch_invariant is not False:
        batch_invariant = flag("batch_invariant", batch_invariant)
        serving |= batch_invariant
    if type(compute) is not str or compute != "float":
        serving |= is_int8(compute)
    if type(dropout) is not float:
        dropout = number("dropout", dropout)
    stored_seed = None
    if dropout or seed is not None:
        seed, stored_seed = _choose_seed(library, q, seed)
    options: Options = (
        causal is True or (causal is not False and flag("causal", causal)),
        align != "bottom-right" and is_top_left(align),
        (None, None) if window is None else window_sides(window),
        None if scale is None else number("scale", scale),
        None if softcap is None else number("softcap", softcap),
        dropout,
        0 if seed is None else seed,
        deterministic is not False and flag("deterministic", deterministic),
    )
    query_offsets = key_offsets = None
    packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    if packed and _serving.is_over_cache(k, cu_seqlens_k, page_table, kv_lengths):
        query_offsets, key_offsets = cu_seqlens_q, cu_seqlens_k
        serving, packed, cu_seqlens_q, cu_seqlens_k = True, False, None, None
    extras = None
    scored = not (bias is None and mask is None and alibi_slopes is None and sinks is None)
    if scored or packed or stored_seed is not None:
        arrays = bias, mask, alibi_slopes, sinks, stored_seed
        for index, array in enumerate(arrays):
            if array is not None:
                require(library, _calls.EXTRA_NAMES[index], array)
        extras = (*arrays, cu_seqlens_q, cu_seqlens_k)
    # An operator reads the limits when it runs.
    traced = library.traced
    placement = None if device is None else str(device), NO_LIMITS if traced else current_limits()
    return_lse = return_lse is not False and flag("return_lse", return_lse)
    if serving:
        floats: tuple[Any, ...] = q, k, v
        if scored or scaled:
            floats += bias, alibi_slopes, sinks, q_scale, k_scale, v_scale
        addressing = page_table, kv_lengths, query_offsets, key_offsets
        keywords = rope, batch_invariant, q_scale, k_scale, v_scale, out_dtype, compute == "int8"
        arguments = library, (q, k, v, extras), addressing, keywords, options, placement, return_lse
        results = _serving.infer(library, _serving.attention, floats, arguments, "attention")
    else:
        run = (None if traced else _RUNNERS.get(library)) or _find_runner(library)
        results = run(q, k, v, extras, options, placement, return_lse)
    return results if return_lse else results[0]


def _find_runner(library: Library) -> Runner:
    if library.differentiable:
        from . import _routes

        if library.traced:
            return _routes.dispatch_attention
        return _RUNNERS.setdefault(library, _routes.attention)

    def run(q: Any, k: Any, v: Any, extras: _calls.Extras | None, *rest: Any) -> tuple[Any, Any]:
        extras = extras and _offsets.within(library, extras)
        return _calls.attention(library, q, k, v, extras, *rest)

    return _RUNNERS.setdefault(library, run)


def _choose_seed(library: Library, q: Any, seed: Any) -> tuple[int, Any]:
    """Gives the seed as a number, or as an array that the kernel reads."""
    if seed is None:
        seed = library.draw_seed(q)
    stored = isinstance(seed, library.array_class) or (type(seed) is not int and find_library(seed))
    return (0, seed) if stored else (seed_value(seed), None)
