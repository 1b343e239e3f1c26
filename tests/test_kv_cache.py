"""The cache that owns its pages."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import onchip
from cache_reference import (
    BF16,
    F32,
    HEADS,
    KV_HEADS,
    SIZE,
    STORAGE_ERRORS,
    assert_attends,
    relative_error,
    rotate,
    sequences,
)
from reference import capture, no_waiting, plain, randn

CAUSAL = {"causal": True, "return_lse": True}
ROPE = onchip.Rope(SIZE)


def new_cache(device, format="bf16", pages=16, **options):
    return onchip.KvCache(format, KV_HEADS, SIZE, pages=pages, device=device, **options)


def tokens(count, device, batch=1, heads=KV_HEADS, dtype=BF16):
    return randn(batch, count, heads, SIZE, dtype=dtype, device=device)


class Mirrored:
    """A cache beside plain lists of what each of its sequences should hold."""

    def __init__(self, device, **options):
        self.cache, self.device, self.held = new_cache(device, **options), device, {}

    def extend(self, sequence, count):
        new = torch.stack([tokens(count, self.device) for _ in "kv"])
        self.cache.append(sequence, *new)
        self.held[sequence] = torch.cat([self.held.get(sequence, new[:, 0, :0]), new[:, 0]], 1)

    def check(self):
        q = tokens(1, self.device, len(self.held), HEADS)
        found = self.cache.attention(self.held, q, **CAUSAL)
        assert_attends(found, q, *zip(*self.held.values(), strict=True))
        assert [self.cache.length(s) for s in self.held] == [x.shape[1] for x in self.held.values()]


def test_sequences_grow_fork_shrink_and_go(device):
    both = Mirrored(device)
    cache, held = both.cache, both.held
    first = cache.add_sequence()
    both.extend(first, 40)
    second = cache.fork(first)
    held[second] = held[first]
    assert (cache.used_pages, cache.free_pages) == (3, 13)
    both.extend(second, 5)
    both.extend(first, 30)
    assert cache.used_pages == 6
    both.check()
    cache.truncate(first, 20)
    held[first] = held[first][:, :20]
    both.extend(first, 3)
    both.check()
    cache.free(second)
    del held[second]
    assert cache.used_pages == 2
    both.check()


def test_running_out_of_pages_changes_nothing(device):
    both = Mirrored(device, pages=4)
    batch = [both.cache.add_sequence() for _ in range(2)]
    for sequence in batch:
        both.extend(sequence, 16)
    with pytest.raises(MemoryError):
        both.cache.append(batch, *[tokens(17, device, 2)] * 2)
    with pytest.raises(MemoryError):
        both.cache.reserve(batch, [1, 17])
    assert both.cache.free_pages == 2
    both.check()


def test_a_step_takes_ragged_tokens_and_many_layers(device):
    cache, counts = new_cache(device, layers=2), [50, 0, 3]
    step = cache.reserve([cache.add_sequence() for _ in counts], counts)
    layers = [(sequences(counts, HEADS), sequences(counts), sequences(counts)) for _ in range(2)]
    for layer, (_, *new) in enumerate(layers):
        step.write(layer, *(torch.cat(x).to(device) for x in new))
    for layer, (queries, *new) in enumerate(layers):
        found = step.attention(layer, torch.cat(queries).to(device), **CAUSAL)
        assert_attends(found, queries, *new)


@pytest.mark.parametrize("format", STORAGE_ERRORS)
def test_each_format_with_rope_from_numpy(format):
    cache = new_cache("cpu", format, layers=2, value_dim=40)
    sequence = cache.add_sequence()
    q, k, v = tokens(70, "cpu", 1, HEADS, F32), randn(2, 1, 70, 2, SIZE), randn(2, 1, 70, 2, 40)
    cache.append(sequence, list(k.numpy()), list(v.numpy()), rope=ROPE)
    out = cache.attention(sequence, q.numpy(), layer=1, causal=True, rope=ROPE)
    assert (type(out), cache.format) == (np.ndarray, format)
    exact, _ = plain(rotate(q[0], 0)[None], rotate(k[1, 0], 0)[None], v[1].double(), causal=True)
    assert relative_error(torch.from_numpy(out), exact) < 1.5 * STORAGE_ERRORS[format]


def test_a_gpus_cache_takes_host_arrays(cuda):
    cache, (k, v), q = new_cache(cuda), tokens(40, "cpu", 2), tokens(1, "cpu", 1, HEADS)
    sequence = cache.add_sequence()
    cache.append(sequence, k[None], v[None])
    assert_attends(cache.attention(sequence, q, **CAUSAL), q, [k], [v])
    assert onchip.last_report().family in onchip.devices()[1].families


def test_figures():
    cache = new_cache("cpu", "int8", layers=3, page_size=8, max_length=100)
    assert (cache.pages, cache.page_size, cache.layers, cache.max_length) == (16, 8, 3, 100)
    assert cache.nbytes == 16 * 8 * 3 * KV_HEADS * 2 * (64 + 4)
    assert repr(cache) == "<onchip.KvCache int8 on cpu, 0 of 16 pages used>"


def test_an_ended_step_cannot_write_into_anothers_pages():
    cache, x = new_cache("cpu"), tokens(1, "cpu")
    first, second = cache.add_sequence(), cache.add_sequence()
    stale, step = cache.reserve(first), cache.reserve(second)
    for use in (lambda: stale.write(0, x, x), lambda: stale.attention(0, x)):
        with pytest.raises(ValueError, match="this step has ended"):
            use()
    cache.attention(second, x)
    step.write(0, x, x)
    cache.fork(second)
    with pytest.raises(ValueError, match="forked, truncated or freed"):
        step.write(0, x, x)
    assert torch.equal(cache.attention(second, x), x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c, s, x: c.length(0), TypeError, "give what add_sequence or fork returned"),
        (lambda c, s, x: c.free(new_cache("cpu").add_sequence()), ValueError, "sequence"),
        (lambda c, s, x: c.truncate(s, 1), ValueError, "0"),
        (lambda c, s, x: c.truncate(s, -1), ValueError, "length is -1"),
        (lambda c, s, x: c.reserve([s, s]), ValueError, "twice"),
        (lambda c, s, x: c.reserve(s, [1, 1]), ValueError, "count"),
        (lambda c, s, x: c.reserve(s, 1.5), TypeError, "give a whole number"),
        (lambda c, s, x: c.reserve(s, 101), ValueError, "max_length"),
        (lambda c, s, x: c.append(s, [x, x], [x, x]), ValueError, "has 1 layers"),
        (lambda c, s, x: c.append(s, [x], []), ValueError, "v has 0"),
        (lambda c, s, x: c.append(s, x, x[..., :9]), ValueError, "v has shape"),
        (lambda c, s, x: c.append(s, x, x.float().numpy()), TypeError, "v is a ndarray"),
        (lambda c, s, x: c.append(s, x, x, rope=onchip.Rope(66)), ValueError, "has only 64"),
        (lambda c, s, x: c.attention(s, x, layer=1), ValueError, "no layer 1"),
        (lambda c, s, x: c.attention(s, x, kv_lengths=[1]), TypeError, "supplies kv_lengths"),
        (lambda c, s, x: c.attention([], x), ValueError, "the step has 0 sequences"),
        (lambda c, s, x: new_cache("cpu", page_size=12), ValueError, "a power of two"),
        (lambda c, s, x: new_cache("cpu", "int3"), ValueError, "unknown KV format"),
        (lambda c, s, x: new_cache("cpu", pages=2**29, layers=2**16), MemoryError, "bytes"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    cache = new_cache("cpu", max_length=100)
    sequence = cache.add_sequence()
    with pytest.raises(error, match=message):
        call(cache, sequence, tokens(1, "cpu"))
    assert (cache.length(sequence), cache.used_pages) == (0, 0)


def test_threads_share_a_cache_each_on_its_own_stream(device):
    cache, start = new_cache(device, pages=64, page_size=4), threading.Barrier(4)

    def generate(value):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.get_device_module(device).stream(stream):
            v = torch.full((1, 1, KV_HEADS, SIZE), value, dtype=BF16, device=device)
            sequence, outs = cache.add_sequence(), []
            start.wait(60)
            for _ in range(40):
                cache.append(sequence, v * 0, v)
                outs.append(cache.attention(sequence, v, causal=True))
                cache.free(cache.fork(sequence))
            return torch.cat(outs).float().unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, [1, 2, 4, 8])) == [[1], [2], [4], [8]]
    assert cache.used_pages == 40


def test_a_use_on_another_stream_waits_for_the_last(torch_cuda):
    cache, x = new_cache("cuda"), tokens(1, "cuda")
    first, second = cache.add_sequence(), cache.add_sequence()
    cache.append(first, x, x)
    cache.attention(first, x, causal=True)
    step = cache.reserve(second)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        step.write(0, x, x)
    assert torch.equal(step.attention(0, x, causal=True), x)


def test_memory_outlives_the_work_that_is_queued_on_it(torch_cuda):
    cache, x = new_cache("cuda"), tokens(1, "cuda")
    sequence = cache.add_sequence()
    cache.append(sequence, x, x)
    cache.attention(sequence, x, causal=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        out = cache.attention(sequence, x, causal=True)
    del cache
    # This would be given the same memory, and fill it with zeros.
    new_cache("cuda")
    torch.cuda.synchronize()
    assert torch.equal(out, x)


def test_dropping_a_cache_does_not_spoil_a_capture(torch_cuda):
    caches, x = [new_cache("cuda")], tokens(1, "cuda")
    caches[0].append(caches[0].add_sequence(), x, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        caches.clear()
        gc.collect()
        doubled = x * 2
    graph.replay()
    assert torch.equal(doubled, x * 2)


def test_a_step_runs_inside_torch_compile():
    def layer(step, x):
        step.write(0, x * 2, x * 3, rope=ROPE)
        return step.attention(0, x, causal=True, rope=ROPE) + 1

    cache, x = new_cache("cpu"), tokens(5, "cpu")
    compiled = torch.compile(layer, backend="aot_eager")
    for _ in range(2):
        found, expected = (f(cache.reserve(cache.add_sequence(), 5), x) for f in (compiled, layer))
        assert torch.equal(found, expected)


def decode_step(step, inputs, **options):
    """Every layer of one token a sequence, given ``[layers, batch, 1, heads, size]`` thrice."""
    results = []
    for layer, (q, k, v) in enumerate(zip(*inputs, strict=True)):
        step.write(layer, k, v, rope=ROPE)
        results.append(step.attention(layer, q, rope=ROPE, **CAUSAL, **options))
    return results


@pytest.mark.parametrize(
    ("format", "invariant"), [("bf16", False), ("bf16", True), ("int8", False)]
)
def test_a_decode_step_is_replayed_as_lengths_grow(
    device, format, invariant, monkeypatch, tmp_path
):
    """On the CPU, running the step again stands for the replay."""
    prompts, steps, layers = [14, 1010, 250], 20, 2
    q, k, v = (
        randn(layers, 3, 1030, heads, SIZE, dtype=BF16) for heads in (HEADS, KV_HEADS, KV_HEADS)
    )

    def prefilled(entries, page_size):
        cache = new_cache(device, format, 2048 // page_size, layers=layers, page_size=page_size)
        batch = [cache.add_sequence() for _ in entries]
        for sequence, entry in zip(batch, entries, strict=True):
            new = (list(x[:, entry, None, : prompts[entry]].to(device)) for x in (k, v))
            cache.append(sequence, *new, rope=ROPE)
        return cache, batch

    def at(index):
        return [x[:, range(3), [n + index for n in prompts], None].to(device) for x in (q, k, v)]

    feeds, inputs, options = list(map(at, range(steps))), at(0), {"batch_invariant": invariant}
    cache, batch = prefilled(range(3), 16)
    step = cache.reserve(batch)
    if device == "cuda":
        graph, results = capture(lambda: decode_step(step, inputs, **options))
    for sequence, length in zip(batch, prompts, strict=True):
        cache.truncate(sequence, length)

    # A kernel that was not yet loaded would be compiled into this folder.
    monkeypatch.setenv("ONCHIP_CACHE_DIR", str(tmp_path))
    (twin, twins), (lone, lones) = prefilled(range(3), 16), prefilled([1], 4)
    replayed, eager, alone = [], [], []
    with no_waiting(device):
        for feed in feeds:
            step = cache.reserve(batch)
            for static, new in zip(inputs, feed, strict=True):
                static.copy_(new)
            if device == "cuda":
                graph.replay()
            else:
                results = decode_step(step, inputs, **options)
            replayed.append([(out.clone(), lse.clone()) for out, lse in results])
            eager.append(decode_step(twin.reserve(twins), feed, **options))
            alone.append(decode_step(lone.reserve(lones), [x[:, 1:2] for x in feed], **options))
    assert not list(tmp_path.iterdir())
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)
    if invariant:
        second = [[(out[1:2], lse[1:2]) for out, lse in results] for results in replayed]
        torch.testing.assert_close(second, alone, rtol=0, atol=0)

    for layer in range(layers):
        keys, values = [rotate(x, 0) for x in k[layer]], v[layer].double()
        for index in (0, 1, 2, 6, 14, steps - 1):
            ends = list(enumerate(n + index + 1 for n in prompts))
            exact = [
                plain(
                    rotate(q[layer, i, n - 1 : n], n - 1)[None],
                    keys[i][None, :n],
                    values[i, None, :n],
                )[0][0]
                for i, n in ends
            ]
            errors = map(relative_error, replayed[index][layer][0], exact)
            assert max(errors) < STORAGE_ERRORS[format] + 0.006


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_making_room_during_a_capture_is_refused_and_changes_nothing(torch_cuda):
    cache = onchip.KvCache("bf16", 2, 64, pages=4, device="cuda")
    x = torch.ones(1, 5, 2, 64, dtype=BF16, device="cuda")
    cache.append(first := cache.add_sequence(), x, x)
    fork = cache.fork(first)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), pytest.raises(onchip.UnsupportedError, match="making room"):
        cache.reserve(fork, 1)
    assert (cache.length(fork), cache.used_pages) == (5, 1)
    cache.append(fork, x, x)
    torch.testing.assert_close(cache.attention(fork, x), x)
