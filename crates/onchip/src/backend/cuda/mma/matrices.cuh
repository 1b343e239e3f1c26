// Tiles in shared memory and a warp's products over them: `mma.sync` for 16-bit types, and for f32
// plain multiply-adds that fill the same fragments, since the tensor cores would round its inputs.
#pragma once
#include "fragment.cuh"

constexpr int CHUNK_BYTES = 16, CHUNK = CHUNK_BYTES / ELEMENT_BYTES;

// Rows of WIDTH elements, each followed by a spare chunk that puts the next row on other banks.
// As an operand it is indexed by (outer, depth), which a DEPTH_MAJOR matrix stores the other way round.
template <int WIDTH, bool DEPTH_MAJOR = false> struct Matrix {
    static constexpr u32 ROW_BYTES = WIDTH * ELEMENT_BYTES + CHUNK_BYTES;
    u32 offset;

    INLINE Matrix<WIDTH, !DEPTH_MAJOR> transposed() const { return {offset}; }

    INLINE Matrix from(int outer, int depth = 0) const {
        return {offset + (DEPTH_MAJOR ? depth : outer) * ROW_BYTES + (DEPTH_MAJOR ? outer : depth) * ELEMENT_BYTES};
    }

    // The 16 x 16 elements at a corner, in the order that the left or right operand of `mma` has them.
    template <bool LEFT> INLINE void load(u32* blocks, int outer, int depth) const {
        const int first = lane() / 8 % 2 * 8, second = lane() / 16 * 8;
        const u32 own = from(LEFT ? first : second, LEFT ? second : first).offset + lane() % 8 * ROW_BYTES;
        load_blocks<DEPTH_MAJOR>(blocks, shared_address(Matrix{own}.from(outer, depth).offset));
    }

    // Four f32 elements along the depth.
    INLINE float4 load_four(int outer, int depth) const {
        if constexpr (!DEPTH_MAJOR) return *shared_pointer<float4>(from(outer, depth).offset);
        const auto one = [&](int i) { return *shared_pointer<float>(from(outer, depth + i).offset); };
        return {one(0), one(1), one(2), one(3)};
    }

    // Writes a fragment, each element through `value_of`, with its corner here.
    template <int N, class Value> INLINE void store(const float (&fragment)[N], Value value_of) const {
        UNROLL for (int i = 0; i < N; i += 2) {
            const u32 place = from(lane_row() + 8 * half_of(i), lane_column() + column_of(i)).offset;
            const float left = value_of(fragment[i]), right = value_of(fragment[i + 1]);
            if constexpr (DTYPE == F32) *shared_pointer<float2>(place) = {left, right};
            else *shared_pointer<u32>(place) = pack(left, right, DTYPE);
        }
    }

    template <int N> INLINE void store(const float (&fragment)[N]) const {
        store(fragment, [](float value) { return value; });
    }

    // Starts copying HEIGHT rows here, with zeros beyond `rows` and `columns`. Run by the whole block.
    template <int HEIGHT> INLINE void start_copy(const char* source, i64 row_stride, int rows, int columns) const {
        constexpr int CHUNKS = WIDTH / CHUNK, ACROSS = CHUNKS % 8 == 0 ? 8 : 4, DOWN = THREADS / ACROSS;
        const int first_row = threadIdx.x / ACROSS, first_column = threadIdx.x % ACROSS * CHUNK;
        source += first_row * row_stride + first_column * ELEMENT_BYTES;
        const u32 target = shared_address(from(first_row, first_column).offset);
        UNROLL for (int row = 0; row < HEIGHT; row += DOWN, source += DOWN * row_stride) {
            if (row + DOWN > HEIGHT && first_row + row >= HEIGHT) break;
            UNROLL for (int column = 0; column < WIDTH; column += ACROSS * CHUNK) {
                const bool inside = first_row + row < rows && (column + ACROSS * CHUNK <= columns || first_column + column < columns);
                asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                             ::"r"(target + row * ROW_BYTES + column * ELEMENT_BYTES), "l"(source + column * ELEMENT_BYTES),
                             "r"(inside ? CHUNK_BYTES : 0) : "memory");
            }
        }
    }
};

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the latest few.
template <int LATEST> INLINE void await_groups_before() { asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory"); }

// Waits until every thread's copies have landed, and all have finished with what they read before.
INLINE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// A left operand of M fragments that is already in registers.
template <int M, int DEPTH> struct InRegisters {
    u32 operand[M][DEPTH / 4];

    template <bool LEFT> INLINE void load(u32* blocks, int outer, int depth) const {
        UNROLL for (int i = 0; i < 4; i++) blocks[i] = operand[outer / 16][depth / 4 + i];
    }
};

// sums(i, j) += left(i, k) * right(j, k) over DEPTH values of k, for M fragments one below the other.
template <int DEPTH, int M, int N, class Left, class Right>
INLINE void multiply(float (&sums)[M][N], const Left& left, const Right& right) {
    if constexpr (DTYPE == F32 && DEPTH > 0) {
        ROLLED for (int k = 0; k < DEPTH; k += 4) {
            UNROLL for (int m = 0; m < M; m++) {
                UNROLL for (int i = 0; i < N; i++) {
                    const float4 a = left.load_four(16 * m + lane_row() + 8 * half_of(i), k);
                    const float4 b = right.load_four(lane_column() + column_of(i), k);
                    // Summing in fours first keeps the rounding error of a long sum down.
                    sums[m][i] += fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w)));
                }
            }
        }
    } else {
        UNROLL for (int k = 0; k < DEPTH; k += 16) {
            u32 a[M][4];
            UNROLL for (int m = 0; m < M; m++) left.template load<true>(a[m], 16 * m, k);
            UNROLL for (int i = 0; i < N; i += 8) {
                u32 b[4];
                right.template load<false>(b, column_of(i), k);
                UNROLL for (int m = 0; m < M; m++) {
                    mma(sums[m] + i, a[m], b);
                    mma(sums[m] + i + 4, a[m], b + 2);
                }
            }
        }
    }
}

template <int M, int N> INLINE void clear(float (&fragments)[M][N]) {
    UNROLL for (int m = 0; m < M; m++) clear(fragments[m]);
}
