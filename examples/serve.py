"""Generates several continuations of one prompt from a quantised, paged cache. Needs PyTorch.

The model is a few layers of attention with random weights. On a GPU its decode step is captured in
a CUDA graph.
"""

import torch

import onchip

LAYERS, HEADS, KV_HEADS, SIZE = 2, 8, 2, 64
PROMPT, BRANCHES, STEPS = 200, 4, 24

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.bfloat16 if device == "cuda" else torch.float32
torch.manual_seed(0)
width = HEADS * SIZE
weights = torch.randn(LAYERS, width, width + 2 * KV_HEADS * SIZE, device=device, dtype=dtype)
weights *= width**-0.5
rope = onchip.Rope(SIZE, base=500_000)


def model(step: onchip.KvStep, x: torch.Tensor) -> torch.Tensor:
    for layer, weight in enumerate(weights):
        q, k, v = (x @ weight).unflatten(-1, (-1, SIZE)).split([HEADS, KV_HEADS, KV_HEADS], -2)
        step.write(layer, k, v, rope=rope)
        x = x + step.attention(layer, q, causal=True, rope=rope).flatten(-2)
        x = torch.nn.functional.layer_norm(x, [width])
    return x


cache = onchip.KvCache("int8", KV_HEADS, SIZE, layers=LAYERS, pages=64, device=device)
prompt = cache.add_sequence()
model(cache.reserve(prompt, PROMPT), torch.randn(1, PROMPT, width, device=device, dtype=dtype))
branches = [cache.fork(prompt) for _ in range(BRANCHES)]
cache.free(prompt)

x = torch.randn(BRANCHES, 1, width, device=device, dtype=dtype)
graph = None
for _ in range(STEPS):
    step = cache.reserve(branches, 1)
    if graph:
        graph.replay()
        continue
    x.copy_(model(step, x))
    if device == "cuda":
        # The kernels are now compiled. Capturing records the step, and does not run it again.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x.copy_(model(step, x))

print(f"output of norm {x.float().norm():.1f} from {onchip.last_report().kernel}")
print(f"{BRANCHES} sequences of {cache.length(branches[0])} tokens in {cache.used_pages} pages")
