"""Trains a layer as one compiled graph, at changing lengths and under autocast. Needs torch.

``python examples/compile.py [BACKEND]``
"""

import sys

import torch

# Was: from torch.nn.functional import scaled_dot_product_attention
from onchip.torch import scaled_dot_product_attention

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
project = torch.nn.Linear(128, 3 * 128, device=device)
optimiser = torch.optim.Adam(project.parameters(), 0.01)


@torch.compile(fullgraph=True, dynamic=True, backend=(sys.argv[1:] or ["inductor"])[0])
def error_of_running_mean(x: torch.Tensor) -> torch.Tensor:
    with torch.autocast(device, torch.bfloat16):
        q, k, v = project(x).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        out = scaled_dot_product_attention(q, k, v, is_causal=True)
    wanted = x.cumsum(1) / torch.arange(1, x.shape[1] + 1, device=device)[:, None]
    return (out.transpose(1, 2).flatten(2) - wanted).square().mean()


for step in range(31):
    length = 20 + step % 7
    loss = error_of_running_mean(torch.randn(8, length, 128, device=device))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 10 == 0:
        print(f"step {step:2}, {length} tokens: loss {loss.item():.4f}")
