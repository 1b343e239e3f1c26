// One pass of attention backward on Hopper. Every gradient is summed by one warpgroup in registers, so
// the result has the same bits every time.
//
// The query-major and the key-major pass are one computation with the sides swapped. Each side has a
// "head" tensor (q or k) and a "value" tensor (d_out or v):
//
//     weights = exp(row heads . column heads - lse)
//     d_scores = weights * (row values . column values - delta)
//     HEAD_GRADIENT  (d_q or d_k) += d_scores x column heads
//     VALUE_GRADIENT (d_v)        += weights x column values
#include "gradients.cuh"
#include "roles.cuh"

template <bool FIRST, class A, class B> struct Either { using Type = A; };
template <class A, class B> struct Either<false, A, B> { using Type = B; };

using RowHeads = Either<KEY_MAJOR, RING(K), RING(Q)>::Type;
using RowValues = Either<KEY_MAJOR, RING(V), RING(D_OUT)>::Type;
using ColumnHeads = Either<KEY_MAJOR, RING(Q), RING(K)>::Type;
using ColumnValues = Either<KEY_MAJOR, RING(D_OUT), RING(V)>::Type;
// When key-major: a block's COLUMNS values of lse, then as many of delta.
using ColumnStatistics = RING(STATISTICS);

struct Differentiator {
    const HopperBackward& call;
    const Turn turn;
    const int row_in_tile;
    RowHeads row_heads;
    RowValues row_values;
    ColumnHeads column_heads;
    ColumnValues column_values;
    ColumnStatistics column_statistics;
    Resident<HEAD_WIDTH, ROWS_IN_REGISTERS> heads;
    Resident<VALUE_WIDTH, ROWS_IN_REGISTERS> values;
    Statistics row_statistics[2];
    float head_gradient[HEAD_WIDTH / 2], value_gradient[VALUE_WIDTH / 2];

    INLINE Differentiator(const HopperBackward& call, int computing_warp)
        : call(call), turn(computing_warp / 4), row_in_tile(16 * computing_warp) {
        row_heads.advance(turn.group);
        row_values.advance(turn.group);
    }

    INLINE float column_statistic(int which, int i) const {
        const float2 pair = shared_pointer<float2>(column_statistics.offset())[(which * COLUMNS + lane_column()) / 2 + i / 4 * 4];
        return i % 2 ? pair.y : pair.x;
    }

    INLINE void give_back_rows() {
        heads.give_back(row_heads);
        if constexpr (HEAD_GRADIENT) values.give_back(row_values);
    }

    INLINE void step(const Scores<KEY_MAJOR>& scores, int row, int column, bool last) {
        float s[COLUMNS / 2], d[COLUMNS / 2];
        column_heads.wait_full();
        turn.take();
        heads.start_dots(s, column_heads.address());
        column_values.wait_full();
        if constexpr (HEAD_GRADIENT) values.start_dots(d, column_values.address());
        turn.pass();
        if constexpr (KEY_MAJOR) column_statistics.wait_full();

        await_product<HEAD_GRADIENT>(s);
        if constexpr (!HEAD_GRADIENT) column_heads.release();
        ScoreGradients<COLUMNS / 2> gradients;
        gradients.weigh(call.problem, scores, s, row, column,
                        [&](int i) { return KEY_MAJOR ? column_statistic(0, i) : row_statistics[half_of(i)].lse; });
        if constexpr (HEAD_GRADIENT) {
            finish_before_waiting(fabsf(s[COLUMNS / 2 - 1]), column_values);
            await_product<0>(d);
        }
        if constexpr (!VALUE_GRADIENT) column_values.release();
        if (last) give_back_rows();

        u32 weights[COLUMNS / 4], d_scores[COLUMNS / 4];
        if constexpr (HEAD_GRADIENT) {
            gradients.differentiate(call.problem, s, d,
                                    [&](int i) { return KEY_MAJOR ? column_statistic(1, i) : row_statistics[half_of(i)].delta; });
            to_operand(d_scores, d);
        }
        if constexpr (VALUE_GRADIENT) {
            UNROLL for (int i = 0; i < COLUMNS / 2; i++) s[i] = gradients.kept(s[i]);
            to_operand(weights, s);
            start_weighted_sum(value_gradient, weights, column_values.address());
        }
        if constexpr (HEAD_GRADIENT) start_weighted_sum(head_gradient, d_scores, column_heads.address());
        if constexpr (KEY_MAJOR) column_statistics.release_in_thread();
        if constexpr (VALUE_GRADIENT) {
            await_product<HEAD_GRADIENT>(value_gradient);
            column_values.release();
        }
        if constexpr (HEAD_GRADIENT) {
            await_product<0>(head_gradient);
            column_heads.release();
        }
        heads.keep(call.problem.batch < 0);
        if constexpr (HEAD_GRADIENT) values.keep(call.problem.batch < 0);
    }

    // Keeps in step with the other warpgroups over a block that only they can see.
    INLINE void skip(bool last) {
        turn.take();
        turn.pass();
        if (last) give_back_rows();
        column_heads.wait_full();
        column_heads.release();
        column_values.wait_full();
        column_values.release();
        if constexpr (KEY_MAJOR) {
            column_statistics.wait_full();
            column_statistics.release_in_thread();
        }
    }

