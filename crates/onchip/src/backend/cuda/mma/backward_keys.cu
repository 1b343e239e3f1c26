// d_k and d_v for a tile of keys. If it ADDS_D_Q too, one pass does all, but the order in which blocks add
// to d_q varies.
#include "backward.cuh"
#include "query_sums.cuh"

KERNEL(const __grid_constant__ MmaBackward call) {
    if (blockIdx.x >= count_tiles(call.schedule)) return;
    const Problem& problem = call.problem;
    const Tile tile = find_tile(problem, call.schedule, blockIdx.x);
    const Tokens keys{tile.sequence, tile.head, tile.rows, tile.first_row};
    const Matrix<KEYS> weights{WEIGHTS_OFFSET}, d_scores{D_SCORES_OFFSET};
    Share<KEYS, HEAD_WIDTH, D_K_DOWN, D_K_ACROSS> d_k;
    Share<KEYS, VALUE_WIDTH, D_V_DOWN, D_V_ACROSS> d_v;

    // The last queries come first: all tiles of a head see those, so they meet in L2.
    const int lowest = tile.first_block * QUERIES, highest = lowest + (tile.blocks - 1) * QUERIES;
    const int end_head = (tile.head + (tile.blocks > 0)) * problem.group;
    Tokens next{tile.sequence, tile.head * problem.group, tile.columns, highest};
    if (next.head < end_head) {
        key_side(0).start_copy(call.k, call.v, keys);
        query_side(0).start_copy(call.q, call.d_out, next);
    }
    ROLLED for (int stage = 0; next.head < end_head; stage ^= Q_STAGES - 1) {
        const Tokens queries = next;
        next.head += queries.first == lowest;
        next.first = queries.first == lowest ? highest : queries.first - QUERIES;
        await_copies();
        if (Q_STAGES == 2 && next.head < end_head) query_side(stage ^ 1).start_copy(call.q, call.d_out, next);

        differentiate_scores<true>(call, query_side(stage), queries, key_side(0), keys, [&](int, int row, int column, auto& s, auto& d) {
            weights.from(row, column).store(s, [](float weight) { return ScoreGradients<1>::kept(weight); });
            d_scores.from(row, column).store(d);
        });
        __syncthreads();
        d_v.add<QUERIES>(weights.transposed(), query_side(stage).values.transposed());
        d_k.add<QUERIES>(d_scores.transposed(), query_side(stage).heads.transposed());
        if (Q_STAGES == 1 && next.head < end_head) {
            __syncthreads();
            query_side(0).start_copy(call.q, call.d_out, next);
        }
        if constexpr (ADDS_D_Q) {
            QueryShare d_q;
            d_q.add<KEYS>(d_scores, key_side(0).heads.transposed());
            UNROLL for (int m = 0; m < d_q.FRAGMENTS; m++) {
                const int query = queries.first + d_q.row + 16 * m;
                if (!d_q.works() || query >= queries.span.count) break;
                QuerySums(call.tensors, queries.sequence, queries.head, queries.span, query, d_q.column).add(d_q.sums[m]);
            }
        }
    }
    d_k.store(call.tensors.d_k, tile, problem.scale, HEAD_DIM);
    d_v.store(call.tensors.d_v, tile, DROPOUT ? problem.dropout_gain : 1.f, VALUE_DIM);
}
