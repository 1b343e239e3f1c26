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
INLINE float add_terms(float score, float bias, float slope, float distance, bool visible) {
    if constexpr (BIAS) score = bias == -INF ? -INF : score + bias;
    if constexpr (ALIBI) score = fmaf(-slope, fabsf(distance), score);
    return !MASK || visible ? score : -INF;
}

// Reads a bias or a mask under a fragment, element after element. Stepping two pointers takes far fewer
// registers than an address for each element.
struct Walk {
    const char* rows[2];
    i64 stride;
    int columns;  // that the tensor has from the lane's first on

    INLINE Walk(const Strided& tensor, int axis, const char* upper, const char* lower, int column)
        : rows{upper + column * tensor.strides[axis], lower + column * tensor.strides[axis]},
          stride(tensor.strides[axis]),
          columns(stride == 0 ? 1 << 30 : tensor.last[axis] + 1 - column) {}

    INLINE float bias(int i) { return BIAS ? next(i, [](const char* at) { return load_float(at, BIAS_DTYPE); }) : 0.f; }
    INLINE bool visible(int i) { return MASK && next(i, [](const char* at) { return int(__ldg(at)); }); }

  private:
    template <class Load> INLINE auto next(int i, Load load) -> decltype(load(nullptr)) {
        const char*& at = rows[half_of(i)];
        const auto value = column_of(i) < columns ? load(at) : 0;
        at += i % 2 ? 7 * stride : stride;
        asm volatile("" : "+l"(at));
        return value;
    }
};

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
        Walk biases = walk(problem.bias, bias, row, column), masks = walk(problem.mask, mask, row, column);
        UNROLL for (int i = 0; i < N; i++) {
            if constexpr (SOFTCAP) {
                s[i] = cap_tanh(s[i] * problem.scale_over_softcap);
                cap_slope[i] = fmaf(-s[i], s[i], 1.f);
            }
            if constexpr (!DEFERRED) s[i] *= SOFTCAP ? problem.softcap : problem.scale;
            s[i] = add_terms(s[i], biases.bias(i), slope, distance + float(8 * half_of(i) - column_of(i)), masks.visible(i));
        }
        hide_outside_band(s, row, column);
    }

    template <int N> INLINE void apply(const Problem& problem, float (&s)[N], int row, int column) const {
        float unused[N];
        apply(problem, s, unused, row, column);
    }

  private:
    INLINE static Walk walk(const Strided& tensor, const char* first, int row, int column) {
        const auto start = [&](int down) { return first + axis_offset(tensor, ROW_AXIS, row + lane_row() + down); };
        return Walk(tensor, COLUMN_AXIS, start(0), start(8), column + lane_column());
    }

    // Only fragments that an edge crosses pay for it.
    template <int N> INLINE void hide_outside_band(float (&s)[N], int row, int column) const {
        // Asked for afresh, so that nothing derived from the lane keeps a register between edges.
        const auto own_corner = [&] {
            u32 own;
            asm volatile("mov.u32 %0, %%laneid;" : "=r"(own));
            return int2{row + int(own / 4), column + int(own % 4 * 2)};
        };
        // Queries past the end need no hiding: their statistics give them no weight.
        if ((band.BOUNDED_AFTER || !ROWS_ARE_KEYS) && band.end(row) < column + 2 * N) {
            const auto [own_row, own_column] = own_corner();
            const int end[2] = {band.end(own_row) - own_column, band.end(own_row + 8) - own_column};
            UNROLL for (int i = 0; i < N; i++) s[i] = column_of(i) < end[half_of(i)] ? s[i] : -INF;
        }
        if (band.BOUNDED_BEFORE && band.first(row + 15) > column) {
            const auto [own_row, own_column] = own_corner();
            const int first[2] = {band.first(own_row) - own_column, band.first(own_row + 8) - own_column};
            UNROLL for (int i = 0; i < N; i++) s[i] = column_of(i) >= first[half_of(i)] ? s[i] : -INF;
        }
    }
};
