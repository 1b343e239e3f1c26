import dataclasses
import doctest
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from onchip import plan
from onchip.plan import Buffer, Loop, Role, Signal, Step, Sync, Wait, WaitAll

EXAMPLES = Path(__file__).parent.parent / "examples" / "plans"


def test_the_docstring_example_holds():
    failed, tried = doctest.testmod(plan)
    assert (failed, tried) == (0, 4)


def test_typed_buffers_are_placed_and_written_out():
    fields = [Buffer("flag", type="u8"), Buffer("sum", type="f32")]
    result = plan.solve(
        [
            Buffer("k", type="bf16", shape=np.array([64, 64]), swizzle=128, stages=2, live=(0, 2)),
            Buffer("out", "16KiB", live=(np.int64(2), 3)),
            Buffer("row", fields=fields, offset=16384),
        ],
        target="sm_89",
    )
    assert (result.shared_bytes, result.shared_alignment, result.optimal) == (16392, 1024, True)
    assert (result["k"].offset, result["k"].stage_stride, result["k"].live) == (0, 8192, ((0, 2),))
    assert result["row"].fields == {"flag": 16384, "sum": 16388}
    assert list(result) == ["k", "out", "row"] and result.tensor is None
    assert result.occupancy(128, 64) == plan.Occupancy(5, 20, "shared memory")
    assert "const K_STAGES: u32 = 2u;" in result.constants("wgsl")
    assert json.loads(result.to_json())["target"] == "sm_89"
    assert result.to_csv().splitlines()[2] == "out,2,3,16384,1,0"
    assert result.to_svg().startswith("<svg") and "16,392 of 101,376" in str(result)


def test_lifetimes_follow_from_a_program():
    buffers = [Buffer(name, 16) for name in ("a", "b", "sum", "out")]
    load = Step("load", writes=["current"], asynchronous="full")
    add = Step("add", reads=["current"], updates=["sum"])
    store = Step("store", reads=["sum"], writes=["out"], asynchronous="stored")
    program = [
        Role("producer", [Loop([Wait("empty"), load]), Sync("all")]),
        Role(
            "consumer", [Signal("empty"), Loop([Wait("full"), add, Signal("empty")]), Sync("all")]
        ),
        store,
        WaitAll("stored"),
    ]
    names = {"views": {"part": "b"}, "choices": {"current": ["a", "part"]}}
    assert plan.solve(buffers, program=program, **names).shared_bytes == 48
    assert plan.solve(buffers, program=program, **names, reuse=False).shared_bytes == 64


def test_files_are_read():
    result = plan.solve_file(EXAMPLES / "blackwell-attention-forward.toml")
    assert (result.tensor_columns, result.tensor.used, result["s0"].lane) == (512, 512, 0)
    assert plan.solve_file(str(EXAMPLES / "decoder-layer.csv"), capacity=8 << 20).optimal


def test_a_misfit_carries_its_figures():
    with pytest.raises(plan.CannotFitError, match="cannot fit") as caught:
        plan.solve([Buffer("k", 60), Buffer("v", 70)], capacity=100)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.shortfall, error.peak) == (30, {"v": 70, "k": 60})


def test_running_out_of_time_is_not_called_impossible():
    rows = np.random.default_rng(0).integers(1, 100, (300, 3))
    buffers = [Buffer(str(i), size, live=(at, at + n)) for i, (at, n, size) in enumerate(rows)]
    bound = plan.solve(buffers, time_limit=0).shared.lower_bound
    with pytest.raises(plan.NotFoundError, match="not found in time"):
        plan.solve(buffers, capacity=bound, time_limit=0)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: plan.solve([("a", 4)]), TypeError, "Buffer"),
        (lambda: plan.solve([Buffer("a", object())]), TypeError, "no place"),
        (lambda: plan.solve([Buffer("a", -4)]), ValueError, "negative"),
        (lambda: plan.solve([Buffer("a", 4, stages=1.5)]), ValueError, r"buffer\[0\]\.stages"),
        (lambda: plan.solve([Buffer("a", type="f17")]), ValueError, 'buffer "a"'),
        (lambda: plan.solve([], target="sm_91"), ValueError, "unknown target"),
        (lambda: plan.solve([], target="cpu"), ValueError, "CPU"),
        (lambda: plan.solve([], target=90), TypeError, "target"),
        (lambda: plan.solve([], capacity=-1), ValueError, "capacity"),
        (lambda: plan.solve([], time_limit=-1), ValueError, "time_limit"),
        (lambda: plan.solve([], program=[Step("s", reads="ab")]), ValueError, "reads"),
        (lambda: plan.solve([]).constants("c"), ValueError, "unknown language"),
        (lambda: plan.solve_file("missing.csv"), FileNotFoundError, "missing.csv"),
        (lambda: plan.bank_conflicts(Buffer("a", 4), "row"), ValueError, "no tensor"),
    ],
)
def test_bad_input_is_refused(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_targets_are_listed():
    hopper = plan.Target.named("90")
    assert (hopper.bytes_per_block, hopper.tensor_columns) == (232448, 0)
    assert hopper in plan.targets()


def test_bank_conflicts_are_counted_and_removed():
    square = Buffer("square", type="f32", shape=(32, 32))
    down = (1, [(row, 0) for row in range(32)])
    assert plan.bank_conflicts(square, "column") == plan.bank_conflicts(square, down) == 31
    swizzle = plan.conflict_free_swizzle(square, "row", down)
    assert plan.bank_conflicts(dataclasses.replace(square, swizzle=swizzle), down) == 0
    assert plan.conflict_free_swizzle(Buffer("k", type="f16", shape=(64, 64)), "matrix") == 128


def test_an_arena_compacts():
    arena = plan.Arena(1024)
    first, second = arena.allocate(512), arena.allocate(256, 128)
    arena.free(first)
    with pytest.raises(plan.CannotFitError, match="compact"):
        arena.allocate(768)
    assert arena.stats().fragmentation == pytest.approx(1 / 3)
    assert arena.compact() == [plan.Move(second, 512, 0, 256)]
    assert (arena.offset(second), arena.offset(arena.allocate(768))) == (0, 256)
    assert (arena.stats().peak, arena.stats().failures) == (1024, 1)
    with pytest.raises(ValueError, match="already freed"):
        arena.free(first)
