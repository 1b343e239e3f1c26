"""Attention with integer products."""

import numpy as np
import pytest

import onchip


def inputs():
    random = np.random.default_rng(0)
    return [random.standard_normal((1, 70, heads, 64), dtype=np.float32) for heads in (4, 2, 2)]


def test_it_is_near_the_exact_result_and_only_runs_when_asked_for():
    q, k, v = inputs()
    k += 20  # What all keys share must cost no accuracy, and must still show in lse.
    exact, exact_lse = onchip.attention(q, k, v, causal=True, return_lse=True, compute="float")
    assert "int8" not in onchip.last_report().kernel
    out, lse = onchip.attention(q, k, v, causal=True, return_lse=True, compute="int8")
    assert "in int8" in onchip.last_report().kernel
    assert 0.002 < np.linalg.norm(out - exact) / np.linalg.norm(exact) < 0.015
    assert np.abs(lse - exact_lse).max() < 0.05


def test_a_cache_gives_the_bits_of_dense_tensors():
    q, k, v = inputs()
    cache = onchip.KvCache("f32", 2, 64, pages=8, device="cpu")
    sequence = cache.add_sequence()
    cache.append(sequence, k, v)
    out = cache.attention(sequence, q, compute="int8")
    assert np.array_equal(out, onchip.attention(q, k, v, compute="int8"))
    with pytest.raises(onchip.UnsupportedError, match="batch_invariant"):
        cache.attention(sequence, q, compute="int8", batch_invariant=True)


@pytest.mark.parametrize("compute", ["int4", None, np.int8])
def test_other_values_are_refused(compute):
    with pytest.raises(ValueError, match="'float' or 'int8'"):
        onchip.attention(*inputs(), compute=compute)


def test_it_is_traced_and_has_no_gradient():
    torch = pytest.importorskip("torch")
    q, k, v = map(torch.from_numpy, inputs())

    def attend(q):
        return onchip.attention(q, k, v, compute="int8")

    assert torch.equal(torch.compile(attend, backend="eager", fullgraph=True)(q), attend(q))
    with pytest.raises(onchip.UnsupportedError, match="int8"):
        attend(q.requires_grad_())
