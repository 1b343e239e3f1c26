"""A real model against transformers. It is downloaded, unless the Hugging Face cache has it."""

import os

import pytest

import onchip
import tiny_models
from tiny_models import ROOT, result, run, torch, transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXACT = ("--device", "cpu", "--weights", "f32")


@pytest.fixture(scope="module")
def folder():
    """onchip fills the cache, and the Hub's own client must then find the model in it."""
    offline = os.environ.get("HF_HUB_OFFLINE", "0")
    done = run("generate", NAME, "--prompt-ids", 1, "--max-tokens", 0, HF_HUB_OFFLINE=offline)
    if (
        any(words in done.stderr for words in ("cannot reach", "no such folder"))
        and done.returncode
    ):
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    return os.path.dirname(
        transformers.utils.cached_file(NAME, "config.json", local_files_only=True)
    )


@pytest.fixture(scope="module")
def model(folder):
    return tiny_models.load(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_greedy_tokens_are_those_of_transformers(model, tokenizer):
    question = "Translate “good morning” into Japanese: 朝"
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)[
        "input_ids"
    ]
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[
        0, len(prompt) :
    ]
    answer = result(
        "generate", NAME, "-p", question, "--temperature", 0, "--max-tokens", 24, *EXACT
    )
    assert answer["prompt_tokens"] == prompt
    assert answer["tokens"] == expected.tolist()
    assert answer["text"] == tokenizer.decode(expected, skip_special_tokens=True)


def test_greedy_tokens_on_wgpu_are_those_of_the_cpu(folder):
    if not any(found.id == "wgpu:0" and not found.problem for found in onchip.devices()):
        assert "wgpu" not in os.environ.get("ONCHIP_REQUIRE", ""), "there is no wgpu adapter"
        pytest.skip("wgpu: there is no adapter, or this build has no wgpu")
    # More than 16 tokens, so that the prompt takes the kernels for many rows.
    prompt = "A week begins with Monday, Tuesday and Wednesday, and the days after those are named"
    words = ("generate", folder, "--raw", "-p", prompt, "--temperature", 0, "--max-tokens", 8)
    expected = result(*words, *EXACT)
    assert len(expected["prompt_tokens"]) > 16 and len(set(expected["tokens"])) > 4
    assert result(*words, "--device", "wgpu", "--weights", "f32")["tokens"] == expected["tokens"]


def test_perplexity_is_that_of_transformers_and_int8_keeps_it(model, tokenizer, tmp_path):
    text = (ROOT / "benchmarks/prose.txt").read_text()[:1400]
    (tmp_path / "text").write_text(text)
    words = ("perplexity", NAME, tmp_path / "text", "--context", 256)
    expected = tiny_models.perplexity(model, tokenizer(text)["input_ids"], 256)
    assert result(*words, *EXACT)["perplexity"] == pytest.approx(expected, rel=1e-4)
    small = result(*words, "--device", "cpu", "--weights", "int8", "--kv-format", "int8")
    assert small["perplexity"] == pytest.approx(expected, rel=0.02)
