// Which queries and keys a block of `attend.cu` takes.
//
// A tile's rows are the query heads of one KV head for a few tokens, so each key is read once for all of them.
#pragma once
#include "places.cuh"
#include "tiles.cuh"

// A warp has 16 rows, or just the upper 8.
constexpr int HALVES = ROWS == 8 ? 1 : 2;
// The keys that a block's teams take at once.
constexpr int STEP = TEAMS * COLUMNS;

struct Assignment {
    int sequence, kv_head, first_head, heads, first_token, split, slice, first_key;
    Span queries;
    // As it is stored. Its first use waits for memory, so whatever can do without it comes first.
    int length;

    // Divisions are slow, and a short call waits for each in turn.
    INLINE static int token_in_tile(const CacheAttention& call, int row) { return row * call.tokens_per_row >> 16; }
    INLINE static int head_in_tile(const CacheAttention& call, int row) { return row - token_in_tile(call, row) * call.start.heads_per_tile; }

    INLINE int token(const CacheAttention& call, int row) const { return first_token + token_in_tile(call, row); }
    INLINE int head(const CacheAttention& call, int row) const { return first_head + head_in_tile(call, row); }

    INLINE bool has(const CacheAttention& call, int row) const {
        return row < call.start.tokens_per_tile * call.start.heads_per_tile && token(call, row) < queries.count && head_in_tile(call, row) < heads;
    }

    INLINE Band<false> band(const CacheAttention& call) const {
        return {call.problem, queries.count, min(max(length, 0), call.start.keys)};
    }

    // The keys that any row sees.
    INLINE int first(const CacheAttention& call) const { return WINDOW ? band(call).first(first_token) / STEP * STEP : 0; }
    INLINE int end(const CacheAttention& call) const { return band(call).end(min(first_token + call.start.tokens_per_tile, queries.count) - 1); }
};

INLINE int count_splits(const CacheAttention& call) { return call.start.cluster.value * call.start.lone_splits.value; }

INLINE u32 quotient(u32 number, const Divisor& by) { return u64(number) * by.inverse >> by.shift; }

// A cluster's blocks are the splits of one tile. Other neighbours take the heads of the same tokens, which lie together in memory.
INLINE bool find_assignment(const CacheAttention& call, Assignment& found) {
    const CacheStart& start = call.start;
    u32 rest = blockIdx.x;
    const auto digit = [&](const Divisor& base) {
        const u32 whole = rest;
        rest = quotient(whole, base);
        return whole - rest * base.value;
    };
    found.split = CLUSTERS ? digit(start.cluster) : 0;
    const int first_in_group = digit(start.tiles_per_group) * start.heads_per_tile;
    found.kv_head = digit(start.kv_heads);
    found.first_head = found.kv_head * start.group + first_in_group;
    found.heads = min(start.group - first_in_group, start.heads_per_tile);
    found.split += digit(start.lone_splits);
    found.slice = VALUE_SIZE > VALUE_WIDTH ? blockIdx.y * VALUE_WIDTH : 0;
    found.queries = {0, start.queries};
    found.first_key = 0, found.length = start.keys;
    int tile, tiles = start.tiles_per_sequence.value;
    if (start.is_ragged) {
        if (rest >= *call.schedule.slot_count) return false;
        const Slot slot = call.schedule.slots[rest];
        const Sequence sequence = call.schedule.sequences[slot.sequence];
        found.sequence = slot.sequence;
        found.queries = {sequence.first_query, sequence.queries};
        if (PACKED) found.first_key = sequence.first_key, found.length = sequence.keys;
        tile = rest - slot.first_of_sequence, tiles = divide_up(sequence.queries, start.tokens_per_tile);
    } else {
        tile = digit(start.tiles_per_sequence);
        found.sequence = rest;
    }
    if (found.sequence >= start.batch) found.length = 0;
    else if (start.lengths) found.length = __ldg(reinterpret_cast<const int*>(start.lengths + found.sequence * start.length_stride));
    // The last tokens see the most keys, so they go first.
    found.first_token = (tiles - 1 - tile) * start.tokens_per_tile;
    return true;
}
