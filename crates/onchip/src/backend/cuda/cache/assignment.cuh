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
    INLINE static int head_in_tile(const CacheAttention& call, int row) { return row - token_in_tile(call, row) * call.heads_per_tile; }

    INLINE int token(const CacheAttention& call, int row) const { return first_token + token_in_tile(call, row); }
    INLINE int head(const CacheAttention& call, int row) const { return first_head + head_in_tile(call, row); }

    INLINE bool has(const CacheAttention& call, int row) const {
        return row < call.tokens_per_tile * call.heads_per_tile && token(call, row) < queries.count && head_in_tile(call, row) < heads;
    }

    INLINE Band<false> band(const CacheAttention& call) const {
        return {call.problem, queries.count, min(max(length, 0), call.problem.keys)};
    }

    // The keys that any row sees.
    INLINE int first(const CacheAttention& call) const { return WINDOW ? band(call).first(first_token) / STEP * STEP : 0; }
    INLINE int end(const CacheAttention& call) const { return band(call).end(min(first_token + call.tokens_per_tile, queries.count) - 1); }
};

// Neighbouring blocks take the heads of the same tokens, which lie together in memory.
INLINE bool find_assignment(const CacheAttention& call, Assignment& found) {
    const Problem& problem = call.problem;
    u32 rest = blockIdx.x;
    const auto digit = [&](const Divisor& base) {
        const u32 whole = rest;
        rest = u64(whole) * base.inverse >> base.shift;
        return whole - rest * base.value;
    };
    const int first_in_group = digit(call.tiles_per_group) * call.heads_per_tile;
    found.kv_head = digit(call.kv_heads);
    found.first_head = found.kv_head * problem.group + first_in_group;
    found.heads = min(problem.group - first_in_group, call.heads_per_tile);
    found.split = digit(call.splits);
    found.slice = VALUE_SIZE > VALUE_WIDTH ? blockIdx.y * VALUE_WIDTH : 0;
    found.queries = {0, problem.queries};
    found.first_key = 0, found.length = problem.keys;
    int tile, tiles = call.tiles_per_sequence.value;
    if (call.schedule.slots) {
        if (rest >= *call.schedule.slot_count) return false;
        const Slot slot = call.schedule.slots[rest];
        const Sequence sequence = call.schedule.sequences[slot.sequence];
        found.sequence = slot.sequence;
        found.queries = {sequence.first_query, sequence.queries};
        if (PACKED) found.first_key = sequence.first_key, found.length = sequence.keys;
        tile = rest - slot.first_of_sequence, tiles = divide_up(sequence.queries, call.tokens_per_tile);
    } else {
        tile = digit(call.tiles_per_sequence);
        found.sequence = rest;
    }
    if (found.sequence >= problem.batch) found.length = 0;
    else if (call.pages.lengths.first) found.length = load_index(call.pages.lengths, 0, found.sequence);
    // The last tokens see the most keys, so they go first.
    found.first_token = (tiles - 1 - tile) * call.tokens_per_tile;
    return true;
}

// A split's keys: STEP of them at `start`, and again after each `stride`, up to `end`.
//
// Batch-invariant splits have fixed bounds. Others take turns, as many of them as the keys turn out to be worth,
// so that a block knows its first pages before it knows the length.
struct Share {
    int end, stride;

    INLINE static int start(const CacheAttention& call, const Assignment& tile, int split) {
        return INVARIANT ? max(split << call.split_shift, tile.first(call)) : tile.first(call) + split * STEP;
    }

    INLINE Share(const CacheAttention& call, const Assignment& tile, int split) : end(tile.end(call)), stride(STEP) {
        const int busy = min((end - tile.first(call) - 1 >> call.split_shift) + 1, call.outputs.splits);
        if (INVARIANT) end = min(end, split + 1 << call.split_shift);
        else end = split < busy ? end : 0, stride *= busy;
    }
};
