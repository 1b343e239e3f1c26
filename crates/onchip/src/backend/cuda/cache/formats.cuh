// The number formats of a KV cache; `KvFormat` documents them. A format is known by the type of its codes.
#pragma once
#include "base.cuh"

constexpr int BLOCK = 32;

INLINE constexpr int code_bits(int code) { return code == F32 ? 32 : code == U8 ? 4 : code == F16 || code == BF16 || code == I16 ? 16 : 8; }
INLINE constexpr int scales_per_block(int code) { return code == U8 ? 2 : 1; }

INLINE float widen_e4m3(u32 bits) {
    const float value = __uint_as_float((bits & 0x80) << 24 | (bits & 0x7f) << 20) * 0x1p120f;
    return (bits & 0x7f) == 0x7f ? INF - INF : value;
}

// The FP8 number nearest to `value`, or the largest one.
INLINE u32 round_to_fp8(float value, int code) {
    const int fraction_bits = code == E4M3 ? 3 : 2, bias = code == E4M3 ? 7 : 15;
    const float size = fminf(fabsf(value), code == E4M3 ? 448.f : 57344.f);
    // Adding a number whose last place is the format's makes the adder do the rounding.
    const float coarse = __uint_as_float(max(__float_as_uint(size) >> 23, 128u - bias) + 23 - fraction_bits << 23);
    const u32 bits = __float_as_uint((size + coarse - coarse) * __uint_as_float(bias << 23)) >> 23 - fraction_bits;
    return value != value ? 0x7f : bits | __float_as_uint(value) >> 24 & 0x80;
}

INLINE float load_number(const char* address, int dtype) {
    return dtype == E4M3 ? widen_e4m3(__ldg(address)) : load_float(address, dtype);
}

// The orthonormal Walsh-Hadamard transform of a block that has one element in each lane.
INLINE float rotate_block(float value) {
    UNROLL for (int distance = 1; distance < BLOCK; distance *= 2) {
        value = __shfl_xor_sync(ALL_LANES, value, distance) + (lane() & distance ? -value : value);
    }
    return value * 0.17677669529663687f;
}

// Element `i` of a block of codes, times `scale`, plus `offset`.
//
// An integer code is dropped into the fraction of a power of two, which the same multiply-add takes away
// again. That is exact, since a scale has only eight bits, and avoids the slow conversion unit.
template <int CODE, bool EXACT> INLINE float dequantize(const u32* words, int i, float scale, float offset) {
    const u32 word = words[i * code_bits(CODE) / 32];
    if constexpr (CODE == I8) return fmaf(__uint_as_float(__byte_perm(word ^ 0x80808080, 0x47000000, 0x7404 | i % 4 << 4)), scale, -32896.f * scale);
    if constexpr (CODE == I16) return fmaf(__uint_as_float(__byte_perm(word ^ 0x80008000, 0x4b000000, i % 2 ? 0x7432 : 0x7410)), scale, -8421376.f * scale);
    if constexpr (CODE == U8) {
        const float raised = __uint_as_float(__byte_perm(word >> i % 2 * 4 & 0x0f0f0f0f, 0x43000000, 0x7044 | i / 2 % 4 << 8));
        return EXACT ? fmaf(raised - 128.f, scale, offset) : fmaf(raised, scale, fmaf(-128.f, scale, offset));
    }
    if constexpr (CODE == E5M2) return widen(__byte_perm(word, 0, i % 4 < 2 ? 0x1404 : 0x3424) >> i % 2 * 16, F16) * scale;
    if constexpr (CODE == E4M3 && __CUDA_ARCH__ >= 890) {
        u32 halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(word >> i % 4 / 2 * 16)));
        return widen(halves >> i % 2 * 16, F16) * scale;
    }
    if constexpr (CODE == E4M3) return widen_e4m3(word >> i % 4 * 8) * scale;
    return CODE == F32 ? __uint_as_float(word) : widen(word >> i % 2 * 16, CODE);
}
