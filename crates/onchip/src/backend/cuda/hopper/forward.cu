// Attention forward on Hopper.
//
// A warpgroup starts the scores of the next block and the weighted values of the last together, then does
// the softmax of the next. That rhythm runs on from one tile into the next, so the tensor cores do not
// wait for a tile's first softmax or its output.
#include "fp8.cuh"
#include "pages.cuh"

using QueryRing = RING(Q);
using KeyRing = RING(K);
using ValueRing = RING(V);

// A template, so that each kind of input compiles only its own branches.
template <bool FP8> struct Attender {
    const HopperForward& call;
    const Turn turn;
    const int row_in_tile;
    QueryRing queries;
    KeyRing keys;
    ValueRing values;
    Resident<HEAD_WIDTH, ROWS_IN_REGISTERS> q;
    Softmax softmax;
    Promoted promoted;
    u32 weights[COLUMNS / (FP8 ? 8 : 4)];
    float sums[SUMMED_WIDTH / 2];

    INLINE Attender(const HopperForward& call, int computing_warp)
        : call(call), turn(computing_warp / 4), row_in_tile(16 * computing_warp) {
        queries.advance(turn.group);
    }

    INLINE auto& out() { return reinterpret_cast<float (&)[VALUE_WIDTH / 2]>(sums); }

    // Takes the last block's ROUNDED_SUMS, which the tensor cores would cut short if they grew.
    INLINE void collect_sums(Softmax& owner) {
        UNROLL for (int half = 0; half < 2 && ROUNDED_SUMS; half++) {
            float& sum = sums[SUMMED_WIDTH / 2 - 4 + 2 * half];
            owner.rounded_sum[half] += sum;
            sum *= 0.f;  // a constant would make the assembler copy the whole fragment
        }
    }

    // Where in its tile the warpgroup is.
    struct Place {
        Scores<false> scores;
        int row, column, last_column;
        float factor;  // of the products
    };

    INLINE float factor(int which, const Tile& tile) const {
        return FP8 || CACHED ? load_factor(call.factors[which], tile.sequence, tile.head / call.problem.group) : 1.f;
    }

    INLINE Place enter(const Tile& tile) {
        q.take(queries);
        return {Scores<false>(call.problem, tile.sequence, tile.head, uniform(tile.rows.count), uniform(tile.columns.count)),
                uniform(tile.first_row) + row_in_tile, uniform(Steps(call.problem, tile).column()),
                uniform(tile.first_block) * COLUMNS, factor(0, tile) * factor(1, tile)};
    }

    INLINE void start_values() {
        values.wait_full();
        if constexpr (FP8) start_fp8_weighted_sum(sums, weights, values.address(), promoted.is_open());
        else start_weighted_sum(sums, weights, values.address());
    }

    INLINE void await_values() {
        await_product<0>(sums);
        values.release();
    }

    // Weighs the block at `place`, while the weights of the block before, if any, meet their values.
    template <bool HAS_BLOCK_BEFORE> INLINE void step(const Place& place) {
        float s[COLUMNS / 2];
        keys.wait_full();
        if (CACHED && HAS_BLOCK_BEFORE) values.wait_full();
        if (CACHED) acquire_copied_rows();
        turn.take();
        q.start_dots(s, keys.address());
        if constexpr (HAS_BLOCK_BEFORE) start_values();
        turn.pass();
        await_product<HAS_BLOCK_BEFORE>(s);
        keys.release();
        if (place.column == place.last_column) q.give_back(queries);
        // A positive factor can wait for the exponential, as the scale does.
        const bool defers = !(FP8 || CACHED) || (DEFERRED && !SOFTCAP && place.factor > 1e-20f);
        if (!defers) {
            UNROLL for (int i = 0; i < COLUMNS / 2; i++) s[i] *= place.factor;
        }
        softmax.weigh(call.problem, place.scores, s, place.row, place.column, defers ? place.factor : 1.f);
        if (ROUNDED_SUMS && call.outputs.lse.first) softmax.add_up(s);
        if constexpr (HAS_BLOCK_BEFORE) {
            // The plain 16-bit kernel is quicker with the order left to the assembler.
            if constexpr (!ROUNDED_SUMS && (FP8 || BIAS || MASK)) finish_before_waiting(softmax.sum[0] + softmax.sum[1], values);
            await_values();
            pin(s);
        }
        if constexpr (FP8) to_fp8_operand(weights, s);
        else to_operand(weights, s);
    }

    INLINE void write(Softmax finished, const Tile& tile) {
        collect_sums(finished);
        if constexpr (FP8) promoted.finish(out(), finished);
        if (is_before_first(tile.first_row + row_in_tile)) return;
        finished.finish(call.problem, call.outputs, tile, out(), tile.first_row + row_in_tile, 0, factor(2, tile));
    }

    INLINE void finish_blocks(Place& place) {
        while (place.column > place.last_column) {
            place.column -= COLUMNS;
            step<true>(place);
            collect_sums(softmax);
            softmax.rescale(out());
            if constexpr (FP8) promoted.after_block(out(), softmax);
        }
    }

    INLINE void run() {
        // Running on takes a third copy of the softmax, which these options make slow to compile.
        constexpr bool RUNS_ON = !(BIAS || MASK || DROPOUT);
        for (TileQueue queue; queue.wait_in_warp(); queue.release_in_thread()) {
            Place place = enter(queue.current());
            softmax = Softmax();
            if (!FP8) clear(sums);
            step<false>(place);
            while (true) {
                finish_blocks(place);
                TileQueue next = queue;
                next.advance();
                if (!RUNS_ON || !next.wait_in_warp()) break;
                const Softmax finished = softmax;
                softmax = Softmax();
                place = enter(next.current());
                step<true>(place);
                write(finished, queue.current());
                queue.release_in_thread();
                if (!FP8) clear(sums);
            }
            if (CACHED) values.wait_full(), acquire_copied_rows();
            start_values();
            await_values();
            write(softmax, queue.current());
            if (RUNS_ON) break;
        }
        turn.finish();
    }
};

