"""Ring attention on real gloo ranks, which `ring_ranks.py` runs once for all these tests."""

import functools
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", minversion="2.4")
if sys.platform == "win32" or not torch.distributed.is_available():
    pytest.skip("the ranks need fork and torch.distributed", allow_module_level=True)

import onchip
from onchip.distributed._layout import blocks, chunks_of
from onchip.distributed._ring import GRADIENTS, KEYS, Ring
from reference import assert_accurate, qkv
from ring_ranks import CASES, RANKS


@functools.cache
def findings(device="cpu"):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(__file__).with_name("ring_ranks.py")
        subprocess.run([sys.executable, script, device, folder], check=True)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(RANKS)]


def found(name, device="cpu"):
    return [rank.get(name, "it never returned") for rank in findings(device)]


def test_results_and_gradients_equal_those_of_one_process(device):
    """With CUDA, the ranks share one GPU."""
    for case, ranks in itertools.product(list(CASES)[: 4 if device == "cuda" else None], (1, 2, 4)):
        for outcome in found(f"{case} on {ranks}", device):
            assert outcome == "accurate", f"{case} on {ranks}: {outcome}"


def test_a_ranks_memory_falls_as_ranks_are_added():
    one, two, four = (max(found(f"memory on {ranks}")) for ranks in (1, 2, 4))
    assert one > two > 1.7 * four


def test_causal_work_is_even_and_runs_while_keys_travel():
    scores = 64 * 64 // 2
    assert found("schedule") == [["send", scores, "wait"] * 3 + [scores]] * RANKS


def test_unlike_arguments_are_an_error_on_every_rank_and_spoil_nothing():
    assert all("ValueError: rank" in x and "other shapes" in x for x in found("shorter"))
    refused = found("refused")
    assert refused.pop(2).startswith("TypeError: k is f16")
    assert all(x.startswith("ValueError: rank 2 refused") for x in refused)
    assert found("afterwards") == [[1, 64, 4, 64]] * RANKS


@pytest.mark.parametrize(("how", "own"), [("failed", "MemoryError"), ("killed", "it never")])
def test_a_rank_that_fails_or_dies_gives_the_others_an_error(how, own):
    outcomes = found(how)
    assert outcomes.pop(1).startswith(own)
    expected = "RuntimeError: ring attention could not reach another rank"
    assert all(outcome.startswith(expected) for outcome in outcomes), outcomes


@pytest.mark.parametrize("layout", ["zigzag", "contiguous"])
@pytest.mark.parametrize("causal", [False, True])
def test_blocks_cover_each_visible_score_once(layout, causal):
    def band(rows, columns, causal, left, right):
        ahead = columns - rows[:, None]
        right = 0 if causal else 99 if right is None else right
        return ((ahead >= -(99 if left is None else left)) & (ahead <= right)).int()

    ranks, sides = 3, (None, 0, 2, 3, 7, 30)
    held = [chunks_of(rank, ranks, layout) for rank in range(ranks)]
    for mine, theirs, *window in itertools.product(held, held, sides, sides):
        rows, columns = (torch.arange(18).view(-1, 3)[list(x)].flatten() for x in (mine, theirs))
        covered = torch.zeros(len(rows), len(rows), dtype=torch.int32)
        for block in blocks(mine, theirs, len(rows), causal, tuple(window)):
            part = covered[block.queries, block.keys]
            part += band(*map(torch.arange, part.shape), block.causal, *block.window)
        assert torch.equal(covered, band(rows, columns, causal, *window))


@pytest.fixture
def one_nccl_rank(torch_cuda, tmp_path):
    torch.distributed.init_process_group("nccl", (tmp_path / "x").as_uri(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_one_nccl_rank(one_nccl_rank):
    def whole(**arguments):
        return onchip.distributed.ring_attention(**arguments, return_lse=True)

    assert_accurate(qkv(torch.bfloat16, "cuda", keys=70) | {"causal": True}, whole)


def test_nccl_carries_keys_and_gradients_at_once(one_nccl_rank):
    """NCCL allows one rank on a GPU, so here the next rank is the sender itself."""
    ring, sent = Ring(None), torch.randn(2, 1 << 20, device="cuda")
    waits = [ring.pass_on(x, tag) for x, tag in zip(sent, (KEYS, GRADIENTS), strict=True)]
    assert torch.equal(torch.stack([wait() for wait in waits]), sent)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="no process group"):
        onchip.distributed.ring_attention(**qkv(torch.float32, "cpu"))
