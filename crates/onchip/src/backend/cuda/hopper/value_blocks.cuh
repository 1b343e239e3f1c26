// Where `transpose_values.cu` puts each block of KEYS values. Each sequence starts a fresh block.
#pragma once
#include "tiles.cuh"

template <int KEYS> INLINE char* value_block(const ValueBlocks& blocks, int sequence, int kv_head, Span keys, int block) {
    const i64 first = PACKED ? keys.start / KEYS + sequence : i64(sequence) * divide_up(keys.count, KEYS);
    // A block past the end is hidden, so any will do.
    return blocks.first + (block * KEYS < keys.count ? kv_head * blocks.per_head + first + block : 0) * (KEYS * VALUE_WIDTH);
}
