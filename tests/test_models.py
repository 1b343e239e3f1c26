"""The logits of each architecture against transformers', through the ``onchip`` command."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

import tiny_models
from conftest import unavailable
from tiny_models import MODELS, VOCABULARY, result, torch

load_file = pytest.importorskip("safetensors.torch").load_file

# The prompt takes three chunks, and the new tokens cross into the cache's second page.
PROMPT = random.Random(0).choices(range(VOCABULARY), k=250)
NEW_TOKENS = 12


class Case(NamedTuple):
    model: str
    flags: str = ""
    stored: torch.dtype = torch.bfloat16
    # Relative L2 error that quantising adds to that of the stored type.
    allowance: float = 0.0


CASES = {
    **{name: Case(name) for name in MODELS},
    **{f"{name}-f32": Case(name, "--weights f32") for name in MODELS},
    "stored-f16": Case("qwen2", stored=torch.float16),
    "int8": Case("qwen2", "--weights int8", allowance=0.04),
    "int4": Case("llama", "--weights int4", allowance=0.04),
    "int8-cache": Case("qwen3", "--kv-format int8", allowance=0.02),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    keys = dict.fromkeys((case.model, case.stored) for case in CASES.values())
    return {
        (name, dtype): tiny_models.save(name, tmp_path_factory.mktemp(name), dtype)
        for name, dtype in keys
    }


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def where(request):
    if request.param == "cuda":
        gpu = result("devices")["devices"][1]
        if not gpu["usable"]:
            unavailable(gpu["reason"])
    return request.param


@pytest.fixture(scope="module")
def runs(where, folders, tmp_path_factory):
    """Starts every case at once, so that a GPU's kernels compile side by side."""
    out = tmp_path_factory.mktemp(where)

    def generate(name, case):
        flags = f"--device {where} --chunk 100 --max-tokens {NEW_TOKENS} --seed 1 {case.flags}"
        prompt = ["--prompt-ids", ",".join(map(str, PROMPT)), "--logits", out / name]
        answer = result("generate", folders[case.model, case.stored], *prompt, *flags.split())
        return answer, load_file(out / name)["logits"]

    with ThreadPoolExecutor() as pool:
        yield {name: pool.submit(generate, name, case) for name, case in CASES.items()}


@pytest.mark.parametrize("name", CASES)
def test_logits_of_the_prompt_and_of_each_new_token(name, where, folders, runs):
    case, (answer, logits) = CASES[name], runs[name].result()
    assert answer["device"].startswith(where)
    assert answer["recorded"] == (where == "cuda")
    assert logits.shape == (NEW_TOKENS, VOCABULARY)

    def expected(dtype):
        model = tiny_models.load(folders[case.model, case.stored], dtype)
        return model(torch.tensor([PROMPT + answer["tokens"][:-1]])).logits[0, -NEW_TOKENS:].float()

    exact = expected(torch.float32)

    def errors(other):
        return (other - exact).norm(dim=1) / exact.norm(dim=1)

    # In 16 bits, the yardstick is transformers in the same type.
    bound = (
        1e-4 if "f32" in case.flags else 2 * errors(expected(case.stored)).max() + case.allowance
    )
    assert bound < 0.2
    assert errors(logits).max() <= bound, (
        f"by step, of which the first is prefill: {errors(logits)}"
    )


def test_perplexity_scores_every_row_of_every_chunk(where, folders, tmp_path):
    folder, text = folders["mistral", torch.bfloat16], tmp_path / "text.txt"
    text.write_text(" ".join(map(str, PROMPT)))
    flags = f"--context 101 --chunk 100 --weights f32 --device {where}".split()
    answer = result("perplexity", folder, text, *flags)
    assert (answer["chunks"], answer["scored_tokens"], answer["file_tokens"]) == (2, 200, 250)
    expected = tiny_models.perplexity(tiny_models.load(folder), PROMPT, 101)
    assert answer["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_bench_fills_a_bare_config_at_random(where, folders):
    config = folders["qwen3", torch.bfloat16] / "config.json"
    flags = f"--depth 200 --prompt-tokens 100 --new-tokens 8 --profile --device {where}".split()
    answer = result("bench", "model", config, *flags)
    assert answer["random_weights"]
    assert answer["recorded"] == (where == "cuda")
    assert answer["weight_bytes"] == 2 * 128 * (3 * (12 * 64 + 3 * 352) + VOCABULARY)
    rate = answer["weight_bytes"] * answer["decode_tokens_per_s"]
    assert answer["weight_bytes_per_s"] == pytest.approx(rate)
    assert answer["prefill_tokens_per_s"] > 0
    assert all(part["attention"] > 0 for part in answer["profile"].values())
