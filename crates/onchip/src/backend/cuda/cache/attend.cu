// Attention over a KV cache, and any attention with few queries.
//
// A tile's rows are the query heads of one KV head for a few tokens, so each key is read once for all of them.
// With few rows, TEAMS of warps take turns at the keys, and the keys are split between blocks as well.
#include "partials.cuh"
#include "softmax.cuh"
#include "stages.cuh"

// A warp has 16 rows, or just the upper 8.
constexpr int HALVES = ROWS == 8 ? 1 : 2;
static_assert(ROWS == TEAM_THREADS / 4 * HALVES);

// A rotated query is no longer a 16-bit number, and its rounding would shift all its scores alike. So what the
// rounding leaves gets a row of its own, 8 or 16 rows below the query's.
constexpr bool HAS_REMAINDERS = ROTATED && DTYPE != F32;
constexpr int QUERY_FRAGMENTS = HAS_REMAINDERS && HALVES == 2 ? 2 : 1;

INLINE int place_of_row(int row) { return row + row / 16 * 16 * (QUERY_FRAGMENTS - 1); }

#if ROPE
using Parameters = TurnedCacheAttention;
#else
using Parameters = CacheAttention;
#endif

// A block's tile, and the keys that any of its rows sees.
struct Assignment {
    int sequence, kv_head, first_head, heads, first_token, split, slice;
    Span queries, keys;
    int first, end;

    // Divisions are slow, and a short call waits for each in turn.
    INLINE static int token_in_tile(const CacheAttention& call, int row) { return row * call.tokens_per_row >> 16; }
    INLINE static int head_in_tile(const CacheAttention& call, int row) { return row - token_in_tile(call, row) * call.heads_per_tile; }

    INLINE int token(const CacheAttention& call, int row) const { return first_token + token_in_tile(call, row); }
    INLINE int head(const CacheAttention& call, int row) const { return first_head + head_in_tile(call, row); }

    INLINE bool has(const CacheAttention& call, int row) const {
        return row < call.tokens_per_tile * call.heads_per_tile && token(call, row) < queries.count && head_in_tile(call, row) < heads;
    }
};

// Neighbouring blocks take the heads of the same tokens, which lie together in memory.
INLINE bool find_assignment(const CacheAttention& call, Assignment& found) {
    const Problem& problem = call.problem;
    u32 rest = blockIdx.x;
    const auto digit = [&](u32 base) {
        if (base == 1) return 0;
        const int value = rest % base;
        rest /= base;
        return value;
    };
    const int first_in_group = digit(call.tiles_per_group) * call.heads_per_tile;
    found.kv_head = digit(call.schedule.heads);
    found.first_head = found.kv_head * problem.group + first_in_group;
    found.heads = min(problem.group - first_in_group, call.heads_per_tile);
    found.split = digit(call.outputs.splits);
    found.slice = VALUE_SIZE > VALUE_WIDTH ? blockIdx.y * VALUE_WIDTH : 0;
    found.queries = {0, problem.queries};
    found.keys = {0, problem.keys};
    int tile, tiles = call.tiles_per_sequence;
    if (call.schedule.slots) {
        if (rest >= *call.schedule.slot_count) return false;
        const Slot slot = call.schedule.slots[rest];
        const Sequence sequence = call.schedule.sequences[slot.sequence];
        found.sequence = slot.sequence;
        found.queries = {sequence.first_query, sequence.queries};
        if (PACKED) found.keys = {sequence.first_key, sequence.keys};
        tile = rest - slot.first_of_sequence, tiles = divide_up(sequence.queries, call.tokens_per_tile);
    } else {
        tile = digit(tiles);
        found.sequence = rest;
    }
    if (found.sequence >= problem.batch) found.keys.count = 0;
    else if (call.pages.lengths.first) found.keys.count = min(max(load_index(call.pages.lengths, 0, found.sequence), 0), problem.keys);

    // The last tokens see the most keys, so they go first.
    found.first_token = (tiles - 1 - tile) * call.tokens_per_tile;
    const Band<false> band(problem, found.queries.count, found.keys.count);
    found.first = band.first(found.first_token) / Stream::STEP * Stream::STEP;
    found.end = band.end(min(found.first_token + call.tokens_per_tile, found.queries.count) - 1);
    return true;
}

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
        const Band<false> band(problem, tile.queries.count, tile.keys.count);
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

// Brings the queries to the keys' basis: turned by their position and, if the format is, rotated.
INLINE void load_queries(const CacheAttention& call, const Assignment& tile) {
    // Only read if the call is the start of a TurnedCacheAttention.
    const Rotation& rope = reinterpret_cast<const TurnedCacheAttention&>(call).rope;
    const int shift = Band<false>(call.problem, tile.queries.count, tile.keys.count).shift;
    constexpr int BLOCKS = HEAD_WIDTH / BLOCK;
    ROLLED for (int row = warp(); row < ROWS; row += THREADS / 32) {
        float values[BLOCKS] = {};
        if (tile.has(call, row)) {
            const int token = tile.token(call, row);
            const char* head = element_address(call.q, tile.sequence, tile.queries.start + token, tile.head(call, row), 0);
            UNROLL for (int i = 0; i < BLOCKS; i++) {
                values[i] = load_turned(call.q, QUERY_DTYPE, head, i * BLOCK + lane(), rope, ROPE ? rope.pairs : 0, token + shift);
            }
            UNROLL for (int i = 0; i < BLOCKS && ROTATED; i++) values[i] = rotate_block(values[i]) / HEADROOM;
        }
        UNROLL for (int i = 0; i < BLOCKS; i++) {
            const auto store = [&](int place, float value) {
                store_float(shared_memory + Matrix<HEAD_WIDTH>{Q_OFFSET}.from(place, place_of_column(i * BLOCK + lane())).offset, value, DTYPE);
            };
            store(place_of_row(row), values[i]);
            const float remainder = HAS_REMAINDERS ? values[i] - widen(pack(values[i], 0.f, DTYPE), DTYPE) : 0.f;
            if (HAS_REMAINDERS || HALVES == 1) store(place_of_row(row) + 8 * HALVES, remainder);
        }
    }
}

