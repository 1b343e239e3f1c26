// Attention forward for sm_80 and later. Each warp owns whole rows. The values of a block are copied in
// while its scores are computed, and the next keys while it meets its values.
//
// Values too wide for the registers are cut into slices of VALUE_WIDTH, one for each `blockIdx.y`.
#include "matrices.cuh"
#include "softmax.cuh"

constexpr int WARP_ROWS = ROWS / (THREADS / 32), FRAGMENTS = WARP_ROWS / 16;

// What is the same for the whole block waits in shared memory, since the loop needs every register.
struct Assignment {
    Tile tile;
    const char* keys;
    const char* values;
};
static_assert(sizeof(Assignment) <= ASSIGNMENT_BYTES);

// A template, so that each type compiles only its own branches.
template <int TYPE> INLINE void attend(const MmaForward& call, const Assignment& assignment, int slice) {
    const Tile& tile = assignment.tile;
    const Problem& problem = call.problem;
    const Matrix<HEAD_WIDTH> q{Q_OFFSET}, k{K_OFFSET};
    const Matrix<VALUE_WIDTH> v{V_OFFSET};
    const int row_in_tile = warp() * WARP_ROWS, row = tile.first_row + row_in_tile;
    const auto copy_keys = [&](int column) {
        const i64 stride = call.k.token_stride;
        k.start_copy<COLUMNS>(assignment.keys + column * stride, stride, tile.columns.count - column, HEAD_DIM);
    };
    const int last_column = tile.first_block * COLUMNS;
    int column = last_column + (tile.blocks - 1) * COLUMNS;

    InRegisters<FRAGMENTS, HEAD_WIDTH> held_q;
    if (tile.blocks > 0) {
        q.start_copy<ROWS>(row_address(call.q, tile, tile.first_row), call.q.token_stride, tile.rows.count - tile.first_row, HEAD_DIM);
        copy_keys(column);
        if constexpr (ROWS_IN_REGISTERS) {
            await_copies();
            UNROLL for (int m = 0; m < FRAGMENTS; m++) {
                UNROLL for (int i = 0; i < HEAD_WIDTH; i += 16) q.from(row_in_tile).load<true>(held_q.operand[m] + i / 4, 16 * m, i);
            }
        }
    }

    const Scores<false> scores(problem, tile.sequence, tile.head, tile.rows.count, tile.columns.count);
    Softmax softmax[FRAGMENTS];
    float out[FRAGMENTS][VALUE_WIDTH / 2];
    clear(out);
    ROLLED for (; column >= last_column; column -= COLUMNS) {
        await_copies();
        const i64 stride = call.v.token_stride;
        v.start_copy<COLUMNS>(assignment.values + column * stride, stride, tile.columns.count - column, VALUE_DIM - slice);
        float s[FRAGMENTS][COLUMNS / 2];
        clear(s);
        if constexpr (TYPE != F32 && ROWS_IN_REGISTERS) multiply<HEAD_WIDTH>(s, held_q, k);
        else multiply<HEAD_WIDTH>(s, q.from(row_in_tile), k);

        await_copies();
        if (column > last_column) copy_keys(column - COLUMNS);
        InRegisters<FRAGMENTS, COLUMNS> held_weights;
        UNROLL for (int m = 0; m < FRAGMENTS; m++) {
            softmax[m].weigh(problem, scores, s[m], row + 16 * m, column);
            if constexpr (TYPE != F32) to_operand(held_weights.operand[m], s[m]);
            if (m + 1 < FRAGMENTS) softmax[m].template rescale<true>(out[m]);
            else softmax[m].rescale(out[m]);
        }
        if constexpr (TYPE == F32) {
            const auto weights = Matrix<COLUMNS>{WEIGHTS_OFFSET}.from(row_in_tile);
            UNROLL for (int m = 0; m < FRAGMENTS; m++) weights.from(16 * m).store(s[m]);
            __syncwarp();
            multiply<COLUMNS>(out, weights, v.transposed());
        } else {
            multiply<COLUMNS>(out, held_weights, v.transposed());
        }
    }
    UNROLL for (int m = 0; m < FRAGMENTS; m++) softmax[m].finish(problem, call.outputs, tile, out[m], row + 16 * m, slice);
}

KERNEL(const __grid_constant__ MmaForward call) {
    if (blockIdx.x >= count_tiles(call.schedule)) return;
    Assignment& assignment = *shared_pointer<Assignment>(ASSIGNMENT_OFFSET);
    const int slice = VALUE_DIM > VALUE_WIDTH ? blockIdx.y * VALUE_WIDTH : 0;
    if (threadIdx.x == 0) {
        const Tile tile = find_tile(call.problem, call.schedule, blockIdx.x);
        const auto first = [&](const Rows& rows) {
            return row_address(rows, tile.sequence, tile.columns.start, tile.head / call.problem.group);
        };
        assignment = {tile, first(call.k), first(call.v) + slice * ELEMENT_BYTES};
    }
    __syncthreads();
    attend<DTYPE>(call, assignment, slice);
}
