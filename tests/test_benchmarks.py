"""The benchmarks' checks and timers, and their sections at small sizes on the CPU."""

import dataclasses
import functools
import json

import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend

import accuracy
import chart
import cpu
import cpu_decode
import gpu
import gpu_serving
import layers
import onchip
import serving
import timing
from report import Results
from workload import Shape, bind, make_inputs, sdpa

SHAPE = Shape(3, 64, 2, 32, causal=True)
SMALL_LAYERS = layers.Grid(
    [layers.Product(70, 40, 96)],
    [layers.Product(rows, 40, 256, 128) for rows in (1, 16)],
    [layers.Rows(name, 200, 96) for name in layers.OPERATIONS],
)


def test_the_grids_and_their_work_are_as_documented():
    assert len(set(gpu.PREFILL_GRID)) == 18
    assert {(s.batch * s.length, s.heads * s.head_dim) for s in gpu.PREFILL_GRID} == {(16384, 2048)}
    assert sum(gpu.MIXED_LENGTHS) == gpu.TOKENS
    assert Shape(2, 8, 3, 16).flops() == 4 * 2 * 3 * 8**2 * 16
    assert Shape(2, 8, 3, 16, True).flops(backward=True) == 2.5 * Shape(2, 8, 3, 16).flops() / 2
    assert Shape(1, 8, 1, 1, lengths=(2, 6)).flops() == 4 * (4 + 36)
    visible = torch.ones(4096, 4096).tril().triu(-1024).sum().item()
    assert Shape(1, 4096, 1, 1, True, 1024).flops() == pytest.approx(4 * visible, rel=2e-3)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        ((0, 5, 0, 3), 0.5, r"\[0, :, 0\]\[5, 3\] is off"),
        ((1, 9, 1, 2), float("nan"), r"NaN or inf, such as at \[1, 9, 1, 2\]"),
        ((1, 40, 0), 0.5, "batch 1, token 32, head 0"),
    ],
)
def test_a_wrong_result_is_caught_and_located(backward, where, value, message):
    inputs = make_inputs(SHAPE, torch.bfloat16, "cpu")
    right = bind(sdpa(SHAPE, SDPBackend.FLASH_ATTENTION), inputs, backward)()
    assert 0 < accuracy.check(SHAPE, inputs, lambda: right, right) < 1
    wrong = [tensor.clone() for tensor in right]
    wrong[-1][where] += value
    with pytest.raises(accuracy.WrongResult, match=message):
        accuracy.check(SHAPE, inputs, lambda: wrong, right if len(where) == 3 else None)


def test_grouped_heads_of_any_length_are_checked_with_all_their_queries():
    shape = Shape(2, 37, 6, 32, causal=True, group=3)
    inputs = make_inputs(shape, torch.bfloat16, "cpu")
    d_q, d_k, d_v = right = bind(sdpa(shape, SDPBackend.MATH), inputs, True)()
    assert 0 < accuracy.check(shape, inputs, lambda: right, right) < 1
    with pytest.raises(accuracy.WrongResult, match="d_k"):
        accuracy.check(shape, inputs, lambda: (d_q, d_k / 3, d_v))


def test_the_chart_shows_the_documented_figures():
    assert (chart.DOCS / "speed.svg").read_text() == chart.chart(), "run benchmarks/chart.py"
    assert len(chart.read_shapes((chart.DOCS / "performance.md").read_text("utf-8"))) == 18


class SimulatedGpu:
    """A queue with a clock of its own, behind the few calls that the GPU timer makes."""

    def __init__(self, monkeypatch):
        self.host = self.device = 0.0
        self.order = []
        queue = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self):
                queue.launch(5e-6, 0)
                self.time = queue.device

            def query(self):
                return self.time <= queue.host

            def synchronize(self):
                queue.host = max(queue.host, self.time)

            def elapsed_time(self, end):
                return (end.time - self.time) * 1e3

        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "synchronize", self.wait)
        monkeypatch.setattr(torch, "empty", lambda *_, **__: self)

    def launch(self, host, device, name=None):
        self.host += host
        self.device = max(self.device, self.host) + device
        self.order += [name] if name else []

    def wait(self):
        self.host = max(self.host, self.device)

    def zero_(self):
        self.launch(5e-6, 90e-6, "flush")


def test_gpu_times_leave_out_a_slow_host(monkeypatch):
    queue = SimulatedGpu(monkeypatch)
    calls = [lambda: queue.launch(10e-6, 100e-6, "A"), lambda: queue.launch(900e-6, 50e-6, "B")]
    assert timing.GpuTimer(seconds=0).medians(calls) == pytest.approx([100e-6, 50e-6])
    assert queue.order[2:10] == ["flush", "A", "flush", "B", "flush", "B", "flush", "A"]


def test_a_call_that_waits_for_the_gpu_is_not_timed(monkeypatch):
    queue = SimulatedGpu(monkeypatch)
    with pytest.raises(RuntimeError, match="waits for the GPU"):
        timing.GpuTimer(seconds=0).medians([queue.wait])


@pytest.fixture
def on_cpu(monkeypatch):
    """Peers that the CPU has, small caches, and few calls, since a CPU's do their work at once."""
    monkeypatch.setattr(gpu, "host_times", functools.partial(timing.host_times, batch=1))
    for name, grid in gpu.GRIDS.items():
        changed = dataclasses.replace(grid, peer=SDPBackend.FLASH_ATTENTION, limits={})
        monkeypatch.setitem(gpu.GRIDS, name, changed)
    for name in ("DECODE_GRID", "FORMAT_SHAPES", "CHUNKED_SHAPES"):
        small = [
            dataclasses.replace(
                s, batch=2, keys=64, queries=min(s.queries, 20), heads=8, kv_heads=2
            )
            for s in getattr(gpu_serving, name)
        ]
        monkeypatch.setattr(gpu_serving, name, list(dict.fromkeys(small)))


