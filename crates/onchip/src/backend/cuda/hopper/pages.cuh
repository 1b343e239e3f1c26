// Streams a cache's keys or values into the stages that TMA fills for plain tensors. TMA does that here too, where
// pages are large enough and a block is full. Otherwise a warp copies row by row, so a page may be as small as one
// token, and spare slots arrive as zeros whatever they hold.
#pragma once
#include "places.cuh"
#include "roles.cuh"

// Starts copying `count` rows of SIZE elements, padded to WIDTH. Each lane names one row, or none with null.
template <int WIDTH, int SIZE> INLINE void start_rows(u32 address, const char* own, int count) {
    const int byte = lane() % 8 * 16;
    _Pragma("unroll 4") for (int first = 0; first < count; first += 4) {
        const int row = first + lane() / 8;
        const char* source = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(own), row));
        UNROLL for (int start = 0; start < 2 * WIDTH; start += PANEL_ROW_BYTES) {
            if (start + PANEL_ROW_BYTES > 2 * WIDTH && start + byte >= 2 * WIDTH) break;
            const int bytes = start + PANEL_ROW_BYTES <= 2 * SIZE ? 16 : min(max(2 * SIZE - start - byte, 0), 16);
            asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                         ::"r"(address + start * COLUMNS + row * PANEL_ROW_BYTES + (byte ^ row % 8 * 16)), "l"(source + byte + start),
                         "r"(source ? bytes : 0) : "memory");
        }
    }
}

// Starts one box of PAGE_BOX_ROWS rows. A page out of range arrives as zeros.
template <int WIDTH> INLINE void start_box(u32 address, Barrier full, const TensorMap& map, int page, int slot, int head) {
    UNROLL for (int column = 0; column < WIDTH; column += PANEL_COLUMNS) {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
                     ::"r"(address + column_offset<COLUMNS>(column)), "l"(&map), "r"(column), "r"(slot), "r"(head), "r"(page),
                     "r"(full.address) : "memory");
    }
}

// Run by a whole warp, in the place of `stream_columns`.
template <int WIDTH, int SIZE, bool PACES, class Stages>
INLINE void stream_pages(const Problem& problem, const Pages& layout, const Rows& cache, const TensorMap* boxes, Stages ring) {
    constexpr int OWN_ROWS = (COLUMNS + 31) / 32;
    for (TileQueue queue; queue.wait_in_warp(); queue.release_in_thread()) {
        const Tile& tile = queue.current();
        Steps steps(problem, tile);
        if (PACES && lane() == 0 && steps.left <= LOOKAHEAD) tile_nearly_loaded().arrive();
        const int head = tile.head / problem.group;
        int ahead[OWN_ROWS];
        const auto look_up = [&](int column) {
            UNROLL for (int i = 0; i < OWN_ROWS; i++) {
                const u32 key = column + lane() + 32 * i;
                ahead[i] = key < u32(tile.columns.count) ? page_of(layout, tile.sequence, key) : -1;
            }
        };
        look_up(steps.column());
        for (; steps.left > 0; steps.advance(tile), ring.advance()) {
            int pages[OWN_ROWS];
            UNROLL for (int i = 0; i < OWN_ROWS; i++) pages[i] = ahead[i];
            // Loads come back in order, so the next block's pages are asked for before this block's rows.
            look_up(steps.column() - COLUMNS);
            ring.wait_empty();
            if (boxes && steps.column() + COLUMNS <= tile.columns.count) {
                constexpr int PANELS = (WIDTH + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
                const bool elected = is_elected_lane();
                ring.full().arrive_expecting(elected ? PANELS * COLUMNS * PANEL_ROW_BYTES : 0);
                UNROLL for (int row = 0; row < COLUMNS; row += PAGE_BOX_ROWS) {
                    const int page = __shfl_sync(ALL_LANES, pages[row / 32], row % 32), slot = slot_of(layout.shift, steps.column() + row);
                    if (elected) start_box<WIDTH>(ring.address() + row * PANEL_ROW_BYTES, ring.full(), *boxes, page, slot, head);
                }
            } else {
                UNROLL for (int i = 0; i < OWN_ROWS; i++) {
                    const int slot = slot_of(layout.shift, steps.column() + lane() + 32 * i);
                    const char* own = pages[i] < 0 ? nullptr : row_address(cache, pages[i], slot, head);
                    start_rows<WIDTH, SIZE>(ring.address() + 32 * i * PANEL_ROW_BYTES, own, min(COLUMNS - 32 * i, 32));
                }
                asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ring.full().address) : "memory");
            }
            if (PACES && lane() == 0 && steps.left == LOOKAHEAD + 1) tile_nearly_loaded().arrive();
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// Run by each reader once the stages are full: the tensor cores see only TMA's writes by themselves.
INLINE void acquire_copied_rows() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
