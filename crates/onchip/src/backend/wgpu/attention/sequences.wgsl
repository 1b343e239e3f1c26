// Which sequence a tile or a token belongs to. Nothing that offsets or lengths hold leads outside a tensor.
//
// A packed batch is cut into segments: the tokens before the first offset, each sequence, and the tokens after the
// last offset. The first and the last segment see nothing, but their results are written.

struct Sequence {
    index: u32,
    first_query: u32,
    queries: u32,
    first_key: u32,
    keys: u32,
}

fn segment_start(offsets: u32, segment: u32, tokens: u32) -> u32 {
    if segment == 0 { return 0; }
    if segment > launch.call.batch + 1 { return tokens; }
    return u32(clamp(load_index(offsets, 0, segment - 1), 0, i32(tokens)));
}

// Its first token and its length.
fn segment_of(offsets: u32, segment: u32, tokens: u32) -> vec2u {
    if !present(offsets) { return vec2u(0, tokens); }
    let start = segment_start(offsets, segment, tokens);
    return vec2u(start, max(segment_start(offsets, segment + 1, tokens), start) - start);
}

// The last segment whose `start * times / over + gap * segment` is at most `goal`.
fn find_segment(offsets: u32, tokens: u32, goal: u32, times: u32, over: u32, gap: u32) -> u32 {
    var found = 0u;
    var above = launch.call.batch + 2;
    while above - found > 1 {
        let middle = (found + above) / 2;
        if segment_start(offsets, middle, tokens) * times / over + gap * middle <= goal { found = middle; } else { above = middle; }
    }
    return found;
}

fn segment_of_token(entry: u32, token: u32) -> u32 {
    if !present(QUERY_OFFSETS) { return entry + 1; }
    return find_segment(QUERY_OFFSETS, launch.call.queries, token, 1, 1, 0);
}

// Batch entry `i` is segment `i + 1`. A segment that is no sequence keeps only its own side's tokens.
fn sequence_of(segment: u32, key_major: bool) -> Sequence {
    let index = segment - 1;
    var queries = segment_of(QUERY_OFFSETS, segment, launch.call.queries);
    var keys = segment_of(KEY_OFFSETS, segment, launch.call.keys);
    if present(LENGTHS) { keys.y = u32(clamp(load_index(LENGTHS, 0, index), 0, i32(keys.y))); }
    if index >= launch.call.batch {
        if key_major { queries.y = 0; } else { keys.y = 0; }
    }
    return Sequence(index, queries.x, queries.y, keys.x, keys.y);
}

// The key on which query 0 sits.
fn diagonal(sequence: Sequence) -> i32 {
    return select(i32(sequence.keys) - i32(sequence.queries), 0, launch.call.top_left != 0);
}
