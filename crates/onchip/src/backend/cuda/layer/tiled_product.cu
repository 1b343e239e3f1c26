// A matrix product on any card: a block for each tile, with `cp.async` stages and `mma.sync`.
//
// Where a tile is small, TEAMS of warps share each stage's depth, and their sums meet in shared memory.
#include "matrices.cuh"
#include "results.cuh"
#include "swizzled.cuh"
#include "weights.cuh"

constexpr int TEAM_WARPS = ROWS / WARP_ROWS * (COLUMNS / WARP_COLUMNS), TEAM_DEPTH = DEPTH / TEAMS;
// A stage of quantised weights has the codes of all its strips, and then their terms.
constexpr int STRIPS = COLUMNS / STRIP, STRIP_CODES = DEPTH / GROUP * CODE_BYTES, STRIP_TERMS = DEPTH / GROUP * TERM_BYTES;

using Left = Swizzled<LEFT_DEPTH_MAJOR ? ROWS : DEPTH, LEFT_DEPTH_MAJOR>;
using Right = Swizzled<RIGHT_DEPTH_MAJOR ? COLUMNS : DEPTH, RIGHT_DEPTH_MAJOR, RIGHT_DTYPE>;
using Sums = float[WARP_ROWS / 16][WARP_COLUMNS / 2];

// Starts copying HEIGHT rows of BYTES, of which the source has `rows` of `bytes`. Past those a sum needs zeros
// along the depth. The other way nothing is needed, since those results are not kept.
template <int HEIGHT, int BYTES, bool SWIZZLED, bool DEPTH_MAJOR>
INLINE void start_copy(u32 offset, const char* source, i64 stride, int rows, i64 bytes, const Copier& copier) {
    constexpr u32 CHUNKS = BYTES / CHUNK_BYTES;
    constexpr bool REGULAR = THREADS % CHUNKS == 0;
    const int own_row = threadIdx.x / CHUNKS, own_byte = threadIdx.x % CHUNKS * CHUNK_BYTES, end = min(bytes, i64(BYTES));
    UNROLL for (u32 start = 0; start < HEIGHT * CHUNKS; start += THREADS) {
        const int row = REGULAR ? own_row + start / CHUNKS : (start + threadIdx.x) / CHUNKS;
        const int byte = REGULAR ? own_byte : (start + threadIdx.x) % CHUNKS * CHUNK_BYTES;
        const bool wanted = (start + THREADS <= HEIGHT * CHUNKS || row < HEIGHT) && (DEPTH_MAJOR ? byte < end : row < rows);
        copier.start<CHUNK_BYTES>(offset + (SWIZZLED ? swizzle<BYTES>(row, byte) : (start + threadIdx.x) * CHUNK_BYTES),
                                  source + row * stride + byte, (DEPTH_MAJOR ? row < rows : byte < end) ? CHUNK_BYTES : 0, wanted);
    }
}

// The same for OUTER rows or columns of an operand, from `first` of its `count` and from `depth` on.
template <int OUTER, int WIDTH, bool DEPTH_MAJOR, int TYPE>
INLINE void start_copy(Swizzled<WIDTH, DEPTH_MAJOR, TYPE> target, const Rows& source, const Place& place, int first, int count,
                       int depth, int depths, const Copier& copier) {
    constexpr int BYTES = decltype(target)::BYTES;
    const int row = DEPTH_MAJOR ? depth : first, rows = DEPTH_MAJOR ? depths : count;
    const int column = DEPTH_MAJOR ? first : depth, columns = DEPTH_MAJOR ? count : depths;
    start_copy<DEPTH_MAJOR ? DEPTH : OUTER, WIDTH * BYTES, true, DEPTH_MAJOR>(
        target.offset, row_address(source, place.outer, row, place.inner) + i64(column) * BYTES, source.token_stride, rows - row,
        i64(columns - column) * BYTES, copier);
}

INLINE Left left_at(int stage) { return {LEFT_OFFSET + stage * LEFT_STAGE_STRIDE}; }
INLINE Right right_at(int stage) { return {RIGHT_OFFSET + stage * RIGHT_STAGE_STRIDE}; }

