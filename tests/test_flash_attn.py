"""flash-attn's functions, called by position as its users call them."""

import contextlib
import inspect

import pytest

torch = pytest.importorskip("torch")

import onchip
from cache_reference import assert_attends, rotate
from onchip import flash_attn
from onchip.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from onchip.flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from reference import assert_accurate, capture, no_waiting, plain, qkv, randn

BF16, F32 = torch.bfloat16, torch.float32
OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "func": f"q, k, v, {OPTIONS}",
    "kvpacked_func": f"q, kv, {OPTIONS}",
    "qkvpacked_func": f"qkv, {OPTIONS}",
    "varlen_func": f"q, k, v, {OFFSETS}, {OPTIONS}, block_table=None",
    "varlen_kvpacked_func": f"q, kv, {OFFSETS}, {OPTIONS}",
    "varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
    "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, "
    "alibi_slopes=None, num_splits=0, return_softmax_lse=False",
}


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_the_names_orders_and_defaults():
    assert sorted(flash_attn.__all__) == sorted(f"flash_attn_{name}" for name in SIGNATURES)
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(getattr(flash_attn, f"flash_attn_{name}")).parameters
        found = [str(p.replace(annotation=p.empty)) for p in parameters.values()]
        assert ", ".join(found) == expected
    for name in flash_attn.__all__:
        assert getattr(flash_attn.flash_attn_interface, name) is getattr(flash_attn, name)


def test_a_padded_batch_is_packed_and_padded_again(device):
    keep = torch.arange(40) >= torch.tensor([[0], [40], [31]])
    tensors = qkv(BF16, device, 3, queries=40, keys=40)

    def unpadded(q, k, v):
        q, indices, offsets, longest, lengths = unpad_input(q, keep.long().to(device))
        assert (offsets.tolist(), longest, lengths.tolist()) == ([0, 40, 40, 49], 40, [40, 0, 9])
        assert offsets.dtype == lengths.dtype == torch.int32
        k, v = (index_first_axis(x.flatten(0, 1), indices) for x in (k, v))
        out = flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, causal=True)
        return pad_input(out, indices, 3, 40)

    def masked(q, k, v):
        return plain(q, k, v, causal=True, mask=keep[:, None, None])[0]

    results = []
    for function, where, dtype in ((unpadded, device, BF16), (masked, "cpu", torch.float64)):
        inputs = [x.detach().to(where, dtype).requires_grad_() for x in tensors.values()]
        out = function(*inputs)
        results.append([x.double().cpu() for x in (out, *torch.autograd.grad(out.sum(), inputs))])
    torch.testing.assert_close(*results, atol=0.05, rtol=0.02)


def test_unused_slots_are_packed_but_not_counted_as_used():
    used, unused = torch.tensor([[[1, 0, 0], [1, 1, 0]], [[0, 1, 0], [0, 0, 0]]])
    found = unpad_input(torch.arange(6).view(2, 3), used, unused)
    assert [x.tolist() for x in (found[0], found[2], found[4])] == [[0, 1, 3, 4], [0, 2, 4], [1, 2]]
    with pytest.raises(ValueError, match=r"attention_mask has shape \[2, 3\]; give \[2, 4\]"):
        unpad_input(torch.zeros(2, 4, 8), used)


