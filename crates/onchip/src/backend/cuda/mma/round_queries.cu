// Scales the f32 sums of d_q and writes them in the caller's type and layout. A warp takes 16 queries.
#include "gradients.cuh"
#include "query_sums.cuh"

KERNEL(const __grid_constant__ MmaBackward call) {
    if (blockIdx.x >= count_tiles(call.schedule)) return;
    const Tile tile = find_tile(call.problem, call.schedule, blockIdx.x);
    const int query = tile.first_row + 16 * warp();
    if (query >= tile.rows.count) return;
    constexpr int STEP = HEAD_WIDTH % 64 == 0 ? 64 : 32;
    ROLLED for (int column = 0; column < HEAD_WIDTH; column += STEP) {
        float fragment[STEP / 2];
        QuerySums(call.tensors, tile.sequence, tile.head, tile.rows, query, column).load(fragment);
        store_gradient(call.tensors.d_q, tile, fragment, call.problem.scale, query, column, HEAD_DIM);
    }
}
