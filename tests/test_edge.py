"""Memory budgets, power modes, reports and energy."""

import time

import numpy as np
import pytest

import onchip

X = np.random.default_rng(0).standard_normal((1, 300, 4, 64), np.float32)


def test_a_budget_is_kept_or_refused_with_the_least_that_would_do():
    expected = onchip.attention(X, X, X, causal=True)
    assert onchip.last_report().memory is None
    with onchip.device_options(memory_budget=1 << 30):
        onchip.attention(X, X, X, causal=True)
    full = onchip.last_report().memory
    assert (full.strategy, full.nbytes) == ("full", full.full_bytes)
    with onchip.device_options(memory_budget=full.least_bytes):
        np.testing.assert_allclose(onchip.attention(X, X, X, causal=True), expected, atol=1e-5)
    assert onchip.last_report().scratch_bytes <= full.least_bytes
    assert "only the smallest tiles fit" in str(onchip.last_report().memory)
    too_small = onchip.device_options(memory_budget=full.least_bytes - 1)
    with too_small, pytest.raises(ValueError, match=str(full.least_bytes)):
        onchip.attention(X, X, X, causal=True)


def test_a_backward_pass_keeps_the_options_of_its_forward_pass():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    with onchip.device_options(memory_budget=300_000, measure=True):
        out = onchip.attention(x, x, x)
    (found,) = torch.autograd.grad(out.sum(), x)
    report = onchip.last_report()
    assert ("backward" in report.kernel, report.memory.strategy) == (True, "fitted")
    assert report.scratch_bytes <= 300_000
    assert report.seconds > 0
    torch.testing.assert_close(
        found, torch.autograd.grad(onchip.attention(x, x, x).sum(), x)[0], atol=1e-4, rtol=0
    )


def test_a_power_mode_changes_the_threads_and_no_bit():
    expected, threads = onchip.attention(X, X, X), onchip.last_report().occupancy.threads
    with onchip.device_options(power="saver"):
        np.testing.assert_array_equal(onchip.attention(X, X, X), expected)
        units = onchip.devices()[0].units
    assert onchip.last_report().occupancy.threads <= min(units, threads)
    assert units < onchip.devices()[0].units or units == 1
    with pytest.raises(ValueError, match="saver"), onchip.device_options(power="turbo"):
        pass


def test_a_gpu_refuses_what_is_for_a_cpu(any_gpu):
    for options in ({"power": "saver"}, {"memory_budget": 1 << 30}):
        with onchip.device_options(**options), pytest.raises(onchip.UnsupportedError, match="CPU"):
            onchip.attention(X, X, X, device=any_gpu)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "wgpu"])
def test_every_kind_of_call_reports_its_time_and_occupancy(platform, request):
    if platform == "cuda":
        request.getfixturevalue("any_gpu")
    elif not any(x.id.startswith(platform) and not x.problem for x in onchip.devices()):
        pytest.skip("wgpu: there is no adapter, or this build has no wgpu")
    x, w = X.astype(np.float16), X[0, :, 0].astype(np.float16)
    for function, arrays in [
        (onchip.attention, (x, x, x)),
        (onchip.linear, (w, w)),
        (onchip.rms_norm, (x, w[0])),
    ]:
        expected = function(*arrays, device=platform)
        assert onchip.last_report().seconds is None
        start = time.perf_counter()
        with onchip.device_options(measure=True):
            np.testing.assert_array_equal(function(*arrays, device=platform), expected)
        report = onchip.last_report()
        print(report.kernel, report.seconds, report.on_chip_bytes, report.occupancy)
        assert 0 < report.seconds < time.perf_counter() - start
        assert report.on_chip_bytes > 0 or function is not onchip.attention
        assert report.occupancy.threads >= 1
        assert (report.occupancy.blocks is not None) == (platform == "cuda")
        assert (
            report.occupancy.fraction is None
            if platform == "wgpu"
            else 0 < report.occupancy.fraction <= 1
        )


def test_merging_and_appending_report_too(device):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, device=device)
    out, lse = onchip.attention(x, x, x, return_lse=True)
    k_cache, v_cache = torch.zeros_like(x), torch.zeros_like(x)
    with onchip.device_options(measure=True):
        merged, _ = onchip.merge([out, out], [lse, lse])
        reports = {"merge": onchip.last_report()}
        onchip.append_kv(k_cache, v_cache, x, x)
        reports["append"] = onchip.last_report()
    torch.testing.assert_close((merged, k_cache, v_cache), (out, x, x))
    for name, report in reports.items():
        assert name in report.kernel
        assert report.seconds > 0
        assert report.occupancy.threads >= 1


def test_measuring_follows_pytorchs_stream(torch_gpu):
    torch = pytest.importorskip("torch")
    seconds = []
    with torch.cuda.stream(torch.cuda.Stream()), onchip.device_options(measure=True):
        for tokens in (2048, 16384):
            x = torch.randn(1, tokens, 16, 64, device=torch_gpu, dtype=torch.bfloat16)
            # The quickest of several, since other processes may be taking turns on the card.
            calls = (onchip.attention(x, x, x) for _ in range(10))
            seconds.append(min(onchip.last_report().seconds for _ in calls))
    assert 10 * seconds[0] < seconds[1]


def test_nvml_counts_a_plausible_power(any_gpu):
    meter, start = onchip.energy_meter(any_gpu), time.perf_counter()
    if meter is None:
        pytest.skip("nvml: the library is missing, or the card has no energy counter")
    time.sleep(1)
    watts = meter.joules() / (time.perf_counter() - start)
    print(watts, "W")
    assert 1 < watts < 2000