INLINE void start_stage(const TiledProduct& call, const Place& place, int stage, int depth) {
    const ProductResults& results = call.results;
    const Copier copier(call.right_evicts_first);
    if (depth < results.depth) {
        if constexpr (QUANTIZED) {
            const u32 first = u32(place.column) / STRIP, strips = divide_up(results.columns, STRIP) - first, offset = right_at(stage).offset;
            const i64 group = u32(depth) / GROUP, groups = divide_up(results.depth - depth, GROUP), stride = call.right.token_stride;
            const char *codes = row_address(call.right, 0, first, 0), *terms = codes + all_code_bytes(results.depth);
            start_copy<STRIPS, STRIP_CODES, false, false>(offset, codes + group * CODE_BYTES, stride, strips, groups * CODE_BYTES, copier);
            start_copy<STRIPS, STRIP_TERMS, false, false>(offset + STRIPS * STRIP_CODES, terms + group * TERM_BYTES, stride, strips,
                                                          groups * TERM_BYTES, copier);
        } else {
            start_copy<COLUMNS>(right_at(stage), call.right, place, place.column, results.columns, depth, results.depth, copier);
        }
        start_copy<ROWS>(left_at(stage), call.left, place, place.row, results.rows, depth, results.depth, Copier(call.right_evicts_first, false));
    }
    commit_copies();
}

// Three bf16 numbers hold all of an f32.
constexpr int PARTS = DTYPE == F32 ? 3 : 1;

// The 16 x 16 elements at a corner as left operands, the smallest part first.
INLINE void load_parts(u32 (&parts)[PARTS][4], const Left& left, int row, int depth) {
    if (DTYPE != F32) return left.load<true>(parts[0], row, depth);
    UNROLL for (int i = 0; i < 4; i++) {
        float2 rest = *shared_pointer<float2>(left.at(row + lane_row() + i % 2 * 8, depth + lane_column() + i / 2 * 8));
        UNROLL for (int part = PARTS - 1; part >= 0; part--) {
            const u32 pair = parts[part][i] = __byte_perm(__float_as_uint(rest.x), __float_as_uint(rest.y), 0x7632);
            const auto less = [&](float whole, bool high) { return fabsf(whole) == INF ? 0.f : whole - widen_half(pair, high, BF16); };
            rest = {less(rest.x, false), less(rest.y, true)};
        }
    }
}

// The inputs that are summed before their scale is applied: as many of a group as a warp has registers for.
constexpr int longest_run(int run) { return run > UNIT && (GROUP % run != 0 || TEAM_DEPTH % run != 0) ? longest_run(run / 2) : run; }
constexpr int RUN = longest_run(WARP_ROWS == 16 && PARTS == 1 ? GROUP : UNIT);

// Adds one run of each of the warp's strips. Whole numbers meet the left operand, and the scales meet the
// sums, so no weight is ever rounded.
INLINE void multiply_run(Sums& sums, const Left& left, const char* stage, int first_strip, u32 depth) {
    u32 a[WARP_ROWS / 16][RUN / 16][PARTS][4];
    UNROLL for (int m = 0; m < WARP_ROWS / 16; m++) {
        UNROLL for (int k = 0; k < RUN / 16; k++) load_parts(a[m][k], left, 16 * m, depth + 16 * k);
    }
    UNROLL for (int strip = 0; strip < WARP_COLUMNS / STRIP; strip++) {
        const char* codes = stage + (first_strip + strip) * STRIP_CODES + depth / UNIT * UNIT_BYTES;
        const char* terms = stage + STRIPS * STRIP_CODES + (first_strip + strip) * STRIP_TERMS + depth / GROUP * TERM_BYTES;
        u32 b[RUN / 16][4];
        UNROLL for (int k = 0; k < RUN / UNIT; k++) {
            Unit unit;
            unit.load(codes + k * UNIT_BYTES, terms);
            UNROLL for (int step = 0; step < 2; step++) unit.levels(b[2 * k + step], step);
        }
        UNROLL for (int half = 0; half < 2; half++) {
            const u32 scales = *reinterpret_cast<const u32*>(scales_of(terms) + 8 * half + lane_column());
            UNROLL for (int m = 0; m < WARP_ROWS / 16; m++) {
                float levels[4] = {}, *four = sums[m] + 8 * strip + 4 * half;
                UNROLL for (int i = 0; i < RUN / 16 * PARTS; i++) mma(levels, a[m][i % (RUN / 16)][i / (RUN / 16)], b[i % (RUN / 16)] + 2 * half);
                UNROLL for (int i = 0; i < 4; i++) four[i] = fmaf(levels[i], widen_half(scales, i % 2, F16), four[i]);
            }
        }
    }
}

