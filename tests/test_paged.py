"""Attention over, and appending to, pages that the caller owns."""

import itertools

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import onchip
from cache_reference import (
    BF16,
    F16,
    F32,
    HEADS,
    KV_HEADS,
    SIZE,
    STORAGE_ERRORS,
    assert_attends,
    relative_error,
    rotate,
    scatter,
    sequences,
    shuffled_table,
    slots,
)
from reference import no_waiting, randn

LENGTHS = [1, 700, 0, 16, 37]
CAUSAL = {"causal": True, "return_lse": True}


def paged(device, page_size=16, lengths=LENGTHS, dtype=BF16):
    """Each sequence's keys and values, and the keywords that give them as shuffled pages."""
    keys, values = (sequences(lengths, dtype=dtype) for _ in range(2))
    table, pages = shuffled_table(lengths, page_size)
    k, v = (scatter(x, table, pages, page_size) for x in (keys, values))
    cache = {"k": k, "v": v, "page_table": table, "kv_lengths": torch.tensor(lengths).int()}
    return keys, values, {name: x.to(device) for name, x in cache.items()}


def decode_queries(device, tokens=1, dtype=BF16):
    return randn(len(LENGTHS), tokens, HEADS, SIZE, dtype=dtype, device=device)


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize("page_size", [1, 16, 256])
def test_pages_equal_dense_whatever_the_spare_slots_hold(device, page_size, tokens):
    keys, values, cache = paged(device, page_size)
    q = decode_queries(device, tokens)
    assert_attends(onchip.attention(q, **cache, **CAUSAL), q, keys, values)


def test_a_dense_cache_takes_lengths(device):
    keys, values, _ = paged("cpu")
    table = torch.arange(len(LENGTHS))[:, None]
    k, v = (scatter(x, table, len(LENGTHS), 777).to(device) for x in (keys, values))
    q = decode_queries(device)
    assert_attends(onchip.attention(q, k, v, kv_lengths=LENGTHS, **CAUSAL), q, keys, values)


def test_queries_may_be_wider_than_the_cache():
    keys, values, cache = paged("cpu", dtype=F16)
    q = decode_queries("cpu", dtype=F32)
    assert_attends(onchip.attention(q, **cache, **CAUSAL), q, keys, values)


def test_options_apply_over_a_cache(device):
    keys, values, cache = paged(device)
    q = decode_queries(device, 3)
    heads = {
        "alibi_slopes": randn(HEADS, device=device).abs() / 8,
        "sinks": randn(HEADS, device=device),
    }
    options = {"window": (100, 0), "softcap": 4.0, "scale": 0.2, **heads}
    assert_attends(onchip.attention(q, **cache, **options, **CAUSAL), q, keys, values, **options)


@pytest.mark.parametrize("form", ["lists", "numpy", "host", "int64", "strided", "mixed"])
def test_tables_come_in_any_form(device, form):
    keys, values, cache = paged(device)
    table, lengths = cache["page_table"], cache["kv_lengths"]
    cache["page_table"], cache["kv_lengths"] = {
        "lists": lambda: ([[p for p in row if p < 2**30] for row in table.tolist()], LENGTHS),
        "numpy": lambda: (table.cpu().numpy().astype(np.int64), np.array(LENGTHS, np.uint16)),
        "host": lambda: (table.cpu(), lengths.cpu().long()),
        "int64": lambda: (table.long().masked_fill(table == 2**30, 2**40), lengths.long()),
        "strided": lambda: (table.T.contiguous().T, lengths.repeat_interleave(2)[::2]),
        "mixed": lambda: (table, LENGTHS),
    }[form]()
    q = decode_queries(device)
    with no_waiting(device):
        found = onchip.attention(q, **cache, **CAUSAL)
    assert_attends(found, q, keys, values)


