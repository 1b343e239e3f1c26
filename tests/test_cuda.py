"""Streams, graphs, PyTorch's allocator, and host arrays sent to another device."""

import pytest

torch = pytest.importorskip("torch")

import onchip
from onchip import _calls
from reference import assert_accurate, attention, capture, qkv, randn

BF16, F32 = torch.bfloat16, torch.float32


def step(tensors, d_out, **options):
    """The output and the three gradients."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = onchip.attention(*leaves, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, d_out)


def test_work_is_ordered_on_the_current_stream(torch_cuda):
    q, k, v = qkv(BF16, "cuda").values()
    options = {"causal": True, "deterministic": True}
    expected = step((q, k, v), q, **options)
    late = torch.zeros_like(v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # On any other stream, the kernels would run during the wait and read zeros.
        torch.cuda._sleep(200_000_000)
        late.copy_(v)
        found = step((q, k, late), q, **options)
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("packed", [False, True])
def test_a_graph_replays_forward_and_backward_on_new_data(torch_cuda, packed):
    tensors = list(qkv(BF16, "cuda", batch=None if packed else 2).values())
    d_out, options = torch.randn_like(tensors[0]), {"causal": True}
    if packed:
        for name, offsets in (("cu_seqlens_q", [0, 9, 70]), ("cu_seqlens_k", [0, 90, 133])):
            options[name] = torch.tensor(offsets, dtype=torch.int32, device="cuda")
    graph, found = capture(lambda: step(tensors, d_out, **options))
    for first_length in (30, 5):
        for tensor in (*tensors, d_out):
            tensor.normal_()
        if packed:
            options["cu_seqlens_q"][1] = first_length
        graph.replay()
        expected = step(tensors, d_out, **options)
        assert torch.equal(found[0], expected[0])
        torch.testing.assert_close(found[1:], expected[1:], atol=0.02, rtol=0.02)


def test_each_replay_of_a_graph_drops_other_weights(torch_cuda):
    q, k, v = qkv(BF16, "cuda", keys=64, kv_heads=4).values()
    v.copy_(torch.eye(64)[None, :, None])
    d_out = torch.ones_like(q)
    graph, (out, _, _, d_v) = capture(lambda: step((q, k, v), d_out, dropout=0.5))
    patterns = []
    for _ in range(2):
        graph.replay()
        patterns.append(out > 0)
        # Out holds the weights that forward kept; d_v sums the ones that backward kept.
        sums = out.float().sum(1).transpose(1, 2)
        torch.testing.assert_close(d_v[..., 0].float(), sums, atol=0.02, rtol=0.02)
    assert not torch.equal(*patterns)


def test_streams_and_graphs_that_run_at_once_share_no_tile_counter(torch_cuda):
    # More tiles than multiprocessors, so that blocks come back for more.
    inputs = [randn(4, 4, 520, 16, 64, dtype=BF16, device="cuda") for _ in range(4)]
    runs = [lambda x=x: step(x[:3], x[3], causal=True, deterministic=True) for x in inputs]
    expected = [run() for run in runs]
    for index in (0, 1):
        graph, results = capture(runs[index])
        runs[index] = lambda graph=graph, results=results: graph.replay() or results
    streams, found = [torch.cuda.Stream() for _ in runs], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(40_000_000)
    for _ in range(6):
        for run, stream in zip(runs, streams, strict=True):
            with torch.cuda.stream(stream):
                found.append([x.clone() for x in run()])
    torch.cuda.synchronize()
    for results, alone in zip(found, expected * 6, strict=True):
        assert all(map(torch.equal, results, alone))


def test_one_address_may_come_again_with_other_shapes_and_strides(torch_cuda):
    memory = randn(3, 2 * 128 * 4 * 64, dtype=BF16, device="cuda")
    for view in (
        lambda x: x.view(2, 128, 4, 64),
        lambda x: x.view(2, 4, 128, 64).transpose(1, 2),
        lambda x: x.view(2, 128, 4, 64)[:, :77],
        lambda x: x.view(1, 256, 4, 64),
    ):
        assert_accurate(dict(zip("qkv", map(view, memory), strict=True)) | {"causal": True})


def test_memory_that_is_dropped_during_a_capture_does_not_spoil_it(torch_cuda):
    x, y = randn(2, 8, 128, dtype=BF16)
    held = [onchip.quantize(y, "int4"), onchip.KvCache("bf16", 2, 64, pages=4, device="cuda")]
    # This leaves a copy of the weights on the GPU.
    onchip.linear(x, held[0], device="cuda")
    x, graph = x.cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        held.clear()
        out = x * 2
    graph.replay()
    assert torch.equal(out, x * 2)


def test_scratch_comes_from_pytorchs_allocator(torch_cuda):
    tensors = [x.requires_grad_() for x in qkv(BF16, "cuda", queries=2048, keys=2048).values()]
    out = onchip.attention(*tensors, causal=True)
    d_out = torch.ones_like(out)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    gradients = torch.autograd.grad(out, tensors, d_out)
    needed = sum(x.nbytes for x in gradients) + onchip.last_report().scratch_bytes
    assert torch.cuda.max_memory_allocated() - before >= needed


def test_a_family_and_a_limit_can_be_forced(torch_cuda):
    with onchip.device_options(family="mma", shared_memory_limit=99 << 10):
        assert_accurate(qkv(BF16, "cuda") | {"causal": True}, backward=False)
    assert onchip.last_report().family == "mma"
    assert onchip.last_report().shared_bytes <= 99 << 10


def test_the_device_never_changes_silently(torch_cuda):
    q, k, v = qkv(BF16, "cuda").values()
    with pytest.raises(ValueError, match="k is on cpu, but the call runs on cuda:0"):
        onchip.attention(q, k.cpu(), v)
    with pytest.raises(ValueError, match="k is on cuda:0, but the call runs on cpu"):
        onchip.attention(q.cpu(), k, v)
    with pytest.raises(ValueError, match="device is 'cpu', but the arrays are on cuda:0"):
        onchip.attention(q, k, v, device="cpu")
    with pytest.raises(ValueError, match="k is on cuda:0, but the call's first array is on cpu"):
        onchip.attention(q.cpu(), k, v, device="cuda")
    assert onchip.attention(q, k, v, device=q.device).is_cuda


def test_host_tensors_go_to_the_gpu_and_back(cuda):
    assert_accurate(qkv(F32, "cpu") | {"causal": True}, lambda **x: attention(**x, device=cuda))
    assert onchip.last_report().family in onchip.devices()[1].families


def test_the_copies_for_another_device_keep_every_layout(monkeypatch):
    """Runs the code that sends arrays to a GPU and back, with the CPU as the other device."""
    queue = _calls.find_queue
    monkeypatch.setattr(_calls, "find_queue", lambda *x: (queue(*x)[0], None, True, None))
    q, k, v = qkv(F32, "cpu").values()
    tensors = {"q": q.mT.contiguous().mT, "k": k[:1].expand(k.shape), "v": v[..., 3:40]}
    extras = {"bias": randn(133, 70).T, "mask": (randn(133) > 0).expand(70, 133), "sinks": randn(4)}
    assert_accurate(tensors | extras, lambda **x: onchip.merge(*zip(attention(**x), strict=True)))
    assert_accurate(qkv(F32, "cpu", keys=0))
    q, k, v = (x.numpy()[:, ::-1] for x in (q, k, v))
    assert (onchip.attention(q, k, v) == onchip.attention(q.copy(), k.copy(), v.copy())).all()


def test_scratch_is_lent_as_the_last_such_call_needed(monkeypatch):
    """Runs the code that lends a GPU its scratch, on the CPU."""
    queue, sizes = _calls.find_queue, []

    def lending(library, first, placement):
        def allocate(size):
            sizes.append(size)
            return library.empty(first, (size,), "u8")

        return queue(library, first, placement)[0], None, False, allocate

    def lent(keys, **options):
        sizes.clear()
        tensors = qkv(BF16, "cpu", batch=1, queries=1, keys=keys, heads=3, kv_heads=1)
        assert_accurate(tensors | options, backward=False)
        return sizes, onchip.last_report().scratch_bytes

    monkeypatch.setattr(_calls, "find_queue", lending)
    _, little = lent(5)
    asked, much = lent(20_000)
    assert much > little
    assert asked == [little, much][not little :]
    assert lent(20_000)[0] == lent(5)[0] == [much]
    assert_accurate(qkv(BF16, "cpu"))
    with pytest.raises(ValueError, match="scale is inf"):
        lent(5, scale=torch.inf)
