// Nothing but the multiply-adds that this chip's best kernel uses for DTYPE. The numbers look random,
// because a chip that multiplies zeros draws less power and runs faster.
#include "fragment.cuh"

INLINE float noise(u32 index) { return float(int((index + 1) * 2654435761u * (index | 1))) * 0x1p-31f; }
INLINE u32 noise_pair(u32 index) { return pack(noise(2 * index), noise(2 * index + 1), DTYPE); }

KERNEL(const __grid_constant__ Ceiling call) {
    float sums[SUMS];
    u32 left[4];
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = noise(threadIdx.x * SUMS + i);
    UNROLL for (int i = 0; i < 4; i++) left[i] = noise_pair(4 * threadIdx.x + i);
#if USES_WGMMA
    for (int i = threadIdx.x; i < RIGHT_BYTES / 4; i += THREADS) shared_pointer<u32>(RIGHT_OFFSET)[i] = noise_pair(i);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    const u64 right = 1ull << 62 | 64ull << 32 | 1 << 16 | (shared_address(RIGHT_OFFSET) & 0x3ffff) >> 4;
    UNROLL for (int i = 0; i < SUMS; i++) asm volatile("" : "+f"(sums[i])::"memory");
    ROLLED for (int round = 0; round < call.rounds; round++) {
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL for (int step = 0; step < STEPS; step++) wgmma<false>(sums, left, right + step % 4 * 2, true);
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    }
    UNROLL for (int i = 0; i < SUMS; i++) asm volatile("" : "+f"(sums[i])::"memory");
#else
    const float factor = noise(threadIdx.x), term = noise(blockIdx.x);
    ROLLED for (int round = 0; round < call.rounds; round++) {
        UNROLL for (int i = 0; i < STEPS * SUMS; i += DTYPE == F32 ? 1 : 4) {
            if constexpr (DTYPE == F32) sums[i % SUMS] = fmaf(sums[i % SUMS], factor, term);
            else mma(sums + i % SUMS, left, left + i / 4 % 3);
        }
    }
#endif
    float total = 0.f;
    UNROLL for (int i = 0; i < SUMS; i++) total += sums[i];
    call.sums[blockIdx.x * THREADS + threadIdx.x] = total;
}
