"""The custom operators: opcheck, autocast, tensor subclasses, torch.func and tracing."""

import io
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", minversion="2.4")

from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import onchip
import onchip.torch
from reference import assert_accurate, attention, plain, qkv, randn

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SMALL = {"queries": 20, "keys": 33}
ROPE = onchip.Rope(64)


class Recorder(TorchDispatchMode):
    """Keeps the calls of onchip's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "onchip":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


class Boxed(torch.Tensor):
    """A subclass with no memory of its own."""

    def __new__(cls, inner):
        box = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        box.inner = inner
        return box

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Boxed, lambda box: box.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, Boxed, operator(*args, **kwargs))


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def causal(device):
    return attention(**qkv(BF16, device, **SMALL), causal=True, deterministic=True)


def packed(device):
    offsets = {"cu_seqlens_q": ints([0, 9, 20], device), "cu_seqlens_k": ints([0, 20, 33], device)}
    return attention(**qkv(BF16, device, batch=None, **SMALL), **offsets, causal=True)


def every_option(device):
    floats = {"bias": (20, 33), "sinks": (4,), "alibi_slopes": (4,)}
    arrays = {name: randn(*shape, dtype=F16, device=device) for name, shape in floats.items()}
    options = {"window": (9, 2), "softcap": 5.0, "mask": randn(33, device=device) > -1}
    return attention(**qkv(F16, device, **SMALL), **arrays, **options)


def dropout(device):
    return attention(**qkv(BF16, device, **SMALL), dropout=0.5)


def merge(device):
    outs, lses = randn(2, 1, 5, 4, 64, dtype=BF16, device=device), randn(2, 1, 4, 5, device=device)
    return onchip.merge(outs, lses)


def decode(device, format="int8"):
    q, k, v = qkv(BF16, device, queries=1, keys=5).values()
    caches = [
        onchip.QuantizedKv.zeros((4, 4, 2, 64), format, like=q)
        if format == "int8"
        else q.new_zeros(4, 4, 2, 64)
        for _ in "kv"
    ]
    where = {"page_table": ints([[3, 0], [1, 2]], device), "kv_lengths": ints([5, 5], device)}
    onchip.append_kv(*caches, k, v, **where, rope=ROPE)
    return onchip.attention(q, *caches, **where, causal=True, rope=ROPE)


@pytest.mark.parametrize("work", [causal, packed, every_option, dropout, merge, decode])
def test_the_operators_give_the_direct_results_and_pass_opcheck(device, work):
    def run():
        qkv(F32, "cpu")
        torch.manual_seed(0)
        return tree_leaves(work(device))

    direct = run()
    with Recorder() as recorder:
        assert all(map(torch.equal, run(), direct))
    assert len(recorder.calls) == (2 if work is decode else 1)
    for operator, args in recorder.calls:
        if work is not decode:
            args = tracked(operator, args)
        torch.library.opcheck(operator, args, test_utils=checks(work in (packed, merge, decode)))


def tracked(operator, args):
    """The same arguments, with a gradient asked of all that have one."""
    names = [argument.name for argument in operator._schema.arguments]
    return tuple(
        tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(), value)
        if name in ("q", "k", "v", "bias", "sinks", "outs", "lses")
        else value
        for name, value in zip(names, args, strict=True)
    )


def checks(slow):
    fast = "test_schema", "test_autograd_registration", "test_faketensor"
    return (*fast, "test_aot_dispatch_dynamic") if slow else fast


def test_the_backward_operator_passes_opcheck(device):
    q, k, v = (x.requires_grad_() for x in qkv(BF16, device, **SMALL).values())
    sinks = randn(4, device=device).requires_grad_()
    with Recorder() as recorder:
        onchip.attention(q, k, v, sinks=sinks, causal=True, deterministic=True).sum().backward()
    operator, args = recorder.calls[1]
    assert operator is torch.ops.onchip.attention_backward.default
    torch.library.opcheck(operator, tree_map_only(torch.Tensor, torch.Tensor.detach, args))


def test_a_layers_operators_pass_opcheck(device):
    x, w, weight = (randn(*shape, device=device) for shape in ((2, 5, 64), (24, 64), (64,)))
    x, packed = x.requires_grad_(), onchip.quantize(w, "int4")
    with Recorder() as recorder:
        outs = [
            onchip.linear(x, w),
            onchip.linear(x, packed),
            onchip.matmul(x, w.T),
            onchip.rms_norm(x, weight),
            *onchip.layer_norm(x, weight, weight, residual=x),
            *(function(x) for function in (onchip.softmax, onchip.silu)),
            *(function(x, x) for function in (onchip.swiglu, onchip.add, onchip.mul)),
            onchip.rope(x[:, :, None], range(5)),
        ]
        outs[1].sum().backward()
    calls = dict(recorder.calls)
    assert len(calls) == 12
    for operator, args in calls.items():
        if operator is not torch.ops.onchip.dequantize.default:
            args = args[0].detach().requires_grad_(), *args[1:]
        else:
            args = args[0].detach(), *args[1:]
        torch.library.opcheck(operator, args, test_utils=checks(slow=False))


def test_gradients_through_the_operators():
    extras = {"bias": randn(4, 1, 33), "sinks": randn(4), "window": (9, None), "scale": 0.2}

    def split(**arguments):
        with Recorder():
            return onchip.merge(*zip(attention(**arguments), strict=True))

    assert_accurate(qkv(F32, "cpu", **SMALL) | extras, split, window=(9, -1))


@pytest.mark.skipif(torch.__version__ < "2.5", reason="it came with PyTorch 2.5")
def test_selective_checkpointing_can_keep_attentions_results(monkeypatch):
    q, calls, native = randn(1, 9, 2, 8).requires_grad_(), [], onchip._native.attention
    monkeypatch.setattr(onchip._native, "attention", lambda *x: calls.append(x) or native(*x))

    def layer(q):
        return onchip.attention(q.sin(), q, q).cos().sum()

    def contexts():
        kept = [torch.ops.onchip.attention.default]
        return torch.utils.checkpoint.create_selective_checkpoint_contexts(kept)

    found = torch.autograd.grad(checkpoint(layer, q, use_reentrant=False, context_fn=contexts), q)
    assert len(calls) == 1
    torch.testing.assert_close(found, torch.autograd.grad(layer(q), q))


def test_plain_calls_stay_out_of_the_dispatcher():
    q, k, v = map(torch.nn.Parameter, qkv(F32, "cpu", **SMALL).values())
    with torch.autograd.profiler.profile() as profile:
        onchip.attention(q, k, v).sum().backward()
        decode("cpu")
        merge("cpu")
        with Recorder():
            merge("cpu")
    names = [event.name for event in profile.function_events if event.name.startswith("onchip")]
    assert set(names) == {"onchip::merge"}


@pytest.mark.parametrize("watched", [False, True])
def test_autocast_converts_q_k_and_v(device, watched):
    q, k, v = (x.requires_grad_() for x in qkv(F32, device, **SMALL).values())
    expected = onchip.attention(q.to(BF16), k.to(BF16), v.to(BF16), causal=True)
    with torch.autocast(device, BF16):
        if watched:
            with Recorder() as recorder, torch.autocast(device, enabled=False):
                onchip.attention(q, k, v, causal=True)
            operator, args = recorder.calls[0]
            out, _ = operator(q, k, v.to(F16).float().copy_(v), *args[3:])
        else:
            out = onchip.attention(q, k, v.to(BF16), causal=True)
    assert torch.equal(out, expected)
    assert torch.autograd.grad(out.sum(), q)[0].dtype == F32


def test_autocast_leaves_a_cache_alone():
    q, k, v = qkv(F32, "cpu", queries=1, keys=9).values()
    expected = onchip.attention(q.to(BF16), k, v, kv_lengths=[9, 4])
    with torch.autocast("cpu", BF16):
        assert torch.equal(onchip.attention(q, k, v, kv_lengths=[9, 4]), expected)
        assert onchip.attention(q, k, v, rope=ROPE).dtype == BF16


@pytest.mark.parametrize("name", ["q", "v", "bias", "cu_seqlens_k"])
def test_any_argument_may_be_a_wrapper_subclass(name):
    arguments = qkv(F32, "cpu", batch=None, **SMALL) | {"bias": randn(20, 33)}
    arguments |= {"cu_seqlens_q": [0, 9, 20], "cu_seqlens_k": torch.tensor([0, 20, 33])}
    out = onchip.attention(**arguments | {name: Boxed(arguments[name])})
    assert torch.equal(out.inner, onchip.attention(**arguments))


def test_meta_tensors_give_shapes_and_cannot_be_mixed_with_real_ones():
    q, k, v = qkv(BF16, "meta", **SMALL, dims=(64, 32)).values()
    out, lse = attention(q=q, k=k, v=v)
    assert (out.shape, lse.shape, lse.dtype, out.is_meta) == ((2, 20, 4, 32), (2, 4, 20), F32, True)
    with pytest.raises(ValueError, match="a tensor on meta beside one on cpu"):
        onchip.attention(torch.zeros_like(q, device="cpu"), k, v)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("biased", [False, True])
def test_gradients_for_each_sample(biased):
    q, k, v = randn(3, 2, 5, 4, 8), randn(2, 7, 3, 2, 8), randn(2, 7, 2, 8)
    options = {"causal": True} | ({"bias": randn(5, 7)} if biased else {})

    def gradients(attend):
        def loss(q, k, v):
            out, lse = attend(q=q, k=k, v=v, **options)
            if attend is attention:
                out, lse = onchip.merge([out], [lse])
            return out.square().sum() + lse.sum()

        return torch.vmap(torch.func.grad(loss, (0, 1, 2)), (0, 2, None))(q, k, v)

    torch.testing.assert_close(gradients(attention), gradients(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_derivatives_that_do_not_exist_are_refused():
    q, k, v = qkv(F32, "cpu", **SMALL).values()

    def loss(q):
        return onchip.attention(q, k, v).square().sum()

    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(loss, (q,), (q,))
    with pytest.raises(onchip.UnsupportedError, match="no second derivative"):
        torch.func.grad(lambda q: torch.func.grad(loss)(q).sum())(q)


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        return onchip.attention(q, k, v, causal=True, window=(5, 0))


def exported(module, tensors):
    queries, keys = (torch.export.Dim(name, min=2, max=999) for name in ("queries", "keys"))
    shapes = {1: queries}, {1: keys}, {1: keys}
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, tensors, dynamic_shapes=shapes), file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda f, x: make_fx(f)(*x), exported])
def test_a_trace_runs_on_other_tensors(trace):
    traced = trace(Layer(), tuple(qkv(F32, "cpu", **SMALL).values()))
    others = qkv(F32, "cpu", queries=7, keys=12).values()
    assert torch.equal(traced(*others), Layer()(*others))


def test_operators_take_the_calls_that_saved_programs_hold():
    frozen = (Path(__file__).parent / "frozen/operators-v1.txt").read_text().splitlines()
    assert len(frozen) == 18
    for old in map(torch._C.parse_schema, frozen):
        operator = getattr(torch.ops.onchip, old.name.removeprefix("onchip::")).default
        assert operator._schema.is_backward_compatible_with(old), old.name


def test_a_kv_cache_refuses_to_be_traced():
    cache = onchip.KvCache("f32", 2, 64, pages=4)
    sequence = cache.add_sequence()
    with pytest.raises(onchip.UnsupportedError, match="cannot be traced"):
        make_fx(lambda q: cache.attention(sequence, q))(randn(1, 1, 4, 64))


def test_limits_follow_an_operator_into_its_backward_pass():
    q = randn(1, 9, 2, 8).requires_grad_()
    with Recorder(), onchip.device_options(family="portable"):
        out = onchip.attention(q, q, q)
    out.sum().backward()
    assert onchip.last_report().family == "portable"


FRESH = """
import os, signal, torch, onchip
from torch._dynamo.testing import CompileCounterWithBackend
torch.set_num_threads(1)
counter, x = CompileCounterWithBackend("eager"), torch.randn(1, 300, 4, 64)
layer = torch.compile(lambda x: onchip.attention(x, x, x), fullgraph=True, backend=counter)
expected = layer(x)
import colorsys
assert torch.equal(onchip.attention(x, x, x), expected)
onchip.attention(*[x.numpy()] * 3)
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(int(not torch.equal(layer(x), expected)))
layer(x)
print(os.waitpid(child, 0)[1], counter.frame_count)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_the_first_call_may_be_a_compiled_one_and_it_survives_fork():
    child = subprocess.run([sys.executable, "-c", FRESH], capture_output=True, text=True)
    assert child.stdout.split() == ["0", "1"], child.stderr
