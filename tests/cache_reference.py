"""RoPE, paging and attention over ragged sequences by their definitions."""

import torch

from reference import assert_close_to, plain, randn

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
HEADS, KV_HEADS, SIZE = 4, 2, 64
# About one and a half times what rounding unit-normal numbers costs, as a share of their norm.
STORAGE_ERRORS = {
    "f32": 1e-6,
    "f16": 4e-4,
    "bf16": 3e-3,
    "int16": 4e-5,
    "int8": 9e-3,
    "fp8": 0.04,
    "fp8-e5m2": 0.08,
    "int4": 0.12,
}


def rotate(x, first, rotary_dim=SIZE, base=1e4, interleaved=False):
    """Turns ``[tokens, heads, size]``, whose first token is at position `first`, in float64."""
    x, pairs = x.cpu().double(), torch.arange(rotary_dim // 2)
    angles = torch.arange(first, first + len(x))[:, None] * base ** (
        -2 * pairs.double() / rotary_dim
    )
    a, b = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = torch.complex(x[..., a], x[..., b]) * torch.exp(1j * angles)[:, None]
    result = x.clone()
    result[..., a], result[..., b] = turned.real, turned.imag
    return result


def sequences(lengths, heads=KV_HEADS, dtype=BF16, size=SIZE):
    """A ``[tokens, heads, size]`` on the CPU for each length."""
    return [randn(length, heads, size, dtype=dtype) for length in lengths]


def shuffled_table(lengths, page_size):
    """A table whose spare entries are far out of range, and the number of pages."""
    counts = [-(-length // page_size) for length in lengths]
    pages = sum(counts) + 2
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(page_size)).tolist()
    table = torch.full((len(lengths), max(counts) + 1), 2**30, dtype=torch.int32)
    for row, count in zip(table, counts, strict=True):
        row[:count] = torch.tensor([order.pop() for _ in range(count)])
    return table, pages


def slots(row, length, page_size):
    """Indexes the first two axes of a paged cache with one sequence's tokens."""
    positions = torch.arange(length)
    return row.cpu().long()[positions // page_size], positions % page_size


def scatter(tokens, table, pages, page_size):
    """A paged cache of `tokens`, with NaN in every other slot."""
    cache = torch.full((pages, page_size, *tokens[0].shape[1:]), torch.nan, dtype=tokens[0].dtype)
    for row, sequence in zip(table, tokens, strict=True):
        cache[slots(row, len(sequence), page_size)] = sequence
    return cache


def relative_error(found, exact):
    return float((found.cpu().double() - exact).norm() / exact.double().norm())


def assert_attends(found, queries, keys, values, **options):
    """Holds ``(out, lse)``, batched or packed, to each sequence's causal attention."""
    out, lse = found
    options = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}

    def reference(dtype):
        parts = [
            plain(*(x.cpu().to(dtype)[None] for x in sequence), causal=True, **options)
            for sequence in zip(queries, keys, values, strict=True)
        ]
        return torch.cat([x[0] for x, _ in parts]), torch.cat([x[0] for _, x in parts], -1)

    flat = (out, lse) if out.ndim == 3 else (out.flatten(0, 1), lse.transpose(0, 1).flatten(1))
    for name, *results in zip(
        ("out", "lse"), flat, reference(F64), reference(out.dtype), strict=True
    ):
        assert_close_to(name, *results)
