// Online softmax over a fragment's rows, one block of keys at a time.
#pragma once
#include "scores.cuh"

constexpr float REFERENCE_PER_BIT = LN2 * REFERENCE_PER_NAT;
// A 16-bit kernel moves its reference only when a weight would pass 2^8, which few blocks after the first
// do. The result is the same, and most rescaling of the output is saved. FP8 weights have little range to
// spare: the largest is 2^8, which rounds to itself, or up to 448 if the output is divided by ROUNDED_SUMS.
constexpr float REFERENCE_SLACK = (DTYPE == F32 ? 0.f : !FP8_PRODUCTS ? 8.f : ROUNDED_SUMS ? 0.8f : 0.f) * REFERENCE_PER_BIT;
constexpr float REFERENCE_BELOW_PEAK = FP8_PRODUCTS ? 8.f * REFERENCE_PER_BIT : 0.f;

// The largest of a lane's elements in one of its rows.
template <int N> INLINE float largest(const float (&s)[N], int half) {
    float left = s[2 * half], right = s[2 * half + 1];
    UNROLL for (int i = 2 * half + 4; i < N; i += 4) {
        left = fmaxf(left, s[i]);
        right = fmaxf(right, s[i + 1]);
    }
    return fmaxf(left, right);
}

// The same if that is positive, and otherwise something that is not. Positive floats are in the order of their
// bits, and Hopper compares three integers in one instruction.
template <int N> INLINE float largest_if_positive(const float (&s)[N], int half) {
    int most[2] = {__float_as_int(s[2 * half]), __float_as_int(s[2 * half + 1])};
    UNROLL for (int i = 2 * half + 4; i < N; i += 4) {
        most[i / 4 % 2] = max(max(most[i / 4 % 2], __float_as_int(s[i])), __float_as_int(s[i + 1]));
    }
    return __int_as_float(max(most[0], most[1]));
}

struct Softmax {
    float reference[2] = {-INF, -INF};
    float sum[2] = {0.f, 0.f};     // of this lane's columns alone
    float rounded_sum[2] = {};     // of the row's weights as the tensor cores got them, if ROUNDED_SUMS
    float shrink[2] = {1.f, 1.f};  // what the last block asks the output to be multiplied by

    // Turns a block's products into weights, less those that are dropped.
    template <int N>
    INLINE void weigh(const Problem& problem, const Scores<false>& scores, float (&s)[N], int row, int column, float factor = 1.f) {
        scores.apply(problem, s, row, column);
        weigh(factor * problem.deferred_factor, s);
        UNROLL for (int i = 0; i < N; i++) s[i] = scores.dropout.keeps(row, column, i) ? s[i] : 0.f;
    }

    // Turns a block's scores into weights. With one of the HALVES, the lower 8 rows weigh nothing.
    template <int HALVES = 2, int N> INLINE void weigh(float deferred_factor, float (&s)[N]) {
        float base[2], own_peak[2];
        if (FP8_PRODUCTS && __all_sync(ALL_LANES, fminf(reference[0], reference[1]) > -REFERENCE_BELOW_PEAK)) {
            UNROLL for (int half = 0; half < HALVES; half++) own_peak[half] = largest_if_positive(s, half);
        } else {
            UNROLL for (int half = 0; half < HALVES; half++) own_peak[half] = largest(s, half);
        }
        UNROLL for (int half = 0; half < HALVES; half++) {
            float peak = row_max(own_peak[half]) * (DEFERRED ? deferred_factor : 1.f);
            if constexpr (FP8_PRODUCTS) peak -= REFERENCE_BELOW_PEAK;
            const bool moves = peak - reference[half] > REFERENCE_SLACK;
            shrink[half] = moves ? exp_of_reference(reference[half] - peak) : 1.f;
            reference[half] = moves ? peak : reference[half];
            base[half] = reference[half] == -INF ? 0.f : reference[half];
        }
        UNROLL for (int i = 0; i < N; i++) s[i] = half_of(i) < HALVES ? weight_of(deferred_factor, s[i], base[half_of(i)]) : 0.f;
        if constexpr (!ROUNDED_SUMS) add_up<HALVES>(s);
    }

    template <int HALVES = 2, int N> INLINE void add_up(const float (&weights)[N]) {
        float added[4];
        UNROLL for (int i = 0; i < N; i++) added[i % 4] = i < 4 ? weights[i] : added[i % 4] + weights[i];
        UNROLL for (int half = 0; half < HALVES; half++) {
            sum[half] = fmaf(sum[half], shrink[half], added[2 * half] + added[2 * half + 1]);
        }
    }

    // Brings the output so far to the reference of the block last weighed.
    // To SETTLE is to finish that block's sums first; the assembler would put them off and run out of registers.
    template <bool SETTLE = false, int N> INLINE void rescale(float (&out)[N]) {
        const bool never = SETTLE && sum[0] + sum[1] < 0.f;
        if (__any_sync(ALL_LANES, shrink[0] != 1.f | shrink[1] != 1.f | never)) {
            UNROLL for (int i = 0; i < N; i++) out[i] *= shrink[half_of(i)];
            UNROLL for (int half = 0; half < 2 && ROUNDED_SUMS; half++) rounded_sum[half] *= shrink[half];
        }
    }

    // Normalises and writes the fragment at `row` and `column` of the output, and its log-sum-exp.
    template <int N>
    INLINE void finish(const Problem& problem, const ForwardOutputs& outputs, const Tile& tile, float (&out)[N],
                       int row, int column, float gain = 1.f) const {
        float factor[2];
        bool empty[2];
        UNROLL for (int half = 0; half < 2; half++) {
            float total = row_sum(sum[half]), peak = reference[half], divisor = ROUNDED_SUMS ? rounded_sum[half] : total;
            empty[half] = divisor == 0.f;
            factor[half] = DROPOUT ? problem.dropout_gain : gain;
            if (problem.sinks.first) {
                const float sink = load_element(problem.sinks, 0, 0, 0, tile.head) * REFERENCE_PER_NAT;
                peak = fmaxf(peak, sink);
                const float base = peak == -INF ? 0.f : peak, share = exp_of_reference(reference[half] - base);
                total = fmaf(total, share, exp_of_reference(sink - base));
                divisor = fmaf(divisor, share, exp_of_reference(sink - base));
                factor[half] *= share;
            }
            factor[half] = empty[half] ? 0.f : __fdividef(factor[half], ROUNDED_SUMS ? divisor : total);
            const int own_row = row + lane_row() + 8 * half;
            if (outputs.lse.first && lane_column() == 0 && column == 0 && own_row < tile.rows.count) {
                const float lse = DEFERRED ? (peak + __log2f(total)) * LN2 : peak + logf(total);
                *reinterpret_cast<float*>(row_address(outputs.lse, tile, own_row)) = lse;
            }
        }
        // A row that saw no key is 0 even if a hidden value is not finite.
        if (__any_sync(ALL_LANES, empty[0] || empty[1])) {
            UNROLL for (int i = 0; i < N; i++) out[i] = empty[half_of(i)] ? 0.f : out[i];
        }
        char* corner = row_address(outputs.out, tile, row) + column * ELEMENT_BYTES;
        store_fragment(out, factor, corner, outputs.out.token_stride, tile.rows.count - row, VALUE_DIM - column);
    }
};
