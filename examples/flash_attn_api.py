"""Code written for flash-attn: a whole prompt at once, then its last token from a cache."""

import torch

# Was: from flash_attn import flash_attn_func, flash_attn_with_kvcache
from onchip.flash_attn import flash_attn_func, flash_attn_with_kvcache

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
q = torch.randn(2, 100, 8, 64, dtype=torch.bfloat16, device=device)
k, v = torch.randn(2, 2, 100, 2, 64, dtype=torch.bfloat16, device=device)
whole = flash_attn_func(q, k, v, causal=True)

k_cache, v_cache = torch.zeros(2, 2, 256, 2, 64, dtype=torch.bfloat16, device=device)
k_cache[:, :99], v_cache[:, :99] = k[:, :99], v[:, :99]
last = flash_attn_with_kvcache(
    q[:, 99:], k_cache, v_cache, k[:, 99:], v[:, 99:], cache_seqlens=99, causal=True
)
print(f"the two ways differ by at most {(last - whole[:, 99:]).abs().max().item():.4f}")
