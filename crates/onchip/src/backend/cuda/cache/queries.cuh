// Brings a tile's queries into shared memory for `attend.cu`.
#pragma once
#include "assignment.cuh"
#include "stages.cuh"

// A rotated query is no longer a 16-bit number, and its rounding would shift all its scores alike. So what the
// rounding leaves gets a row of its own, 8 or 16 rows below the query's.
constexpr bool HAS_REMAINDERS = ROTATED && DTYPE != F32;
constexpr int QUERY_FRAGMENTS = HAS_REMAINDERS && HALVES == 2 ? 2 : 1;

INLINE int place_of_row(int row) { return row + row / 16 * 16 * (QUERY_FRAGMENTS - 1); }

// Whether queries can be multiplied as they are stored.
INLINE bool are_copied(const CacheAttention& call) { return !ROPE && !ROTATED && !PAIRED && QUERY_DTYPE == DTYPE && call.aligned_queries; }

// Rows that the tile lacks become zeros, and so do the lower 8 of a half fragment.
INLINE void start_query_copies(const CacheAttention& call, const Assignment& tile) {
    constexpr int HEIGHT = ROWS < 16 ? 16 : ROWS, LANES = THREADS / HEIGHT < 8 ? THREADS / HEIGHT : 8;
    const int row = threadIdx.x / LANES, own = threadIdx.x % LANES * CHUNK;
    if (row >= HEIGHT) return;
    const char* head = element_address(call.q, tile.sequence, tile.queries.start + tile.token(call, row), tile.head(call, row), 0);
    const int size = tile.has(call, row) ? HEAD_SIZE : 0;
    UNROLL for (int start = 0; start < HEAD_WIDTH; start += LANES * CHUNK) {
        const int column = start + own;
        if (start + LANES * CHUNK > HEAD_WIDTH && column >= HEAD_WIDTH) break;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     ::"r"(shared_address(Matrix<HEAD_WIDTH>{Q_OFFSET}.from(row, column).offset)), "l"(head + column * ELEMENT_BYTES),
                     "r"(min(max(size - column, 0), CHUNK) * ELEMENT_BYTES) : "memory");
    }
}

// Brings the queries to the keys' basis: turned by their position and, if the format is, rotated.
INLINE void load_queries(const CacheAttention& call, const Assignment& tile) {
    // Only read if the call is the start of a TurnedCacheAttention.
    const Rotation& rope = reinterpret_cast<const TurnedCacheAttention&>(call).rope;
    const int shift = tile.band(call).shift;
    constexpr int BLOCKS = HEAD_WIDTH / BLOCK;
    ROLLED for (int row = warp(); row < ROWS; row += THREADS / 32) {
        float values[BLOCKS] = {};
        if (tile.has(call, row)) {
            const int token = tile.token(call, row);
            const char* head = element_address(call.q, tile.sequence, tile.queries.start + token, tile.head(call, row), 0);
            UNROLL for (int i = 0; i < BLOCKS; i++) {
                values[i] = load_turned(call.q, QUERY_DTYPE, head, i * BLOCK + lane(), rope, ROPE ? rope.pairs : 0, token + shift);
            }
            UNROLL for (int i = 0; i < BLOCKS && ROTATED; i++) values[i] = rotate_block(values[i]) / HEADROOM;
        }
        UNROLL for (int i = 0; i < BLOCKS; i++) {
            const auto store = [&](int place, float value) {
                store_float(shared_memory + Matrix<HEAD_WIDTH>{Q_OFFSET}.from(place, place_of_column(i * BLOCK + lane())).offset, value, DTYPE);
            };
            store(place_of_row(row), values[i]);
            const float remainder = HAS_REMAINDERS ? values[i] - widen(pack(values[i], 0.f, DTYPE), DTYPE) : 0.f;
            if (HAS_REMAINDERS || HALVES == 1) store(place_of_row(row) + 8 * HALVES, remainder);
        }
    }
}
