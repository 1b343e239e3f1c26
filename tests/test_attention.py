"""Results and gradients of every option, against float64."""

from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import onchip
from reference import assert_accurate, attention, plain, qkv, randn, results

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
OFFSETS = {"cu_seqlens_q": [0, 0, 1, 40, 70], "cu_seqlens_k": [0, 3, 3, 100, 133]}

OPTIONS = {
    "none": lambda dtype: {},
    "causal": lambda dtype: {"causal": True},
    "top-left": lambda dtype: {"causal": True, "align": "top-left"},
    "window": lambda dtype: {"window": (9, 4)},
    "open window": lambda dtype: {"window": (-1, 4), "align": "top-left"},
    "scale": lambda dtype: {"scale": -0.3},
    "softcap": lambda dtype: {"softcap": 2},
    "bias": lambda dtype: {"bias": randn(2, 4, 70, 133, dtype=dtype)},
    "broadcast f32 bias": lambda dtype: {"bias": randn(4, 1, 133)},
    "mask": lambda dtype: {"mask": randn(2, 1, 70, 133) > 2},
    "alibi": lambda dtype: {"alibi_slopes": randn(4).abs() / 8},
    "alibi by batch": lambda dtype: {"alibi_slopes": randn(2, 4).abs() / 8},
    "sinks": lambda dtype: {"sinks": randn(4, dtype=dtype) + 4},
}


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(option, dtype):
    assert_accurate(qkv(dtype, "cpu", dims=(40, 24)) | OPTIONS[option](dtype))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(70, 133), (300, 129), (1, 257)])
def test_causal(device, dtype, queries, keys):
    assert_accurate(qkv(dtype, device, queries=queries, keys=keys) | {"causal": True})


def test_options_combine(device):
    tensors = qkv(F16, device)
    options = {
        "align": "top-left",
        "window": (40, 20),
        "scale": 0.2,
        "softcap": 5.0,
        "bias": randn(1, 4, 70, 133, dtype=F16, device=device),
        "mask": randn(2, 1, 1, 133, device=device) > -1,
        "alibi_slopes": randn(4, device=device).abs() / 8,
        "sinks": randn(4, device=device),
    }
    assert_accurate(tensors | options)


def test_a_real_models_tensors(device):
    load_file = pytest.importorskip("safetensors.torch").load_file
    tensors = load_file(
        Path(__file__).parents[1] / "examples/smollm2-attention.safetensors", device
    )
    assert_accurate(tensors | {"causal": True})


@pytest.mark.parametrize("form", ["list", "numpy", "host int64", "int32", "int64", "mixed"])
def test_packed_batches_take_offsets_in_any_form(device, form):
    offsets = {name: torch.tensor(values) for name, values in OFFSETS.items()}
    offsets = {
        "list": lambda: OFFSETS,
        "numpy": lambda: {name: x.numpy() for name, x in offsets.items()},
        "host int64": lambda: offsets,
        "int32": lambda: {name: x.to(device, torch.int32) for name, x in offsets.items()},
        "int64": lambda: {name: x.to(device) for name, x in offsets.items()},
        "mixed": lambda: OFFSETS | {"cu_seqlens_q": offsets["cu_seqlens_q"].to(device)},
    }[form]()
    assert_accurate(qkv(BF16, device, batch=None) | offsets | {"causal": True})


def test_host_offsets_are_checked_on_every_device(device):
    with pytest.raises(ValueError, match="cu_seqlens_k falls from 100 to 3"):
        attention(
            **qkv(BF16, device, batch=None), cu_seqlens_q=[0, 9, 70], cu_seqlens_k=[0, 100, 3]
        )


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_axes(device, empty):
    assert_accurate(qkv(BF16, device, **{empty: 0}) | {"causal": True})


@pytest.mark.parametrize(
    "restride",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
        lambda x: torch.stack([x, x], -1)[..., 0],
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
        lambda x: x[:1].expand(x.shape),
    ],
    ids=["heads first", "sizes first", "every other", "one element in", "expanded"],
)
def test_any_strides(device, restride):
    tensors = {name: restride(x) for name, x in qkv(BF16, device).items()}
    assert assert_accurate(tensors | {"causal": True})["out"].is_contiguous()


def test_a_lazily_negated_tensor_is_read_with_its_sign():
    q, k, v = qkv(F32, "cpu").values()
    negated = torch.complex(v, v).conj().imag
    assert negated.is_neg()
    assert torch.equal(onchip.attention(q, k, negated), onchip.attention(q, k, -v))


def kept_weights(device, **options):
    """Reads dropout's pattern out through values that are an identity matrix."""
    q, k, _ = qkv(BF16, device, keys=64).values()
    v = torch.eye(64, dtype=BF16, device=device)[None, :, None].expand(k.shape).contiguous()
    return onchip.attention(q * 0, k, v, dropout=0.25, **options).transpose(1, 2).cpu() > 0


def test_dropout_matches_plain_attention_with_the_same_pattern(device):
    kept = kept_weights(device, seed=7)
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert torch.equal(kept, kept_weights("cpu", seed=7))
    assert torch.equal(kept, kept_weights(device, seed=torch.tensor(7, device=device)))
    assert not torch.equal(kept, kept_weights(device, seed=8))
    assert_accurate(
        qkv(BF16, device, keys=64),
        lambda **tensors: attention(**tensors, dropout=0.25, seed=7),
        weight_gain=kept / 0.75,
    )


def test_dropout_follows_pytorchs_seed(device):
    torch.manual_seed(3)
    first, second = kept_weights(device), kept_weights(device)
    torch.manual_seed(3)
    assert torch.equal(kept_weights(device), first)
    assert not torch.equal(first, second)


def in_parts(q, k, v, causal=False):
    """Attention over three ranges of keys, one of them empty, merged."""
    parts = [
        attention(q=q, k=k[:, keys], v=v[:, keys], causal=causal and keys.stop is None)
        for keys in (slice(0, 50), slice(50, 50), slice(50, None))
    ]
    return onchip.merge(*zip(*parts, strict=True))


@pytest.mark.parametrize("causal", [False, True])
def test_merged_parts_equal_the_whole(device, causal):
    assert_accurate(qkv(BF16, device) | {"causal": causal}, in_parts)


def test_merged_parts_equal_the_whole_in_f32():
    assert_accurate(qkv(F32, "cpu"), in_parts)


def test_merging_parts_that_saw_nothing_gives_no_nan(device):
    outs = torch.zeros(2, 5, 4, 64, dtype=BF16, device=device, requires_grad=True)
    lses = torch.full((2, 4, 5), -torch.inf, device=device, requires_grad=True)
    out, lse = onchip.merge(outs, lses)
    assert not out.any()
    assert lse.isneginf().all()
    seeds = torch.ones_like(out), torch.ones_like(lse)
    assert not any(g.any() for g in torch.autograd.grad((out, lse), (outs, lses), seeds))


def test_the_reference_agrees_with_pytorch_and_with_finite_differences():
    tensors = qkv(torch.float64, "cpu", 1, 3, 4, 2, 1, (3, 2))
    theirs = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in tensors.values()), is_causal=True, enable_gqa=True
    )
    ours = results(plain, tensors | {"causal": True, "align": "top-left"}, backward=False)
    torch.testing.assert_close(ours["out"], theirs.transpose(1, 2))
    leaves = [x.double().requires_grad_() for x in (*tensors.values(), randn(3, 4), randn(2))]
    assert torch.autograd.gradcheck(
        lambda q, k, v, bias, sinks: plain(q, k, v, bias=bias, sinks=sinks, softcap=2), leaves
    )
