// Joining the results of ranges of keys. A warp takes one block of one row, an element in each lane.
//
// Ranges are always joined in rising order by the same arithmetic, in whichever kernel, and an empty one
// changes nothing. That is what lets a batch-invariant call spread over any number of blocks.
#pragma once
#include "formats.cuh"

struct Weighted {
    float reference = -INF, sum = 0.f, out = 0.f;

    INLINE void join(const Weighted& next) {
        // No branch, so that a run of joins overlaps.
        const bool counts = next.sum != 0.f;
        const float peak = counts ? fmaxf(reference, next.reference) : reference, base = peak == -INF ? 0.f : peak;
        const float own = fast_exp2((reference - base) * LOG2E), other = fast_exp2((next.reference - base) * LOG2E);
        *this = {peak, counts ? fmaf(sum, own, next.sum * other) : sum, counts ? fmaf(out, own, next.out * other) : out};
    }

    INLINE void finish(const CacheOutputs& outputs, int batch, int token, int head, int column) {
        if (outputs.sinks.first) {
            const float sink = load_element(outputs.sinks, 0, 0, 0, head);
            join({sink, sink == -INF ? 0.f : 1.f, 0.f});
        }
        float value = sum == 0.f ? 0.f : __fdiv_rn(out, sum);
        if (outputs.rotated) value = rotate_block(value);
        if (column <= outputs.out.last[3]) store_float(element_address(outputs.out, batch, token, head, column), value, outputs.out.dtype);
        if (column == 0 && outputs.lse.first) {
            *reinterpret_cast<float*>(row_address(outputs.lse, batch, token, head)) = __fadd_rn(reference, logf(sum));
        }
    }
};

// Rows count through batch, tokens and heads, and each has `splits` results side by side.
INLINE i64 first_partial(const CacheOutputs& outputs, int batch, int token, int head) {
    return ((i64(batch) * (outputs.out.last[1] + 1) + token) * (outputs.out.last[2] + 1) + head) * outputs.splits;
}
