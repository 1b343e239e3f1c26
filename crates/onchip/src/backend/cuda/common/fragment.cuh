// A fragment is a warp's 16 rows of a product, as both `mma.sync` and `wgmma` leave them in registers.
// Of every 8 columns a lane holds two neighbours in one row, then the same two 8 rows further down.
#pragma once
#include "base.cuh"

INLINE int lane_row() { return lane() / 4; }
INLINE int lane_column() { return lane() % 4 * 2; }

// Which of the lane's two rows holds its element `i`, and how far that lies from its first column.
INLINE constexpr int half_of(int i) { return i / 2 % 2; }
INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

INLINE float row_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

INLINE float row_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

template <int N> INLINE void clear(float (&fragment)[N]) {
    UNROLL for (int i = 0; i < N; i++) fragment[i] = 0.f;
}

// Rounds a fragment to the kernel's 16-bit type, which makes it the left operand of another product.
template <int N> INLINE void to_operand(u32 (&operand)[N], const float (&fragment)[2 * N]) {
    UNROLL for (int i = 0; i < N; i++) operand[i] = pack(fragment[2 * i], fragment[2 * i + 1], DTYPE);
}

// Four 8 x 8 blocks of 16-bit numbers; each lane names one row of one block.
template <bool TRANSPOSE> INLINE void load_blocks(u32* blocks, u32 address) {
    if constexpr (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3]) : "r"(address) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3]) : "r"(address) : "memory");
    }
}

// Adds a 16 x 16 by 16 x 8 product to four elements of a fragment.
INLINE void mma(float* d, const u32* a, const u32* b) {
#define MMA(TYPE)                                                                                              \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"     \
        " {%8, %9}, {%0, %1, %2, %3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (DTYPE == F16) MMA("f16");
    else MMA("bf16");
#undef MMA
}

// As an `if`, each of these would become a branch.
INLINE void store_if(bool wanted, char* address, u32 low, u32 high) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }"
                 ::"r"(int(wanted)), "l"(address), "r"(low), "r"(high));
}

// Writes the part of a fragment within `rows` and `columns` to global memory; `columns` fills whole
// 16-byte pieces. Each of the lane's rows is multiplied by its `factor`.
template <int N>
INLINE void store_fragment(const float (&fragment)[N], const float (&factor)[2], char* corner, i64 row_stride,
                           int rows, int columns) {
    // With 16-bit types neighbouring lanes trade pairs, so that each store fills whole 32-byte sectors.
    constexpr int STEP = DTYPE == F32 ? 4 : 8;
    const bool odd = lane() % 2;
    const int own_column = lane_column() + (DTYPE != F32 && odd ? 6 : 0);
    UNROLL for (int half = 0; half < 2; half++) {
        const int row = lane_row() + 8 * half;
        char* start = corner + row * row_stride + own_column * ELEMENT_BYTES;
        const auto scaled = [&](int i) { return fragment[i] * factor[half]; };
        UNROLL for (int i = 2 * half; i < N; i += STEP) {
            const bool inside = row < rows && (column_of(i) + 2 * STEP <= columns || own_column + column_of(i) < columns);
            char* address = start + column_of(i) * ELEMENT_BYTES;
            if constexpr (DTYPE == F32) {
                store_if(inside, address, __float_as_uint(scaled(i)), __float_as_uint(scaled(i + 1)));
            } else {
                const u32 left = pack(scaled(i), scaled(i + 1), DTYPE), right = pack(scaled(i + 4), scaled(i + 5), DTYPE);
                const u32 traded = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
                store_if(inside, address, odd ? traded : left, odd ? right : traded);
            }
        }
    }
}
