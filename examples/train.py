"""Teaches one attention layer to repeat the token before. Needs torch."""

import torch

import onchip

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, length, heads, head_dim = 8, 32, 2, 32
torch.manual_seed(0)

project = torch.nn.Linear(heads * head_dim, 3 * heads * head_dim, device=device)
bias = torch.zeros(heads, length, length, device=device, requires_grad=True)
optimiser = torch.optim.Adam(
    [{"params": project.parameters()}, {"params": [bias], "lr": 0.2}], 0.01
)

for step in range(101):
    x = torch.randn(batch, length, heads * head_dim, device=device)
    q, k, v = project(x).view(batch, length, 3, heads, head_dim).unbind(2)
    out = onchip.attention(q, k, v, causal=True, window=(7, 0), bias=bias).flatten(2)
    loss = torch.nn.functional.mse_loss(out[:, 1:], x[:, :-1])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 25 == 0:
        print(f"step {step:3}: loss {loss.item():.4f}")
