// From the products q.k to scores: the scale, the cap, the bias, ALiBi and the masks.
//
// Where nothing is added to a score, its last multiplication is DEFERRED to the exponential, which gets it
// for free. References (a row's peak, its log-sum-exp) are then in base 2; otherwise they are natural, so
// that a bias as low as the lowest float stays finite.
#pragma once
#include "dropout.cuh"
#include "tiles.cuh"

constexpr float REFERENCE_PER_NAT = DEFERRED ? LOG2E : 1.f;

INLINE float exp_of_reference(float difference) { return fast_exp2(DEFERRED ? difference : difference * LOG2E); }

// The exponential of a score, relative to a reference.
INLINE float weight_of(float deferred_factor, float score, float reference) {
    return exp_of_reference(DEFERRED ? fmaf(score, deferred_factor, -reference) : score - reference);
}

// The hardware's tanh is good to 2^-11, which is as fine as a 16-bit score.
INLINE float cap_tanh(float x) {
    if constexpr (DTYPE == F32) return tanhf(x);
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// What follows the cap: the bias, ALiBi for a key at this `distance` from the diagonal, and the mask.
INLINE float add_terms(float score, const char* bias, float slope, float distance, const char* mask) {
    if constexpr (BIAS) {
        const float term = load_float(bias, BIAS_DTYPE);
        score = term == -INF ? -INF : score + term;
    }
    if constexpr (ALIBI) score = fmaf(-slope, fabsf(distance), score);
    return !MASK || __ldg(mask) ? score : -INF;
}

// The scores of one query head of one sequence. `row` and `column` name a fragment's corner.
template <bool ROWS_ARE_KEYS> struct Scores {
    static constexpr int ROW_AXIS = ROWS_ARE_KEYS ? 3 : 2, COLUMN_AXIS = ROWS_ARE_KEYS ? 2 : 3;
    Band<ROWS_ARE_KEYS> band;
    Dropout<ROWS_ARE_KEYS> dropout;
    const char* bias;
    const char* mask;
    float slope;

    INLINE Scores(const Problem& problem, int sequence, int head, int rows, int columns)
        : band(problem, rows, columns),
          dropout(problem, sequence, head),
          bias(element_address(problem.bias, sequence, head, 0, 0)),
          mask(element_address(problem.mask, sequence, head, 0, 0)),
          slope(ALIBI ? load_element(problem.alibi_slopes, 0, 0, sequence, head) : 0.f) {}

    // Turns products into scores, with -inf where hidden. `cap_slope` gets the cap's derivative.
    template <int N>
    INLINE void apply(const Problem& problem, float (&s)[N], float (&cap_slope)[N], int row, int column) const {
        const float distance = float(row + lane_row() + band.shift - column - lane_column());
        UNROLL for (int i = 0; i < N; i++) {
            if constexpr (SOFTCAP) {
                s[i] = cap_tanh(s[i] * problem.scale_over_softcap);
                cap_slope[i] = fmaf(-s[i], s[i], 1.f);
            }
            if constexpr (!DEFERRED) s[i] *= SOFTCAP ? problem.softcap : problem.scale;
            s[i] = add_terms(s[i], bias + offset(problem.bias, row, column, i), slope, distance + float(8 * half_of(i) - column_of(i)),
                             mask + offset(problem.mask, row, column, i));
        }
        hide_outside_band(s, row, column);
    }

    template <int N> INLINE void apply(const Problem& problem, float (&s)[N], int row, int column) const {
        float unused[N];
        apply(problem, s, unused, row, column);
    }

  private:
    INLINE static i64 offset(const Strided& tensor, int row, int column, int i) {
        return axis_offset(tensor, ROW_AXIS, row + lane_row() + 8 * half_of(i)) +
               axis_offset(tensor, COLUMN_AXIS, column + lane_column() + column_of(i));
    }

    // Only fragments that an edge crosses pay for it.
    template <int N> INLINE void hide_outside_band(float (&s)[N], int row, int column) const {
        const int own_row = row + lane_row(), own_column = column + lane_column();
        if (band.end(row) < column + 2 * N) {
            const int end[2] = {band.end(own_row) - own_column, band.end(own_row + 8) - own_column};
            UNROLL for (int i = 0; i < N; i++) s[i] = column_of(i) < end[half_of(i)] ? s[i] : -INF;
        }
        if (band.BOUNDED_BEFORE && band.first(row + 15) > column) {
            const int first[2] = {band.first(own_row) - own_column, band.first(own_row + 8) - own_column};
            UNROLL for (int i = 0; i < N; i++) s[i] = column_of(i) >= first[half_of(i)] ? s[i] : -INF;
        }
    }
};
