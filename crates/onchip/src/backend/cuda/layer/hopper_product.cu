// A matrix product on Hopper. Persistent blocks take tiles in turn; the first warpgroup fills a circle of
// stages, and each of the others multiplies 64 rows.
//
// The CLUSTER blocks of a cluster lie one above the other, and each loads a share of the right operand for all.
#include "barriers.cuh"
#include "fragment.cuh"
#include "panels.cuh"
#include "results.cuh"
#include "weights.cuh"

constexpr int COMPUTING_WARPS = ROWS / 16, LEFT_TILE_BYTES = 2 * ROWS * DEPTH, RIGHT_TILE_BYTES = 2 * COLUMNS * DEPTH;

// The barriers of the left operand's stages serve the right one's too.
struct Stages : RING(LEFT) {
    INLINE u32 right_address() const { return shared_address(RIGHT_OFFSET + stage * RIGHT_STAGE_STRIDE); }

    // Tells every block of the cluster that this warp has read the stage, and moves on.
    INLINE void release_in_cluster() {
        if constexpr (CLUSTER == 1) return release();
        asm volatile("{ .reg .pred p; .reg .b32 remote; setp.lt.u32 p, %1, %2; @p mapa.shared::cluster.u32 remote, %0, %1;"
                     "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(empty().address), "r"(lane()), "n"(CLUSTER) : "memory");
        advance();
    }
};

INLINE void sync_cluster() {
    if constexpr (CLUSTER == 1) __syncthreads();
    else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

INLINE void fence_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <class Visit> INLINE void for_each_tile(const HopperProduct& call, Visit visit) {
    ROLLED for (u32 index = blockIdx.x / CLUSTER; index < call.tiles; index += gridDim.x / CLUSTER) {
        Place place(call.results, index, CLUSTER * ROWS);
        place.row += blockIdx.x % CLUSTER * ROWS;
        visit(place);
    }
}

// Loads this block's share of OUTER rows or columns from `first` on, for SHARERS blocks.
template <int OUTER, bool DEPTH_MAJOR, int SHARERS>
INLINE void load_operand(const TensorMap& map, u32 address, Barrier full, const Place& place, int first, int depth) {
    const int skipped = blockIdx.x % SHARERS * (OUTER / SHARERS);
    UNROLL for (int start = 0; start < (DEPTH_MAJOR ? OUTER / SHARERS : DEPTH); start += PANEL_COLUMNS) {
        const u32 target = address + (DEPTH_MAJOR ? 2 * (skipped + start) * DEPTH : 2 * start * OUTER + skipped * PANEL_ROW_BYTES);
        const int column = start + (DEPTH_MAJOR ? first + skipped : depth), row = DEPTH_MAJOR ? depth : first + skipped;
#define LOAD(KIND, BLOCKS)                                                                                                  \
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" KIND                         \
                 " [%0], [%1, {%2, %3, %4, %5}], [%6]" BLOCKS ";" ::"r"(target), "l"(&map), "r"(column), "r"(row),          \
                 "r"(place.inner), "r"(place.outer), "r"(full.address), "h"(u16((1 << SHARERS) - 1)) : "memory")
        if constexpr (SHARERS == 1) LOAD("", "");
        else LOAD(".multicast::cluster", ", %7");
#undef LOAD
    }
}

// Run by one thread, once the stage is empty.
INLINE void load_stage(const HopperProduct& call, const Stages& stages, const Place& place, int depth) {
    stages.full().arrive_expecting(LEFT_TILE_BYTES + (QUANTIZED ? 0 : RIGHT_TILE_BYTES));
    load_operand<ROWS, LEFT_DEPTH_MAJOR, 1>(call.left, stages.address(), stages.full(), place, place.row, depth);
    if (QUANTIZED) return;
    load_operand<COLUMNS, RIGHT_DEPTH_MAJOR, CLUSTER>(call.right, stages.right_address(), stages.full(), place, place.column, depth);
}

// Four 8 x 8 blocks of 16-bit numbers to a panel; each lane names one row of one block, and its 16 bytes there.
INLINE void store_blocks(u32 panel, int row, int chunk, const u32 (&blocks)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(panel + row * PANEL_ROW_BYTES + (chunk ^ row % 8) * 16), "r"(blocks[0]), "r"(blocks[1]), "r"(blocks[2]),
                 "r"(blocks[3]) : "memory");
}

// What weights are multiplied by to stay within f16. See `packing.rs`.
INLINE float weight_shrink(const HopperProduct& call) {
    return QUANTIZED && DTYPE == F16 ? reinterpret_cast<const float*>(call.weights.first)[-1] : 1.f;
}

// One loading warp's share of a stage of quantised weights.
struct Codes {
    static constexpr int STRIPS = COLUMNS / STRIP / 4, UNITS = DEPTH / UNIT;
    Unit units[STRIPS][UNITS];
    u16 scales[STRIPS][UNITS][2];

