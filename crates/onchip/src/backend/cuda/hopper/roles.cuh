// What the warps of a persistent block do. The first warpgroup only moves data: one warp picks tiles and
// loads their rows, and each of the others streams one tensor. GROUPS more warpgroups compute, 64 rows each.
#pragma once
#include "products.cuh"

constexpr int COMPUTING_WARPS = 4 * GROUPS, COMPUTING_THREADS = 32 * COMPUTING_WARPS;

// The tiles that the block has been given; `blocks` is negative after the last.
struct TileQueue : RING(TILES) {
    static_assert(sizeof(Tile) <= TILES_STAGE_STRIDE);

    INLINE Tile& current() const { return *shared_pointer<Tile>(offset()); }

    INLINE bool wait_for_tile() const {
        wait_full();
        return current().blocks >= 0;
    }

    INLINE bool wait_in_warp() const { return uniform(wait_for_tile()); }
};

// Whether a tile's first warpgroups can have negative rows, which load as zeros and are not stored.
constexpr bool SHORT_TILE_FIRST = CAUSAL && !(KEY_MAJOR || PACKED || BIAS || MASK);

INLINE bool is_before_first(int row) { return SHORT_TILE_FIRST && row < 0; }

constexpr int LOOKAHEAD = 2;

// Completes a phase when only LOOKAHEAD blocks of a tile are left to load. Picking the next tile no sooner
// keeps the blocks level.
INLINE Barrier tile_nearly_loaded() { return {shared_address(NEARLY_LOADED_OFFSET)}; }

INLINE void init_roles(u32 streaming_threads) {
    TileQueue::init(1, streaming_threads + COMPUTING_THREADS);
    tile_nearly_loaded().init(1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void become_loader() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS)); }
INLINE void become_computer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COMPUTER_REGISTERS)); }

// Blocks take tiles as they come free. Each tile bumps the counter once, which wraps it back to 0.
INLINE u32 next_tile_index(const Schedule& schedule, u32 tiles) {
    return schedule.counter ? gridDim.x + atomicInc(schedule.counter, tiles - 1) : tiles;
}

// Run by one thread. `load_rows` gets each tile after the other warps have been told of it.
template <int LEAST_BLOCKS, class LoadRows>
INLINE void pick_tiles(const Problem& problem, const Schedule& schedule, LoadRows load_rows) {
    TileQueue queue;
    const u32 tiles = count_tiles(schedule);
    for (u32 round = 0, index = blockIdx.x; index < tiles; index = next_tile_index(schedule, tiles), round++) {
        Tile tile = find_tile<SHORT_TILE_FIRST ? GROUP_ROWS : ROWS>(problem, schedule, index);
        if (tile.blocks < LEAST_BLOCKS) {
            // A block past the end reads no memory and hides every column.
            tile.first_block = divide_up(tile.columns.count, COLUMNS);
            tile.blocks = LEAST_BLOCKS;
        }
        queue.wait_empty();
        queue.current() = tile;
        queue.full().arrive();
        load_rows(queue.current());
        queue.advance();
        tile_nearly_loaded().wait(round % 2);
    }
    queue.wait_empty();
    queue.current().blocks = -1;
    queue.full().arrive();
}

INLINE Corner corner_of_rows(const Tile& tile, int group) {
    return Corner(tile.sequence, tile.rows, tile.first_row + group * GROUP_ROWS, tile.head);
}

// A tile meets its blocks last first, and when key-major does so for each query head that shares it.
struct Steps {
    int head, block, left;

    INLINE Steps(const Problem& problem, const Tile& tile)
        : head(KEY_MAJOR ? tile.head * problem.group : tile.head),
          block(tile.first_block + tile.blocks - 1),
          left(KEY_MAJOR ? tile.blocks * problem.group : tile.blocks) {}

    INLINE int column() const { return block * COLUMNS; }

    INLINE void advance(const Tile& tile) {
        left--;
        block--;
        if (KEY_MAJOR && block < tile.first_block) {
            block += tile.blocks;
            head++;
        }
    }
};

// Run by one thread: streams one tensor's blocks for every tile. One such thread PACES the picking.
template <int WIDTH, bool PACES, class Stages>
INLINE void stream_columns(const Problem& problem, const TensorMap& map, Stages ring) {
    for (TileQueue queue; queue.wait_for_tile(); queue.release_in_thread()) {
        const Tile tile = queue.current();
        Steps steps(problem, tile);
        if (PACES && steps.left <= LOOKAHEAD) tile_nearly_loaded().arrive();
        for (; steps.left > 0; steps.advance(tile)) {
            const int head = KEY_MAJOR ? steps.head : steps.head / problem.group;
            load_tile<COLUMNS, WIDTH>(ring, map, Corner(tile.sequence, tile.columns, steps.column(), head));
            if (PACES && steps.left == LOOKAHEAD + 1) tile_nearly_loaded().arrive();
        }
    }
}

// Warpgroups take turns to start their products, so that one's arithmetic runs under another's products.
struct Turn {
    int group;

    INLINE explicit Turn(int group) : group(group) {
        if (group == GROUPS - 1) pass();
    }

    // A barrier's number is spelled out, or it would keep a register.
    INLINE void take() const {
        UNROLL for (int own = 0; own < GROUPS && TAKES_TURNS; own++) {
            if (group == own) asm volatile("bar.sync %0, 256;" ::"r"(1 + own) : "memory");
        }
    }

    INLINE void pass() const {
        UNROLL for (int own = 0; own < GROUPS && TAKES_TURNS; own++) {
            if (group == own) asm volatile("bar.arrive %0, 256;" ::"r"(1 + (own + 1) % GROUPS) : "memory");
        }
    }

    // Leaves no barrier half reached.
    INLINE void finish() const {
        if (group == 0) take();
    }
};