def call_by_position(name, dtype, device, options, **plain_options):
    varlen, stacked = "varlen" in name, "qkv" in name
    sizes = {"queries": 40, "keys": 40, "kv_heads": 4} if stacked else {"queries": 40, "keys": 53}
    tensors = qkv(dtype, device, None if varlen else 2, **sizes)
    offsets = ints([0, 9, 40], device), ints([0, 9, 40] if stacked else [0, 20, 53], device)

    def run(q, k, v):
        if stacked:
            arguments = torch.stack([q, k, v], -3), *((offsets[0], 31) if varlen else ())
        else:
            arguments = (q, torch.stack([k, v], -3)) if "kv" in name else (q, k, v)
            arguments += (*offsets, 31, 33) if varlen else ()
        out, lse, weights = getattr(flash_attn, f"flash_attn_{name}")(*arguments, *options, True)
        assert weights is None
        return out, lse

    if varlen:
        plain_options |= {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
    assert_accurate(tensors, run, **plain_options)


@pytest.mark.parametrize("name", list(SIGNATURES)[:6])
def test_each_function_is_causal_from_the_bottom_right(device, name):
    options = 0.0, 0.2, True, (-1, -1), 0.0, None, False
    call_by_position(name, BF16, device, options, scale=0.2, causal=True)


@pytest.mark.parametrize("name", list(SIGNATURES)[:6])
def test_each_function_takes_a_window_a_cap_and_slopes(name):
    slopes = randn(4).abs()
    options = 0.0, None, False, torch.tensor([7, -5]), 3.0, slopes, True
    call_by_position(name, F32, "cpu", options, window=(7, -1), softcap=3.0, alibi_slopes=slopes)


def test_deterministic_may_be_none():
    tensors = qkv(F32, "cpu")
    out = flash_attn.flash_attn_func(**tensors, deterministic=None)
    assert torch.equal(out, onchip.attention(**tensors))


def test_dropout_follows_pytorchs_seed():
    tensors = qkv(F32, "cpu").values()
    torch.manual_seed(3)
    out = flash_attn.flash_attn_func(*tensors, 0.5)
    torch.manual_seed(3)
    assert torch.equal(out, onchip.attention(*tensors, dropout=0.5))


LAYOUTS = {
    "plain": lambda make, rows, length: (make(rows, length, 2, 64), make(rows, length, 2, 64)),
    "stacked": lambda make, rows, length: make(rows, length, 2, 2, 64).unbind(2),
    "gaps": lambda make, rows, length: make(rows, 2, length, 2, 64).unbind(1),
    "unlike": lambda make, rows, length: (
        make(rows, 2, length, 64).transpose(1, 2),
        make(rows, length, 2, 64),
    ),
}
ADDRESSES = {
    "first rows": (5, 24, {}),
    "chosen rows": (5, 24, {"cache_batch_idx": [4, 1]}),
    "left padding": (2, 24, {"cache_leftpad": [3, 0]}),
    "both": (5, 24, {"cache_batch_idx": [4, 1], "cache_leftpad": [5, 2]}),
    "pages": (5, 16, {"block_table": [[3, 0], [2, 4]]}),
    "odd pages": (5, 12, {"block_table": [[3, 0], [2, 4]]}),
    "large pages": (3, 512, {"block_table": [[2], [0]]}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("address", ADDRESSES)
def test_new_tokens_are_stored_and_attended_to(device, address, layout):
    rows, length, given = ADDRESSES[address]
    caches = LAYOUTS[layout](lambda *s: randn(*s, dtype=BF16, device=device), rows, length)
    expected = [cache.cpu().clone() for cache in caches]
    q, *new = (randn(2, 3, heads, 64, dtype=BF16, device=device) for heads in (4, 2, 2))
    starts, seen = [11, 21], ([], [])
    for index, start in enumerate(starts):
        row = given.get("cache_batch_idx", range(2))[index]
        table = torch.tensor(given["block_table"][index] if "block_table" in given else [row])
        positions = torch.arange(given.get("cache_leftpad", [0, 0])[index], start + 3)
        where = table[positions // length], positions % length
        for cache, tokens, sequences in zip(expected, new, seen, strict=True):
            cache[where[0][-3:], where[1][-3:]] = tokens[index].cpu()
            sequences.append(cache[where])
    keywords = {name: ints(x, device) for name, x in (given | {"cache_seqlens": starts}).items()}
    with no_waiting(device):
        found = flash_attn_with_kvcache(
            q, *caches, *new, **keywords, causal=True, return_softmax_lse=True
        )
    assert all(torch.equal(x.cpu(), y) for x, y in zip(caches, expected, strict=True))
    assert keywords["cache_seqlens"].tolist() == starts
    assert_attends(found, q, *seen)


def rotary_tables(positions, rotary_dim, dtype=F32, device="cpu"):
    frequencies = 1e4 ** (-torch.arange(0, rotary_dim, 2).double() / rotary_dim)
    angles = torch.arange(positions)[:, None] * frequencies
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (30, 30)}])
def test_queries_turn_by_their_own_positions_only_under_a_mask(options, interleaved):
    q, k, v = qkv(F32, "cpu", batch=1, queries=3, keys=3).values()
    k_cache, v_cache = randn(2, 1, 16, 2, 64)
    arguments = q, k_cache, v_cache, k, v, *rotary_tables(16, 32), 9, None, ints([2])
    out = flash_attn_with_kvcache(*arguments, rotary_interleaved=interleaved, **options)

    def turn(x):
        return rotate(x, 9, 32, interleaved=interleaved).float()

    torch.testing.assert_close(k_cache[0, 9:12], turn(k[0]))
    turned = turn(q[0]) if options else torch.cat([turn(row[None]) for row in q[0]])
    held = k_cache[:, 2:12], v_cache[:, 2:12]
    torch.testing.assert_close(out, plain(turned[None], *held, causal="causal" in options)[0])


def test_a_cache_is_full_by_default_and_gives_no_gradient():
    q, k, v = (x.requires_grad_() for x in qkv(F32, "cpu", queries=2, keys=9).values())
    options = {"softmax_scale": 0.3, "softcap": 2.0, "alibi_slopes": randn(2, 4).abs()}
    out = flash_attn_with_kvcache(q, k, v, **options)
    assert not out.requires_grad
    torch.testing.assert_close(out, flash_attn.flash_attn_func(q, k, v, **options))
    swapped = flash_attn_with_kvcache(q, k.flip(0), v.flip(0), cache_batch_idx=ints([1, 0]))
    torch.testing.assert_close(swapped, plain(q, k, v)[0])


def test_a_fixed_number_of_splits_fixes_the_bits():
    q, k, v = qkv(F32, "cpu", batch=9, queries=1, keys=2000, heads=1, kv_heads=1).values()
    together = flash_attn_with_kvcache(q, k, v, cache_seqlens=1999, num_splits=1)
    alone = flash_attn_with_kvcache(q[:1], k, v, cache_seqlens=1999, num_splits=1)
    assert torch.equal(together[:1], alone)


@pytest.mark.parametrize("page_size", [16, 512])
def test_packed_queries_over_pages(device, page_size):
    q = randn(5, 4, 64, dtype=BF16, device=device).requires_grad_()
    k, v = randn(2, 3, page_size, 2, 64, dtype=BF16, device=device)
    offsets = ints([0, 2, 5], device), ints([0, page_size + 4, page_size + 11], device)
    out, lse, _ = flash_attn_varlen_func(
        *(q, k, v, *offsets, 3, page_size + 4),
        causal=True,
        return_attn_probs=True,
        block_table=ints([[2, 0], [1, 0]], device),
    )
    held = ([torch.cat([x[2], x[0, :4]]), x[1, :7]] for x in (k, v))
    assert_attends((out.detach(), lse.detach()), q.detach().split([2, 3]), *held)
    with pytest.raises(onchip.UnsupportedError, match="block_table has no gradient"):
        out.sum().backward()


COS, SIN = rotary_tables(8, 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": 7}, "has room for 8"),
        ({"cache_seqlens": ints([0, 7])}, "has room for 8"),
        ({"cache_seqlens": ints([0, -1])}, "cache_seqlens is -1"),
        ({"cache_seqlens": None}, "no cache_seqlens"),
        ({"cache_seqlens": ints([1])}, r"cache_seqlens has shape \[1\]; give \[2\]"),
        ({"cache_leftpad": ints([0, 4])}, "cache_leftpad must be between"),
        ({"cache_batch_idx": ints([0, 2])}, "cache_batch_idx has 2 for sequence 1"),
        ({"cache_batch_idx": ints([0, -1])}, "cache_batch_idx has -1 for sequence 1"),
        ({"block_table": ints([[0, -1], [1, -1]]), "cache_seqlens": 7}, "block_table has -1"),
        ({"q": torch.ones(2, 2, 3, 64)}, "q has 3 heads"),
        ({"q": torch.ones(2, 2, 2, 32)}, "q has shape"),
        ({"cache_batch_idx": ints([0, 1]), "block_table": ints([[0], [1]])}, "cannot go with"),
        ({"v": None}, "only one of k and v"),
        ({"rotary_cos": COS[:7], "rotary_sin": SIN[:7]}, "at least 8 positions"),
        ({"rotary_cos": COS, "rotary_sin": SIN, "k": None, "v": None}, "give k and v"),
    ],
)
@pytest.mark.parametrize("axis", [0, 1], ids=["adjoining", "with-gaps"])
def test_a_refused_call_leaves_the_cache_alone(change, message, axis):
    caches = torch.zeros(2, 2, 8, 2, 64).unbind(axis)
    arguments = qkv(F32, "cpu", queries=2, keys=2) | {"cache_seqlens": 3} | change
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **arguments)
    assert not any(cache.any() for cache in caches)


