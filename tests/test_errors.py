"""Bad input gets an error that names the argument."""

import numpy as np
import pytest

import onchip
from onchip import UnsupportedError

X = np.zeros((2, 5, 4, 8), np.float32)
PACKED = {"q": X[0], "k": X[0], "v": X[0], "cu_seqlens_q": [0, 5], "cu_seqlens_k": [0, 5]}
PAGED = {"k": X[:, :4], "v": X[:, :4], "page_table": [[0], [1, 0]], "kv_lengths": [4, 5]}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": None}, TypeError, "q is a NoneType; give a NumPy array"),
        ({"k": X.tolist()}, TypeError, "k is a list"),
        ({"q": X.astype(np.float64)}, TypeError, "q is float64.*convert it to float32"),
        ({"q": X.astype(np.int32)}, TypeError, "q is i32"),
        ({"q": X.astype(object)}, TypeError, "q is object"),
        ({"q": X.astype("U3")[..., ::2]}, TypeError, "q is str"),
        ({"q": np.ma.masked_array(X)}, TypeError, "q is a masked array"),
        ({"v": X.astype(np.float16)}, TypeError, "v is f16, but it must be f32"),
        ({"q": X[0]}, ValueError, r"q has shape \[5, 4, 8\]"),
        ({"q": np.zeros((), np.float32)}, ValueError, r"q has shape \[\]"),
        ({"v": np.zeros((), np.float32)}, ValueError, r"v has shape \[\]"),
        ({"q": X[None, None, None]}, ValueError, "q has 7 axes"),
        ({"k": X[..., :4]}, ValueError, "differ in head size"),
        ({"k": X[:, :, :3], "v": X[:, :, :3]}, ValueError, "no multiple of the 3 heads"),
        ({"v": X[:, :4]}, ValueError, "give v one row for each key"),
        ({"causal": "false"}, TypeError, "causal is 'false'; give True or False"),
        ({"causal": np.ones(3, bool)}, TypeError, "causal is"),
        ({"deterministic": 2}, TypeError, "deterministic is 2"),
        ({"return_lse": "no"}, TypeError, "return_lse is 'no'"),
        ({"align": "left"}, ValueError, "align is 'left'"),
        ({"window": 4}, TypeError, "window is 4; give a pair"),
        ({"window": (1, 2, 3)}, TypeError, "give a pair"),
        ({"window": (1.5, 0)}, TypeError, "left side is 1.5"),
        ({"window": (0, -2)}, ValueError, "right side is -2"),
        ({"scale": "1"}, TypeError, "scale is '1'; give a number"),
        ({"scale": float("nan")}, ValueError, "scale is NaN"),
        ({"scale": 10**400}, ValueError, "scale is too large"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"dropout": 1}, ValueError, "dropout is 1"),
        ({"dropout": -0.1}, ValueError, "dropout is -0.1"),
        ({"dropout": 0.1, "seed": 1.5}, TypeError, "seed is 1.5"),
        ({"dropout": 0.1, "seed": 2**64}, ValueError, "seed is"),
        ({"dropout": 0.1, "seed": np.arange(2)}, ValueError, "seed has shape"),
        ({"mask": np.ones((5, 5), np.float32)}, TypeError, "pass additive values as bias"),
        ({"mask": np.ones((5, 4), bool)}, ValueError, "does not broadcast"),
        ({"bias": np.ones((5, 5), bool)}, TypeError, "pass a boolean tensor as mask"),
        ({"bias": 1.0}, TypeError, "bias is a float"),
        ({"sinks": np.ones(3, np.float32)}, ValueError, "sinks has shape"),
        ({"alibi_slopes": np.ones(3, np.float32)}, ValueError, "alibi_slopes has shape"),
        (PACKED | {"cu_seqlens_q": None}, ValueError, "cu_seqlens_q is missing"),
        (PACKED | {"cu_seqlens_q": [0, 6]}, ValueError, "ends at 6, but q has 5 tokens"),
        (PACKED | {"cu_seqlens_q": []}, ValueError, r"cu_seqlens_q has shape \[0\]"),
        (PACKED | {"cu_seqlens_q": 5}, TypeError, "cu_seqlens_q must hold whole numbers"),
        (PACKED | {"cu_seqlens_k": np.array([0.0, 5])}, TypeError, "must hold whole numbers"),
        (PACKED | {"cu_seqlens_k": np.array([0, 2**32 + 5])}, ValueError, "does not fit in int32"),
        (PACKED | {"cu_seqlens_k": np.array([[0, 5]])}, ValueError, r"has shape \[1, 2\]"),
        ({"page_table": [[0], [1]], "kv_lengths": [5, 5]}, ValueError, "so pages of 5"),
        (PAGED | {"kv_lengths": None}, ValueError, "page_table needs kv_lengths"),
        (PAGED | {"kv_lengths": [4, 9]}, ValueError, r"kv_lengths\[1\] is 9"),
        (PAGED | {"kv_lengths": np.array([4, 2**32 + 1])}, ValueError, "has room for 0 to 8"),
        (PAGED | {"kv_lengths": [4.0, 5]}, TypeError, "kv_lengths must hold whole numbers"),
        (PAGED | {"kv_lengths": np.ones(2)}, TypeError, "kv_lengths is float64"),
        (PAGED | {"kv_lengths": [4]}, ValueError, "kv_lengths has shape"),
        (PAGED | {"kv_lengths": [5, 5]}, ValueError, r"page_table\[0, 1\] is -1"),
        (PAGED | {"page_table": [[0], [1, 2]]}, ValueError, r"page_table\[1, 1\] is 2"),
        (PAGED | {"page_table": [[0], [1, 2**32]]}, ValueError, "the cache has 2 pages"),
        (PAGED | {"page_table": [0, 1]}, TypeError, "a list for each sequence"),
        (PAGED | {"cu_seqlens_k": [0, 4, 9]}, ValueError, "cannot go with kv_lengths"),
        (PAGED | {"cu_seqlens_k": [4, 5], "kv_lengths": None}, ValueError, "must rise from 0"),
        (PAGED | {"dropout": 0.5}, UnsupportedError, "take no dropout"),
        ({"batch_invariant": "yes"}, TypeError, "give True or False"),
        ({"rope": 10000}, TypeError, "give an onchip.Rope"),
        ({"rope": onchip.Rope(16)}, ValueError, "a head has only 8"),
        ({"k_scale": float("nan")}, ValueError, "k_scale is nan"),
        ({"v_scale": "2"}, TypeError, "give a number"),
        ({"v_scale": np.ones(3, np.float32)}, ValueError, "v_scale has shape"),
        ({"out_dtype": np.float16}, TypeError, "only FP8 queries have a choice"),
        ({"out_dtype": np.int8}, TypeError, "give bfloat16 or float16"),
        ({"device": "tpu"}, ValueError, "unknown device"),
        ({"device": "cuda:99"}, RuntimeError, "(?i)cuda|nvidia"),
    ],
)
def test_attention(change, error, message):
    with pytest.raises(error, match=message):
        onchip.attention(**{"q": X, "k": X, "v": X} | change)


