"""Host arrays sent to a wgpu adapter and back."""

import os

import numpy as np
import pytest

import onchip


@pytest.fixture
def arrays():
    if not any(found.id == "wgpu:0" and not found.problem for found in onchip.devices()):
        reason = "there is no adapter, or this build lacks the wgpu feature"
        assert "wgpu" not in os.environ.get("ONCHIP_REQUIRE", ""), reason
        pytest.skip(reason)
    return np.random.default_rng(0).standard_normal((3, 1, 40, 2, 64), np.float32)


def test_attention_runs_there(arrays):
    out = onchip.attention(*arrays, causal=True, device="wgpu")
    assert onchip.last_report().family in ("tuned", "baseline")
    np.testing.assert_allclose(out, onchip.attention(*arrays, causal=True), atol=1e-5)


def test_weights_stay_there(arrays):
    x, w = arrays[0].reshape(-1, 64), onchip.quantize(arrays[1].reshape(-1, 64), "int4")
    moved = w.to("wgpu")
    assert moved.device == "wgpu:0"
    out = onchip.linear(x, moved, device="wgpu")
    np.testing.assert_allclose(out, x @ w.dequantize().T, atol=1e-4)


def test_a_missing_adapter_is_an_error():
    q = np.zeros((1, 1, 1, 8), np.float32)
    with pytest.raises(RuntimeError, match=r"wgpu|adapter"):
        onchip.attention(q, q, q, device="wgpu:9999")