@pytest.mark.parametrize(
    ("rows", "positions", "stored"),
    [
        ([[-1], [2], [3]], [[0], [0], [0]], {(2, 0): 2}),
        ([[0, 1], [2, -1]], [[-1, 8], [3, 4]], {(2, 3): 3}),
        ([[1], [0]], [[3, 4], [0, 1]], {(1, 3): 1, (0, 0): 3, (0, 1): 4}),
        ([[-1], [3]], [[0], [1]], {}),
        ([[0]], [[]], {}),
    ],
)
def test_tokens_with_no_place_are_left_out_unseen_by_the_host(device, rows, positions, stored):
    cache = randn(3, 2, 4, 1, 1, device=device)[:, 0]
    expected, rows, positions = cache.clone(), ints(rows, device), ints(positions, device).long()
    for place, value in stored.items():
        expected[place] = value
    new = torch.arange(1, positions.numel() + 1).view(*positions.shape, 1, 1).to(device, BF16)
    with no_waiting(device):
        flash_attn._pages.scatter([cache], [new], rows, positions)
    assert torch.equal(cache, expected)


@pytest.mark.parametrize("axis", [0, 1], ids=["adjoining", "with-gaps"])
def test_tokens_beyond_a_padded_row_overwrite_nothing(device, axis, monkeypatch):
    # As in compiled code, and as on a GPU.
    monkeypatch.setattr(flash_attn._cached, "is_visible", lambda _: False)
    caches = randn(2, 2, 8, 2, 64, dtype=BF16, device=device).unbind(axis)
    before = [cache.clone() for cache in caches]
    q, k, v = qkv(BF16, device, batch=1, queries=3, keys=3).values()
    places = {"cache_seqlens": ints([7], device), "cache_leftpad": ints([1], device)}
    is_refused = device == "cpu" and axis == 0
    with pytest.raises(ValueError, match="kv_lengths") if is_refused else contextlib.nullcontext():
        flash_attn_with_kvcache(q, *caches, k, v, **places)
    for cache, expected, new in zip(caches, before, (k, v), strict=True):
        if not is_refused:
            expected[0, 7] = new[0, 0]
        assert torch.equal(cache, expected)