def test_gpu_sections_run_and_outlive_a_failing_row(on_cpu, monkeypatch, tmp_path):
    small = [Shape(2, 64, 2, 64), Shape(2, 64, 2, 64, True), Shape(2, 64, 2, 128)]
    monkeypatch.setattr(gpu, "PREFILL_GRID", [Shape(2, 64, 2, 64, softcap=-1.0), *small])
    monkeypatch.setattr(gpu, "PACKED_SHAPES", [Shape(1, 64, 2, 64, True, lengths=(5, 59))])
    results = Results({}, "GFLOP/s", tmp_path / "rows.json")
    benchmark = gpu.Benchmark(results, timing.CpuTimer(0, 0), head_dims=[64], device="cpu")
    for name in (
        "forward",
        "deterministic",
        "packed-forward",
        "packed-backward",
        "host",
        "compile",
    ):
        benchmark.run(name)
    sections = json.loads(results.path.read_text())["sections"]
    failures = [row["failure"] for s in sections.values() for row in s["rows"] if "failure" in row]
    assert [failure[:24] for failure in failures] == ["ValueError: softcap is -"] * 2
    _, full, causal, control = sections["deterministic"]["rows"]
    assert full["ratio"] == pytest.approx(full["peer_seconds"] / full["seconds"])
    mean = sections["deterministic"]["geometric_mean"]
    assert mean == pytest.approx((full["ratio"] * causal["ratio"]) ** 0.5)
    assert control["control"] > 0
    assert [len(section["rows"]) for section in sections.values()] == [4, 4, 1, 1, 3, 2]


def test_serving_sections_run(on_cpu, monkeypatch):
    monkeypatch.setattr(gpu, "PREFILL_GRID", [Shape(2, 64, 2, 128, True), Shape(2, 64, 2, 64)])
    results = Results({}, "GFLOP/s", None)
    benchmark = gpu.Benchmark(results, timing.CpuTimer(0, 0), lengths=[64], device="cpu")
    for name in gpu_serving.SECTIONS:
        benchmark.run(name)
    sections = results.document["sections"]
    assert (results.failures, [len(s["rows"]) for s in sections.values()]) == (0, [2, 3, 1, 1, 1])
    for row, bytes_a_head in zip(sections["decode-formats"]["rows"], (136, 136, 80), strict=True):
        assert row["bytes_per_second"] * row["seconds"] == pytest.approx(512 * bytes_a_head)
        assert row["ratio"] == pytest.approx(row["peer_seconds"] / row["seconds"])


def test_a_wrong_decode_or_an_unwritten_cache_is_caught():
    shape = serving.Decode(3, 32, heads=4, kv_heads=2, format="int8")
    tokens = serving.make_tokens(shape, device="cpu")
    cache = serving.paginate(shape, tokens)
    call = serving.paged(shape, tokens, cache)
    wrong = call()
    wrong[1, 0, 2, 5] += 0.1
    with pytest.raises(accuracy.WrongResult, match=r"out\[1\]\[0, 2, 5\] is off"):
        serving.check_decode(shape, tokens, cache, lambda: wrong)
    cache.v.codes.zero_()
    with pytest.raises(accuracy.WrongResult, match="differs from what was appended"):
        serving.check_decode(shape, tokens, cache, call)


def test_cpu_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "CPU_GRID", [SHAPE])
    monkeypatch.setattr(cpu, "CpuTimer", lambda _: timing.CpuTimer(0, 0))
    monkeypatch.setattr(cpu_decode, "SHAPE", serving.Decode(1, 64, heads=4, kv_heads=2))
    monkeypatch.setattr(cpu_decode, "working_set", lambda: 1 << 17)
    monkeypatch.setattr(layers, "CPU_GRID", SMALL_LAYERS)
    assert cpu.main(["--heads-first"]) == 0
    assert capsys.readouterr().out.count("geometric mean") == 7


def test_layer_sections_run(monkeypatch):
    monkeypatch.setattr(layers, "GPU_GRID", SMALL_LAYERS)
    results = Results({}, "GFLOP/s", None)
    benchmark = gpu.Benchmark(results, timing.CpuTimer(0, 0), device="cpu")
    for name in layers.expand(["layers"]):
        benchmark.run(name)
    gemm, int4, norms = (section["rows"] for section in results.document["sections"].values())
    assert (results.failures, len(gemm), len(int4)) == (0, 2, 2)
    assert gemm[0]["flops"] * gemm[0]["seconds"] == pytest.approx(2 * 70 * 40 * 96)
    assert int4[0]["ratio"] == pytest.approx(int4[0]["peer_seconds"] / int4[0]["seconds"])
    for row, matrices in zip(norms, (2, 2, 2, 3, 4, 4), strict=True):
        assert row["bytes_per_second"] * row["seconds"] == pytest.approx(matrices * 200 * 96 * 2)
        assert row["ratio"] == pytest.approx(row["bytes_per_second"] / row["copy_bytes_per_second"])


@pytest.mark.parametrize(
    ("row", "value", "message"),
    [
        (0, 3.0, r"out\[0, 7\] is off"),
        (1, 30.0, "1 of 200 rows, from 1"),
        (1, torch.nan, "1 of 200"),
    ],
)
def test_a_wrong_product_is_caught_and_located(row, value, message):
    x, w = (torch.randn(rows, 96, dtype=torch.bfloat16) for rows in (200, 40))
    wrong = onchip.linear(x, w)
    wrong[row, 7] += value
    with pytest.raises(accuracy.WrongResult, match=message):
        layers.check_product(x, w, lambda: wrong)
