"""Prints rope.txt: what transformers makes of some RoPE settings.

python crates/onchip/tests/data/make_rope.py > crates/onchip/tests/data/rope.txt
"""

import json

import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

LONGEST = 131072
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 40.0, ORIGINAL: 4096}
CASES: list[tuple[int, dict[str, object]]] = [
    (32, {"rope_type": "default"}),
    (2, {"rope_type": "default", "rope_theta": 100.0}),
    (32, {"type": "linear", "factor": 2.5}),
    (80, {"rope_type": "linear", "factor": 4.0, "partial_rotary_factor": 0.4}),
    (128, {**LLAMA3, ORIGINAL: 8192, "rope_theta": 5e5}),
    (32, {**LLAMA3, "rope_theta": 5e5}),
    (32, {**LLAMA3, ORIGINAL: 8192, "high_freq_factor": 1.0}),
    (32, {**LLAMA3, ORIGINAL: 512, "low_freq_factor": 2.0, "high_freq_factor": 16.0}),
    (128, {**YARN, "factor": 4.0, ORIGINAL: 32768, "rope_theta": 1e6}),
    (32, {"rope_type": "yarn", "factor": 4.0}),
    (32, {**YARN, "factor": None}),
    (32, {**YARN, "factor": 0.5}),
    (32, {**YARN, "factor": 64.0, "attention_factor": 1.0}),
    (32, {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707}),
    (32, {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707, "attention_factor": 0.9}),
    (32, {**YARN, "mscale": 0.707}),
    (32, {**YARN, "mscale": 0.707, "mscale_all_dim": 0}),
    (32, {**YARN, "beta_fast": 8, "beta_slow": 0.25}),
    (32, {**YARN, "beta_fast": 0, "beta_slow": None}),
    (32, {**YARN, "beta_fast": 4, "beta_slow": 4, "truncate": False}),
    (64, {**YARN, "factor": 32.0, "truncate": False, "rope_theta": 1.5e5}),
    (32, {**YARN, "truncate": None}),
    (32, {**YARN, ORIGINAL: 64}),
    (32, {**YARN, "rope_theta": 10.0, ORIGINAL: 1024}),
    (64, {**YARN, "partial_rotary_factor": 0.5}),
]

print(f"# By make_rope.py with transformers {transformers.__version__}.")
print("# head size | entries | gain | frequencies")
for head_dim, entries in CASES:
    config = transformers.LlamaConfig(
        head_dim=head_dim, max_position_embeddings=LONGEST, rope_parameters=dict(entries)
    )
    rotary = LlamaRotaryEmbedding(config)
    given = {"max_position_embeddings": LONGEST, **entries}
    print(
        head_dim,
        " ".join(f"{key}={json.dumps(value)}" for key, value in given.items()),
        rotary.attention_scaling,
        " ".join(f"{frequency:.8g}" for frequency in rotary.inv_freq.tolist()),
        sep=" | ",
    )