@pytest.mark.parametrize("axis", [0, 1], ids=["adjoining", "with-gaps"])
@pytest.mark.parametrize("name", ["cache_batch_idx", "cache_leftpad", "cache_seqlens", "k"])
def test_types_that_would_wrap_around_are_refused(name, axis):
    arguments = qkv(F32, "cpu", queries=1, keys=1)
    arguments |= dict.fromkeys(["cache_batch_idx", "cache_leftpad", "cache_seqlens"], ints([1, 0]))
    arguments[name] = arguments[name].short()
    k_cache, v_cache = torch.zeros(2, 2, 8, 2, 64).unbind(axis)
    with pytest.raises(TypeError, match=f"{name} is torch.int16"):
        flash_attn_with_kvcache(k_cache=k_cache, v_cache=v_cache, **arguments)


@pytest.mark.parametrize("axis", [0, 1], ids=["adjoining", "with-gaps"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.skipif(torch.__version__ < "2.8", reason="older releases cannot index FP8")
def test_an_fp8_cache_saturates(device, dtype, axis):
    caches = torch.zeros(2, 2, 8, 2, 64, device=device).to(dtype).unbind(axis)
    q = randn(1, 1, 2, 64, dtype=BF16, device=device)
    places = {"cache_seqlens": 0, "cache_batch_idx": ints([1], device)}
    out = flash_attn_with_kvcache(q, *caches, q, torch.full_like(q, -7e4), **places)
    assert (out == torch.finfo(dtype).min).all()


def test_a_bad_block_table_of_packed_queries_is_named():
    q, (k, v) = randn(1, 2, 64), randn(2, 3, 24, 2, 64)
    with pytest.raises(ValueError, match="block_table has 3 for sequence 0"):
        flash_attn_varlen_func(q, k, v, ints([0, 1]), ints([0, 5]), 1, 5, block_table=ints([[3]]))


def decoding_step(device):
    q, k, v = qkv(BF16, device, queries=1, keys=1).values()
    tables, rows = rotary_tables(24, 32, BF16, device), ints([2, 0], device)

    def step(caches, lengths):
        return flash_attn_with_kvcache(q, *caches, k, v, *tables, lengths, rows, causal=True)

    return step, [randn(3, 24, 2, 64, dtype=BF16, device=device) for _ in "kv"]


@pytest.mark.skipif(torch.__version__ < "2.4", reason="operators need PyTorch 2.4")
def test_the_functions_compile_whole(device):
    step, caches = decoding_step(device)
    copies, lengths = [cache.clone() for cache in caches], ints([5, 9], device)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(caches, lengths), step(copies, lengths))
    assert all(map(torch.equal, caches, copies))
    packed = flash_attn.flash_attn_varlen_qkvpacked_func
    compiled = torch.compile(packed, fullgraph=True, dynamic=True, backend="eager")
    arguments = randn(40, 3, 2, 64, dtype=BF16, device=device), ints([0, 9, 40], device), 31
    assert torch.equal(compiled(*arguments, causal=True), packed(*arguments, causal=True))


def test_a_graph_replays_a_step_at_other_lengths(torch_cuda):
    step, caches = decoding_step("cuda")
    lengths = ints([5, 9], "cuda")
    graph, out = capture(lambda: step(caches, lengths))
    lengths += 4
    expected = step([cache.clone() for cache in caches], lengths)
    graph.replay()
    assert torch.equal(out, expected)
