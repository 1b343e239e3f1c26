// Joins the results that `attend.cu` left for each split of the keys. A warp takes one block of one row.
#include "partials.cuh"

INLINE float of_lane(float value, int which) { return __shfl_sync(ALL_LANES, value, which); }

KERNEL(const __grid_constant__ CacheOutputs outputs) {
    const u32 blocks = outputs.width / BLOCK, heads = outputs.out.last[2] + 1, tokens = outputs.out.last[1] + 1;
    const u32 item = blockIdx.x * (THREADS / 32) + warp(), row = item / blocks;
    const int column = item % blocks * BLOCK, head = row % heads, token = row / heads % tokens, batch = row / heads / tokens;
    if (batch > outputs.out.last[0]) return;
    const Destination splits = Destination::of_split(outputs, batch, token, head, 0), result = Destination::of_result(outputs, batch, token, head);
    const float* partials = splits.partial(outputs, column);
    const Weights* weights = reinterpret_cast<const Weights*>(splits.weights) + lane();
    await_previous_kernel();

    // Many loads go out at once, since their wait is nearly all of this kernel's time.
    constexpr int AT_ONCE = 32;
    Weighted<1> total;
    ROLLED for (int start = 0; start < outputs.splits; start += AT_ONCE) {
        const int count = outputs.splits - start;
        const Weights own = lane() < count ? weights[start] : Weights{-INF, 0.f};
        float outs[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) outs[i] = i < count ? (partials + start * BLOCK)[i * BLOCK] : 0.f;
        // Each lane works out one split's blend, from the peaks up to it.
        float peak = fmaxf(total.reference, Blend::peak_of(own));
        UNROLL for (int distance = 1; distance < 32; distance *= 2) peak = fmaxf(peak, __shfl_up_sync(ALL_LANES, peak, distance));
        const float before = __shfl_up_sync(ALL_LANES, peak, 1);
        const Blend blend = Blend::of(lane() == 0 ? total.reference : before, peak, own);
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (i % 16 == 0 && i >= count) break;
            total.add({of_lane(blend.own, i), of_lane(blend.other, i)}, of_lane(own.sum, i), {outs[i]});
        }
        total.reference = of_lane(peak, 31);
    }
    total.finish(outputs, result, column, outputs.out.dtype, outputs.rotated);
}
