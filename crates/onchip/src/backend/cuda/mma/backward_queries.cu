// d_q for a tile of queries, summed in a fixed order.
#include "backward.cuh"

KERNEL(const __grid_constant__ MmaBackward call) {
    if (blockIdx.x >= count_tiles(call.schedule)) return;
    const Problem& problem = call.problem;
    const Tile tile = find_tile(problem, call.schedule, blockIdx.x);
    const Tokens queries{tile.sequence, tile.head, tile.rows, tile.first_row};
    const Matrix<KEYS> d_scores{D_SCORES_OFFSET};
    QueryShare d_q;

    const int end = (tile.first_block + tile.blocks) * KEYS;
    Tokens next{tile.sequence, tile.head / problem.group, tile.columns, tile.first_block * KEYS};
    if (next.first < end) {
        query_side(0).start_copy(call.q, call.d_out, queries);
        key_side(0).start_copy(call.k, call.v, next);
    }
    ROLLED for (int stage = 0; next.first < end; stage ^= K_STAGES - 1) {
        const Tokens keys = next;
        next.first += KEYS;
        await_copies();
        if (K_STAGES == 2 && next.first < end) key_side(stage ^ 1).start_copy(call.k, call.v, next);

        differentiate_scores<true>(call, query_side(0), queries, key_side(stage), keys,
                                   [&](int, int row, int column, auto&, auto& d) { d_scores.from(row, column).store(d); });
        __syncthreads();
        d_q.add<KEYS>(d_scores, key_side(stage).heads.transposed());
        if (K_STAGES == 1 && next.first < end) {
            __syncthreads();
            key_side(0).start_copy(call.k, call.v, next);
        }
    }
    d_q.store(call.tensors.d_q, tile, problem.scale, HEAD_DIM);
}
