// Where a token lies in a cache. Without a table, each sequence is one long page.

// Its page and its slot. The page may be any number.
fn place_of(sequence: Sequence, token: u32) -> vec2u {
    if !present(TABLE) { return vec2u(sequence.index, sequence.first_key + token); }
    let page = load_index(TABLE, sequence.index, token >> launch.call.page_shift);
    return vec2u(bitcast<u32>(page), token & ((1u << launch.call.page_shift) - 1));
}

// A cache that is larger than a binding is worked through in windows of pages.
fn in_window(page: u32) -> bool { return page >= launch.call.first_page && page < launch.call.end_page; }