INLINE void load_queries(const HopperForward& call) {
    QueryRing ring;
    pick_tiles<1>(call.problem, call.schedule, [&](const Tile& tile) {
        // A buffer that is read in place comes free late, so the rows wait in L2.
        for (int group = 0; group < GROUPS && !ROWS_IN_REGISTERS; group++) {
            prefetch_tile<HEAD_WIDTH>(call.q, corner_of_rows(tile, group));
        }
        for (int group = 0; group < GROUPS; group++) {
            load_tile<GROUP_ROWS, HEAD_WIDTH>(ring, call.q, corner_of_rows(tile, group));
        }
    });
}

#if CACHED
using Parameters = HopperCacheForward;
#else
using Parameters = HopperForward;
#endif

KERNEL(const __grid_constant__ Parameters parameters) {
    const HopperForward& call = reinterpret_cast<const HopperForward&>(parameters);
    constexpr u32 WRITERS = CACHED ? 32 : 1;
    if (threadIdx.x == 0) {
        QueryRing::init(1, ROWS_IN_REGISTERS ? 128 : 4);
        KeyRing::init(WRITERS, COMPUTING_WARPS);
        ValueRing::init(WRITERS, COMPUTING_WARPS);
        init_roles(2 * WRITERS);
    }
    __syncthreads();
    const int role = warp();
    if (role < 4) {
        become_loader();
#if CACHED
        const auto boxes = [&](const TensorMap& map) { return parameters.has_boxes ? &map : nullptr; };
        if (role == 1) stream_pages<HEAD_WIDTH, HEAD_SIZE, true>(call.problem, parameters.pages, parameters.k, boxes(call.k), KeyRing());
        else if (role == 2) stream_pages<VALUE_WIDTH, VALUE_SIZE, false>(call.problem, parameters.pages, parameters.v, boxes(call.v), ValueRing());
        else if (role == 0 && is_elected_lane()) load_queries(call);
#else
        if (!is_elected_lane()) return;
        if (role == 0) load_queries(call);
        else if (role == 1) stream_columns<HEAD_WIDTH, true>(call.problem, call.k, KeyRing());
        else if (role == 2 && FP8_PRODUCTS) stream_value_blocks(call.problem, call.value_blocks, ValueRing());
        else if (role == 2) stream_columns<VALUE_WIDTH, false>(call.problem, call.v, ValueRing());
#endif
    } else {
        become_computer();
        Attender<FP8_PRODUCTS>(call, role - 4).run();
    }
}
