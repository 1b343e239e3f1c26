// Where `transpose_values.cu` puts each block of KEYS values. Each sequence starts a fresh block.
#pragma once
#include "tiles.cuh"

// With ROUNDED_SUMS, eight columns of ones follow the values. Through them the tensor cores add up each row's
// weights for each of its lanes, far more cheaply than the lanes could.
constexpr int SUMMED_WIDTH = VALUE_WIDTH + 8 * ROUNDED_SUMS;

template <int KEYS> INLINE char* value_block(const ValueBlocks& blocks, int sequence, int kv_head, Span keys, int block) {
    const i64 first = PACKED ? keys.start / KEYS + sequence : i64(sequence) * divide_up(keys.count, KEYS);
    // A block past the end is hidden, so any will do.
    return blocks.first + (block * KEYS < keys.count ? kv_head * blocks.per_head + first + block : 0) * (KEYS * SUMMED_WIDTH);
}
