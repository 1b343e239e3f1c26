// Attention over a KV cache, and any attention with few queries.
//
// With few rows, TEAMS of warps take turns at the keys, and the keys are split between blocks as well. A call can
// be as short as a few waits for memory, so little is done before the first keys are asked for or after the last.
#include "joining.cuh"
#include "queries.cuh"
#include "stream.cuh"

static_assert(ROWS == TEAM_THREADS / 4 * HALVES);

#if ROPE
using Parameters = TurnedCacheAttention;
#else
using Parameters = CacheAttention;
#endif

// The scores of a lane's two rows, each of its own token and head.
struct RowScores {
    struct Row {
        int diagonal, first, end;
        float slope;
        const char *bias, *mask;
    } rows[2];
    float gain;

    INLINE RowScores(const CacheAttention& call, const Assignment& tile, int first_row) {
        const Problem& problem = call.problem;
        const Band<false> band = tile.band(call);
        UNROLL for (int half = 0; half < 2; half++) {
            const int row = first_row + lane_row() + 8 * half, token = tile.token(call, row), head = tile.head(call, row);
            const float slope = ALIBI ? load_element(problem.alibi_slopes, 0, 0, tile.sequence, head) : 0.f;
            const auto start = [&](const Strided& tensor) { return element_address(tensor, tile.sequence, head, token, 0); };
            rows[half] = {token + band.shift, band.first(token), band.end(token), slope, start(problem.bias), start(problem.mask)};
        }
        const auto factor = [&](int which) { return load_factor(call.factors[which], tile.sequence, tile.kv_head); };
        gain = factor(0) * factor(1) * (HEADROOM * HEADROOM) * (SOFTCAP ? problem.scale_over_softcap : problem.scale);
    }

    template <int N> INLINE void apply(const Problem& problem, float (&s)[N], int column) const {
        column += lane_column();
        Walk biases(problem.bias, 3, rows[0].bias, rows[1].bias, column), masks(problem.mask, 3, rows[0].mask, rows[1].mask, column);
        UNROLL for (int i = 0; i < N; i++) {
            const Row& row = rows[half_of(i)];
            const int key = column + column_of(i);
            // Rounding here, and not in some later sum, keeps a score the same whether or not an edge is near.
            s[i] = SOFTCAP ? __fmul_rn(cap_tanh(s[i] * gain), problem.softcap) : __fmul_rn(s[i], gain);
            s[i] = add_terms(s[i], biases.bias(i), row.slope, float(row.diagonal - key), masks.visible(i));
        }
        if (column + 2 * N > min(rows[0].end, rows[HALVES - 1].end) || (WINDOW && column < max(rows[0].first, rows[HALVES - 1].first))) {
            UNROLL for (int i = 0; i < N; i++) {
                const Row& row = rows[half_of(i)];
                s[i] = column_of(i) < row.end - column && (!WINDOW || column_of(i) >= row.first - column) ? s[i] : -INF;
            }
        }
    }
};

// Leaves each team's result over a split's keys in shared memory.
template <int TYPE> INLINE void attend(const CacheAttention& call, const Assignment& tile, int split, bool is_first) {
    const int team = warp() / (TEAM_THREADS / 32), first_row = warp() % (TEAM_THREADS / 32) * 16;
    const PageNumbers pages(call.start, tile.sequence, team);
    pages.start_first_copies(Share::start_of(call, tile, split, team));
    if (is_first && are_copied(call)) start_query_copies(call, tile);
    commit_copies();
    // Loads come back in order. A few queries arrive with the page numbers; many would hold up the keys.
    if (ROWS == 8 && is_first && !are_copied(call)) load_queries(call, tile);
    const Stream stream(call, tile, split, pages);
    const Share& share = stream.share;
    stream.begin();
    if (ROWS > 8 && is_first && !are_copied(call)) load_queries(call, tile);
    if (is_first) prepare_results(call, tile);
    const RowScores scores(call, tile, first_row);
    const u32 spare = DEQUANTIZED_OFFSET + team * DEQUANTIZED_STAGE_STRIDE;
    Softmax softmax;
    float out[1][VALUE_WIDTH / 2];
    clear(out);
    await_groups_before<IN_FLIGHT>();
    __syncthreads();

    ROLLED for (int step = 0, stage = 0; share.has(step); step++, stage = stage + 1 == STAGES ? 0 : stage + 1) {
        stream.take(step, stage);
        const auto keys = stream.keys(stage).dequantized(spare);
        if constexpr (!NATIVE) sync_team();
        float parts[QUERY_FRAGMENTS][COLUMNS / 2], (&s)[COLUMNS / 2] = parts[0];
        clear(parts);
        multiply<HEAD_WIDTH>(parts, Matrix<HEAD_WIDTH>{Q_OFFSET}.from(place_of_row(first_row)), keys);
        UNROLL for (int i = 0; i < COLUMNS / 2 && HAS_REMAINDERS; i++) {
            if (half_of(i) < HALVES) s[i] += HALVES == 1 ? s[i | 2] : parts[QUERY_FRAGMENTS - 1][i];
        }
        if constexpr (!NATIVE) sync_team();
        const auto values = stream.values(stage).dequantized(spare);
        scores.apply(call.problem, s, share.column(step));
        softmax.weigh<HALVES>(1.f, s);
        softmax.rescale(out[0]);
        if constexpr (!NATIVE) sync_team();
        if constexpr (TYPE == F32) {
            const auto weights = Matrix<COLUMNS>{WEIGHTS_OFFSET}.from(16 * warp());
            weights.store(s);
            __syncwarp();
            multiply<COLUMNS>(out, weights, values.transposed());
        } else {
            InRegisters<1, COLUMNS> weights;
            to_operand(weights.operand[0], s);
            multiply<COLUMNS>(out, weights, values.transposed());
        }
        stream.give_back(step, stage);
    }

    leave_in_block(call, team, first_row, out[0], softmax);
}

KERNEL(const __grid_constant__ Parameters parameters) {
    const CacheAttention& call = reinterpret_cast<const CacheAttention&>(parameters);
    let_next_kernel_start();
    Assignment tile;
    if (!find_assignment(call, tile)) return;
    const bool does_all = INVARIANT && count_splits(call) == 1;
    const int first_split = does_all ? tile.first(call) >> call.start.split_shift : tile.split;
    ROLLED for (int split = first_split;; split++) {
        attend<DTYPE>(call, tile, split, split == first_split);
        const bool is_last = !does_all || split + 1 << call.start.split_shift >= tile.end(call);
        pass_on(call, tile, split == first_split, is_last);
        if (is_last) break;
        __syncthreads();
    }
}
