// The pieces in which a thread reads and writes a row: CHUNK neighbours if every row allows it, otherwise
// single elements at any stride.
#pragma once
#include "base.cuh"

using Chunk = float[CHUNK];

// One row of a tensor.
template <int TYPE> struct Line {
    static constexpr int BYTES = TYPE == F32 ? 4 : 2, WORDS = CHUNK == 1 ? 0 : CHUNK * BYTES / 4;
    char* first;
    i64 stride;

    INLINE Line(const Strided& tensor, const u64 (&at)[3])
        : first(tensor.first + at[0] * tensor.strides[0] + at[1] * tensor.strides[1] + at[2] * tensor.strides[2]),
          stride(CHUNK == 1 ? tensor.strides[3] : BYTES) {}

    template <class Index> INLINE void load(Chunk& values, Index column) const {
        const char* address = first + column * stride;
        if constexpr (WORDS > 0) {
            alignas(16) u32 words[WORDS];
            if constexpr (WORDS == 2) *reinterpret_cast<uint2*>(words) = *reinterpret_cast<const uint2*>(address);
            UNROLL for (int i = 0; i < WORDS / 4; i++) reinterpret_cast<uint4*>(words)[i] = reinterpret_cast<const uint4*>(address)[i];
            UNROLL for (int i = 0; i < CHUNK; i++) values[i] = TYPE == F32 ? __uint_as_float(words[i]) : widen_half(words[i / 2], i % 2, TYPE);
        } else {
            values[0] = TYPE == F32 ? *reinterpret_cast<const float*>(address) : widen(*reinterpret_cast<const u16*>(address), TYPE);
        }
    }

    template <class Index> INLINE void store(const Chunk& values, Index column) const {
        char* address = first + column * stride;
        if constexpr (WORDS > 0) {
            const auto word = [&](int i) { return TYPE == F32 ? __float_as_uint(values[i]) : pack(values[2 * i], values[2 * i + 1], TYPE); };
            *reinterpret_cast<uint4*>(address) = {word(0), word(1), word(2), word(3)};
        } else {
            store_float(address, values[0], TYPE);
        }
    }
};

// Finds row number `row` among the first three axes. Nearly always only the third is longer than 1.
INLINE void locate(u64 (&at)[3], u64 row, const u64 (&sizes)[4]) {
    at[0] = at[1] = 0, at[2] = row;
    if (row < sizes[2]) return;
    at[2] = row % sizes[2], row /= sizes[2];
    at[1] = row % sizes[1], at[0] = row / sizes[1];
}
