"""Devices for the tests. ONCHIP_REQUIRE=cuda turns a missing GPU from a skip into a failure."""

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import onchip

# Every variant costs a GPU a second or more to compile, so the CUDA tests keep to these, which
# compile side by side. All have heads of 64.
DIFFERENTIABLE_VARIANTS = [
    {"dtype": "bf16"},
    {"dtype": "bf16", "causal": True},
    {"dtype": "bf16", "causal": True, "deterministic": True},
    {"dtype": "bf16", "causal": True, "packed": True},
    {"dtype": "bf16", "dropout": True},
    {"dtype": "f16", "window": True, "softcap": True, "bias": "f16", "mask": True, "alibi": True},
    {"dtype": "f32", "causal": True},
]
DECODE = {"dtype": "bf16", "causal": True, "queries": 1}
CUDA_VARIANTS = [
    *(variant | {"backward": way} for way in (True, False) for variant in DIFFERENTIABLE_VARIANTS),
    DECODE,
    DECODE | {"dtype": "f32"},
    *(DECODE | {"kv_format": format} for format in ("bf16", "int8", "int4", "fp8")),
    *(DECODE | {"kv_format": format, "rope": True} for format in ("bf16", "int8")),
    DECODE | {"kv_format": "bf16", "rope": True, "batch_invariant": True},
    DECODE | {"kv_format": "bf16", "window": True, "softcap": True, "alibi": True},
    DECODE | {"kv_format": "bf16", "queries": None},
    DECODE | {"kv_format": "int8", "queries": None, "rope": True},
    {"dtype": "fp8", "causal": True},
]
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
if WORKERS > 1:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_itemcollected(item):
    """Lets ``-m cuda`` select the tests that need a GPU."""
    parameters = getattr(item, "callspec", None) and item.callspec.params
    named = [(parameters or {}).get(name) for name in ("device", "platform")]
    if "cuda" in named or "any_gpu" in getattr(item, "fixturenames", ()):
        item.add_marker(pytest.mark.cuda)


def unavailable(reason):
    if "cuda" in os.environ.get("ONCHIP_REQUIRE", "").replace(",", " ").split():
        pytest.fail(f"ONCHIP_REQUIRE names cuda, but {reason}")
    pytest.skip(f"cuda: {reason}")


@functools.cache
def compile_cuda_variants():
    """Under pytest-xdist each worker takes a share, which the others find in the kernel cache."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % WORKERS

    def warm(variant, **limits):
        with onchip.device_options(**limits):
            onchip.warm(head_dim=64, device="cuda", **variant)

    # A failure shows in the test that uses the variant.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for variant in CUDA_VARIANTS[worker::WORKERS]:
            pool.submit(warm, variant)
        if worker == 0:
            small = {"family": "mma", "shared_memory_limit": 99 << 10}
            pool.submit(warm, {"dtype": "bf16", "causal": True}, **small)


@pytest.fixture(autouse=True)
def same_numbers():
    """So that a test's inputs do not depend on which tests ran before it."""
    if reference := sys.modules.get("reference"):
        reference.restart()


@pytest.fixture
def any_gpu():
    """A GPU that onchip can use."""
    gpus = [found for found in onchip.devices() if found.id.startswith("cuda")]
    if not gpus or gpus[0].problem:
        unavailable(gpus[0].problem if gpus else "there is no NVIDIA GPU")
    return "cuda"


@pytest.fixture
def cuda(any_gpu):
    """The same, with attention's kernels compiled."""
    compile_cuda_variants()
    return any_gpu


@pytest.fixture
def torch_gpu(any_gpu):
    """A GPU that PyTorch can use too."""
    if not pytest.importorskip("torch").cuda.is_available():
        unavailable("this PyTorch cannot use the GPU")
    return any_gpu


@pytest.fixture
def torch_cuda(torch_gpu, cuda):
    """The same, with attention's kernels compiled."""
    return cuda


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Where PyTorch's tensors are made."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("torch_cuda")
