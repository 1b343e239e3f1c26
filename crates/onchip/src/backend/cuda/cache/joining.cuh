// How the results of a block's teams are joined, and where they go from there.
//
// If a tile's splits are one cluster, its rows are dealt out among the blocks, and each is sent every split's
// result for its own. That spares a short call the way through global memory and a second kernel.
#pragma once
#include "assignment.cuh"
#include "barriers.cuh"
#include "partials.cuh"
#include "softmax.cuh"
#include "stages.cuh"

using Row = Weighted<VALUE_WIDTH / BLOCK>;

// One row's result over some keys, in shared memory. Its size puts the next row on other banks.
struct alignas(32) SharedRow {
    float out[VALUE_WIDTH];
    Weights weights;
};
static_assert(ROWS * sizeof(SharedRow) <= TEAM_ROWS_STAGE_STRIDE && ROWS * sizeof(Destination) <= DESTINATIONS_BYTES);
static_assert(!CLUSTERS || (ROWS + MAX_CLUSTER - 1) * sizeof(SharedRow) <= SPLIT_ROWS_BYTES);
static_assert(!INVARIANT || ROWS * 32 * sizeof(Row) <= TOTALS_BYTES);

INLINE SharedRow& team_row(int team, int row) { return shared_pointer<SharedRow>(TEAM_ROWS_OFFSET + team * TEAM_ROWS_STAGE_STRIDE)[row]; }

// Null for a row that the tile lacks.
INLINE Destination& destination_of(int row) { return shared_pointer<Destination>(DESTINATIONS_OFFSET)[row]; }

INLINE bool is_clustered(const CacheAttention& call) { return CLUSTERS && call.start.cluster.value > 1; }

// Counts the bytes that are sent for a row.
INLINE Barrier arrivals_of(int row) { return {shared_address(ARRIVALS_OFFSET + 8 * row)}; }

INLINE Destination find_destination(const CacheAttention& call, const Assignment& tile, int row) {
    if (!tile.has(call, row)) return {};
    const int batch = call.start.is_ragged ? 0 : tile.sequence, token = tile.queries.start + tile.token(call, row), head = tile.head(call, row);
    Destination found = call.start.lone_splits.value > 1 ? Destination::of_split(call.outputs, batch, token, head, tile.split)
                                                         : Destination::of_result(call.outputs, batch, token, head);
    found.factor = load_factor(call.factors[2], tile.sequence, tile.kv_head) * HEADROOM;
    return found;
}

