"""The measure of each KV format's error, on a small random layer."""

import pytest

torch = pytest.importorskip("torch")

import kv_error


def test_the_error_follows_the_precision_of_the_format():
    torch.manual_seed(0)
    layer = kv_error.Layer.of(*(torch.randn(1, heads, 48, 64) for heads in (4, 2, 2)), scale=0.1)
    formats = ("f32", "int16", "f16", "bf16", "int8", "fp8", "fp8-e5m2", "int4")
    assert set(formats) == set(kv_error.FORMATS)
    errors = [kv_error.error(layer, format, torch.float32, "cpu") for format in formats]
    assert errors == sorted(set(errors))
    assert errors[0] < 1e-6
    assert errors[-1] < 0.2
    assert 0.002 < kv_error.error(layer, kv_error.COMPUTE, torch.float32, "cpu") < 0.02
