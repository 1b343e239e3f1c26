"""Devices for the tests. ONCHIP_REQUIRE=cuda turns a missing GPU from a skip into a failure."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import onchip

# Every variant costs a GPU a second or more to compile, so the CUDA tests keep to these, which
# compile side by side. All have heads of 64.
CUDA_VARIANTS = [
    {"dtype": "bf16"},
    {"dtype": "bf16", "causal": True},
    {"dtype": "bf16", "causal": True, "deterministic": True},
    {"dtype": "bf16", "causal": True, "packed": True},
    {"dtype": "bf16", "dropout": True},
    {"dtype": "f16", "window": True, "softcap": True, "bias": "f16", "mask": True, "alibi": True},
    {"dtype": "f32", "causal": True},
]


def unavailable(reason):
    if "cuda" in os.environ.get("ONCHIP_REQUIRE", "").replace(",", " ").split():
        pytest.fail(f"ONCHIP_REQUIRE names cuda, but {reason}")
    pytest.skip(f"cuda: {reason}")


@functools.cache
def compile_cuda_variants():
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for variant in CUDA_VARIANTS:
            for backward in (False, True):
                # A failure shows in the test that uses the variant.
                pool.submit(onchip.warm, head_dim=64, backward=backward, device="cuda", **variant)


@pytest.fixture
def cuda():
    """A GPU that onchip can use."""
    gpus = onchip.devices()[1:]
    if not gpus or gpus[0].problem:
        unavailable(gpus[0].problem if gpus else "there is no NVIDIA GPU")
    compile_cuda_variants()
    return "cuda"


@pytest.fixture
def torch_cuda(cuda):
    """A GPU that PyTorch can use too."""
    if not pytest.importorskip("torch").cuda.is_available():
        unavailable("this PyTorch cannot use the GPU")
    return cuda


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Where PyTorch's tensors are made."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("torch_cuda")
