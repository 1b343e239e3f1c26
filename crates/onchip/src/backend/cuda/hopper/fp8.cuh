// What the forward pass does differently when its inputs are E4M3.
#pragma once
#include "roles.cuh"
#include "softmax.cuh"
#include "value_blocks.cuh"

template <int N> INLINE void to_fp8_operand(u32 (&operand)[N], const float (&fragment)[4 * N]) {
    UNROLL for (int i = 0; i < N; i++) {
        const float* four = fragment + i / 2 * 8 + i % 2 * 2;
        asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
            "mov.b32 %0, {low, high}; }" : "=r"(operand[i]) : "f"(four[0]), "f"(four[1]), "f"(four[4]), "f"(four[5]));
    }
}

// As `start_weighted_sum`, over a block as `transpose_values.cu` laid it out. Without `add`, the sums start
// from 0.
template <int N, int K> INLINE void start_fp8_weighted_sum(float (&sums)[N], u32 (&weights)[K], u32 address, bool add) {
    constexpr u32 CHUNK_BYTES = 16 * SUMMED_WIDTH;
    constexpr u64 EIGHT_ROWS = u64(8 * 16 >> 4) << 32;
    const Descriptor block(address, CHUNK_BYTES);
    pin(sums);
    pin(weights);
    begin_product();
    UNROLL for (int k = 0; k < K; k += 4) wgmma<false>(sums, weights + k, EIGHT_ROWS | block.low + (k / 2 * CHUNK_BYTES >> 4), add || k > 0);
    commit_product();
}

// Run by one thread.
template <class Stages> INLINE void stream_value_blocks(const Problem& problem, const ValueBlocks& blocks, Stages ring) {
    for (TileQueue queue; queue.wait_for_tile(); queue.release_in_thread()) {
        const Tile& tile = queue.current();
        for (Steps steps(problem, tile); steps.left > 0; steps.advance(tile), ring.advance()) {
            const char* source = value_block<COLUMNS>(blocks, tile.sequence, tile.head / problem.group, tile.columns, steps.block);
            ring.wait_empty();
            ring.full().arrive_expecting(COLUMNS * SUMMED_WIDTH);
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                         ::"r"(ring.address()), "l"(source), "n"(COLUMNS * SUMMED_WIDTH), "r"(ring.full().address) : "memory");
        }
    }
}

// FP8 products are summed with about 13 bits, always rounding down. So every few blocks the output moves to
// a true f32 sum in shared memory, where each thread has its own elements and their references.
struct Promoted {
    static constexpr int EVERY = PROMOTE_EVERY;
    int blocks = 0;

    // Whether the output in registers still counts. Once it has been moved, the next product overwrites it.
    INLINE bool is_open() const { return blocks % EVERY != 0; }

    template <int N> INLINE void after_block(float (&out)[N], const Softmax& softmax) {
        if (++blocks % EVERY != 0) return;
        if (blocks > EVERY) add_to(out, softmax);
        UNROLL for (int i = 0; i < N; i += 4) own(i) = {out[i], out[i + 1], out[i + 2], out[i + 3]};
        own(N) = {softmax.reference[0], softmax.reference[1]};
    }

    template <int N> INLINE void finish(float (&out)[N], const Softmax& softmax) {
        if (blocks >= EVERY) add_to(out, softmax);
        blocks = 0;
    }

  private:
    INLINE static float4& own(int i) { return shared_pointer<float4>(PROMOTED_OFFSET)[i / 4 * COMPUTING_THREADS + threadIdx.x - 128]; }

    template <int N> INLINE static void add_to(float (&out)[N], const Softmax& softmax) {
        const auto shrink = [](float then, float now) { return then == now ? 1.f : exp_of_reference(then - now); };
        const float upper = shrink(own(N).x, softmax.reference[0]), lower = shrink(own(N).y, softmax.reference[1]);
        UNROLL for (int i = 0; i < N; i += 4) {
            const float4 four = own(i);
            out[i] = fmaf(four.x, upper, out[i]), out[i + 1] = fmaf(four.y, upper, out[i + 1]);
            out[i + 2] = fmaf(four.z, lower, out[i + 2]), out[i + 3] = fmaf(four.w, lower, out[i + 3]);
        }
    }
};
