"""NumPy, JAX, CuPy and bare DLPack arrays. None of this needs PyTorch."""

import gc
import sys

import numpy as np
import pytest

import onchip


def qkv(dtype=np.float32):
    generator = np.random.default_rng(0)
    return [generator.standard_normal((2, 37, 3, 64)).astype(dtype) for _ in range(3)]


def assert_causal_attention(out, tensors, tolerance=1e-5):
    q, k, v = (np.asarray(x).astype(np.float64) for x in tensors)
    weights = np.tril(np.exp(np.einsum("bihd,bjhd->bhij", q, k) / 8))
    right = np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), v)
    np.testing.assert_allclose(np.asarray(out).astype(np.float64), right, 0, tolerance)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("float32", 1e-5), ("float16", 3e-3), ("bfloat16", 2e-2)]
)
def test_numpy_types(name, tolerance):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else np.dtype(name)
    tensors = qkv(dtype)
    out, lse = onchip.attention(*tensors, causal=True, return_lse=True)
    assert (type(out), out.dtype, lse.dtype, lse.shape) == (np.ndarray, dtype, "f4", (2, 3, 37))
    assert_causal_attention(out, tensors, tolerance)


def in_records(x):
    records = np.zeros(x.shape, [("value", x.dtype), ("gap", "u1")])
    records["value"] = x
    return records["value"]


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x[::-1, ::-1, :, ::-1],
        np.asfortranarray,
        lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        lambda x: x.astype(x.dtype.newbyteorder()),
        in_records,
    ],
    ids=["reversed", "fortran", "broadcast", "read-only", "unaligned", "byte-swapped", "records"],
)
def test_numpy_layouts(arrange):
    tensors = [arrange(x) for x in qkv()]
    assert_causal_attention(onchip.attention(*tensors, causal=True), tensors)


def test_a_row_that_sees_no_key():
    v = np.array([1, 3], np.float32).reshape(1, 2, 1, 1)
    mask = np.array([[True, True], [False, False]])
    out, lse = onchip.attention(v * 0, v, v, mask=mask, return_lse=True)
    assert out.ravel().tolist() == [2, 0]
    assert lse.ravel().tolist() == pytest.approx([np.log(2), -np.inf])
    out, lse = onchip.merge([out, out], [lse, lse])
    assert out.ravel().tolist() == [2, 0]
    assert lse.ravel().tolist() == pytest.approx([np.log(4), -np.inf])


def test_dropout_is_fresh_unless_seeded():
    def run(**options):
        return onchip.attention(*qkv(), dropout=0.5, **options).tobytes()

    assert run() != run()
    assert run(seed=-1) == run(seed=2**64 - 1) == run(seed=np.int32(-1)) == run(seed=np.array([-1]))


def test_inputs_are_not_kept():
    tensors = qkv()
    wrapped = [Bare(x) for x in tensors]
    counts = [sys.getrefcount(x) for x in tensors]
    results = onchip.attention(*tensors), onchip.attention(*wrapped)
    assert [sys.getrefcount(x) for x in tensors] == counts
    assert np.array_equal(results[0], np.from_dlpack(results[1]))


class Bare:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Legacy(Bare):
    """One from before DLPack had versions, which can also take arrays in."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    @classmethod
    def from_dlpack(cls, array):
        return cls(np.from_dlpack(array).copy())


@pytest.mark.parametrize("kind", [Bare, Legacy])
def test_any_dlpack_array(kind):
    tensors = [x[:, ::-1] for x in qkv()]
    out = onchip.attention(*map(kind, tensors), mask=kind(np.tri(37, dtype=bool)))
    assert isinstance(out, Legacy) == (kind is Legacy)
    out = np.from_dlpack(out)
    gc.collect()
    assert_causal_attention(out, tensors)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_dlpack_offsets(dtype):
    offsets = Bare(np.array([0, 37, 74], dtype))
    packed = [Bare(x.reshape(74, 3, 64)) for x in qkv()]
    out = onchip.attention(*packed, causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    assert_causal_attention(np.from_dlpack(out).reshape(2, 37, 3, 64), qkv())


def test_numpy_arrays_go_to_the_gpu_and_back(cuda):
    tensors = [x[:, ::-1] for x in qkv()]
    out = onchip.attention(*tensors, causal=True, device=cuda)
    assert type(out) is np.ndarray
    assert onchip.last_report().family in onchip.devices()[1].families
    assert_causal_attention(out, tensors)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_jax(request, monkeypatch, platform, dtype, tolerance):
    if platform == "cuda":
        request.getfixturevalue("cuda")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if platform == "cuda" and jax.default_backend() == "cpu":
        pytest.skip("cuda: this JAX cannot use the GPU")
    home = jax.devices(platform)[0]
    tensors = [jax.device_put(x, home) for x in qkv(getattr(jax.numpy, dtype))]
    out = onchip.attention(*tensors, causal=True)
    assert (type(out), out.dtype, out.devices()) == (type(tensors[0]), tensors[0].dtype, {home})
    assert_causal_attention(out, tensors, tolerance)


def test_cupy(cuda):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        out = onchip.attention(*map(cupy.asarray, qkv()), causal=True)
        assert type(out) is cupy.ndarray
        assert_causal_attention(out.get(), qkv())
