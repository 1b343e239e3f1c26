// Joins the results that `attend.cu` left for each split of the keys.
#include "partials.cuh"

KERNEL(const __grid_constant__ CacheOutputs outputs) {
    const u32 blocks = outputs.width / BLOCK, heads = outputs.out.last[2] + 1, tokens = outputs.out.last[1] + 1;
    const u32 item = blockIdx.x * (THREADS / 32) + warp(), row = item / blocks;
    const int column = item % blocks * BLOCK + lane(), head = row % heads, token = row / heads % tokens, batch = row / heads / tokens;
    const i64 first = first_partial(outputs, batch, token, head);
    await_previous_kernel();
    if (batch > outputs.out.last[0]) return;

    // Many loads go out at once, since their wait is nearly all of this kernel's time.
    constexpr int AT_ONCE = 32;
    Weighted total;
    for (int start = 0; start < outputs.splits; start += AT_ONCE) {
        const int count = min(outputs.splits - start, AT_ONCE);
        const Weights own = lane() < count ? outputs.partial_weights[first + start + lane()] : Weights{-INF, 0.f};
        float outs[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            outs[i] = i < count ? outputs.partial_outs[(first + start + i) * outputs.width + column] : 0.f;
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (i % 8 == 0 && i >= count) break;
            total.join({__shfl_sync(ALL_LANES, own.reference, i), __shfl_sync(ALL_LANES, own.sum, i), outs[i]});
        }
    }
    total.finish(outputs, batch, token, head, column);
}
