"""Whole graphs under torch.compile."""

import pytest

torch = pytest.importorskip("torch", minversion="2.4")

from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import onchip
from reference import assert_accurate, attention, capture, qkv, randn

BF16, F32 = torch.bfloat16, torch.float32
# PyTorch 2.4 cannot guard on a power of a dynamic size.
POWERS = torch.__version__ >= "2.5"


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def in_two_parts(q, k, v):
    half = k.shape[1] // 2
    parts = [attention(q=q * 1, k=k[:, s], v=v[:, s]) for s in (slice(half), slice(half, None))]
    return onchip.merge([out for out, _ in parts], [lse for _, lse in parts])


def test_one_graph_serves_every_length():
    def layer(q, k, v, window, bias, sinks):
        options = {"causal": q.shape[1] > 1, "scale": q.shape[-1] ** -0.5 if POWERS else None}
        return attention(q=q, k=k, v=v, window=window, bias=bias, sinks=sinks, **options)

    compiled = whole(layer, dynamic=True)
    for batch, queries, keys, left in ((3, 20, 33, 7), (5, 9, 41, 11)):
        extras = {"window": (left, 0), "bias": randn(queries, keys), "sinks": randn(4)}
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_accurate(qkv(F32, "cpu", batch, queries, keys) | extras, compiled)


def test_one_graph_of_a_whole_block_serves_every_length():
    weight, w, packed = randn(32), randn(96, 32), onchip.quantize(randn(64, 32), "int8")

    def block(x, positions):
        q, k, v = onchip.linear(onchip.rms_norm(x, weight), w).unflatten(2, (3, 4, 8)).unbind(2)
        q, k = onchip.rope(q, positions), onchip.rope(k, positions)
        out = onchip.attention(q, k, v, causal=True).flatten(2)
        out, x = onchip.layer_norm(out, weight, None, residual=x)
        return onchip.add(x, onchip.swiglu(*onchip.linear(out, packed).chunk(2, -1)))

    compiled = whole(block, dynamic=True)
    for batch, tokens in ((2, 9), (5, 13)):
        x, positions = randn(batch, tokens, 32).requires_grad_(), torch.arange(tokens)
        with torch._dynamo.config.patch(error_on_recompile=True):
            outs = [run(x, positions) for run in (compiled, block)]
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in outs))


def test_inductor_compiles_attention_and_merge(device):
    compiled = whole(in_two_parts, "inductor")
    tensors = [x.requires_grad_() for x in qkv(BF16, device, queries=20, keys=40).values()]
    results = []
    for layer in (compiled, in_two_parts):
        with torch.set_grad_enabled(device == "cuda"):
            out, lse = layer(*tensors)
        results.append(
            (out, lse, *(torch.autograd.grad(out.sum(), tensors) if out.grad_fn else ()))
        )
    torch.testing.assert_close(*results, atol=0.03, rtol=0.03)


def test_offsets_may_be_lists_or_tensors(device):
    compiled = whole(attention, dynamic=True)
    for split in (5, 9):
        keys = torch.tensor([0, split, 33], device=device)
        offsets = {"cu_seqlens_q": [0, split, 20], "cu_seqlens_k": keys, "causal": True}
        assert_accurate(qkv(BF16, device, None, 20, 33) | offsets, compiled)


def test_bad_input_gets_the_usual_error():
    q, k, v = qkv(F32, "cpu", heads=3).values()
    with pytest.raises(ValueError) as direct:
        onchip.attention(q, k, v)
    with pytest.raises(ValueError) as compiled:
        whole(onchip.attention)(q, k, v)
    assert str(compiled.value).startswith(str(direct.value))


def test_autocast(device):
    q, k, v = qkv(F32, device).values()

    def layer(q, k, v):
        with torch.autocast(device, BF16):
            return onchip.attention(q, k, v.to(BF16), causal=True)

    out = whole(layer)(q.requires_grad_(), k, v)
    assert torch.equal(out, layer(q, k, v))
    assert (out.dtype, torch.autograd.grad(out.sum(), q)[0].dtype) == (BF16, F32)


def test_a_checkpointed_layer_drops_the_same_weights_again(device):
    q, k, v = qkv(BF16, device, keys=64, kv_heads=4).values()
    v = v.copy_(torch.eye(64)[None, :, None]).requires_grad_()

    @whole
    def layer(v):
        return checkpoint(lambda v: onchip.attention(q, k, v, dropout=0.5), v, use_reentrant=False)

    outs = [layer(v), layer(v)]
    for out in outs:
        # Out holds the weights that forward kept; d_v sums the ones that backward kept.
        (d_v,) = torch.autograd.grad(out.sum(), v)
        sums = out.float().sum(1).transpose(1, 2)
        torch.testing.assert_close(d_v[..., 0].float(), sums, atol=0.02, rtol=0.02)
    assert not torch.equal(outs[0] > 0, outs[1] > 0)


