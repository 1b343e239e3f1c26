"""The layer's functions on NumPy and DLPack arrays, quantised weights, and bad input."""

import pickle

import numpy as np
import pytest

import onchip
from test_arrays import Bare


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def close(result, exact, tolerance=1e-5):
    assert result.shape == exact.shape
    assert np.abs(result.astype(np.float64) - exact).max() <= tolerance * np.abs(exact).max()


def silu(x):
    return x / (1 + np.exp(-x))


def rms(x, weight, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


FUNCTIONS = [
    (onchip.linear, lambda x, y: x @ y.T),
    (lambda x, y: onchip.matmul(x, y.T), lambda x, y: x @ y.T),
    (lambda x, y: onchip.rms_norm(x, y[0]), lambda x, y: rms(x, y[0])),
    (
        lambda x, y: onchip.layer_norm(x, y[0], y[1], eps=0.25),
        lambda x, y: rms(x - x.mean(-1, keepdims=True), y[0], 0.25) + y[1],
    ),
    (lambda x, y: onchip.softmax(x), lambda x, y: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
    (lambda x, y: onchip.silu(x), lambda x, y: silu(x)),
    (onchip.swiglu, lambda x, y: silu(x) * y),
    (lambda x, y: onchip.add(x, y[:, :1]), lambda x, y: x + y[:, :1]),
    (onchip.mul, np.multiply),
]


@pytest.mark.parametrize(
    ("name", "tolerance"), [("float32", 1e-5), ("float16", 1e-3), ("bfloat16", 8e-3)]
)
@pytest.mark.parametrize(
    "arrange",
    [
        np.asarray,
        np.asfortranarray,
        lambda x: x[::-1, ::-1],
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
    ids=["dense", "fortran", "reversed", "unaligned"],
)
def test_numpy_types_and_layouts(name, tolerance, arrange):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else np.dtype(name)
    x, y = map(arrange, normal(2, 19, 75, dtype=dtype))
    for function, plain in FUNCTIONS:
        result = function(x, y)
        assert (type(result), result.dtype) == (np.ndarray, dtype)
        close(result, plain(x.astype(np.float64), y.astype(np.float64)), tolerance)


def test_six_axes_that_do_not_join():
    x = normal(3, 3, 3, 3, 3, 9)[::2, ::2, ::2, ::2, ::2]
    other = x[::-1].copy()
    for function, plain in FUNCTIONS[:1] + FUNCTIONS[2:6]:
        close(function(x, other[0, 0, 0, 0]), plain(x.astype(np.float64), other[0, 0, 0, 0]))
    assert np.array_equal(onchip.mul(x, other), x * other)


def test_dlpack_arrays():
    x, y = normal(2, 19, 64)
    assert np.array_equal(np.from_dlpack(onchip.swiglu(Bare(x), Bare(y))), onchip.swiglu(x, y))
    w = onchip.quantize(Bare(y), "int8")
    exact = np.from_dlpack(w.dequantize())
    close(np.from_dlpack(onchip.linear(Bare(x), w)), x.astype(np.float64) @ exact.T)
    assert np.array_equal(pickle.loads(pickle.dumps(w)).dequantize(), exact)


def test_jax_arrays():
    jax = pytest.importorskip("jax")
    x, y = normal(2, 19, 64)
    with jax.default_device(jax.devices("cpu")[0]):
        a, b = map(jax.numpy.asarray, (x, y))
        results = *onchip.rms_norm(a, b[0], residual=b), onchip.quantize(b, "int4").dequantize()
    assert all(isinstance(result, jax.Array) for result in results)
    assert np.array_equal(results[0], onchip.rms_norm(x + y, y[0]))
    assert np.array_equal(results[1], x + y)


def test_known_turns():
    x = np.array([1, 0, 0, 0], np.float32).reshape(1, 1, 1, 4)
    cos, sin = np.cos(1), np.sin(1)
    close(onchip.rope(x, np.array([[1]])).ravel(), np.array([cos, 0, sin, 0]))
    close(onchip.rope(x, [1], interleaved=True).ravel(), np.array([cos, sin, 0, 0]))
    halved = {"rope_type": np.str_("linear"), "factor": np.float32(2), "rope_theta": 5e5}
    close(onchip.rope(x, range(2, 3), scaling=halved).ravel(), np.array([cos, 0, sin, 0]))
    yarn = {"type": "yarn", "factor": 64, "original_max_position_embeddings": 4096}
    assert onchip.rope(x, [0], scaling=yarn).ravel()[0] == pytest.approx(1.4158883)
    assert onchip.rope(x, [0], scaling=yarn | {"attention_factor": 1}).ravel()[0] == 1
    assert onchip.rope(x[:, :0], []).shape == (1, 0, 1, 4)


def test_turning_slices_of_one_array_in_place():
    qkv, positions = normal(2, 5, 7, 16), np.arange(10, dtype=np.int32).reshape(2, 5)
    expected = np.concatenate([onchip.rope(qkv[:, :, :6], positions), qkv[:, :, 6:]], 2)
    onchip.rope_in_place(qkv[:, :, :4], qkv[:, :, 4:6], positions)
    assert np.array_equal(qkv, expected)


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize(("format", "bits", "error"), [("int8", 8, 0.008), ("int4", 4, 0.12)])
def test_quantised_weights(format, bits, error, group, zero_point):
    x, w = normal(2, 3, 1000), normal(64, 1000)
    packed = onchip.quantize(w, format, group=group, zero_point=zero_point)
    described = packed.shape, packed.format, packed.group, packed.zero_point, packed.device
    assert described == ((64, 1000), format, group, zero_point, "cpu")
    assert bits / 8 < packed.nbytes / w.size < 1.4 * bits / 8
    exact = packed.dequantize()
    assert np.linalg.norm(exact - w) < error * np.linalg.norm(w)
    close(onchip.linear(x, packed), x.astype(np.float64) @ exact.T)
    close(onchip.linear(x, packed, int8_activations=True), x.astype(np.float64) @ exact.T, 0.01)
    assert np.array_equal(pickle.loads(pickle.dumps(packed)).dequantize(), exact)


def test_weights_serve_every_family_whichever_they_were_packed_under():
    x, w = normal(5, 200), normal(19, 200)
    families = onchip.devices()[0].families
    for packer in families:
        with onchip.device_options(family=packer):
            packed = onchip.quantize(w, "int4")
        for family in families:
            with onchip.device_options(family=family):
                close(onchip.linear(x, packed), x.astype(np.float64) @ packed.dequantize().T)


def test_a_pickle_of_the_first_version_still_loads():
    frozen = (
        b"cbuiltins\ngetattr\n(conchip\nQuantizedWeights\nV_restore\ntR"
        b"(I1\nVint4-g32-zp\n(I1\nI2\nt(C\x02\x07\xf8C\x02\x00\x38C\x01\xffF4.0\ntVcpu\nNtR."
    )
    assert pickle.loads(frozen).dequantize().tolist() == [[16, -14]]
    with pytest.raises(ValueError, match="version 2; upgrade"):
        pickle.loads(frozen.replace(b"(I1\nV", b"(I2\nV"))


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_ggml_blocks_are_imported_bit_for_bit(kind):
    gguf = pytest.importorskip("gguf")
    member, x = gguf.GGMLQuantizationType[kind], normal(3, 96)
    sizes = np.logspace(-7, 3, 37, dtype=np.float32)[:, None]
    quantised = gguf.quantize(normal(37, 96) * sizes, member)
    # Every code, under scales of either sign that are finite but otherwise any.
    arbitrary = np.random.default_rng(0).integers(0, 256, quantised.shape, np.uint8)
    arbitrary.reshape(37, 3, -1)[..., 1] &= 0xFB
    for blocks in (quantised, arbitrary):
        exact = gguf.dequantize(blocks, member)
        for w in (
            onchip.QuantizedWeights.from_ggml(blocks, member),
            onchip.QuantizedWeights.from_ggml(blocks.tobytes(), kind, (37, 96)),
            onchip.QuantizedWeights.from_ggml(np.asfortranarray(blocks), kind.lower()),
        ):
            assert w.dequantize().tobytes() == exact.tobytes()
            close(onchip.linear(x, w), x.astype(np.float64) @ exact.T)


def test_set_tiles_change_the_kernel_and_not_the_result():
    x, w = normal(70, 200), normal(50, 200)
    plain, kernel = onchip.linear(x, w), onchip.last_report().kernel
    close(onchip.linear(x, w, tiles={"rows": 24, "columns": 32, "depth": 64}), plain)
    assert onchip.last_report().kernel != kernel


X, HEADS = normal(3, 64), normal(1, 3, 2, 8)
FROM_GGML = onchip.QuantizedWeights.from_ggml


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: onchip.linear([[1.0]], X), TypeError, "x is a list"),
        (lambda: onchip.linear(X, None), TypeError, "w is None, but it is required"),
        (lambda: onchip.linear(X.astype("f8"), X), TypeError, "x is float64; convert"),
        (lambda: onchip.linear(X, X.astype("f8")), TypeError, "w is float64"),
        (lambda: onchip.linear(X.astype("f2"), X), TypeError, "x is f16, but w is f32"),
        (lambda: onchip.linear(X, X.T), ValueError, "with 64 inputs"),
        (lambda: onchip.linear(X, X[0]), ValueError, r"\[outputs, inputs\]"),
        (lambda: onchip.linear(X[0, 0, ...], X), ValueError, "x has no axes"),
        (lambda: onchip.linear(X, X, X[0]), ValueError, "bias has shape"),
        (lambda: onchip.linear(X, X, out_dtype="f16"), TypeError, "out_dtype is f16"),
        (lambda: onchip.linear(X, X, int8_activations=True), ValueError, "needs quantised"),
        (lambda: onchip.linear(X, X, int8_activations="no"), TypeError, "True or False"),
        (lambda: onchip.linear(X, X, tiles=64), TypeError, "give a dict"),
        (lambda: onchip.linear(X, X, tiles={"row": 8}), ValueError, "the key 'row'"),
        (lambda: onchip.linear(X, X, tiles={"rows": 0}), ValueError, "at least 1"),
        (lambda: onchip.linear(X, X, tiles={"warps": 4}), onchip.UnsupportedError, "warps"),
        (lambda: onchip.linear(X[:, :9], onchip.quantize(X, "int8")), ValueError, "9 inputs"),
        (lambda: onchip.matmul(X, X), ValueError, "permute it"),
        (lambda: onchip.matmul(X[0], X.T), ValueError, r"must be \[M, K\]"),
        (lambda: onchip.rms_norm(X, X), ValueError, "weight has shape"),
        (lambda: onchip.rms_norm(X, None), TypeError, "weight is None, but it is required"),
        (lambda: onchip.rms_norm(X, X[0], eps=-1), ValueError, "eps is -1"),
        (lambda: onchip.rms_norm(X, X[0], eps="1e-5"), TypeError, "give a number"),
        (lambda: onchip.layer_norm(X, X[0], residual=X[:2]), ValueError, "residual has shape"),
        (lambda: onchip.softmax(X.astype("i4")), TypeError, "x is i32"),
        (lambda: onchip.swiglu(X, X[0]), ValueError, "up has shape"),
        (lambda: onchip.add(X, X.T), ValueError, "do not broadcast"),
        (lambda: onchip.add(X, 1.0), TypeError, "b is a float"),
        (lambda: onchip.mul(X, X.astype("f2")), TypeError, "b is f16"),
        (lambda: onchip.rope(X, [0]), ValueError, "batch, tokens, heads"),
        (lambda: onchip.rope(HEADS, [0, 1]), ValueError, "positions has shape"),
        (lambda: onchip.rope(HEADS, [0.0, 1.0, 2.0]), TypeError, "int32 or int64"),
        (lambda: onchip.rope(HEADS[..., :7], range(3)), ValueError, "even number"),
        (lambda: onchip.rope(HEADS, range(3), rotary_dim=10), ValueError, "only 8"),
        (
            lambda: onchip.rope(HEADS, range(3), scaling={"type": "longrope"}),
            ValueError,
            "longrope",
        ),
        (lambda: onchip.rope(HEADS, range(3), scaling={"factor": np.inf}), ValueError, "finite"),
        (lambda: onchip.rope_in_place(HEADS, HEADS, range(3)), ValueError, "its own memory"),
        (
            lambda: onchip.rope_in_place(HEADS, HEADS[:, :, 1:], range(3)),
            ValueError,
            "its own memory",
        ),
        (lambda: onchip.quantize(X, "int3"), ValueError, "'int8' or 'int4'"),
        (lambda: onchip.quantize(X, "int4", group=48), ValueError, "32, 64 or 128"),
        (lambda: onchip.quantize(X[0], "int4"), ValueError, r"\[outputs, inputs\]"),
        (lambda: onchip.quantize(X * np.nan, "int4"), ValueError, "row 0 of w holds NaN"),
        (lambda: onchip.QuantizedWeights(), TypeError, "onchip.quantize"),
        (lambda: FROM_GGML(bytes(34), "Q4_K", (1, 32)), ValueError, "kind is Q4_K"),
        (lambda: FROM_GGML(bytes(34), "Q8_0"), ValueError, "give shape="),
        (lambda: FROM_GGML(bytes(33), "Q8_0", (1, 32)), ValueError, "34 bytes"),
        (lambda: FROM_GGML(bytes(34), "Q8_0", (32, 1)), ValueError, "order of n and k"),
        (lambda: FROM_GGML(b"\0\x7c" + bytes(32), "Q8_0", (1, 32)), ValueError, "finite"),
        (lambda: FROM_GGML("model.gguf", "Q8_0"), TypeError, "give bytes"),
        (lambda: FROM_GGML(X, "Q8_0"), TypeError, "4 bytes"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
