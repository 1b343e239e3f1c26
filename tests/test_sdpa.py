"""`onchip.torch.scaled_dot_product_attention` against PyTorch's own."""

import pytest

torch = pytest.importorskip("torch", minversion="2.5")

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as theirs

import onchip
from onchip.torch import scaled_dot_product_attention as ours
from reference import assert_close_to, randn

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


def assert_same(tensors, function=ours, **options):
    """Compares the output and every gradient with PyTorch's in float64."""

    def run(function, tensors):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        with sdpa_kernel(SDPBackend.MATH):
            out = function(*leaves, **options)
        d_out = (torch.arange(out.numel()) % 7 - 3).view(out.shape).to(out)
        found = torch.autograd.grad(out, [x for x in leaves if x.requires_grad], d_out)
        return out.detach(), *found

    wide = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in tensors]
    rough = run(theirs, [x.cpu() for x in tensors])
    for results in zip(run(function, tensors), run(theirs, wide), rough, strict=True):
        assert results[0].dtype == results[2].dtype
        assert_close_to("d_any", *results)


@pytest.mark.parametrize("tokens_first", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_the_causal_rule_is_top_left_and_the_layout_follows_the_query(
    device, tokens_first, kv_heads
):
    shapes = (2, 4, 20, 64), (2, kv_heads, 33, 64), (2, kv_heads, 33, 64)
    tensors = [randn(*shape, dtype=BF16, device=device) for shape in shapes]
    if tokens_first:
        tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    options = {"is_causal": True, "enable_gqa": kv_heads < 4, "scale": 0.1}
    assert_same(tensors, **options)
    assert ours(*tensors, **options).stride() == tensors[0].stride()


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "grouped"),
    [
        ((), (), (), (), False),
        ((3,), (3,), (3,), (3,), False),
        ((2, 3), (3,), (), (2, 1), False),
        ((1, 1), (2, 3), (2, 3), (3,), False),
        ((2, 3), (1, 1), (2, 3), None, False),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4), (2, 1, 1), False),
        ((2, 1, 4), (3, 2), (2, 3, 2), (1, 4), True),
        ((2, 6), (2, 2), (2, 3), None, True),
        ((0, 3), (0, 3), (0, 3), None, False),
    ],
)
@pytest.mark.parametrize("boolean", [False, True])
def test_broadcasting(q, k, v, mask, grouped, boolean):
    tensors = [randn(*q, 5, 8), randn(*k, 7, 8), randn(*v, 7, 6)]
    if mask is not None:
        tensors.append(randn(*mask, 5, 7) > 0 if boolean else randn(*mask, 1, 7))
    assert_same(tensors, enable_gqa=grouped)


def test_a_row_with_no_key_gives_zeros_and_a_mask_joins_the_causal_rule():
    q, k, v = randn(3, 1, 2, 4, 8)
    mask = torch.tensor([False, True, True, True])
    out = ours(q, k, v, mask, is_causal=True)
    torch.testing.assert_close(out, theirs(q, k, v, mask.expand(4, 4).tril()))
    assert not out[:, :, 0].any()


def test_a_row_hidden_by_the_lowest_float_spoils_no_gradient(device):
    mask = torch.zeros(20, 20, device=device)
    mask[0] = mask[:, 0] = torch.finfo(F32).min
    q, k, v = randn(3, 1, 2, 20, 64, device=device).requires_grad_()
    torch.testing.assert_close(ours(q, k, v, mask)[:, :, 0], v.mean(2))
    outs = [function(q, k, v, mask)[:, :, 1:] for function in (ours, theirs)]
    gradients = [torch.autograd.grad(out.square().sum(), (q, k, v)) for out in outs]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_dropout_keeps_the_mean_and_may_drop_everything():
    q, v = torch.zeros(8, 4, 64, 8), torch.ones(8, 4, 64, 8)
    out = ours(q, q, v, None, 0.25)
    assert out.mean().item() == pytest.approx(1, abs=0.01)
    assert out.std().item() == pytest.approx((0.25 / 0.75 / 64) ** 0.5, rel=0.1)
    assert not ours(q, q, v, dropout_p=1.0).any()


def test_pytorchs_causal_biases():
    from torch.nn.attention import bias

    q, (k, v) = randn(1, 2, 3, 8), randn(2, 1, 2, 5, 8)
    for make, diagonal in ((bias.causal_upper_left, 0), (bias.causal_lower_right, 2)):
        mask = torch.ones(3, 5, dtype=torch.bool).tril(diagonal)
        torch.testing.assert_close(ours(q, k, v, make(3, 5)), theirs(q, k, v, mask))
    with pytest.raises(ValueError, match=r"was made for \[5, 5\]"):
        ours(q, k, v, bias.causal_lower_right(5, 5))


def test_jagged_tensors():
    values, offsets = randn(3, 9, 2, 8).requires_grad_(), torch.tensor([0, 2, 9])
    nested = [torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2) for x in values]
    found = ours(*nested, is_causal=True).transpose(1, 2).values()
    parts = [theirs(*x.transpose(1, 2), is_causal=True) for x in values.split([2, 7], 1)]
    expected = torch.cat(parts, 1).transpose(0, 1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), values) for x in (found, expected)))
    with pytest.raises(onchip.UnsupportedError, match="no attn_mask"):
        ours(*nested, torch.ones(1))
    other = torch.nested.nested_tensor_from_jagged(values[2], torch.tensor([0, 6, 9]))
    with pytest.raises(ValueError, match="differ in their sequences' lengths"):
        ours(*nested[:2], other.transpose(1, 2))


def test_it_compiles_whole():
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="eager")
    assert_same([randn(2, 3, 5, 8), randn(2, 3, 7, 8), randn(2, 3, 7, 8)], compiled, is_causal=True)
    assert_same([randn(2, 3, 4, 5, 8), randn(4, 7, 8), randn(7, 8), randn(2, 1, 1, 5, 7)], compiled)


@pytest.mark.parametrize(
    ("k", "mask", "message"),
    [
        ((2, 2, 7, 8), None, "enable_gqa=True"),
        ((3, 4, 7, 8), None, "do not broadcast"),
        ((2, 4, 7, 8), (3, 1, 5, 7), "attn_mask has shape"),
        ((2, 4, 7, 8), (1, 2, 4, 5, 7), "attn_mask has shape"),
        ((8,), None, r"key has shape \[8\]"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(k, mask, message):
    with pytest.raises(ValueError, match=message):
        ours(randn(2, 4, 5, 8), randn(*k), randn(*k), mask and randn(*mask))