using TeamSums = float[ROWS][COLUMNS + 8];
static_assert(sizeof(TeamSums) <= TEAM_SUMS_STAGE_STRIDE);

INLINE TeamSums& sums_of(int team) { return *shared_pointer<TeamSums>(TEAM_SUMS_OFFSET + team * TEAM_SUMS_STAGE_STRIDE); }

// Joins the teams' sums and writes them. Neighbouring threads take neighbouring columns.
INLINE void write(const ProductResults& results, const Place& place) {
    constexpr int ACROSS = COLUMNS < THREADS ? COLUMNS : THREADS, DOWN = THREADS / ACROSS;
    const int rows = threadIdx.x < DOWN * ACROSS ? min(ROWS, results.rows - place.row) : 0;
    ROLLED for (int column = threadIdx.x % ACROSS; column < min(COLUMNS, results.columns - place.column); column += ACROSS) {
        const float bias = load_bias(results, place.column + column);
        char* top = element_address(results.out, place.outer, place.inner, place.row, place.column + column);
        _Pragma("unroll 2") for (int row = threadIdx.x / ACROSS; row < rows; row += DOWN) {
            float sum = sums_of(0)[row][column];
            UNROLL for (int team = 1; team < TEAMS; team++) sum += sums_of(team)[row][column];
            store_float(top + row * results.out.strides[2], fmaf(sum, results.multiplier, bias), results.out.dtype);
        }
    }
}

KERNEL(const __grid_constant__ TiledProduct call) {
    const Place place(call.results, blockIdx.x, ROWS);
    const int team = warp() / TEAM_WARPS, member = warp() % TEAM_WARPS, first_depth = team * TEAM_DEPTH;
    const int row = member / (COLUMNS / WARP_COLUMNS) * WARP_ROWS, column = member % (COLUMNS / WARP_COLUMNS) * WARP_COLUMNS;
    Sums sums;
    clear(sums);
    await_previous_kernel();
    ROLLED for (int stage = 0; stage < LEFT_STAGES - 1; stage++) start_stage(call, place, stage, stage * DEPTH);
    ROLLED for (int depth = 0, stage = 0; depth < call.results.depth; depth += DEPTH, stage = stage + 1 == LEFT_STAGES ? 0 : stage + 1) {
        await_groups_before<LEFT_STAGES - 2>();
        __syncthreads();
        start_stage(call, place, stage == 0 ? LEFT_STAGES - 1 : stage - 1, depth + (LEFT_STAGES - 1) * DEPTH);
        if constexpr (QUANTIZED) {
            ROLLED for (int k = 0; k < TEAM_DEPTH; k += RUN) {
                multiply_run(sums, left_at(stage).from(row), shared_pointer<char>(right_at(stage).offset), column / STRIP, first_depth + k);
            }
        } else {
            multiply<TEAM_DEPTH>(sums, left_at(stage).from(row, first_depth), right_at(stage).from(column, first_depth));
        }
    }
    let_next_kernel_start();

    await_copies();
    UNROLL for (int m = 0; m < WARP_ROWS / 16; m++) {
        UNROLL for (int i = 0; i < WARP_COLUMNS / 2; i += 2) {
            float* pair = &sums_of(team)[row + 16 * m + lane_row() + 8 * half_of(i)][column + lane_column() + column_of(i)];
            *reinterpret_cast<float2*>(pair) = {sums[m][i], sums[m][i + 1]};
        }
    }
    __syncthreads();
    write(call.results, place);
}
