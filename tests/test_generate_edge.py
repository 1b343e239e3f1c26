"""``onchip generate`` with a prompt cache, and within budgets of memory, time and energy."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

import onchip
import tiny_models
from test_model_commands import assert_refused
from tiny_models import BINARY, result, run, torch

load_file = pytest.importorskip("safetensors.torch").load_file
PROMPT = [index * index % 300 for index in range(280)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.save("qwen2", tmp_path_factory.mktemp("model"))


def words(model, prompt=PROMPT, device="cpu"):
    ids = ",".join(map(str, prompt))
    return "generate", model, "--device", device, "--prompt-ids", ids, "--max-tokens", 6


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("kv_format", ["f32", "int4"])
def test_neither_a_prompt_cache_nor_a_budget_changes_the_logits(
    model, platform, kv_format, tmp_path, request
):
    if platform == "cuda":
        request.getfixturevalue("any_gpu")

    def generate(prompt, *flags):
        flags += "--weights", "f32", "--kv-format", kv_format, "--chunk", 100
        answer = result(*words(model, prompt, platform), *flags, "--logits", tmp_path / "logits")
        return answer, load_file(tmp_path / "logits")["logits"].clone()

    cache = "--prompt-cache", tmp_path / "cache", "--kv-codec", "zstd"
    budget = "--memory-budget", "200KiB" if kv_format == "f32" else "40KiB", "--spill-dir", tmp_path
    other = [*PROMPT[:261], 7, 8, 9]
    expected = {len(prompt): generate(prompt)[1] for prompt in (PROMPT, other)}
    for prompt, flags, reused, is_saved in [
        (PROMPT, cache + budget, 0, True),
        (PROMPT, cache, 279, False),
        (other, cache, 261, True),
        (PROMPT, cache + budget, 261, True),
    ]:
        answer, logits = generate(prompt, *flags)
        # The last bit of a key can tip its code in four bits.
        tolerance = 2e-4 if kv_format == "f32" else 0.1
        torch.testing.assert_close(logits, expected[len(prompt)], atol=tolerance, rtol=0)
        assert answer["prompt_cache"]["reused_tokens"] == reused
        assert (answer["prompt_cache"]["saved"] is not None) == is_saved
        assert flags == cache or answer["memory"]["spilled_tokens"] > 200
    assert sorted(os.listdir(tmp_path)) == ["cache", "logits"]


def test_a_foreign_or_damaged_prompt_cache_is_refused_and_left_alone(model, tmp_path):
    cache = tmp_path / "cache"
    cache.touch()
    filling = result(*words(model)[:-1], 0, "--prompt-cache", cache)
    assert (filling["tokens"], filling["prompt_cache"]["saved"]["tokens"]) == ([], 280)
    whole, other = cache.read_bytes(), tiny_models.save("mistral", tmp_path / "other")
    onchip.KvCache("f16", 1, 8, pages=1).save([], tmp_path / "plain")
    for contents, command, cause in [
        (whole, words(other), "another model"),
        (whole, (*words(model), "--kv-format", "int8"), "KV format bf16"),
        (whole, (*words(model), "--weights", "int8"), "stored weights"),
        (whole, (*words(model), "--logits", cache), "one file"),
        (whole[:-1], words(model), "truncated"),
        (whole[:-99] + b"x" * 8 + whole[-91:], words(model), "checksum"),
        (b"my notes\n", words(model), "not a KV cache file"),
        ((tmp_path / "plain").read_bytes(), words(model), "not one of a model's text"),
    ]:
        cache.write_bytes(contents)
        assert_refused(run(*command, "--prompt-cache", cache), "--prompt-cache", cause)
        assert cache.read_bytes() == contents
    assert_refused(run(*words(model), "--prompt-cache", tmp_path / "absent/cache"), "cannot write")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_save_that_fails_costs_neither_the_answer_nor_the_earlier_file(model, tmp_path):
    result(*words(model, [1, 2]), "--prompt-cache", cache := tmp_path / "cache")
    earlier = cache.read_bytes()
    command = shlex.join(map(str, (BINARY, *words(model), "--prompt-cache", cache, "--json")))
    for trap, code in (("", -signal.SIGXFSZ), ("trap '' XFSZ;", 1)):
        limited = f"{trap} ulimit -c 0; ulimit -f 64; exec {command}"
        done = subprocess.run(["sh", "-c", limited], capture_output=True, text=True)
        assert (done.returncode, cache.read_bytes()) == (code, earlier)
    assert len(json.loads(done.stdout)["tokens"]) == 6
    assert "any earlier file is as it was" in done.stderr
    assert os.listdir(tmp_path) == ["cache"]


def test_a_budget_that_cannot_be_kept_is_refused(model, tmp_path):
    done = run(*words(model), "--memory-budget", 1)
    assert_refused(done, "--memory-budget", "the least that would do")
    least = int(done.stderr.split()[-1])
    assert "spilled" in run(*words(model), "--memory-budget", least).stderr
    assert_refused(run(*words(model), "--memory-budget", least - 1), str(least))
    absent = "--memory-budget", "1GiB", "--spill-dir", tmp_path / "absent"
    assert_refused(run(*words(model), *absent), "--spill-dir")
    assert_refused(run(*words(model), "--kv-codec", "zstd"), "--prompt-cache")
    assert_refused(run(*words(model), "--time-budget", "0"), "above 0")
    if onchip.energy_meter() is None:
        assert_refused(run(*words(model), "--energy-budget", 5), "no energy counter")


def test_a_time_budget_stops_cleanly_and_the_prompt_cache_keeps_the_work(model, tmp_path):
    flags = "--chunk", 100, "--prompt-cache", tmp_path / "cache", "--power", "saver"
    for reused, count in ((0, 0), (100, 0), (200, 1)):
        answer = result(*words(model), *flags, "--time-budget", 1e-9)
        assert (answer["stop"], answer["power"]) == ("time_budget", "saver")
        assert (answer["prompt_cache"]["reused_tokens"], len(answer["tokens"])) == (reused, count)
    assert result(*words(model), "--time-budget", 1000)["stop"] == "max_tokens"


def test_an_energy_budget_stops_a_card(model, any_gpu):
    if onchip.energy_meter(any_gpu) is None:
        pytest.skip("nvml: the library is missing, or the card has no energy counter")
    # A token at a time over a cache that spills, so that it lasts for many readings.
    slow = *words(model, [1], any_gpu)[:-1], 319, "--memory-budget", "100KiB"
    whole = result(*slow)
    cut = result(*slow, "--energy-budget", 1e-3)
    print(whole["joules"], whole["seconds"], cut["joules"], cut["seconds"], len(cut["tokens"]))
    assert whole["joules"] > 0
    assert (cut["stop"], cut["tokens"]) == ("energy_budget", whole["tokens"][: len(cut["tokens"])])
