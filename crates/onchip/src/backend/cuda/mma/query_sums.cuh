// The f32 sums of d_q that several blocks add to. They are stored fragment by fragment, so that a warp's
// additions fall on neighbouring addresses.
#pragma once
#include "fragment.cuh"
#include "tiles.cuh"

// From sm_90 on, one instruction adds a lane's four numbers.
constexpr bool ADDS_FOUR = __CUDA_ARCH__ >= 900;

struct QuerySums {
    float* own;

    // The fragment at `query` (a multiple of 16) and `column`. Each sequence starts a fresh fragment.
    INLINE QuerySums(const BackwardTensors& tensors, int sequence, int head, Span queries, int query, int column) {
        const i64 fragment = (PACKED ? queries.start / 16 + sequence : i64(sequence) * divide_up(queries.count, 16)) + query / 16;
        own = tensors.query_sums + ((head * tensors.fragments_per_head + fragment) * HEAD_WIDTH + column) * 16 + lane() * (ADDS_FOUR ? 4 : 1);
    }

    INLINE float* at(int i) const { return own + (ADDS_FOUR ? i / 4 * 128 + i % 4 : i * 32); }

    template <int N> INLINE void add(const float (&fragment)[N]) const {
        UNROLL for (int i = 0; i < N; i += ADDS_FOUR ? 4 : 1) {
            if constexpr (ADDS_FOUR) {
                asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(at(i)), "f"(fragment[i]),
                             "f"(fragment[i + 1]), "f"(fragment[i + 2]), "f"(fragment[i + 3]));
            } else {
                asm volatile("red.global.add.f32 [%0], %1;" ::"l"(at(i)), "f"(fragment[i]));
            }
        }
    }

    template <int N> INLINE void load(float (&fragment)[N]) const {
        UNROLL for (int i = 0; i < N; i += 4) {
            const float4 four = ADDS_FOUR ? *reinterpret_cast<const float4*>(at(i)) : float4{*at(i), *at(i + 1), *at(i + 2), *at(i + 3)};
            fragment[i] = four.x, fragment[i + 1] = four.y, fragment[i + 2] = four.z, fragment[i + 3] = four.w;
        }
    }
};
