"""The kernel cache from Python and from ``python -m onchip``. It needs NVRTC, but no GPU."""

import json
import os
import subprocess
import sys

import pytest

import onchip
from onchip import kernel_cache
from onchip.__main__ import main

WARM = ["cache", "warm", "--target", "sm_80", "--head-dim", "32"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONCHIP_CACHE_DIR", str(tmp_path))
    yield tmp_path
    kernel_cache.allow_compiling(True)


def warm(**variant):
    try:
        return onchip.warm("bf16", 32, target="sm_80", **variant)
    except RuntimeError as error:
        if "ONCHIP_NVRTC" in str(error) and "nvrtc" not in os.environ.get("ONCHIP_REQUIRE", ""):
            pytest.skip("nvrtc: it was not found")
        raise


def test_a_warmed_cache_serves_with_compiling_switched_off(folder, capsys):
    def command(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    def in_a_new_process(*words):
        environment = os.environ | {"ONCHIP_NO_COMPILE": "1"}
        arguments = [sys.executable, "-m", "onchip", *words]
        return subprocess.run(arguments, env=environment, capture_output=True, text=True)

    report = warm()
    assert report.family == "mma"
    assert report.shared_bytes > 0
    entries = kernel_cache.entries()
    assert "mma_forward-sm_80" in [entry.name for entry in entries]
    assert {(x.path, x.nbytes) for x in entries} == {
        (x, x.stat().st_size) for x in folder.iterdir()
    }

    kernel_cache.allow_compiling(False)
    assert command(*WARM)["kernels"] == [report.kernel]
    with pytest.raises(RuntimeError, match="mma_forward would have to be compiled"):
        warm(causal=True)
    assert in_a_new_process(*WARM).stdout.startswith("added 0")
    refused = in_a_new_process(*WARM, "--causal")
    assert (refused.returncode, "ONCHIP_NO_COMPILE has switched off" in refused.stderr) == (1, True)

    listed = command("cache")
    assert (listed["directory"], len(listed["entries"])) == (str(folder), len(entries))
    (folder / "notes.txt").touch()
    assert command("cache", "clear")["removed"] == len(entries)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "sm_1"], "sm_1"),
        (["--dtype", "f64"], "f64"),
        (["--family", "hopper"], "no kernel family"),
        (["--deterministic"], "add --backward"),
        (["--rope"], "give kv_format"),
    ],
)
def test_bad_flags_exit_with_2(flags, message, capsys, folder):
    assert main(WARM + flags) == 2
    assert message in capsys.readouterr().err


def test_a_gpu_refuses_a_kernel_that_is_not_there(cuda, folder):
    kernel_cache.allow_compiling(False)
    with pytest.raises(RuntimeError, match="switched off"):
        onchip.warm("f16", 40, alibi=True, device=cuda)
