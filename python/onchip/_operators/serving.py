"""``onchip::attention_inference`` and ``onchip::append_kv``, which have no derivative.

The two functions take what `_serving.attention` and `_append.append` take after the library.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _append, _autocast, _serving
from .._arrays.torch import LIBRARY
from .._calls import NO_EXTRAS, Extras, Placement
from .._options import Options, number
from .._rope import rope_from_text, rope_to_text
from . import arguments, define, written
from .attention import empty_results, output_dtype

_OUTPUT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def attention(
    arrays: tuple[Any, Any, Any, Extras | None],
    addressing: tuple[Any, Any, Any, Any],
    keywords: tuple[Any, bool, Any, Any, Any, Any, bool],
    options: Options,
    placement: Placement,
    with_lse: bool,
) -> Any:
    q, k, v, extras = arrays
    rope, batch_invariant, q_scale, k_scale, v_scale, out_dtype, int8 = keywords
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        out_dtype = _OUTPUT_TYPES[_serving.output_type(out_dtype)]
    return _ATTENTION(
        q,
        *_split_cache(k),
        *_split_cache(v),
        *_indices(("page_table", "kv_lengths", "cu_seqlens_q", "cu_seqlens_k"), addressing),
        *_split_scale("q_scale", q_scale),
        *_split_scale("k_scale", k_scale),
        *_split_scale("v_scale", v_scale),
        rope_to_text(rope),
        batch_invariant,
        out_dtype,
        with_lse,
        int8,
        *arguments.flatten(NO_EXTRAS if extras is None else extras, options, placement[0]),
    )


def append_kv(arrays: tuple[Any, ...], addressing: tuple[Any, Any, Any], rope: Any) -> None:
    k, v, k_cache, v_cache, k_scale, v_scale = arrays
    _APPEND(
        k,
        v,
        *_split_cache(k_cache),
        *_split_cache(v_cache),
        *_indices(("page_table", "kv_lengths", "cu_seqlens"), addressing),
        *_split_scale("k_scale", k_scale),
        *_split_scale("v_scale", v_scale),
        rope_to_text(rope),
    )


def _indices(names: tuple[str, ...], addressing: tuple[Any, ...]) -> list[Tensor | None]:
    return [arguments.indices(name, addressing[index]) for index, name in enumerate(names)]


def _split_cache(kv: Any) -> tuple[Tensor, Tensor | None, int]:
    if isinstance(kv, _serving.Blocks):
        return kv._codes, kv._scales, kv._head_dim
    return kv, None, 0


def _join_cache(codes: Tensor, scales: Tensor | None, head_dim: int) -> Any:
    return codes if scales is None else _serving.Blocks(codes, scales, head_dim)


def _split_scale(name: str, scale: Any) -> tuple[Tensor | None, float | None]:
    if scale is None or isinstance(scale, Tensor):
        return scale, None
    return None, number(name, scale)


def _join_scales(*split: Any) -> list[Any]:
    pairs = zip(split[::2], split[1::2], strict=True)
    return [factor if tensor is None else tensor for tensor, factor in pairs]


def _attend(q: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    k, v, addressing = _join_cache(*inputs[:3]), _join_cache(*inputs[3:6]), inputs[6:10]
    q_scale, k_scale, v_scale = _join_scales(*inputs[10:16])
    rope, batch_invariant, out_dtype, with_lse, int8 = inputs[16:21]
    extras, options, placement = arguments.unflatten(inputs[21:])
    keywords = rope_from_text(rope), batch_invariant, q_scale, k_scale, v_scale, out_dtype, int8
    out, lse = _serving.attention(
        LIBRARY, (q, k, v, extras), addressing, keywords, options, placement, with_lse
    )
    return out, lse if with_lse else q.new_empty(0, dtype=torch.float32)


def _fake_attend(q: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    (v, v_block_scales, value_dim), (out_dtype, with_lse) = inputs[3:6], inputs[18:20]
    last_axis = v.shape[-1:] if v_block_scales is None else (value_dim,)
    out, lse = empty_results(q, last_axis, out_dtype or output_dtype(q))
    return out, lse if with_lse else lse.new_empty(0)


def _convert(q: Tensor, *inputs: Any) -> tuple[Any, ...]:
    over_cache = any(part is not None for part in inputs[6:10])
    q, k, v = _autocast.convert_inputs(q, inputs[0], inputs[3], over_cache)
    return q, k, *inputs[1:3], v, *inputs[4:]


def _store(k: Tensor, v: Tensor, *inputs: Any) -> None:
    caches = _join_cache(*inputs[:3]), _join_cache(*inputs[3:6])
    arrays = k, v, *caches, *_join_scales(*inputs[9:13])
    _append.append(LIBRARY, arrays, inputs[6:9], rope_from_text(inputs[13]))


def _fake_store(k: Tensor, v: Tensor, *inputs: Any) -> None:
    for part in inputs[:6]:
        if isinstance(part, Tensor):
            written.protect(part)


_SCALES = "Tensor? k_scale, float? k_factor, Tensor? v_scale, float? v_factor"

_ATTENTION = define.define(
    "attention_inference(Tensor q, Tensor k, Tensor? k_block_scales, SymInt head_dim, Tensor v, "
    "Tensor? v_block_scales, SymInt value_dim, Tensor? page_table, Tensor? kv_lengths, "
    "Tensor? query_offsets, Tensor? key_offsets, Tensor? q_scale, float? q_factor, "
    f"{_SCALES}, str? rope, bool batch_invariant, ScalarType? out_dtype, bool with_lse, "
    f"bool int8, {arguments.SCHEMA}) -> (Tensor, Tensor)",
    _attend,
    _fake_attend,
)
define.refuse_derivative(_ATTENTION, "attention for inference has no gradient; detach its inputs")
define.autocast(_ATTENTION, _convert)
define.vectorise(_ATTENTION)

_APPEND = define.define(
    "append_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!)? k_block_scales, "
    "SymInt head_dim, Tensor(c!) v_cache, Tensor(d!)? v_block_scales, SymInt value_dim, "
    f"Tensor? page_table, Tensor? kv_lengths, Tensor? cu_seqlens, {_SCALES}, str? rope) -> ()",
    _store,
    _fake_store,
)
