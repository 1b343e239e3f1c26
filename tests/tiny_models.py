"""Tiny random models that transformers builds, and the command that runs them.

ONCHIP_BIN names the ``onchip`` binary. By default it is the one that ``cargo test`` builds.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ROOT = Path(__file__).parents[1]
BINARY = Path(os.environ.get("ONCHIP_BIN", ROOT / "target/debug/onchip")).absolute()
if "ONCHIP_BIN" not in os.environ and not BINARY.exists():
    pytest.skip("run `cargo build -p onchip-cli`, or set ONCHIP_BIN", allow_module_level=True)

VOCABULARY = 301
# All have the same sizes, so that a GPU compiles few kernels.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 320,
    "eos_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 5.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.01}),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 7, "rope_theta": 1e6}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "qwen3-yarn": ("qwen3", {"rope_scaling": YARN, "tie_word_embeddings": True}),
}
# Each token is a word: its own id.
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {
        "type": "WordLevel",
        "vocab": {str(token): token for token in range(VOCABULARY)},
        "unk_token": "0",
    },
}


def save(name, folder, dtype=torch.bfloat16):
    """Its matrices lie on INT4's grid, so that quantising them should change next to nothing."""
    model_type, options = MODELS[name]
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(SIZES | options))
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for key, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.normal_(1.0 if "norm" in key else 0.0, 0.3)
        else:
            weight.copy_(weight.normal_(0.0, 3.0).round().clamp(-7, 7))
            weight[:, 5::32] = -8
            weight /= 32
    model.to(dtype).save_pretrained(
        folder, max_shard_size="500KB" if model_type == "qwen2" else "1GB"
    )
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return folder


def load(folder, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager"
    )
    return model.requires_grad_(False)


def perplexity(model, tokens, context):
    chunks = torch.tensor(tokens[: len(tokens) // context * context]).view(-1, 1, context)
    return torch.stack([model(chunk, labels=chunk).loss for chunk in chunks]).mean().exp().item()


def run(*words, **variables):
    """Runs the command, with no way to reach a hub unless `variables` give it one."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    command = [BINARY, *map(str, words)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)


def result(*words, **variables):
    done = run(*words, "--json", **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