LSE = np.zeros((2, 4, 5), np.float32)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "at least one"),
        ([X, X], [LSE], ValueError, "2 outs and 1 lses"),
        (None, [LSE], TypeError, "outs is a NoneType"),
        ([X, None], [LSE, LSE], TypeError, r"outs\[1\] is None, but it is required"),
        ([X, X[:1]], [LSE, LSE], ValueError, r"outs\[1\] has shape"),
        ([X], [LSE.astype(np.float16)], TypeError, r"lses\[0\] is f16"),
        ([X], [LSE.swapaxes(1, 2)], ValueError, r"lses\[0\] has shape"),
    ],
)
def test_merge(outs, lses, error, message):
    with pytest.raises(error, match=message):
        onchip.merge(outs, lses)


@pytest.mark.parametrize(
    ("limits", "error", "message"),
    [
        ({"threads": 0}, ValueError, "threads is 0; give at least 1"),
        ({"threads": "2"}, TypeError, "threads is '2'"),
        ({"family": 3}, TypeError, "family is 3"),
        ({"family": "abacus"}, ValueError, "abacus"),
    ],
)
def test_device_options(limits, error, message):
    with pytest.raises(error, match=message), onchip.device_options(**limits):
        onchip.attention(X, X, X)


def test_a_result_too_large_for_memory():
    q = np.broadcast_to(X[:1, :1, :1], (2**28, 2**28, 1, 8))
    with pytest.raises((MemoryError, ValueError), match=r"too big|allocate"):
        onchip.attention(q, q, q)


def test_numpy_scalars_serve_as_options():
    options = {"causal": np.True_, "scale": np.float32(0.5), "window": np.array([1, 0])}
    assert onchip.attention(X, X, X + 1, **options, dropout=0, deterministic=1).all()
