// Tiles as TMA stores them and `wgmma` reads them, and the fences around a warpgroup's asynchronous products.
#pragma once
#include "base.cuh"

// A tile is stored as panels of 128-byte rows, under the 128-byte swizzle.
constexpr int INPUT_BYTES = FP8_PRODUCTS ? 1 : 2, PANEL_ROW_BYTES = 128, PANEL_COLUMNS = PANEL_ROW_BYTES / INPUT_BYTES;
constexpr int GROUP_ROWS = 64;

// Describes swizzled panels whose groups of 8 rows follow each other. `step` is a multiple of 16 bytes.
struct Descriptor {
    u32 low;

    INLINE Descriptor(u32 address, u32 panel_bytes) : low((address & 0x3ffff) >> 4 | panel_bytes >> 4 << 16) {}

    INLINE u64 at(u32 step) const {
        constexpr u64 SWIZZLE_128 = 1ull << 62, GROUP_STRIDE = u64(8 * PANEL_ROW_BYTES >> 4) << 32;
        return SWIZZLE_128 | GROUP_STRIDE | (low + (step >> 4));
    }
};

// Where column `column` of a tile's first row starts.
template <int HEIGHT> INLINE constexpr u32 column_offset(int column) {
    return column / PANEL_COLUMNS * HEIGHT * PANEL_ROW_BYTES + column % PANEL_COLUMNS * INPUT_BYTES;
}

// Keeps the compiler from moving its own use of these registers across a product's start or end.
template <int N> INLINE void pin(float (&fragment)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(fragment[i])::"memory");
}

template <int N> INLINE void pin(u32 (&operand)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(operand[i])::"memory");
}

INLINE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for the product into `fragment`, after which LATER others were started.
template <int LATER, int N> INLINE void await_product(float (&fragment)[N]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
    pin(fragment);
}