using TeamOuts = float[ROWS][VALUE_WIDTH + 8];
static_assert(sizeof(TeamOuts) <= TEAM_OUTS_STAGE_STRIDE);

// Leaves each team's result over the keys from `start` to `end` in shared memory.
template <int TYPE> INLINE void attend(const CacheAttention& call, const Assignment& tile, int start, int end, bool has_queries) {
    const int team = warp() / (TEAM_THREADS / 32), first_row = warp() % (TEAM_THREADS / 32) * 16;
    start += team * COLUMNS;
    Stream stream(call, team, tile.sequence, tile.kv_head, tile.keys.start, tile.slice, start, end);
    // Loads come back in order. A few queries arrive with the page numbers; many would hold up the keys.
    constexpr bool QUERIES_FIRST = ROWS == 8;
    if (!QUERIES_FIRST) stream.begin();
    if (!has_queries) load_queries(call, tile);
    if (QUERIES_FIRST) stream.begin();
    const RowScores scores(call, tile, first_row);
    const u32 spare = DEQUANTIZED_OFFSET + team * DEQUANTIZED_STAGE_STRIDE;
    Softmax softmax;
    float out[1][VALUE_WIDTH / 2];
    clear(out);
    __syncthreads();

    ROLLED for (int column = start, stage = 0; column < end; column += Stream::STEP, stage = stage + 1 == Stream::STAGES ? 0 : stage + 1) {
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

// Joins the teams' results, if the split had keys, and passes them on: to the output if it `is_last`, to
// the next split of this block, or to `join_splits.cu`.
INLINE void pass_on(const CacheAttention& call, const Assignment& tile, bool had_keys, bool is_first, bool is_last) {
    const CacheOutputs& outputs = call.outputs;
    const float factor = load_factor(call.factors[2], tile.sequence, tile.kv_head) * HEADROOM;
    const int batch = call.schedule.slots ? 0 : tile.sequence;
    ROLLED for (int row = warp(); row < ROWS; row += THREADS / 32) {
        if (!tile.has(call, row)) continue;
        const int token = tile.queries.start + tile.token(call, row), head = tile.head(call, row);
        // A lane's columns go side by side, since they share all the arithmetic on weights.
        constexpr int BLOCKS = VALUE_WIDTH / BLOCK;
        const auto is_needed = [&](int i) { return i * BLOCK < outputs.width - tile.slice; };
        Weighted split[BLOCKS];
        UNROLL for (int team = 0; team < TEAMS && had_keys; team++) {
            const Weights weights = shared_pointer<Weights>(TEAM_WEIGHTS_OFFSET)[team * ROWS + row];
            const TeamOuts& outs = *shared_pointer<TeamOuts>(TEAM_OUTS_OFFSET + team * TEAM_OUTS_STAGE_STRIDE);
            UNROLL for (int i = 0; i < BLOCKS; i++) {
                split[i].join({weights.reference, weights.sum, __fmul_rn(outs[row][place_of_column(i * BLOCK + lane())], factor)});
            }
        }
        if (outputs.splits > 1) {
            const i64 index = first_partial(outputs, batch, token, head) + tile.split;
            if (tile.slice + lane() == 0) outputs.partial_weights[index] = {split[0].reference, split[0].sum};
            UNROLL for (int i = 0; i < BLOCKS; i++) {
                if (had_keys && is_needed(i)) outputs.partial_outs[index * outputs.width + tile.slice + i * BLOCK + lane()] = split[i].out;
            }
            continue;
        }
        UNROLL for (int i = 0; i < BLOCKS; i++) {
            Weighted total, *earlier = shared_pointer<Weighted>(TOTALS_OFFSET) + row * VALUE_WIDTH + i * BLOCK + lane();
            if (INVARIANT && !is_first) total = *earlier;
            total.join(split[i]);
            if (INVARIANT && !is_last) *earlier = total;
            else if (is_needed(i)) total.finish(outputs, batch, token, head, tile.slice + i * BLOCK + lane());
        }
    }
}

KERNEL(const __grid_constant__ Parameters parameters) {
    const CacheAttention& call = reinterpret_cast<const CacheAttention&>(parameters);
    let_next_kernel_start();
    Assignment tile;
    if (!find_assignment(call, tile)) return;
    // Batch-invariant splits have fixed bounds. Others share out the keys that there turn out to be.
    const int even_share = divide_up(divide_up(tile.end - tile.first, call.outputs.splits), Stream::STEP) * Stream::STEP;
    const int share = INVARIANT ? call.split_keys : max(even_share, call.split_keys);
    const bool does_all = INVARIANT && call.outputs.splits == 1;
    int start = !INVARIANT ? tile.first + tile.split * share : (does_all ? tile.first / share : tile.split) * share;
    ROLLED for (bool is_first = true;; is_first = false, start += share) {
        const int first = max(start, tile.first), end = min(start + share, tile.end);
        const bool is_last = !does_all || end == tile.end;
        if (first < end) attend<DTYPE>(call, tile, first, end, !is_first);
        pass_on(call, tile, first < end, is_first, is_last);
        if (is_last) break;
        __syncthreads();
    }
}