// Done while the block would wait for its first keys anyway.
INLINE void prepare_results(const CacheAttention& call, const Assignment& tile) {
    if (threadIdx.x < ROWS) destination_of(threadIdx.x) = find_destination(call, tile, threadIdx.x);
    if (is_clustered(call) && threadIdx.x == THREADS - 32) {
        ROLLED for (int row = 0; row < ROWS; row++) {
            arrivals_of(row).init(1);
            arrivals_of(row).arrive_expecting(call.start.cluster.value * (VALUE_WIDTH * sizeof(float) + sizeof(Weights)));
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
}

// Leaves a warp's fragment for the block to join, once all its warps are done with their stages.
INLINE void leave_in_block(const CacheAttention& call, int team, int first_row, const float (&out)[VALUE_WIDTH / 2], const Softmax& softmax) {
    Weights weights[HALVES];
    UNROLL for (int half = 0; half < HALVES; half++) weights[half] = {softmax.reference[half], row_sum(softmax.sum[half])};
    await_copies();
    // From here on, the cluster may write where the stages were.
    if (is_clustered(call)) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    UNROLL for (int half = 0; half < HALVES; half++) {
        SharedRow& row = team_row(team, first_row + lane_row() + 8 * half);
        UNROLL for (int i = 2 * half; i < VALUE_WIDTH / 2; i += 4) *reinterpret_cast<float2*>(row.out + lane_column() + column_of(i)) = {out[i], out[i + 1]};
        if (lane_column() == 0) row.weights = weights[half];
    }
    __syncthreads();
}

// Joins `count` rows that lie `stride` bytes apart, with their columns in order or `as_multiplied`.
// Unlike `Weighted::join` it finds the peak first, so no row waits for the one before it.
template <int MOST> INLINE Row join_rows(const SharedRow& first, u32 stride, int count, bool as_multiplied) {
    const auto row = [&](int i) -> const SharedRow& { return *reinterpret_cast<const SharedRow*>(reinterpret_cast<const char*>(&first) + i * stride); };
    Row joined;
    Weights weights[MOST];
    UNROLL for (int i = 0; i < MOST; i++) {
        weights[i] = i < count ? row(i).weights : Weights{-INF, 0.f};
        joined.reference = fmaxf(joined.reference, Blend::peak_of(weights[i]));
    }
    const float base = joined.reference == -INF ? 0.f : joined.reference;
    UNROLL for (int i = 0; i < MOST; i++) {
        const float share = fast_exp2((weights[i].reference - base) * LOG2E);
        // A row that saw no key may hold anything.
        const auto add = [&](float& total, float part) { total = weights[i].sum != 0.f ? fmaf(part, share, total) : total; };
        add(joined.sum, weights[i].sum);
        UNROLL for (int block = 0; block < Row::BLOCKS; block++) {
            add(joined.out[block], i < count ? row(i).out[block * BLOCK + (as_multiplied ? place_of_column(lane()) : lane())] : 0.f);
        }
    }
    return joined;
}

INLINE Row join_teams(int row) {
    Row joined = join_rows<TEAMS>(team_row(0, row), TEAM_ROWS_STAGE_STRIDE, TEAMS, true);
    UNROLL for (int i = 0; i < Row::BLOCKS; i++) joined.out[i] = __fmul_rn(joined.out[i], destination_of(row).factor);
    return joined;
}

// Row `r` belongs to block `r % cluster`, where the splits' results lie side by side from `r - r % cluster` on.
INLINE void send_to_owner(const CacheAttention& call, int split, int row, const Row& result) {
    const u32 first = quotient(row, call.start.cluster) * call.start.cluster.value;
    const auto in_owner = [&](u32 address) {
        asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(row - first));
        return address;
    };
    const u32 target = in_owner(shared_address(SPLIT_ROWS_OFFSET + (first + split) * sizeof(SharedRow))), arrivals = in_owner(arrivals_of(row).address);
    const auto send = [&](int column, float value) {
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(target + 4 * column), "f"(value), "r"(arrivals) : "memory");
    };
    UNROLL for (int i = 0; i < Row::BLOCKS; i++) send(i * BLOCK + lane(), result.out[i]);
    if (lane() < 2) send(VALUE_WIDTH + lane(), lane() == 0 ? result.reference : result.sum);
}

INLINE Row join_cluster(const CacheAttention& call, int split, int row) {
    arrivals_of(row).wait(0);
    return join_rows<MAX_CLUSTER>(shared_pointer<SharedRow>(SPLIT_ROWS_OFFSET)[row - split], sizeof(SharedRow), call.start.cluster.value, false);
}

// Passes a split's result on: to its cluster, to `join_splits.cu`, to this block's next split, or to the output if it `is_last`.
INLINE void pass_on(const CacheAttention& call, const Assignment& tile, bool is_first, bool is_last) {
    constexpr int WARPS = THREADS / 32;
    if (is_clustered(call)) {
        asm volatile("barrier.cluster.wait;" ::: "memory");
        ROLLED for (int row = warp(); row < ROWS; row += WARPS) {
            if (destination_of(row).out) send_to_owner(call, tile.split, row, join_teams(row));
        }
        ROLLED for (int row = tile.split + warp() * call.start.cluster.value; row < ROWS; row += WARPS * call.start.cluster.value) {
            const Destination destination = destination_of(row);
            if (destination.out) join_cluster(call, tile.split, row).finish(call.outputs, destination, tile.slice, DTYPE, ROTATED);
        }
        return;
    }
    ROLLED for (int row = warp(); row < ROWS; row += WARPS) {
        const Destination destination = destination_of(row);
        if (!destination.out) continue;
        const Row split = join_teams(row);
        if (call.start.lone_splits.value > 1) {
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