@pytest.mark.parametrize("keys_by", ["kv_lengths", "cu_seqlens_k", "cu_seqlens_k list"])
def test_queries_can_be_packed_alone(device, keys_by):
    keys, values, cache = paged(device)
    counts = [1, 90, 0, 3, 37]
    queries = sequences(counts, HEADS)
    offsets, totals = ([0, *itertools.accumulate(x)] for x in (counts, LENGTHS))
    if keys_by != "kv_lengths":
        totals = totals if "list" in keys_by else torch.tensor(totals, device=device)
        cache |= {"kv_lengths": None, "cu_seqlens_k": totals}
    q, offsets = torch.cat(queries).to(device), torch.tensor(offsets, device=device)
    with no_waiting(device):
        found = onchip.attention(q, **cache, cu_seqlens_q=offsets, **CAUSAL)
    assert_attends(found, queries, keys, values)


def test_packed_queries_over_a_full_dense_cache():
    k, v = randn(2, 2, 50, KV_HEADS, SIZE)
    queries = sequences([3, 20], HEADS, F32)
    found = onchip.attention(torch.cat(queries), k, v, cu_seqlens_q=[0, 3, 23], **CAUSAL)
    assert_attends(found, queries, k, v)


def test_a_wrong_page_is_an_error_on_the_host_and_zeros_on_a_gpu(device):
    keys, values, cache = paged(device)
    cache["page_table"][1, 2] = len(cache["k"])
    q = decode_queries(device)
    on_host = {name: cache[name].cpu() for name in ("page_table", "kv_lengths")}
    with pytest.raises(ValueError, match=r"page_table\[1, 2\] is 51, but the cache has 51 pages"):
        onchip.attention(q, **cache | on_host)
    if device == "cuda":
        keys[1][32:48] = values[1][32:48] = 0
        for page in (51, -1, 2**32):
            cache["page_table"] = cache["page_table"].long()
            cache["page_table"][1, 2] = page
            assert_attends(onchip.attention(q, **cache, **CAUSAL), q, keys, values)


def test_host_pages_go_to_the_gpu_and_back(cuda):
    keys, values, cache = paged("cpu")
    q = decode_queries("cpu")
    assert_attends(onchip.attention(q, **cache, **CAUSAL, device=cuda), q, keys, values)


def test_a_tokens_bits_depend_on_neither_its_batch_nor_the_page_size(device):
    keys, values, cache = paged(device)
    q = decode_queries(device, 4)
    options = {"causal": True, "batch_invariant": True, "rope": onchip.Rope(SIZE)}
    together = onchip.attention(q, **cache, **options)
    for page_size in (1, 64):
        table, pages = shuffled_table([700], page_size)
        k, v = (scatter(x[1:2], table, pages, page_size).to(device) for x in (keys, values))
        alone = onchip.attention(q[1:2, 2:], k, v, page_table=table, kv_lengths=[700], **options)
        assert torch.equal(alone[0], together[1, 2:])


@pytest.mark.parametrize("packed", [False, True])
def test_append_writes_the_last_tokens_and_nothing_else(device, packed):
    lengths, counts = [40, 3, 17], [20, 0, 2] if packed else [3, 3, 3]
    _, _, cache = paged(device, lengths=lengths)
    k, v = cache.pop("k"), cache.pop("v")
    expected = [k.cpu().clone(), v.cpu().clone()]
    new = sequences(counts), sequences(counts)
    for side, tokens in zip(expected, new, strict=True):
        for row, length, x in zip(cache["page_table"], lengths, tokens, strict=True):
            side[tuple(index[length - len(x) :] for index in slots(row, length, 16))] = x
    if packed:
        cache["cu_seqlens"] = [0, *itertools.accumulate(counts)]
    join = torch.cat if packed else torch.stack
    onchip.append_kv(k, v, *(join(x).to(device) for x in new), **cache)
    torch.testing.assert_close([k.cpu(), v.cpu()], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("rotary_dim", "interleaved"), [(SIZE, False), (SIZE, True), (24, False), (24, True)]
)
def test_rope_turns_keys_as_they_are_stored_and_queries_as_they_attend(
    device, rotary_dim, interleaved
):
    settings = {"rotary_dim": rotary_dim, "base": 500.0, "interleaved": interleaved}
    rope, lengths = onchip.Rope(**settings), [300, 37]
    keys, values, queries = sequences(lengths), sequences(lengths), sequences([2, 2], HEADS)
    table, pages = shuffled_table(lengths, 16)
    k, v = torch.full((2, pages, 16, KV_HEADS, SIZE), torch.nan, dtype=BF16, device=device)
    where = {"page_table": table, "kv_lengths": lengths, "rope": rope}
    new = (torch.cat(x).to(device) for x in (keys, values))
    onchip.append_kv(k, v, *new, cu_seqlens=[0, 300, 337], **where)
    stored = [k.cpu()[slots(row, n, 16)] for row, n in zip(table, lengths, strict=True)]
    for found, x in zip(stored, keys, strict=True):
        assert relative_error(found, rotate(x, 0, **settings)) < STORAGE_ERRORS["bf16"]
    found = onchip.attention(torch.stack(queries).to(device), k, v, **where, **CAUSAL)
    turned = [rotate(q, n - 2, **settings) for q, n in zip(queries, lengths, strict=True)]
    assert_attends(found, turned, stored, values)