@pytest.mark.parametrize("seed", [2**64 - 1, 2**63])
def test_a_seed_keeps_all_its_bits(seed):
    def layer(q, k, v):
        return onchip.attention(q, k, v, dropout=0.5, seed=seed)

    tensors = qkv(F32, "cpu").values()
    assert torch.equal(whole(layer, "eager")(*tensors), layer(*tensors))


@pytest.mark.parametrize("format", ["bf16", "int8"])
def test_a_decoding_step_writes_its_cache(device, format):
    rope, table = onchip.Rope(64), torch.tensor([[3, 0], [1, 2]], device=device)

    def step(caches, q, k, v, lengths):
        where = {"page_table": table, "kv_lengths": lengths, "rope": rope}
        onchip.append_kv(*caches, k, v, **where, k_scale=0.5)
        return onchip.attention(q, *caches, **where, k_scale=0.5, causal=True)

    def decode(step):
        q, k, v = qkv(BF16, device, queries=6, keys=6).values()
        if format == "bf16":
            caches = [q.new_zeros(4, 4, 2, 64) for _ in "kv"]
        else:
            caches = [onchip.QuantizedKv.zeros((4, 4, 2, 64), format, like=q) for _ in "kv"]
        tokens = [[x[:, [index]] for x in (q, k, v)] for index in range(6)]
        lengths = [torch.full((2,), index + 1, device=device) for index in range(6)]
        return torch.stack([step(caches, *x, n) for x, n in zip(tokens, lengths, strict=True)])

    assert torch.equal(decode(whole(step)), decode(step))


def test_a_page_table_may_be_ragged_lists():
    q, k, v = qkv(F32, "cpu", queries=1, keys=4).values()

    def layer(q):
        return onchip.attention(q, k, v, page_table=[[1, 0], [0]], kv_lengths=[7, 2])

    assert torch.equal(whole(layer, "eager")(q), layer(q))


def test_a_compiled_layer_follows_the_stream_and_replays_in_a_graph(torch_cuda):
    q, k, v = qkv(BF16, "cuda").values()
    layer = whole(lambda: onchip.attention(q, k, v, causal=True))
    graph, out = capture(layer)
    v.normal_()
    expected = onchip.attention(q, k, v, causal=True)
    graph.replay()
    assert torch.equal(out, expected)
    values = v.clone()
    v.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        v.copy_(values)
        out = layer()
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_pytorchs_own_cuda_graphs_train_through_it(torch_cuda):
    def layer(q, k, v):
        return onchip.attention(q, k, v, causal=True, deterministic=True)

    compiled = whole(layer, "inductor", mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        tensors = [x.normal_().requires_grad_() for x in qkv(BF16, "cuda").values()]
        results = [
            (out := run(*tensors), *torch.autograd.grad(out, tensors, tensors[0].detach()))
            for run in (compiled, layer)
        ]
        assert all(map(torch.equal, *results))
        del results, out


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="it needs PyTorch 2.8")
def test_those_graphs_leave_out_what_goes_through_the_host(torch_cuda):
    w = onchip.quantize(randn(128, 128, dtype=BF16, device="cuda"), "int4")
    compiled = whole(lambda x: onchip.linear(x, w), "inductor", mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x, d_out = randn(2, 8, 128, dtype=BF16, device="cuda")
        (found,) = torch.autograd.grad(compiled(x.requires_grad_()), x, d_out)
        torch.testing.assert_close(
            found.float(), d_out.float() @ w.dequantize(), atol=0.2, rtol=0.02
        )
        del found


def test_a_cache_that_is_a_view_is_written_in_its_place_or_refused(device):
    def step(kv, k, lengths):
        onchip.append_kv(kv[0], kv[1], k, -k, kv_lengths=lengths)

    compiled = whole(step, "inductor", dynamic=True)
    k, lengths = randn(3, 1, 4, 8, device=device), torch.tensor([4, 5, 6], device=device).int()
    for capacity in (16, 32):
        kv = randn(2, 3, capacity, 4, 8, device=device)
        expected = kv.clone()
        expected[:, range(3), lengths - 1] = torch.stack([k, -k])[:, :, 0]
        compiled(kv, k, lengths)
        assert torch.equal(kv, expected)
    for views in (kv.unbind(), torch.stack([kv, kv])[1]):
        torch.compiler.reset()
        with pytest.raises(RuntimeError, match="pass that whole"):
            whole(step)(views, k, lengths)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(torch.__version__ < "2.5", reason="PyTorch 2.4 refuses in words of its own")
def test_forward_mode_is_refused_in_graphs_too():
    x = randn(1, 4, 2, 8)

    def layer(x):
        return x + onchip.attention(x, x, x)

    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        whole(lambda x: torch.func.jvp(layer, (x,), (x,)))(x)
    graph = make_fx(layer)(x)
    with pytest.raises(onchip.UnsupportedError, match="no forward-mode derivative"):
        torch.func.jvp(graph, (x,), (x,))
    with forward_ad.dual_level():
        torch.testing.assert_close(layer(x), x + attention(q=x, k=x, v=x)[0])
        with pytest.raises(onchip.UnsupportedError, match="no forward-mode derivative"):
            graph(forward_ad.make_dual(x, x))
