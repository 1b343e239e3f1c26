"""Quantised keys and values, FP8 tensors and their scales."""

import io
import pickle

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
    sequences,
    shuffled_table,
    slots,
)
from onchip import QuantizedKv
from reference import no_waiting, plain, qkv, randn

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FORMATS = ["int8", "int4", "fp8", "int16", "fp8-e5m2"]
CAUSAL = {"causal": True, "return_lse": True}


@pytest.mark.parametrize("size", [SIZE, 100])
@pytest.mark.parametrize("format", FORMATS)
def test_quantizing_loses_no_more_than_rounding_must(device, format, size):
    x = randn(2, 50, 3, size, device=device)
    held = QuantizedKv.quantize(x, format)
    assert (held.shape, held.format, held.head_dim) == (x.shape, format, size)
    back = held.dequantize()
    assert (back.shape, back.dtype, back.device) == (x.shape, F32, x.device)
    assert relative_error(back, x.cpu()) < STORAGE_ERRORS[format]
    assert torch.equal(QuantizedKv.quantize(x[1], format).dequantize(), held[1].dequantize())


def test_codes_mean_what_the_documentation_says():
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(32)] for i in range(32)])
    codes, scales = torch.arange(32, dtype=torch.int8) - 9, torch.tensor([0.5, -3.0], dtype=BF16)
    expected = {
        "int16": (codes.short(), scales[:1], codes * 0.5),
        "int8": (codes, scales[:1], signs @ (codes * 0.5) / 32**0.5),
        "int4": (
            torch.full((16,), 0x72, dtype=torch.uint8),
            scales,
            signs @ (torch.tensor([2.0, 7.0] * 16) * 0.5 - 3) / 32**0.5,
        ),
    }
    for format, (*parts, values) in expected.items():
        torch.testing.assert_close(QuantizedKv(*parts, format, 30).dequantize(), values[:30])


def check_paged_format(device, format, dtype, sizes):
    lengths = [300, 1, 37]
    table, pages = shuffled_table(lengths, 16)
    new = [torch.cat(sequences(lengths, dtype=dtype, size=size)).to(device) for size in sizes]
    cache = [QuantizedKv.zeros((pages, 16, KV_HEADS, n), format, like=new[0]) for n in sizes]
    for held in cache:
        held.scales.fill_(torch.nan)
        held.codes.view(torch.uint8).fill_(255)
    where = {"page_table": table.to(device), "kv_lengths": torch.tensor(lengths, device=device)}
    onchip.append_kv(*cache, *new, cu_seqlens=[0, 300, 301, 338], **where)
    stored = [
        [floats[slots(row, length, 16)] for row, length in zip(table, lengths, strict=True)]
        for floats in (held.dequantize().cpu() for held in cache)
    ]
    for found, x in zip(stored, new, strict=True):
        assert relative_error(torch.cat(found), x.cpu()) < STORAGE_ERRORS[format]
    q = randn(3, 1, HEADS, sizes[0], dtype=dtype, device=device)
    assert_attends(onchip.attention(q, *cache, **where, **CAUSAL), q, *stored)


@pytest.mark.parametrize("format", FORMATS[:3])
def test_attention_sees_the_dequantized_pages(device, format):
    check_paged_format(device, format, BF16, (SIZE, SIZE))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_with_odd_head_sizes(format):
    check_paged_format("cpu", format, F32, (100, 40))


def test_numpy_gives_the_same_as_pytorch():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    q, k, v = qkv(F32, "cpu").values()
    for format in FORMATS:
        theirs = [QuantizedKv.quantize(x, format) for x in (k, v)]
        ours = [QuantizedKv.quantize(x.numpy(), format) for x in (k, v)]
        assert np.array_equal(ours[0].dequantize(), theirs[0].dequantize())
        assert np.array_equal(onchip.attention(q.numpy(), *ours), onchip.attention(q, *theirs))
    codes = [x.to(E4M3) for x in (q, k, v)]
    out = onchip.attention(
        *(x.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn) for x in codes)
    )
    assert out.dtype == ml_dtypes.bfloat16
    assert np.array_equal(out.astype(np.float32), onchip.attention(*codes).float())


