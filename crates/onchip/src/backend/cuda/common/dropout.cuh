// The generator of `onchip_core::Dropout`, which documents it.
#pragma once
#include "fragment.cuh"

INLINE u64 mix64(u64 x) {
    x += 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

INLINE u32 mix32(u32 x) {
    x = (x ^ x >> 16) * 0x21f0aaadu;
    x = (x ^ x >> 15) * 0x735a2d97u;
    return x ^ x >> 15;
}

template <bool ROWS_ARE_KEYS> struct Dropout {
    u32 row_key, column_key, threshold;

    INLINE Dropout(const Problem& problem, int sequence, int head) : threshold(problem.dropout_threshold) {
        const u64 seed = DROPOUT && problem.stored_seed ? __ldg(problem.stored_seed) : problem.seed;
        const u64 key = mix64(mix64(seed) ^ (u64(sequence) << 32 | u32(head)));
        row_key = u32(ROWS_ARE_KEYS ? key >> 32 : key);
        column_key = u32(ROWS_ARE_KEYS ? key : key >> 32);
    }

    // Whether element `i` of the fragment with this corner is kept.
    INLINE bool keeps(int row, int column, int i) const {
        const u32 row_word = mix32((row + lane_row() + 8 * half_of(i)) ^ row_key);
        const u32 column_word = mix32((column + lane_column() + column_of(i)) ^ column_key);
        return !DROPOUT || mix32(row_word + column_word) >= threshold;
    }
};