def test_a_refused_append_leaves_the_cache_as_it_was(device):
    k, v = torch.zeros(2, 1, 256, KV_HEADS, SIZE, dtype=BF16, device=device)
    new = torch.ones(1, 1, KV_HEADS, SIZE, dtype=BF16, device=device)
    with pytest.raises(ValueError, match="has room for 0 to 256 tokens"):
        onchip.append_kv(k, v, new, new, page_table=[[0]], kv_lengths=[257])
    with pytest.raises(ValueError, match="one array"):
        onchip.append_kv(k, k, new, new)
    assert not k.any()
    assert not v.any()


def test_append_refuses_what_it_cannot_write():
    new, cache = np.ones((1, 1, 1, 8), np.float32), np.zeros((1, 4, 1, 8), np.float32)
    for wrong in (np.broadcast_to(cache, cache.shape), cache.astype(">f4")):
        with pytest.raises(ValueError, match="k_cache is read-only, unaligned or byte-swapped"):
            onchip.append_kv(wrong, cache.copy(), new, new)
    new = torch.ones(1, 1, 1, 8)
    with pytest.raises(ValueError, match="v_cache"):
        onchip.append_kv(torch.zeros(1, 4, 1, 8), torch.zeros(8).expand(1, 4, 1, 8), new, new)


def test_autograd_notices_that_a_saved_cache_was_written():
    k, v, weight = torch.zeros(1, 4, 1, 8), torch.zeros(1, 4, 1, 8), torch.ones(8).requires_grad_()
    loss = (k * weight).sum()
    onchip.append_kv(k, v, torch.ones(1, 1, 1, 8), torch.ones(1, 1, 1, 8))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        onchip.append_kv(k.clone(), v.clone(), k, v)


@pytest.mark.parametrize(
    "keywords",
    [
        {"kv_lengths": [4]},
        {"cu_seqlens_q": [0, 4]},
        {"rope": onchip.Rope(8)},
        {"v_scale": 2.0},
        {"batch_invariant": True},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_gradient_is_refused(keywords):
    x = randn(1, 4, 1, 8).requires_grad_()
    q = x[0] if "cu_seqlens_q" in keywords else x
    with pytest.raises(onchip.UnsupportedError, match=r"call under torch\.no_grad\(\)"):
        onchip.attention(q, x, x, **keywords)
    with torch.no_grad():
        assert onchip.attention(q, x, x, **keywords).isfinite().all()


def test_no_gradient_is_dropped_by_scales_or_appends():
    x, tracked = randn(1, 4, 1, 8), randn(1, 4, 1, 8).requires_grad_()
    cache = onchip.KvCache("f32", 1, 8, pages=1)
    for call in (
        lambda: onchip.attention(x, x, x, k_scale=torch.ones(1, requires_grad=True)),
        lambda: onchip.append_kv(x.clone(), x.clone(), x, tracked),
        lambda: onchip.QuantizedKv.quantize(tracked, "int8"),
        lambda: cache.append(cache.add_sequence(), tracked, x),
    ):
        with pytest.raises(onchip.UnsupportedError, match="requires a gradient"):
            call()