    // Past an end, the last strip or group stands in: its results are not kept, or it meets zeros.
    INLINE void load(const HopperProduct& call, int column, int depth) {
        UNROLL for (int i = 0; i < STRIPS * UNITS; i++) {
            const u32 strip = min(column + i / UNITS * STRIP, call.results.columns - 1) / u32(STRIP);
            const u32 input = min(depth + i % UNITS * UNIT, call.results.depth - 1);
            const char* codes = row_address(call.weights, 0, strip, 0);
            // Counted in 16 bytes, the offset fits one register. There is no second to spare.
            const u32 before = u32(divide_up(call.results.depth, GROUP)) * (CODE_BYTES / 16) + input / GROUP * (TERM_BYTES / 16);
            const char* terms = codes + u64(before) * 16;
            units[i / UNITS][i % UNITS].load(codes + u64(input / UNIT) * UNIT_BYTES, terms);
            UNROLL for (int half = 0; half < 2; half++) scales[i / UNITS][i % UNITS][half] = scales_of(terms)[lane_row() + 8 * half];
        }
    }

    INLINE void store(u32 address, float shrink) const {
        UNROLL for (int i = 0; i < STRIPS * UNITS; i++) {
            // bf16 needs two numbers for a scale.
            u32 high[2], low[2];
            UNROLL for (int half = 0; half < 2; half++) {
                const float scale = widen(scales[i / UNITS][i % UNITS][half], F16) * shrink;
                high[half] = pack(scale, scale, DTYPE);
                const float rest = scale - widen_half(high[half], true, DTYPE);
                low[half] = pack(rest, rest, DTYPE);
            }
            UNROLL for (int step = 0; step < 2; step++) {
                u32 weights[4];
                units[i / UNITS][i % UNITS].levels(weights, step);
                UNROLL for (int j = 0; j < 4; j++) {
                    weights[j] = multiply_add(weights[j], high[j / 2], DTYPE == F16 ? 0 : multiply_add(weights[j], low[j / 2], 0));
                }
                const int depth = i % UNITS * UNIT + 16 * step;
                store_blocks(address + depth / PANEL_COLUMNS * COLUMNS * PANEL_ROW_BYTES + i / UNITS * STRIP * PANEL_ROW_BYTES,
                             lane() % 8 + lane() / 16 * 8, depth % PANEL_COLUMNS / 8 + lane() / 8 % 2, weights);
            }
        }
    }
};

// Run by the whole first warpgroup, which fetches a stage's codes while it widens those of the stage before.
INLINE void load_quantized(const HopperProduct& call, int own_warp) {
    const int own_column = own_warp * Codes::STRIPS * STRIP;
    const float shrink = weight_shrink(call);
    Stages stages;
    for_each_tile(call, [&](const Place& place) {
        const auto step = [&](const Codes& now, Codes& next, int depth) {
            next.load(call, place.column + own_column, depth + DEPTH);
            stages.wait_empty();
            if (own_warp == 0 && is_elected_lane()) load_stage(call, stages, place, depth);
            __syncwarp();
            now.store(stages.right_address() + own_column * PANEL_ROW_BYTES, shrink);
            fence_for_async_reads();
            stages.full().arrive();
            stages.advance();
        };
        Codes even, odd;
        even.load(call, place.column + own_column, 0);
        ROLLED for (int depth = 0; depth < call.results.depth; depth += 2 * DEPTH) {
            step(even, odd, depth);
            if (depth + DEPTH < call.results.depth) step(odd, even, depth + DEPTH);
        }
    });
}

template <int OUTER, bool DEPTH_MAJOR> INLINE u64 describe(u32 address, int first, int depth) {
    if (DEPTH_MAJOR) return Descriptor(address + 2 * first * DEPTH, DEPTH * PANEL_ROW_BYTES).at(depth * PANEL_ROW_BYTES);
    return Descriptor(address + first * PANEL_ROW_BYTES, 16).at(column_offset<OUTER>(depth));
}

// Writes a warp's 16 rows, a panel at a time. If STAGED they leave through TMA, while the next tile begins.
INLINE void write(const HopperProduct& call, const Place& place, int own_warp, float (&sums)[COLUMNS / 2], int& staging) {
    const ProductResults& results = call.results;
    const int row = place.row + 16 * own_warp;
    const float shrink = weight_shrink(call), factor = __fdividef(1.f, shrink);
    UNROLL for (int panel = 0; panel < COLUMNS / PANEL_COLUMNS; panel++) {
        const int column = place.column + panel * PANEL_COLUMNS;
        float* own = sums + panel * PANEL_COLUMNS / 2;
        UNROLL for (int i = 0; i < PANEL_COLUMNS / 2 && QUANTIZED; i++) own[i] = own[i] * factor * results.multiplier;
        if (results.bias.first) {
            const float biases[2] = {load_bias(results, column + 2 * lane()), load_bias(results, column + 2 * lane() + 1)};
            UNROLL for (int i = 0; i < PANEL_COLUMNS / 4; i++) {
                const float bias = __shfl_sync(ALL_LANES, biases[i % 2], i / 2 * 4 + lane() % 4);
                own[i / 2 * 4 + i % 2] += bias, own[i / 2 * 4 + i % 2 + 2] += bias;
            }
        }
        if constexpr (STAGED) {
            const u32 address = shared_address(OUT_OFFSET + (2 * own_warp + staging) * OUT_STAGE_STRIDE);
            staging ^= 1;
            if (lane() == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
            __syncwarp();
            UNROLL for (int i = 0; i < PANEL_COLUMNS / 2; i += 8) {
                const auto pair = [&](int j) { return pack(own[i + j], own[i + j + 1], DTYPE); };
                store_blocks(address, lane() % 16, i / 4 + lane() / 16, {pair(0), pair(2), pair(4), pair(6)});
            }
            fence_for_async_reads();
            __syncwarp();
            if (lane() == 0) {
                asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5]; cp.async.bulk.commit_group;"
                             ::"l"(&call.out), "r"(column), "r"(row), "r"(place.inner), "r"(place.outer), "r"(address) : "memory");
            }
        } else {
            UNROLL for (int half = 0; half < 2; half++) {
                const int own_row = row + lane_row() + 8 * half, left = own_row < results.rows ? results.columns - column - lane_column() : 0;
                char* at = element_address(results.out, place.outer, place.inner, own_row, column + lane_column());
                UNROLL for (int j = 0; j < PANEL_COLUMNS / 4; j++) {
                    const int i = j / 2 * 4 + j % 2 + 2 * half;
                    if (column_of(i) < left) store_float(at, own[i], OUT_DTYPE);
                    at += (j % 2 ? 7 : 1) * results.out.strides[3];
                    asm volatile("" : "+l"(at));
                }
            }
        }
    }
}