    INLINE void differentiate(const Tile& tile) {
        const Problem& problem = call.problem;
        const int row = uniform(tile.first_row) + row_in_tile;
        const int rows = uniform(tile.rows.count), columns = uniform(tile.columns.count);
        const int first_block = uniform(tile.first_block), blocks = uniform(tile.blocks);
        UNROLL for (int half = 0; half < 2 && !KEY_MAJOR; half++) {
            row_statistics[half] = load_statistics(call.tensors.statistics, tile.sequence, tile.head, tile.rows, row + lane_row() + 8 * half);
        }
        clear(head_gradient);
        clear(value_gradient);
        heads.take(row_heads);
        if constexpr (HEAD_GRADIENT) values.take(row_values);

        const int sharers = KEY_MAJOR ? problem.group : 1;
        if (blocks == 0) give_back_rows();
        ROLLED for (int sharer = 0; sharer < sharers; sharer++) {
            const Scores<KEY_MAJOR> scores(problem, tile.sequence, tile.head * sharers + sharer, rows, columns);
            ROLLED for (int block = first_block + blocks - 1; block >= first_block; block--) {
                const bool last = block == first_block && sharer == sharers - 1;
                const bool visible = scores.band.touches(row & -GROUP_ROWS, GROUP_ROWS, block * COLUMNS, COLUMNS);
                if (visible || !(CAUSAL || WINDOW || KEY_MAJOR)) step(scores, row, block * COLUMNS, last);
                else skip(last);
            }
        }
        if (is_before_first(row)) return;
        if constexpr (HEAD_GRADIENT) {
            store_gradient(KEY_MAJOR ? call.tensors.d_k : call.tensors.d_q, tile, head_gradient, problem.scale, row, 0, HEAD_DIM);
        }
        if constexpr (VALUE_GRADIENT) {
            store_gradient(call.tensors.d_v, tile, value_gradient, DROPOUT ? problem.dropout_gain : 1.f, row, 0, VALUE_DIM);
        }
    }

    INLINE void run() {
        for (TileQueue queue; queue.wait_in_warp(); queue.release_in_thread()) differentiate(queue.current());
        turn.finish();
    }
};

INLINE void load_rows(const HopperBackward& call) {
    const TensorMap &head_map = KEY_MAJOR ? call.k : call.q, &value_map = KEY_MAJOR ? call.v : call.d_out;
    RowHeads heads;
    RowValues values;
    pick_tiles<0>(call.problem, call.schedule, [&](const Tile& tile) {
        // The buffers come free late, so the rows wait in L2.
        ROLLED for (int group = 0; group < GROUPS; group++) {
            const Corner corner = corner_of_rows(tile, group);
            prefetch_tile<HEAD_WIDTH>(head_map, corner);
            if constexpr (HEAD_GRADIENT) prefetch_tile<VALUE_WIDTH>(value_map, corner);
        }
        ROLLED for (int group = 0; group < GROUPS; group++) {
            const Corner corner = corner_of_rows(tile, group);
            load_tile<GROUP_ROWS, HEAD_WIDTH>(heads, head_map, corner);
            if constexpr (HEAD_GRADIENT) load_tile<GROUP_ROWS, VALUE_WIDTH>(values, value_map, corner);
        }
    });
}

// Run by a whole warp, since a sequence's statistics lie side by side but may start at any address.
INLINE void stream_statistics(const HopperBackward& call) {
    ColumnStatistics ring;
    for (TileQueue queue; queue.wait_in_warp(); queue.release_in_thread()) {
        const Tile& tile = queue.current();
        for (Steps steps(call.problem, tile); steps.left > 0; steps.advance(tile), ring.advance()) {
            const int first = steps.column() + lane(), count = tile.columns.count - first;
            const float2* source = reinterpret_cast<const float2*>(row_address(call.tensors.statistics, tile.sequence, tile.columns.start + first, steps.head));
            ring.wait_empty();
            float* stage = shared_pointer<float>(ring.offset()) + lane();
            UNROLL for (int column = 0; column < COLUMNS; column += 32) {
                if (column + 32 > COLUMNS && column + lane() >= COLUMNS) break;
                const float2 pair = column < count ? __ldg(source + column) : float2{INF, 0.f};
                stage[column] = pair.x, stage[COLUMNS + column] = pair.y;
            }
            ring.full().arrive();
        }
    }
}

KERNEL(const __grid_constant__ HopperBackward call) {
    if (threadIdx.x == 0) {
        RowHeads::init(1, ROWS_IN_REGISTERS ? 128 : 4);
        RowValues::init(1, ROWS_IN_REGISTERS ? 128 : 4);
        ColumnHeads::init(1, COMPUTING_WARPS);
        ColumnValues::init(1, COMPUTING_WARPS);
        ColumnStatistics::init(32, COMPUTING_THREADS);
        init_roles(KEY_MAJOR ? 2 + 32 : 2);
    }
    __syncthreads();
    const int role = warp();
    if (role < 4) {
        become_loader();
        if (KEY_MAJOR && role == 3) return stream_statistics(call);
        if (!is_elected_lane()) return;
        if (role == 0) load_rows(call);
        else if (role == 1) stream_columns<HEAD_WIDTH, true>(call.problem, KEY_MAJOR ? call.q : call.k, ColumnHeads());
        else if (role == 2) stream_columns<VALUE_WIDTH, false>(call.problem, KEY_MAJOR ? call.d_out : call.v, ColumnValues());
    } else {
        become_computer();
        Differentiator(call, role - 4).run();
    }
}
