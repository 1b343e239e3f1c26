// Loading attention's tiles through the tensor memory accelerator (TMA).
#pragma once
#include "barriers.cuh"
#include "panels.cuh"
#include "tiles.cuh"

// A box's corner. TMA fills what lies past a sequence's end with zeros; see `launch/operands.rs` for how a
// packed sequence gets an end of its own.
struct Corner {
    int token, head, batch;

    INLINE Corner(int sequence, Span span, int row, int head)
        : token(PACKED ? PACKED_AXIS - span.count + row : row), head(head),
          batch(PACKED ? span.start + span.count : sequence) {}
};

// One panel of a box. `BEFORE` and `AFTER` are the instruction's text around the map and its coordinates.
#define TENSOR_INSTRUCTION(NAME, BEFORE, AFTER, COLUMN, TARGET, BARRIER)                                        \
    if constexpr (PACKED) TENSOR_RANK(NAME ".5d" BEFORE " [%0, {%1, %2, %3, %4, %5}]" AFTER, COLUMN, TARGET, BARRIER); \
    else TENSOR_RANK(NAME ".4d" BEFORE " [%0, {%1, %2, %3, %4}]" AFTER, COLUMN, TARGET, BARRIER)
#define TENSOR_RANK(TEXT, COLUMN, TARGET, BARRIER)                                                              \
    asm volatile(TEXT ";" ::"l"(&map), "r"(COLUMN), "r"(corner.token), "r"(corner.head), "r"(corner.batch),     \
                 "r"(PACKED_AXIS), "r"(TARGET), "r"(BARRIER) : "memory")

// Waits for the ring's next stage and fills it with HEIGHT rows of WIDTH elements.
template <int HEIGHT, int WIDTH, class Stages> INLINE void load_tile(Stages& ring, const TensorMap& map, Corner corner) {
    constexpr int PANELS = (WIDTH + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
    ring.wait_empty();
    ring.full().arrive_expecting(PANELS * HEIGHT * PANEL_ROW_BYTES);
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        TENSOR_INSTRUCTION("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes [%6],", ", [%7]",
                           panel * PANEL_COLUMNS, ring.address() + panel * HEIGHT * PANEL_ROW_BYTES, ring.full().address);
    }
    ring.advance();
}

template <int WIDTH> INLINE void prefetch_tile(const TensorMap& map, Corner corner) {
    UNROLL for (int column = 0; column < WIDTH; column += PANEL_COLUMNS) {
        TENSOR_INSTRUCTION("cp.async.bulk.prefetch.tensor", ".L2.global", "", column, 0, 0);
    }
}
