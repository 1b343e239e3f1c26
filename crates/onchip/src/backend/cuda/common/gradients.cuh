// From products to the gradients of scores, one fragment at a time.
#pragma once
#include "scores.cuh"

// A query's statistics, as `row_statistics.cu` wrote them. One beyond either end weighs nothing.
INLINE Statistics load_statistics(const Rows& statistics, int sequence, int head, Span queries, int query) {
    if (u32(query) >= u32(queries.count)) return {INF, 0.f};
    const float2 pair = __ldg(reinterpret_cast<const float2*>(row_address(statistics, sequence, queries.start + query, head)));
    return {pair.x, pair.y};
}

// The first step needs only q.k, so it can run while the tensor cores work on d_out.v.
template <int N> struct ScoreGradients {
    float cap_slope[N];

    // Turns products into weights. A dropped weight keeps its size and is marked by its sign.
    template <bool ROWS_ARE_KEYS, class Lse>
    INLINE void weigh(const Problem& problem, const Scores<ROWS_ARE_KEYS>& scores, float (&s)[N], int row, int column,
                      Lse lse_of) {
        scores.apply(problem, s, cap_slope, row, column);
        UNROLL for (int i = 0; i < N; i++) {
            s[i] = weight_of(problem.deferred_factor, s[i], lse_of(i));
            s[i] = scores.dropout.keeps(row, column, i) ? s[i] : -s[i];
        }
    }

    // The weight that met the values, short of dropout's gain.
    INLINE static float kept(float weight) { return DROPOUT && weight < 0.f ? 0.f : weight; }

    // Turns d_out.v into the gradient of the scaled product or, if not THROUGH_CAP, of the score.
    template <bool THROUGH_CAP = true, class Delta>
    INLINE void differentiate(const Problem& problem, const float (&weights)[N], float (&d)[N], Delta delta_of) const {
        UNROLL for (int i = 0; i < N; i++) {
            if constexpr (DROPOUT) d[i] = weights[i] < 0.f ? 0.f : d[i] * problem.dropout_gain;
            d[i] = (DROPOUT ? fabsf(weights[i]) : weights[i]) * (d[i] - delta_of(i));
            if constexpr (SOFTCAP && THROUGH_CAP) d[i] *= cap_slope[i];
        }
    }
};

// Writes the fragment at `row` and `column` of a gradient on the rows' side, `width` elements a head.
template <int N>
INLINE void store_gradient(const Rows& tensor, const Tile& tile, const float (&fragment)[N], float factor, int row,
                           int column, int width) {
    char* corner = row_address(tensor, tile, row) + column * ELEMENT_BYTES;
    store_fragment(fragment, {factor, factor}, corner, tensor.token_stride, tile.rows.count - row, width - column);
}
