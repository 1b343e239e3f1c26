"""Importing, devices, threads and fork."""

import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import onchip

EXAMPLES = Path(__file__).parents[1] / "examples"
X = np.random.default_rng(0).standard_normal((1, 300, 4, 64)).astype(np.float32)


def python(*arguments):
    child = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=120
    )
    assert child.returncode == 0, child.stderr
    return child.stdout


def test_importing_loads_no_array_library():
    loaded = python("-c", "import sys, onchip; onchip.devices(); print(*sys.modules)").split()
    assert "onchip" in loaded
    assert not {"torch", "numpy", "jax", "cupy"} & set(loaded)


def test_nvrtc_is_sought_where_python_finds_nvidias_wheels(tmp_path, monkeypatch):
    roots = []
    (tmp_path / "with" / "nvidia").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [str(tmp_path), str(tmp_path / "with")])
    monkeypatch.setattr(onchip._native, "add_search_root", roots.append)
    with pytest.raises(RuntimeError):
        onchip.attention(X, X, X, device="cuda:99")
    assert roots == [str(tmp_path / "with")]


def test_devices_start_with_the_cpu():
    cpu = onchip.devices()[0]
    assert (cpu.id, cpu.problem) == ("cpu", None)
    assert cpu.units >= 1
    assert "portable" in cpu.families


def test_threads_can_be_capped_for_a_block_or_the_process():
    everything = onchip.devices()[0].units
    expected = onchip.attention(X, X, X)
    with onchip.device_options(threads=1), onchip.device_options(memory_reuse=True):
        assert onchip.devices()[0].units == 1
        assert np.array_equal(onchip.attention(X, X, X), expected)
    assert onchip.devices()[0].units == everything
    onchip.set_num_threads(1)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(onchip.devices).result()[0].units == 1
    finally:
        onchip.set_num_threads(None)
    assert onchip.devices()[0].units == everything


def test_each_family_can_be_forced_and_is_reported():
    expected = onchip.attention(X, X, X)
    for family in onchip.devices()[0].families:
        with onchip.device_options(family=family):
            np.testing.assert_allclose(onchip.attention(X, X, X), expected, atol=1e-5)
            assert onchip.warm(np.float32, 64, device="cpu").family == family
        assert onchip.last_report().family == family


def test_limits_follow_a_call_into_its_backward_pass():
    x = pytest.importorskip("torch").tensor(X, requires_grad=True)
    with onchip.device_options(family="portable"):
        out = onchip.attention(x, x, x)
    onchip.attention(X, X, X)
    out.sum().backward()
    assert onchip.last_report().family == "portable"


def test_threads_get_the_same_bits_as_one_alone(device):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(X * n).to(device, torch.bfloat16) for n in range(1, 9)]

    def run(x):
        return onchip.attention(x, x, x, causal=True).cpu()

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, tensors * 4), list(map(run, tensors)) * 4))


def test_other_threads_run_during_a_call():
    x = np.zeros((1, 4096, 4, 64), np.float32)
    span, ticks = [], []

    def work():
        with onchip.device_options(threads=1):
            span.append(time.perf_counter())
            onchip.attention(x, x, x)
            span.append(time.perf_counter())

    worker = threading.Thread(target=work)
    worker.start()
    while worker.is_alive():
        ticks.append(time.perf_counter())
        time.sleep(0.001)
    quarter = (span[1] - span[0]) / 4
    assert any(span[0] + quarter < tick < span[1] - quarter for tick in ticks)


FORK = """
import os, signal, threading, numpy as np, onchip
x = np.random.default_rng(0).standard_normal((1, 300, 4, 64)).astype(np.float32)
expected = onchip.attention(x, x, x)
done = threading.Event()
def keep_busy():
    while not done.is_set():
        onchip.attention(x, x, x)
threading.Thread(target=keep_busy).start()
for _ in range(10):
    if (child := os.fork()) == 0:
        signal.alarm(10)
        os._exit(int(not np.array_equal(onchip.attention(x, x, x), expected)))
    print(os.waitpid(child, 0)[1])
done.set()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_child_forked_in_the_middle_of_a_call_works():
    assert python("-c", FORK).split() == ["0"] * 10


def test_the_numpy_example():
    pytest.importorskip("ml_dtypes")
    pytest.importorskip("safetensors")
    output = python(EXAMPLES / "attention.py", "cpu")
    assert output.startswith("out bfloat16 (1, 150, 9, 64)")
    assert float(output.split()[-1]) < 0.05


def test_the_serving_example_shares_its_prompt(device, monkeypatch):
    pytest.importorskip("torch")
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = python(EXAMPLES / "serve.py").splitlines()
    assert float(output[0].split()[3]) == pytest.approx((4 * 512) ** 0.5, rel=0.01)
    assert output[1] == "4 sequences of 224 tokens in 20 pages"


def test_the_serving_manuals_code_runs():
    pytest.importorskip("torch")
    text = (EXAMPLES.parent / "docs/python-serving.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert (names["out"].shape, names["cache"].used_pages) == ((1, 40, 8, 64), 5)


def test_warm_reports_the_kernel_that_a_decode_then_runs(device):
    torch = pytest.importorskip("torch")
    options = {"causal": True, "rope": True, "kv_format": "int8", "queries": 1, "group": 2}
    report = onchip.warm(torch.bfloat16, 64, device=device, **options)
    q = torch.zeros(1, 1, 4, 64, dtype=torch.bfloat16, device=device)
    cache = onchip.QuantizedKv.zeros((1, 16, 2, 64), "int8", like=q)
    onchip.attention(q, cache, cache, kv_lengths=[9], causal=True, rope=onchip.Rope(64))
    # The CPU compiles nothing, and names its tiles only once it has the lengths.
    detail = "kernel" if device == "cuda" else "family"
    assert getattr(onchip.last_report(), detail) == getattr(report, detail)
    with pytest.raises(onchip.UnsupportedError, match="no backward pass"):
        onchip.warm("bf16", 64, kv_format=torch.float8_e5m2, backward=True, device=device)
    with pytest.raises(ValueError, match="give queries too"):
        onchip.warm("bf16", 64, group=2, device=device)


def test_the_training_example_learns(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    losses = [float(line.split()[-1]) for line in python(EXAMPLES / "train.py").splitlines()]
    assert losses[-1] < losses[0] / 10
