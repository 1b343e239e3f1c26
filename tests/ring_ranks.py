"""The ranks of `test_distributed.py`: ``ring_ranks.py DEVICE FOLDER``.

They are forked from one process, so that PyTorch is imported once. Each runs every scenario, and
writes what it found to FOLDER.
"""

import datetime
import json
import os
import signal
import sys
import time
import traceback
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
import torch.fx.experimental.symbolic_shapes  # Or else each rank would, in its backward pass.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from onchip import _calls
from onchip.distributed import _ring, ring_attention, shard, unshard
from reference import assert_accurate, qkv, randn

RANKS = 4
BF16, F32 = torch.bfloat16, torch.float32
CASES = {
    "causal": (BF16, {"causal": True}),
    "whole": (BF16, {}),
    "contiguous": (F32, {"causal": True, "layout": "contiguous"}),
    "sinks": (F32, {"causal": True, "sinks": 4, "scale": 0.2}),
    "window": (F32, {"causal": True, "window": (29, 0), "softcap": 3.0}),
    "both sides": (F32, {"window": (5, 50), "layout": "contiguous"}),
}


class Shared(torch.autograd.Function):
    """Every rank has the same tensor, and a share of its gradient."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.float().cpu()
        dist.all_reduce(total, group=ctx.group)
        return total.to(gradient), None


class Whole(torch.autograd.Function):
    """`unshard`, where every rank then has the same loss."""

    @staticmethod
    def forward(ctx, x, where):
        ctx.where = where
        return unshard(x, **where)

    @staticmethod
    def backward(ctx, gradient):
        return shard(gradient, **ctx.where), None


def accuracy(group, device, dtype, options):
    where = {"group": group, "layout": options.get("layout", "zigzag")}

    def whole(q, k, v, sinks=None, **options):
        shares = (shard(Shared.apply(x, group), **where) for x in (q, k, v))
        sinks = None if sinks is None else Shared.apply(sinks, group)
        out, lse = ring_attention(*shares, **where, **options, sinks=sinks, return_lse=True)
        return Whole.apply(out, where), Whole.apply(lse, where | {"dim": 2})

    sizes = {"queries": 160, "keys": 160, "dims": (64, 64 if device == "cuda" else 24)}
    arguments = qkv(dtype, device, **sizes) | options
    arguments.pop("layout", None)
    if "sinks" in options:
        arguments["sinks"] = randn(4, device=device)
    assert_accurate(arguments, whole)
    return "accurate"


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of the tensors that are made, for as long as they live."""

    @classmethod
    def _should_skip_dynamo(cls):
        """Saves each rank from importing the compiler."""
        return False

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.live.update(x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def shares(group, tokens=256):
    tensors = qkv(F32, "cpu", batch=1, queries=tokens, keys=tokens).values()
    return [shard(x, group=group).requires_grad_() for x in tensors]


def memory(group):
    tensors = shares(group)
    with PeakMemory() as count:
        ring_attention(*tensors, group=group, causal=True).sum().backward()
    return count.peak


def schedule(group):
    """The order of transfers and kernels in a forward pass, with each kernel's count of scores."""
    events, attend, pass_on = [], _calls.attention, _ring.Ring.pass_on

    def spy(library, q, k, v, extras, options, *rest):
        events.extend([q.shape[1] * k.shape[1] // (2 if options[0] else 1)] if q.shape[1] else [])
        return attend(library, q, k, v, extras, options, *rest)

    def send(*arguments):
        events.append("send")
        wait = pass_on(*arguments)
        return lambda: events.append("wait") or wait()

    _calls.attention, _ring.Ring.pass_on = spy, send
    ring_attention(*shares(group), group=group, causal=True)
    _calls.attention, _ring.Ring.pass_on = attend, pass_on
    return events


def unlike_arguments(rank, change):
    q, k, v = shares(None)
    return ring_attention(*(change(q, k, v) if rank == 2 else (q, k, v)), causal=True).shape


def failure(rank, group, function, fail):
    """Rank 1 fails in its second kernel of a pass. The others stay alive, connections and all."""
    real, count = getattr(_calls, function), iter(range(99))

    def faulty(library, first, *rest):
        if len(first[0] if function == "attention_backward" else first[0, :, 0]) and next(count):
            fail()
        return real(library, first, *rest)

    setattr(_calls, function, faulty if rank == 1 else real)
    try:
        ring_attention(*shares(group), group=group, causal=True).sum().backward()
    finally:
        setattr(_calls, function, real)


def out_of_memory():
    raise MemoryError("no memory")


def run_rank(rank, device, folder):
    torch.set_num_threads(1)
    # Far longer than the test waits, so that only a real error can end a wait.
    patience = {"timeout": datetime.timedelta(hours=1)}
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS, **patience)
    groups = {size: dist.new_subgroups(size, **patience)[0] for size in (1, 2, RANKS)}
    doomed, found = dist.new_group(**patience), {}

    def record(name, scenario, *arguments):
        try:
            found[name] = scenario(*arguments)
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
        (folder / f"{rank}.json").write_text(json.dumps(found))

    for size, group in groups.items():
        for name, case in list(CASES.items())[: 4 if device == "cuda" else None]:
            record(f"{name} on {size}", accuracy, group, device, *case)
    if device == "cuda":
        return
    for size, group in groups.items():
        record(f"memory on {size}", memory, group)
    record("schedule", schedule, None)
    record("shorter", unlike_arguments, rank, lambda *x: [y[:, :8] for y in x])
    record("refused", unlike_arguments, rank, lambda q, k, v: (q, k.half(), v))
    record("afterwards", unlike_arguments, rank, lambda *x: x)
    record("failed", failure, rank, doomed, "attention_backward", out_of_memory)
    dist.barrier()
    record("killed", failure, rank, None, "attention", lambda: os.kill(os.getpid(), signal.SIGKILL))
    (folder / f"{rank}.done").touch()
    while len(list(folder.glob("*.done"))) < RANKS - 1:
        time.sleep(0.05)


def main(device, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    for rank in range(RANKS):
        if os.fork() == 0:
            signal.alarm(300)
            run_rank(rank, device, Path(folder))
            os._exit(0)
    for _ in range(RANKS):
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
