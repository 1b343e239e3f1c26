// Joining the results of ranges of keys. A warp takes one row, with an element of each block in each lane.
//
// Outside a cluster, splits are joined in rising order by the same arithmetic, in whichever kernel, and an empty
// one changes nothing. That is what lets a batch-invariant call spread over any number of blocks.
#pragma once
#include "formats.cuh"

// Where a row goes. It is worked out while the kernel would wait anyway.
struct Destination {
    char *out, *weights;
    float sink, factor;

    // `weights` is the log-sum-exp's place, if it has one.
    INLINE static Destination of_result(const CacheOutputs& outputs, int batch, int token, int head) {
        return {element_address(outputs.out, batch, token, head, 0), outputs.lse.first ? row_address(outputs.lse, batch, token, head) : nullptr,
                outputs.sinks.first ? load_element(outputs.sinks, 0, 0, 0, head) : -INF};
    }

    // Rows count through batch, tokens and heads. A row's blocks follow each other, each with all its splits.
    INLINE static Destination of_split(const CacheOutputs& outputs, int batch, int token, int head, int split) {
        const i64 first = ((i64(batch) * (outputs.out.last[1] + 1) + token) * (outputs.out.last[2] + 1) + head) * outputs.splits;
        return {reinterpret_cast<char*>(outputs.partial_outs + first * outputs.width + split * BLOCK),
                reinterpret_cast<char*>(outputs.partial_weights + first + split)};
    }

    INLINE float* partial(const CacheOutputs& outputs, int column) const { return reinterpret_cast<float*>(out) + column * outputs.splits + lane(); }
};

// What the sums so far, and those of the next range, are multiplied by. `other` is negative if that range is empty.
struct Blend {
    float own, other;

    INLINE static float peak_of(const Weights& range) { return range.sum != 0.f ? range.reference : -INF; }

    INLINE static Blend of(float reference, float peak, const Weights& next) {
        const float base = peak == -INF ? 0.f : peak;
        const float own = fast_exp2((reference - base) * LOG2E), other = fast_exp2((next.reference - base) * LOG2E);
        return next.sum != 0.f ? Blend{own, other} : Blend{1.f, -1.f};
    }

    // Adding -0 changes no bit.
    INLINE float mix(float so_far, float next) const { return fmaf(so_far, own, other < 0.f ? -0.f : next * other); }
};

template <int N> struct Weighted {
    static constexpr int BLOCKS = N;
    float reference = -INF, sum = 0.f, out[N] = {};

    INLINE void join(const Weighted& next) {
        const float peak = fmaxf(reference, Blend::peak_of({next.reference, next.sum}));
        add(Blend::of(reference, peak, {next.reference, next.sum}), next.sum, next.out);
        reference = peak;
    }

    INLINE void add(const Blend& blend, float next_sum, const float (&next_out)[N]) {
        sum = blend.mix(sum, next_sum);
        UNROLL for (int i = 0; i < N; i++) out[i] = blend.mix(out[i], next_out[i]);
    }

    // Stores a split's result from `column` on, for another kernel to join.
    INLINE void leave(const CacheOutputs& outputs, const Destination& to, int column) const {
        if (column + lane() == 0) *reinterpret_cast<Weights*>(to.weights) = {reference, sum};
        UNROLL for (int i = 0; i < N; i++) {
            if (sum != 0.f && column + i * BLOCK < outputs.width) *to.partial(outputs, column + i * BLOCK) = out[i];
        }
    }

    INLINE void finish(const CacheOutputs& outputs, const Destination& to, int column, int dtype, bool rotated) {
        if (to.sink != -INF) join({to.sink, 1.f});
        column += lane();
        const float inverse = __frcp_rn(sum);
        UNROLL for (int i = 0; i < N; i++) {
            float value = sum == 0.f ? 0.f : __fmul_rn(out[i], inverse);
            if (rotated) value = rotate_block(value);
            if (column + i * BLOCK <= outputs.out.last[3]) store_float(to.out + (column + i * BLOCK) * outputs.out.strides[3], value, dtype);
        }
        if (column == 0 && to.weights) *reinterpret_cast<float*>(to.weights) = __fadd_rn(reference, logf(sum));
    }
};
