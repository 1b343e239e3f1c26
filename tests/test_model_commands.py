"""What ``onchip generate``, ``perplexity`` and ``bench model`` print, and what they refuse."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tiny_models
from tiny_models import BINARY, ROOT, result, run

GREEDY = ("--device", "cpu", "--raw", "-p", "5 6 7", "--max-tokens", 8)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_models.save("qwen3", tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(original, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(original, tmp_path / "model")


def change(path, **entries):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | entries))


def assert_refused(done, *words):
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert done.stderr.count("error:") == 1
    assert all(word in done.stderr for word in words), done.stderr


def test_the_stream_is_the_text_of_the_tokens(model):
    answer, streamed = result("generate", model, *GREEDY), run("generate", model, *GREEDY)
    assert answer["text"] == "".join(f" {token}" for token in answer["tokens"])
    assert (answer["prompt_tokens"], answer["stop"], answer["seed"]) == (
        [5, 6, 7],
        "max_tokens",
        None,
    )
    assert streamed.stdout == answer["text"] + "\n"
    assert "--max-tokens" in streamed.stderr

    (model / "tokenizer.json").unlink()
    ids = run("generate", model, "--device", "cpu", "--prompt-ids", "5,6,7", "--max-tokens", 8)
    assert ids.stdout == ",".join(map(str, answer["tokens"])) + "\n"
    assert_refused(run("generate", model, *GREEDY), "tokenizer.json is missing")


def test_a_seed_repeats_its_draws(model):
    first = result("generate", model, *GREEDY, "--temperature", 1)
    again, other = (result("generate", model, *GREEDY, "--seed", first["seed"] + n) for n in (0, 1))
    assert first["tokens"] == again["tokens"] != other["tokens"]
    narrow = result("generate", model, *GREEDY, "--top-p", 1e-6)
    assert narrow["tokens"] == result("generate", model, *GREEDY)["tokens"]


def test_it_stops_at_an_end_token_or_a_full_context(model):
    tokens = result("generate", model, *GREEDY)["tokens"]
    end = tokens.index(tokens[3])
    change(model / "generation_config.json", eos_token_id=[300, tokens[end]])
    answer = result("generate", model, *GREEDY)
    assert (answer["tokens"], answer["stop"]) == (tokens[: end + 1], "end")
    assert answer["text"].split() == list(map(str, tokens[:end]))

    change(model / "config.json", max_position_embeddings=6)
    answer = result("generate", model, *GREEDY, "--ignore-eos")
    assert (answer["tokens"], answer["stop"]) == (tokens[:4], "context")
    assert result("generate", model, "-p", "1", "--max-tokens", 0)["tokens"] == []


def test_the_chat_template_wraps_the_prompt(model):
    words = ("generate", model, "-p", "5 6", "--max-tokens", 1, "--device", "cpu")
    assert "no chat template" in run(*words).stderr
    assert_refused(run(*words, "--system", "9"), "--system")
    template = "{% for m in messages %}{{ m.role | length }} {{ m.content }} {% endfor %}"
    change(model / "tokenizer_config.json", chat_template=template)
    assert result(*words, "--system", "9")["prompt_tokens"] == [6, 9, 4, 5, 6]
    assert result(*words, "--raw")["prompt_tokens"] == [5, 6]


def test_a_text_reads_the_same_however_it_was_saved(model, tmp_path):
    def perplexity(encoding, newline):
        (tmp_path / "text").write_text("1 2 3\n4 5 6\n7 8\n", encoding, newline=newline)
        return result("perplexity", model, tmp_path / "text", "--context", 4, "--device", "cpu")[
            "perplexity"
        ]

    assert (
        perplexity("utf-8", "\n") == perplexity("utf-8-sig", "\r\n") == perplexity("utf-16", "\r\n")
    )
    for encoding in ("utf-32", "utf-16-le"):
        (tmp_path / "text").write_text("1 2 3 4 5", encoding)
        assert_refused(run("perplexity", model, tmp_path / "text", "--context", 4), "not UTF-8")


def test_a_reader_may_leave_early(model):
    command = [BINARY, "generate", model, "--raw", "-p", "1", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_unknown_config_keys_and_an_adapter_are_named(model):
    change(model / "config.json", new_trick=2)
    (model / "adapter_config.json").write_text("{}")
    done = run("generate", model, *GREEDY)
    assert done.returncode == 0
    assert "warning" in done.stderr
    assert "new_trick" in done.stderr
    assert "has an adapter" in done.stderr


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("generate {model} --raw --prompt-file {text}", ["400 tokens", "context is 320"]),
        ("generate {model} --raw --prompt=", ["no tokens"]),
        ("generate {model} --prompt-ids 1,301", ["no token 301"]),
        ("generate {model} -p 1 --temperature -1", ["--temperature"]),
        ("generate {model} -p 1 --top-p 0", ["--top-p"]),
        ("generate {model} -p 1 --weights int3", ["--weights", "int4"]),
        ("generate {model} -p 1 --logits {model}/model.safetensors", ["--logits"]),
        ("generate {model} -p 1 --logits {model}/config.json", ["not replaced"]),
        ("generate {model} -p 1 --logits -", ["cannot be -"]),
        ("generate {model} -p 1 --prompt-cache -", ["cannot be -"]),
        ("generate {model} -p 1 --threads 0", ["--threads", "give at least 1"]),
        ("generate {model} -p 1 --logits {model}/absent/logits", ["cannot write"]),
        ("generate {model}/model.safetensors -p 1", ["is a file", "folder"]),
        ("generate {model}/absent -p 1", ["absent", "no such folder"]),
        ("generate owner/name -p 1", ["owner/name", "HF_HUB_OFFLINE"]),
        ("perplexity {model} {text} --context 321", ["--context", "320"]),
        ("perplexity {model} {text} --context 1", ["--context"]),
        ("perplexity {model} {model}/generation_config.json", ["whole chunk", "--context"]),
        ("perplexity {model} {model}/model.safetensors", ["not UTF-8"]),
        ("perplexity {model} {model}/absent.txt", ["absent.txt"]),
        ("bench model {model}", ["context of 512", "320"]),
        ("bench model {model}/absent.json", ["absent.json"]),
    ],
)
def test_bad_input_is_refused(original, tmp_path, command, words):
    (tmp_path / "text").write_text("7 " * 400)
    command = [word.format(model=original, text=tmp_path / "text") for word in command.split()]
    assert_refused(run(*command, HF_HUB_CACHE=str(tmp_path)), *words)


def test_logits_replace_only_logits(original, tmp_path):
    tensors = pytest.importorskip("safetensors.numpy")
    path, zeros = tmp_path / "out", np.zeros(1, np.float32)
    tensors.save_file({"logits": zeros, "targets": zeros}, path)
    assert_refused(run("generate", original, *GREEDY, "--logits", path), "not replaced")
    path.unlink()
    for _ in range(2):
        tokens = result("generate", original, *GREEDY, "--logits", path)["tokens"]
        assert tensors.load_file(path)["logits"].argmax(1).tolist() == tokens


def test_a_model_too_large_for_the_device_is_refused_at_once(tmp_path):
    shutil.copy(ROOT / "examples/8b-config.json", tmp_path / "config.json")
    change(tmp_path / "config.json", num_hidden_layers=1000, intermediate_size=4_000_000)
    assert_refused(run("bench", "model", tmp_path), "GB", "smaller model")


def test_the_comparison_takes_the_better_figure_of_a_stand_in_for_llama_bench(model, tmp_path):
    change(model / "config.json", max_position_embeddings=512)
    peer = tmp_path / "llama-bench"
    peer.write_text(
        '#!/bin/sh\ncase "$*" in *"-fa on"*) a=4 b=1;; *) a=2 b=5;; esac\n'
        """printf '[{"n_prompt": 512, "samples_ts": [%s]}, ' $a\n"""
        """printf '{"n_prompt": 0, "samples_ts": [%s]}]' $b\n"""
    )
    peer.chmod(0o755)
    command = [
        sys.executable,
        ROOT / "benchmarks/llama_cpp.py",
        peer,
        "--onchip",
        BINARY,
        "--model",
        model,
    ]
    flags = ["--q4=unread.gguf", "--depth=0", "--rounds=1", "--repeat=1"]
    rows = subprocess.check_output([*command, *flags], text=True).splitlines()[2:]
    for row, name, best in zip(rows, ("prompt", "generation"), (4, 5), strict=True):
        _, _, label, ours, _, _, ratio = row.split()
        assert (label, float(ratio)) == (name, pytest.approx(float(ours) / best, abs=0.02))
