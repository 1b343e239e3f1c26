// What the backward kernels for sm_80 and later share: a tile of queries meets a tile of keys.
//
// Weights and score gradients pass through shared memory, so each product spreads over the warps in the
// shape that suits it.
#pragma once
#include "gradients.cuh"
#include "matrices.cuh"

constexpr int QUERIES = KEY_MAJOR ? COLUMNS : ROWS, KEYS = KEY_MAJOR ? ROWS : COLUMNS;

// A warp's share of a HEIGHT x WIDTH product that DOWN x ACROSS warps compute. Any others sit it out.
template <int HEIGHT, int WIDTH, int DOWN, int ACROSS> struct Share {
    static constexpr int FRAGMENTS = HEIGHT / DOWN / 16, N = WIDTH / ACROSS / 2;
    const int index = warp(), row = index % DOWN * (HEIGHT / DOWN), column = index / DOWN * (WIDTH / ACROSS);
    float sums[FRAGMENTS][N];

    INLINE Share() { clear(sums); }
    INLINE bool works() const { return DOWN * ACROSS == THREADS / 32 || index < DOWN * ACROSS; }

    template <int DEPTH, class Left, class Right> INLINE void add(const Left& left, const Right& right) {
        if (works()) multiply<DEPTH>(sums, left.from(row), right.from(column));
    }

    INLINE void store(const Rows& tensor, const Tile& tile, float factor, int width) const {
        if (!works()) return;
        UNROLL for (int m = 0; m < FRAGMENTS; m++) {
            store_gradient(tensor, tile, sums[m], factor, tile.first_row + row + 16 * m, column, width);
        }
    }
};

using ScoreShare = Share<QUERIES, KEYS, SCORE_DOWN, SCORE_ACROSS>;
using QueryShare = Share<QUERIES, HEAD_WIDTH, D_Q_DOWN, D_Q_ACROSS>;

// The place of some tokens in their sequence.
struct Tokens {
    int sequence, head;
    Span span;
    int first;
};

// One stage of a side's two tensors: q and d_out, or k and v.
template <int HEIGHT> struct Side {
    Matrix<HEAD_WIDTH> heads;
    Matrix<VALUE_WIDTH> values;

    INLINE void start_copy(const Rows& head_tensor, const Rows& value_tensor, const Tokens& tokens) const {
        const auto source = [&](const Rows& tensor) {
            return row_address(tensor, tokens.sequence, tokens.span.start + tokens.first, tokens.head);
        };
        const int rows = tokens.span.count - tokens.first;
        heads.start_copy<HEIGHT>(source(head_tensor), head_tensor.token_stride, rows, HEAD_DIM);
        values.start_copy<HEIGHT>(source(value_tensor), value_tensor.token_stride, rows, VALUE_DIM);
    }
};

INLINE Side<QUERIES> query_side(int stage) {
    return {{Q_OFFSET + stage * Q_STAGE_STRIDE}, {D_OUT_OFFSET + stage * D_OUT_STAGE_STRIDE}};
}

INLINE Side<KEYS> key_side(int stage) { return {{K_OFFSET + stage * K_STAGE_STRIDE}, {V_OFFSET + stage * V_STAGE_STRIDE}}; }

// Calls `use(m, row, column, weights, d_scores)` for each fragment of the warp's share of the scores.
template <bool THROUGH_CAP, class Use>
INLINE void differentiate_scores(const MmaBackward& call, const Side<QUERIES>& query_tiles, const Tokens& queries,
                                 const Side<KEYS>& key_tiles, const Tokens& keys, Use use) {
    ScoreShare s, d;
    if (!s.works()) return;
    Statistics statistics[s.FRAGMENTS][2];
    UNROLL for (int i = 0; i < 2 * s.FRAGMENTS; i++) {
        const int query = queries.first + s.row + 8 * i + lane_row();
        statistics[i / 2][i % 2] = load_statistics(call.tensors.statistics, queries.sequence, queries.head, queries.span, query);
    }
    const Scores<false> scores(call.problem, queries.sequence, queries.head, queries.span.count, keys.span.count);
    s.add<HEAD_WIDTH>(query_tiles.heads, key_tiles.heads);
    d.add<VALUE_WIDTH>(query_tiles.values, key_tiles.values);
    UNROLL for (int m = 0; m < s.FRAGMENTS; m++) {
        const int row = s.row + 16 * m;
        ScoreGradients<ScoreShare::N> gradients;
        gradients.weigh(call.problem, scores, s.sums[m], queries.first + row, keys.first + s.column,
                        [&](int i) { return statistics[m][half_of(i)].lse; });
        gradients.template differentiate<THROUGH_CAP>(call.problem, s.sums[m], d.sums[m],
                                                      [&](int i) { return statistics[m][half_of(i)].delta; });
        use(m, row, s.column, s.sums[m], d.sums[m]);
    }
}
