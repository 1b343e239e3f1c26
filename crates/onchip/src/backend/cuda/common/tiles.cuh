// Which piece of the problem a block works on.
//
// A tile is ROWS rows that stay on chip while blocks of COLUMNS columns stream past them. Rows are
// queries and columns keys, or the other way round in a kernel that is KEY_MAJOR.
#pragma once
#include "base.cuh"

// The tokens of one sequence on one side.
struct Span {
    int start, count;
};

struct Tile {
    int sequence;
    int head;  // a KV head when key-major
    int first_row;
    int first_block, blocks;
    Span rows, columns;
};

// Row `r` sees the columns from `r + shift - before` to `r + shift + after` that are below `columns`.
template <bool ROWS_ARE_KEYS> struct Band {
    static constexpr bool BOUNDED_BEFORE = WINDOW || (CAUSAL && ROWS_ARE_KEYS);
    static constexpr bool BOUNDED_AFTER = WINDOW || (CAUSAL && !ROWS_ARE_KEYS);
    int shift, before, after, columns;

    INLINE Band(const Problem& problem, int rows, int columns)
        : shift(problem.bottom_right ? columns - rows : 0),
          before(ROWS_ARE_KEYS ? problem.right : problem.left),
          after(ROWS_ARE_KEYS ? problem.left : problem.right),
          columns(columns) {}

    INLINE int first(int row) const { return BOUNDED_BEFORE ? max(row + shift - before, 0) : 0; }
    INLINE int end(int row) const { return BOUNDED_AFTER ? min(row + shift + after + 1, columns) : columns; }

    // Whether `height` rows and `width` columns from this corner hold a visible pair.
    INLINE bool touches(int row, int height, int column, int width) const {
        return max(first(row), column) < min(end(row + height - 1), column + width);
    }
};

INLINE Sequence find_sequence(const Problem& problem, const Schedule& schedule, int index) {
    return PACKED ? schedule.sequences[index] : Sequence{0, problem.queries, 0, problem.keys};
}

INLINE u32 count_tiles(const Schedule& schedule) {
    return PACKED ? *schedule.slot_count * schedule.heads : schedule.tiles;
}

// Tiles are numbered in the order to start them: heads in sections whose columns fit in L2 together,
// and within a section the longest tile first. Rows that a sequence lacks come after its last, or as many whole
// GRAINs of them as there are before its first, where a causal mask leaves them the least to do.
template <int GRAIN = ROWS> INLINE Tile find_tile(const Problem& problem, const Schedule& schedule, u32 index) {
    u32 sequence = 0, heads = schedule.heads;
    if constexpr (PACKED) {
        const Slot slot = schedule.slots[index / heads];
        sequence = slot.sequence;
        index -= slot.first_of_sequence * heads;
    } else {
        heads *= problem.batch;
    }
    const Sequence found = find_sequence(problem, schedule, sequence);
    const Span queries{found.first_query, found.queries}, keys{found.first_key, found.keys};
    Tile tile;
    tile.rows = KEY_MAJOR ? keys : queries;
    tile.columns = KEY_MAJOR ? queries : keys;

    // Counting from the end puts a partial section first, where its long tiles delay nothing.
    const u32 tiles_per_head = divide_up(tile.rows.count, ROWS);
    const u32 from_end = heads * tiles_per_head - 1 - index;
    const u32 section = CAUSAL || WINDOW ? min(max(schedule.section_columns / max(tile.columns.count, 1), 1), heads) : 1;
    const u32 heads_after = from_end / (section * tiles_per_head) * section;
    const u32 within = from_end - heads_after * tiles_per_head, width = min(section, heads - heads_after);
    const u32 head = heads - 1 - heads_after - within % width, shortness = within / width;
    tile.sequence = PACKED ? sequence : head / schedule.heads;
    tile.head = PACKED ? head : head % schedule.heads;
    tile.first_row = (KEY_MAJOR ? tiles_per_head - 1 - shortness : shortness) * ROWS;
    if (GRAIN < ROWS) tile.first_row -= (tiles_per_head * ROWS - tile.rows.count) / GRAIN * GRAIN;

    const Band<KEY_MAJOR> band(problem, tile.rows.count, tile.columns.count);
    const int first = band.first(tile.first_row), end = band.end(min(tile.first_row + ROWS, tile.rows.count) - 1);
    tile.first_block = first / COLUMNS;
    tile.blocks = first < end ? divide_up(end, COLUMNS) - tile.first_block : 0;
    return tile;
}

// Where row `row` of the tile's sequence and head lies in a tensor on the rows' side.
INLINE char* row_address(const Rows& tensor, const Tile& tile, int row) {
    return row_address(tensor, tile.sequence, tile.rows.start + row, tile.head);
}
