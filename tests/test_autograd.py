"""How attention fits in with the rest of PyTorch."""

import pytest

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import onchip
from onchip import _native
from reference import assert_accurate, attention, qkv, randn

BF16, F32 = torch.bfloat16, torch.float32


def leaves(dtype=F32, device="cpu", **sizes):
    return [x.requires_grad_() for x in qkv(dtype, device, **sizes).values()]


def test_a_gradient_with_no_strides_equals_a_dense_one(device):
    tensors = leaves(BF16, device)
    out = onchip.attention(*tensors, causal=True, deterministic=True)
    dense = torch.autograd.grad(out, tensors, torch.ones_like(out), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), tensors), dense, atol=0.01, rtol=0.02)


def test_a_loss_of_lse_alone(device):
    q, k, v = leaves(F32, device)
    out, lse = onchip.attention(q, k, v, causal=True, return_lse=True)
    alone = torch.autograd.grad(lse.sum(), (q, k, v), retain_graph=True)
    torch.testing.assert_close(alone, torch.autograd.grad(lse.sum() + 0 * out.sum(), (q, k, v)))
    assert alone[0].any()
    assert not alone[2].any()


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
def test_one_tracked_argument_is_enough(name):
    arguments = qkv(F32, "cpu") | {"bias": randn(70, 133), "sinks": randn(4)}
    onchip.attention(
        **arguments | {name: arguments[name].requires_grad_()}
    ).square().sum().backward()
    assert arguments[name].grad.any()


def test_nothing_is_tracked_without_need():
    tensors = leaves()
    assert not onchip.attention(*(x.detach() for x in tensors)).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not onchip.attention(*tensors).requires_grad


def test_changing_an_input_before_backward_is_noticed():
    q, k, v = leaves()
    mask = randn(70, 133) > 0
    out = onchip.attention(q, k, v, mask=mask)
    mask.fill_(True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropouts_pattern(device, reentrant):
    def gradients(run):
        tensors = leaves(BF16, device)
        torch.manual_seed(0)
        run(lambda *x: onchip.attention(*x, dropout=0.5), *tensors).sum().backward()
        return [x.grad for x in tensors]

    direct = gradients(lambda layer, *x: layer(*x))
    again = gradients(lambda layer, *x: checkpoint(layer, *x, use_reentrant=reentrant))
    torch.testing.assert_close(again, direct, atol=0.02, rtol=0.02)


def test_pytorchs_deterministic_switch_is_honoured(device, monkeypatch):
    asked, backward = [], _native.attention_backward

    def spy(queue, inputs, options, *rest):
        asked.append(options[-1])
        return backward(queue, inputs, options, *rest)

    monkeypatch.setattr(_native, "attention_backward", spy)
    tensors = leaves(BF16, device, queries=600, keys=600)
    out = onchip.attention(*tensors, causal=True)
    d_out = torch.randn_like(out)
    torch.autograd.grad(out, tensors, d_out, retain_graph=True)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [torch.autograd.grad(out, tensors, d_out, retain_graph=True) for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked == [False] + [True] * 5
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


def test_a_gradient_of_alibi_slopes_is_refused():
    slopes = torch.ones(4, requires_grad=True)
    with pytest.raises(onchip.UnsupportedError, match="alibi_slopes requires a gradient"):
        onchip.attention(*leaves(), alibi_slopes=slopes)
    with torch.no_grad():
        assert onchip.attention(*leaves(), alibi_slopes=slopes).isfinite().all()


def test_a_gradient_of_the_scale_is_refused():
    with pytest.raises(TypeError, match="scale requires a gradient"):
        onchip.attention(*leaves(), scale=torch.tensor(0.1, requires_grad=True))


def test_a_second_derivative_is_refused_and_not_taken_as_zero():
    q, k, v = leaves()
    (d_q,) = torch.autograd.grad(onchip.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(onchip.UnsupportedError, match="no second derivative"):
        (q.sum() + d_q.square().sum()).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_forward_mode_is_refused_and_not_taken_as_zero():
    q, k, v = qkv(F32, "cpu").values()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        onchip.attention(forward_ad.make_dual(q, torch.ones_like(q)), k, v)


@pytest.mark.parametrize("before", [0, 2])
def test_a_gradient_that_autograd_knows_to_be_zero(device, before):
    q, k, v = (x.requires_grad_() for x in qkv(F32, device).values())
    out = onchip.attention(q, k, v)
    torch.cat([out.detach()[:before], out]).sgn().sum().backward()
    assert not any(x.grad.any() for x in (q, k, v))


def test_a_view_of_freed_memory_is_refused(device):
    q, k, v = qkv(F32, device).values()
    k = torch.stack([k, k])[1]
    k.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="k has no memory"):
        onchip.attention(q, k, v)


@pytest.mark.filterwarnings("error:Dynamo")
def test_compiled_code_can_call_it():
    @torch.compile(backend="aot_eager")
    def layer(q, k, v, **options):
        out, lse = attention(q=q * 1, k=k, v=v, **options)
        return onchip.merge([out * 1], [lse])

    assert_accurate(qkv(F32, "cpu"), layer)
    assert_accurate(qkv(F32, "cpu", keys=9), layer, backward=False)
    for split in (5, 9):
        offsets = {"cu_seqlens_q": [0, split, 70], "cu_seqlens_k": torch.tensor([0, split, 133])}
        assert_accurate(qkv(F32, "cpu", batch=None) | offsets | {"window": (split, 0)}, layer)


@pytest.mark.parametrize(
    ("convert", "error", "message"),
    [
        (lambda x: x.double(), TypeError, "q is torch.float64.*convert it"),
        (lambda x: x.to("meta"), ValueError, "on meta beside|need PyTorch 2.4"),
        (lambda x: x.to_sparse(), TypeError, "q is not a plain strided tensor"),
        (lambda x: x.numpy(), TypeError, "k is a Tensor, but .* is a NumPy array"),
    ],
)
def test_tensors_that_cannot_be_read_are_refused(convert, error, message):
    q, k, v = qkv(F32, "cpu").values()
    with pytest.raises(error, match=message):
        onchip.attention(convert(q), k, v)
