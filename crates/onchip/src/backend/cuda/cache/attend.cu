// Attention over a KV cache, and any attention with few queries.
//
// With few rows, TEAMS of warps take turns at the keys, and the keys are split between blocks as well. A call can
// be as short as a few waits for memory, so little is done before the first keys are asked for or after the last.
#include "partials.cuh"
#include "queries.cuh"
#include "softmax.cuh"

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

using TeamOuts = float[ROWS][VALUE_WIDTH + 8];
static_assert(sizeof(TeamOuts) <= TEAM_OUTS_STAGE_STRIDE && ROWS * sizeof(Destination) <= DESTINATIONS_BYTES);

// Null for a row that the tile lacks.
INLINE Destination& destination_of(int row) { return shared_pointer<Destination>(DESTINATIONS_OFFSET)[row]; }

INLINE Destination find_destination(const CacheAttention& call, const Assignment& tile, int row) {
    if (!tile.has(call, row)) return {};
    const int batch = call.schedule.slots ? 0 : tile.sequence, token = tile.queries.start + tile.token(call, row), head = tile.head(call, row);
    Destination found = call.outputs.splits > 1 ? Destination::of_split(call.outputs, batch, token, head, tile.split)
                                                : Destination::of_result(call.outputs, batch, token, head);
    found.factor = load_factor(call.factors[2], tile.sequence, tile.kv_head) * HEADROOM;
    return found;
}

// Leaves each team's result over a split's keys in shared memory.
template <int TYPE> INLINE void attend(const CacheAttention& call, const Assignment& tile, int split, bool is_first) {
    const int team = warp() / (TEAM_THREADS / 32), first_row = warp() % (TEAM_THREADS / 32) * 16;
    const int start = Share::start(call, tile, split) + team * COLUMNS;
    Stream stream(call, team, tile.sequence, tile.kv_head, tile.first_key, tile.slice, start);
    if (is_first && are_copied(call)) start_query_copies(call, tile);
    asm volatile("cp.async.commit_group;" ::: "memory");
    // Loads come back in order. A few queries arrive with the page numbers; many would hold up the keys.
    if (ROWS == 8 && is_first && !are_copied(call)) load_queries(call, tile);
    const Share share(call, tile, split);
    stream.begin(share.end, share.stride);
    if (ROWS > 8 && is_first && !are_copied(call)) load_queries(call, tile);
    if (is_first && threadIdx.x < ROWS) destination_of(threadIdx.x) = find_destination(call, tile, threadIdx.x);
    const RowScores scores(call, tile, first_row);
    const u32 spare = DEQUANTIZED_OFFSET + team * DEQUANTIZED_STAGE_STRIDE;
    Softmax softmax;
    float out[1][VALUE_WIDTH / 2];
    clear(out);
    asm volatile("cp.async.wait_group %0;" ::"n"(Stream::IN_FLIGHT) : "memory");
    __syncthreads();

    ROLLED for (int column = start, stage = 0; column < share.end; column += share.stride, stage = stage + 1 == Stream::STAGES ? 0 : stage + 1) {
        stream.take(stage);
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
        scores.apply(call.problem, s, column);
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
        stream.give_back(stage);
    }

    await_copies();
    TeamOuts& outs = *shared_pointer<TeamOuts>(TEAM_OUTS_OFFSET + team * TEAM_OUTS_STAGE_STRIDE);
    UNROLL for (int i = 0; i < VALUE_WIDTH / 2; i += 2) {
        if (half_of(i) < HALVES) *reinterpret_cast<float2*>(&outs[first_row + lane_row() + 8 * half_of(i)][lane_column() + column_of(i)]) = {out[0][i], out[0][i + 1]};
    }
    UNROLL for (int half = 0; half < HALVES; half++) {
        const Weights weights{softmax.reference[half], row_sum(softmax.sum[half])};
        if (lane_column() == 0) shared_pointer<Weights>(TEAM_WEIGHTS_OFFSET)[team * ROWS + first_row + lane_row() + 8 * half] = weights;
    }
    __syncthreads();
}

// Joins the teams' results and passes them on: to the output if the split `is_last`, to the next split of this
// block, or to `join_splits.cu`.
INLINE void pass_on(const CacheAttention& call, const Assignment& tile, bool is_first, bool is_last) {
    using Row = Weighted<VALUE_WIDTH / BLOCK>;
    static_assert(!INVARIANT || ROWS * 32 * sizeof(Row) <= TOTALS_BYTES);
    ROLLED for (int row = warp(); row < ROWS; row += THREADS / 32) {
        const Destination destination = destination_of(row);
        if (!destination.out) continue;
        Row split;
        UNROLL for (int team = 0; team < TEAMS; team++) {
            const Weights weights = shared_pointer<Weights>(TEAM_WEIGHTS_OFFSET)[team * ROWS + row];
            const TeamOuts& outs = *shared_pointer<TeamOuts>(TEAM_OUTS_OFFSET + team * TEAM_OUTS_STAGE_STRIDE);
            Row own{weights.reference, weights.sum};
            UNROLL for (int i = 0; i < Row::BLOCKS; i++) own.out[i] = __fmul_rn(outs[row][place_of_column(i * BLOCK + lane())], destination.factor);
            split.join(own);
        }
        if (call.outputs.splits > 1) {
            split.leave(call.outputs, destination, tile.slice);
            continue;
        }
        Row total, *earlier = shared_pointer<Row>(TOTALS_OFFSET) + row * 32 + lane();
        if (INVARIANT && !is_first) total = *earlier;
        if (INVARIANT) total.join(split);
        else total = split;
        if (INVARIANT && !is_last) *earlier = total;
        else total.finish(call.outputs, destination, tile.slice, DTYPE, ROTATED);
    }
}

KERNEL(const __grid_constant__ Parameters parameters) {
    const CacheAttention& call = reinterpret_cast<const CacheAttention&>(parameters);
    let_next_kernel_start();
    Assignment tile;
    if (!find_assignment(call, tile)) return;
    const bool does_all = INVARIANT && call.outputs.splits == 1;
    const int first_split = does_all ? tile.first(call) >> call.split_shift : tile.split;
    ROLLED for (int split = first_split;; split++) {
        attend<DTYPE>(call, tile, split, split == first_split);
        const bool is_last = !does_all || split + 1 << call.split_shift >= tile.end(call);
        pass_on(call, tile, split == first_split, is_last);
        if (is_last) break;
        __syncthreads();
    }
}