def scaled(codes, scale):
    """The float64 that FP8 stands for, given a scale that broadcasts to the KV heads."""
    scale = torch.as_tensor(scale).cpu().expand(len(codes), KV_HEADS)
    return (
        codes.cpu().double()
        * scale.repeat_interleave(codes.shape[2] // KV_HEADS, 1)[:, None, :, None]
    )


@pytest.mark.parametrize("form", ["numbers", "tensors"])
def test_fp8_attention_with_scales(device, form):
    codes = {name: (x * 32).to(E4M3) for name, x in qkv(F32, device, queries=200, keys=333).items()}
    scales = [0.02, 0.04, 0.3]
    if form == "tensors":
        scales = [torch.tensor(x, device=device) for x in (0.02, [0.04, 0.01], [[0.3], [2.0]])]
    keywords = dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))
    with no_waiting(device):
        out, lse = onchip.attention(**codes, **keywords, **CAUSAL)
    exact = list(map(scaled, codes.values(), scales))
    assert out.dtype == BF16
    if device == "cpu":
        assert_attends((out, lse), *exact)
    else:
        # Rounding the weights to E4M3, as its tensor cores need, costs about 0.027.
        right, right_lse = plain(*exact, causal=True)
        assert max(map(relative_error, out, right)) < 0.04
        torch.testing.assert_close(lse.cpu().double(), right_lse, atol=0.03, rtol=0)


def test_fp8_queries_can_give_float16():
    codes = [x.to(E4M3) for x in qkv(F32, "cpu").values()]
    found = onchip.attention(*codes, out_dtype=F16, **CAUSAL)
    assert found[0].dtype == F16
    assert_attends(found, *codes)
    with pytest.raises(TypeError, match="of f16 or bf16"):
        onchip.attention(*codes, out_dtype=F32)


def check_fp8_cache(device, dtype, format):
    q, k, v = qkv(BF16, device, queries=1).values()
    scales = {"k_scale": 0.25, "v_scale": torch.tensor([0.02, 0.5], device=device)}
    cache = torch.zeros(2, *k.shape, dtype=torch.uint8, device=device).view(dtype).unbind()
    onchip.append_kv(*cache, k, v, **scales)
    stored = list(map(scaled, cache, scales.values()))
    for found, x in zip(stored, (k, v), strict=True):
        assert relative_error(found, x.cpu()) < STORAGE_ERRORS[format]
    assert_attends(onchip.attention(q, *cache, **scales, **CAUSAL), q, *stored)


def test_an_e4m3_cache_with_a_scale_for_the_whole_tensor(device):
    check_fp8_cache(device, E4M3, "fp8")


def test_an_e5m2_cache_with_a_scale_for_the_whole_tensor():
    check_fp8_cache("cpu", E5M2, "fp8-e5m2")


X = torch.zeros(1, 4, 2, 64)


def test_it_pickles_and_a_pickle_of_the_first_release_still_loads():
    held = QuantizedKv.quantize(randn(3, 2, 40), "int4")
    assert torch.equal(pickle.loads(pickle.dumps(held)).dequantize(), held.dequantize())
    assert held.__reduce__() == (QuantizedKv, (held.codes, held.scales, "int4", 40))

    # The arrays are their own library's to pickle, so the sample only names them.
    class Frozen(pickle.Unpickler):
        def persistent_load(self, name):
            return getattr(held, name)

    frozen = io.BytesIO(b"conchip\nQuantizedKv\n(Pcodes\nPscales\nVint4\nI40\ntR.")
    assert torch.equal(Frozen(frozen).load().dequantize(), held.dequantize())


HELD = QuantizedKv.zeros(X.shape, "int8", like=X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: QuantizedKv.quantize(X, "int3"), ValueError, "unknown KV format"),
        (lambda: QuantizedKv.quantize(X, "bf16"), ValueError, "use a plain array"),
        (lambda: QuantizedKv.quantize(X[0, 0], "int8"), ValueError, r"x has shape \[2, 64\]"),
        (lambda: QuantizedKv.zeros((4, -1), "int8", like=X), ValueError, "give at least 0"),
        (lambda: QuantizedKv.zeros((4, 0), "int8", like=X), ValueError, "head_dim is 0"),
        (lambda: QuantizedKv(HELD.codes, HELD.scales, "int4", 64), TypeError, "codes is i8"),
        (
            lambda: QuantizedKv(HELD.codes, HELD.scales, "int8", 65),
            ValueError,
            r"need \[1, 4, 2, 96",
        ),
        (lambda: QuantizedKv(HELD.codes, HELD.scales.float(), "int8", 64), TypeError, "are bf16"),
        (lambda: HELD[..., :32], ValueError, "codes has shape"),
        (lambda: onchip.attention(X, HELD, X), TypeError, "store them alike"),
        (lambda: onchip.attention(X.numpy(), HELD, HELD), TypeError, "first array is a NumPy"),
        (lambda: onchip.attention(X, HELD.codes, HELD.codes), TypeError, "k is i8"),
        (lambda: onchip.attention(X.to(E5M2), X, X), TypeError, "q is fp8-e5m2"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
