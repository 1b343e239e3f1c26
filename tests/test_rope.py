"""RoPE's settings, and its angles beside those of transformers."""

import copy
import math
import pickle

import numpy as np
import pytest

import onchip

ORIGINAL = {"original_max_position_embeddings": 256}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **ORIGINAL,
    },
    "yarn": {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
    "yarn with a gain of 1": {
        "rope_type": "yarn",
        "factor": 8.0,
        "attention_factor": 1.0,
        **ORIGINAL,
    },
    "yarn with every key": {
        "rope_type": "yarn",
        "factor": 8.0,
        "beta_fast": 16,
        "beta_slow": 2,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
        "truncate": False,
        **ORIGINAL,
    },
    "partial": {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.25},
}


def turned(x, rope, length=None):
    """The keys ``[batch, tokens, heads, size]`` as an append stores them."""
    length = length or x.shape[1]
    cache = np.zeros((2, 1, length, *x.shape[2:]), np.float32)
    onchip.append_kv(*cache, x, x, kv_lengths=[length], rope=rope)
    return cache[0][:, -x.shape[1] :]


def test_both_pairings():
    x, cos, sin = np.array([[[[1, 0, 0, 0]]]], np.float32), math.cos(1), math.sin(1)
    assert turned(x, onchip.Rope(4), 2).ravel() == pytest.approx([cos, 0, sin, 0])
    assert turned(x, onchip.Rope(4, interleaved=True), 2).ravel() == pytest.approx([cos, sin, 0, 0])


def test_an_angle_is_exact_at_a_million():
    found = turned(np.array([[[[0, 1, 0, 0]]]], np.float32), onchip.Rope(4, base=2), 10**6 + 1)
    angle = 10**6 * 2**-0.5
    assert found.ravel() == pytest.approx([0, math.cos(angle), 0, math.sin(angle)], abs=1e-6)


@pytest.mark.parametrize("name", SCALINGS)
def test_scalings_match_transformers(device, name):
    torch = pytest.importorskip("torch")
    if not hasattr(pytest.importorskip("transformers").GPTNeoXConfig(), "rope_parameters"):
        pytest.skip("this transformers is older than its rope_parameters")
    from transformers.models.gpt_neox import modeling_gpt_neox as model

    parameters = {"rope_theta": 5e4, "partial_rotary_factor": 1.0} | SCALINGS[name]
    config = model.GPTNeoXConfig(
        hidden_size=128,
        num_attention_heads=2,
        max_position_embeddings=2048,
        rope_parameters=parameters,
    )
    theirs, rope = (
        model.GPTNeoXRotaryEmbedding(config),
        onchip.Rope(64, scaling=config.rope_parameters),
    )
    assert rope.frequencies == pytest.approx(theirs.inv_freq.tolist(), rel=2e-6)
    assert rope.gain == pytest.approx(theirs.attention_scaling)

    x = torch.randn(1, 300, 2, 64, generator=torch.Generator().manual_seed(0))
    cos, sin = theirs(x, torch.arange(300)[None])
    expected, _ = model.apply_rotary_pos_emb(x, x, cos, sin, unsqueeze_dim=2)
    k, v = torch.zeros(2, *x.shape, device=device)
    onchip.append_kv(k, v, x.to(device), x.to(device), rope=rope)
    # transformers forms its angles in float32.
    torch.testing.assert_close(k.cpu(), expected, atol=2e-4, rtol=0)
    assert torch.equal(v.cpu(), x)


def test_it_can_be_copied_with_the_model_that_holds_it():
    rope = onchip.Rope(32, base=500, interleaved=True, scaling=SCALINGS["yarn"])
    for other in (copy.deepcopy(rope), pickle.loads(pickle.dumps(rope))):
        assert (other.rotary_dim, other.interleaved) == (32, True)
        assert (other.frequencies, other.gain) == (rope.frequencies, rope.gain)
    assert repr(onchip.Rope(8, base=100)) == "Rope(8, base=100.0)"


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"rotary_dim": 7}, ValueError, "give an even number"),
        ({"rotary_dim": 8.0}, TypeError, "give a whole number"),
        ({"base": -1}, ValueError, "base"),
        ({"base": 1e4, "scaling": {"rope_theta": 5e5}}, ValueError, "give only one of them"),
        ({"scaling": "yarn"}, TypeError, "give a rope_scaling dict"),
        ({"scaling": {"type": "dynamic", "factor": 2}}, onchip.UnsupportedError, "dynamic"),
        ({"scaling": {"type": "linear"}}, ValueError, "needs factor"),
        ({"scaling": {"type": "linear", "factor": [2]}}, TypeError, "give a number"),
        ({"scaling": {"type": "linear", "factor": 2, "facter": 2}}, ValueError, "no key"),
    ],
)
def test_bad_settings(keywords, error, message):
    with pytest.raises(error, match=message):
        onchip.Rope(**{"rotary_dim": 8} | keywords)
