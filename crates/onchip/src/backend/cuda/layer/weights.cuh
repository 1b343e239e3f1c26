// Quantised weights as `packing.rs` lays them out, and how a warp turns them into operands.
//
// A strip is 16 outputs, and a unit is 32 inputs of a strip.
#pragma once
#include "base.cuh"

constexpr int STRIP = 16, UNIT = 32, UNIT_BYTES = STRIP * UNIT * BITS / 8;
// Of one group. Its terms are its scales and zero points.
constexpr int CODE_BYTES = GROUP / UNIT * UNIT_BYTES, TERM_BYTES = STRIP * (2 + ZERO_POINT);
// Codes are whole numbers below 256, which either 16-bit type holds exactly.
constexpr int OPERAND_DTYPE = DTYPE == F16 ? F16 : BF16;

// `a * b + c` on pairs of 16-bit numbers.
INLINE u32 multiply_add(u32 a, u32 b, u32 c) {
    if constexpr (OPERAND_DTYPE == F16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

INLINE u32 subtract(u32 a, u32 b) { return multiply_add(b, OPERAND_DTYPE == F16 ? 0xbc00bc00 : 0xbf80bf80, a); }

// `bits & mask ^ flips`, which the compiler would make two instructions.
INLINE u32 mask_and_flip(u32 bits, u32 mask, u32 flips) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flips));
    return bits;
}

// The codes at the low end of each half of `bits`, all raised by the same amount. A code is dropped into the
// fraction of a power of two, which avoids the slow conversion unit.
INLINE u32 raised_pair(u32 bits) {
    constexpr u32 BOTH = 0x10001, POWER = (OPERAND_DTYPE == F16 ? 0x6400 : 0x4300) * BOTH;
    if constexpr (BITS == 4 || OPERAND_DTYPE == F16) return mask_and_flip(bits, ((1 << BITS) - 1) * BOTH, POWER);
    // bf16 has room for seven bits. The eighth picks between taking away 128 and 256.
    return subtract(mask_and_flip(bits, 0x7f * BOTH, POWER), mask_and_flip(bits, 0x80 * BOTH, POWER | 0x80 * BOTH));
}

// A lane's share of one unit: some codes of the outputs `lane / 4` and 8 after it.
struct Unit {
    alignas(16) u32 words[BITS == 4 ? 2 : 4];
    u32 zero_points[2];

    INLINE void load(const char* codes, const char* terms) {
        if constexpr (BITS == 4) *reinterpret_cast<uint2*>(words) = reinterpret_cast<const uint2*>(codes)[lane()];
        else *reinterpret_cast<uint4*>(words) = reinterpret_cast<const uint4*>(codes)[lane()];
        const auto* stored = reinterpret_cast<const unsigned char*>(terms + 2 * STRIP);
        UNROLL for (int half = 0; half < 2; half++) zero_points[half] = ZERO_POINT ? stored[lane() / 4 + 8 * half] : 1 << BITS >> 1;
    }

    // `code - zero` for 16 outputs by 16 inputs, in the order of two right operands of `mma`.
    INLINE void levels(u32* operands, int step) const {
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 raised = raised_pair(BITS == 4 ? words[step] >> 4 * i : words[2 * step + i / 2] >> i % 2 * 8);
            const bool is_level = BITS == 8 && OPERAND_DTYPE == BF16 && !ZERO_POINT;
            operands[i] = is_level ? raised : subtract(raised, raised_pair(zero_points[i / 2] * 0x10001));
        }
    }
};

INLINE const u16* scales_of(const char* terms) { return reinterpret_cast<const u16*>(terms); }

// Where the terms start in a strip of `depth` inputs.
INLINE i64 all_code_bytes(int depth) { return i64(divide_up(depth, GROUP)) * CODE_BYTES; }
