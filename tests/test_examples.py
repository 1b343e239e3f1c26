"""The integrations' examples, and the code in their manuals."""

import re
import runpy
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", minversion="2.4")

ROOT = Path(__file__).parents[1]


@pytest.fixture
def last_numbers(monkeypatch, capsys):
    """Runs an example on the CPU, and gives the number that ends each line."""

    def run(name, *arguments):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name))
        return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]

    return run


def test_decoding_equals_the_prompts_last_row(last_numbers):
    assert last_numbers("flash_attn_api.py")[0] < 0.01


def test_the_compiled_layer_learns(last_numbers):
    losses = last_numbers("compile.py", "eager")
    assert losses[-1] < losses[0] * 0.7


@pytest.mark.parametrize("page", ["pytorch.md", "flash-attn.md"])
def test_a_manuals_code_runs(page):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1], names)
    assert names["out"].shape == names["q"].shape
