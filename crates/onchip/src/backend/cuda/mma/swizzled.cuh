// Tiles that `cp.async` fills at the full speed of memory.
//
// A padded row, as `Matrix` has, makes each 128 bytes of global memory straddle two lines of shared memory, and
// so be fetched in two requests. Here rows have no gaps, and instead their chunks trade places within a line.
#pragma once
#include "fragment.cuh"

// Where a byte of a row lies. The same chunk of any eight neighbouring rows is on eight different sets of banks.
template <u32 ROW_BYTES> INLINE u32 swizzle(u32 row, u32 byte) {
    constexpr u32 SPAN = ROW_BYTES % 128 == 0 ? 128 : ROW_BYTES % 64 == 0 ? 64 : ROW_BYTES % 32 == 0 ? 32 : 16;
    return row * ROW_BYTES + byte / SPAN * SPAN + (byte % SPAN ^ row % 8 / (128 / SPAN) * 16);
}

// An operand of `multiply`, indexed as a `Matrix` is. Only an f32 kernel may read another TYPE than its own.
template <int WIDTH, bool DEPTH_MAJOR = false, int TYPE = DTYPE> struct Swizzled {
    static constexpr u32 BYTES = TYPE == F32 ? 4 : 2, ROW_BYTES = WIDTH * BYTES;
    u32 offset, skipped = 0;

    INLINE Swizzled<WIDTH, !DEPTH_MAJOR, TYPE> transposed() const { return {offset, skipped}; }

    // Both are multiples of 8.
    INLINE Swizzled from(int outer, int depth = 0) const {
        return {offset + (DEPTH_MAJOR ? depth : outer) * ROW_BYTES, skipped + (DEPTH_MAJOR ? outer : depth) * BYTES};
    }

    INLINE u32 at(int outer, int depth) const {
        return offset + swizzle<ROW_BYTES>(DEPTH_MAJOR ? depth : outer, skipped + (DEPTH_MAJOR ? outer : depth) * BYTES);
    }

    template <bool LEFT> INLINE void load(u32* blocks, int outer, int depth) const {
        const int first = lane() & 8, second = lane() / 16 * 8, row = lane() % 8;
        const u32 own = from(outer, depth).at((LEFT ? first : second) + (DEPTH_MAJOR ? 0 : row), (LEFT ? second : first) + (DEPTH_MAJOR ? row : 0));
        load_blocks<DEPTH_MAJOR>(blocks, shared_address(own));
    }

    INLINE float4 load_four(int outer, int depth) const {
        if constexpr (!DEPTH_MAJOR && TYPE == F32) return *shared_pointer<float4>(at(outer, depth));
        const auto one = [&](int i) {
            return TYPE == F32 ? *shared_pointer<float>(at(outer, depth + i)) : widen(*shared_pointer<u16>(at(outer, depth + i)), TYPE);
        };
        return {one(0), one(1), one(2), one(3)};
    }
};

// Starts copies into shared memory, and tells L2 how to treat them: what is read once should push nothing else out.
struct Copier {
    u64 policy;
    u32 zero;

    // Takes 0 or 1 from the kernel's parameters, so that the assembler knows nothing of `zero`.
    INLINE Copier(int may_evict_first, bool wants_to = true) : zero(may_evict_first >> 1) {
        if (may_evict_first && wants_to) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    }

    // If `wanted`, copies `count` bytes and fills up to PIECE with zeros. A constant that lies `beyond` the offset is free.
    template <int PIECE> INLINE void start(u32 offset, const char* source, int count, bool wanted = true, u32 beyond = 0) const {
        // Given a policy and a target that is a sum with a uniform register, ptxas 13.0 emits an illegal instruction.
        const u32 target = (shared_address(offset) ^ zero) + beyond;
#define COPY(FORM)                                                                                                  \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p cp.async." FORM " [%0], [%1], %2, %3, %4; }"             \
                 ::"r"(target), "l"(source), "n"(PIECE), "r"(count), "l"(policy), "r"(int(wanted)) : "memory")
        if constexpr (PIECE == 16) COPY("cg.shared.global.L2::cache_hint.L2::128B");
        else COPY("ca.shared.global.L2::cache_hint");
#undef COPY
    }
};
