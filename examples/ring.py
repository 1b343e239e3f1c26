"""Spreads one sequence over several ranks, and checks the result against one process. Needs torch.

``torchrun --standalone --nproc-per-node 2 examples/ring.py``
"""

import os

import torch
import torch.distributed as dist

import onchip
from onchip.distributed import ring_attention, shard, unshard

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

# A real program would shard its tokens, so that no rank ever made the whole of these.
torch.manual_seed(0)
whole = torch.randn(3, 1, 256 * dist.get_world_size(), 4, 64).to(device).requires_grad_()
mine = shard(whole.detach(), dim=2).requires_grad_()

out = ring_attention(*mine, causal=True)
out.square().sum().backward()

expected = onchip.attention(*whole, causal=True)
expected.square().sum().backward()
errors = unshard(out) - expected, unshard(mine.grad, dim=2) - whole.grad
if dist.get_rank() == 0:
    print(f"{out.shape[1]} of {whole.shape[2]} tokens on each rank")
    print("largest differences of output and gradients:", *(f"{x.abs().max():.1e}" for x in errors))
dist.destroy_process_group()