INLINE void compute(const HopperProduct& call, int own_warp) {
    Stages stages, read;
    int staging = 0;
    for_each_tile(call, [&](const Place& place) {
        float sums[COLUMNS / 2];
        clear(sums);
        ROLLED for (int depth = 0; depth < call.results.depth; depth += DEPTH, stages.advance()) {
            stages.wait_full();
            pin(sums);
            begin_product();
            UNROLL for (int k = 0; k < DEPTH; k += 16) {
                wgmma<RIGHT_DEPTH_MAJOR, LEFT_DEPTH_MAJOR>(sums, describe<ROWS, LEFT_DEPTH_MAJOR>(stages.address(), own_warp / 4 * GROUP_ROWS, k),
                                                           describe<COLUMNS, RIGHT_DEPTH_MAJOR>(stages.right_address(), 0, k), true);
            }
            commit_product();
            await_product<1>(sums);
            if (depth > 0) read.release_in_cluster();
        }
        await_product<0>(sums);
        if (call.results.depth > 0) read.release_in_cluster();
        write(call, place, own_warp, sums, staging);
    });
    let_next_kernel_start();
    if (STAGED && lane() == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

KERNEL(const __grid_constant__ HopperProduct call) {
    if (threadIdx.x == 0) {
        Stages::init(QUANTIZED ? 129 : 1, CLUSTER * COMPUTING_WARPS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        fence_for_async_reads();
    }
    sync_cluster();
    await_previous_kernel();
    const int role = warp();
    if (role >= 4) {
        compute(call, role - 4);
    } else if (QUANTIZED) {
        if (call.results.depth > 0) load_quantized(call, role);
    } else if (role == 0 && is_elected_lane()) {
        Stages stages;
        for_each_tile(call, [&](const Place& place) {
            ROLLED for (int depth = 0; depth < call.results.depth; depth += DEPTH, stages.advance()) {
                stages.wait_empty();
                load_stage(call, stages, place, depth);
            }
        });
    }
    // No block may end while another can still reach into it.
    if (CLUSTER > 1) sync_cluster();
}
