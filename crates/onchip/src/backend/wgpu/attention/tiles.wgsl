// A workgroup's tile. Its rows are keys, or else queries: token after token, each with all the heads of its group.

struct Tile {
    sequence: Sequence,
    kv_head: u32,
    first_row: u32,
    rows: u32,
}

var<workgroup> assigned: Tile;
var<private> tile: Tile;

// `place` is a cell of the grid: batch entry, KV head and tile. In a packed batch, the tiles are numbered through
// all the segments, with one to spare in each.
fn assign(place: vec4u, key_major: bool) {
    if thread == 0 {
        // Under a causal mask the last queries take longest, so they go first.
        var nth = select(2 * launch.origin.z + launch.extent.z - 1 - place.z, place.z, key_major);
        var segment = place.x + 1;
        let times = select(launch.call.group, 1, key_major);
        if key_major && present(KEY_OFFSETS) {
            segment = find_segment(KEY_OFFSETS, launch.call.keys, nth, 1, ROWS, 1);
            nth -= segment_start(KEY_OFFSETS, segment, launch.call.keys) / ROWS + segment;
        } else if present(QUERY_OFFSETS) {
            segment = find_segment(QUERY_OFFSETS, launch.call.queries, nth, times, ROWS, 1);
            nth -= segment_start(QUERY_OFFSETS, segment, launch.call.queries) * times / ROWS + segment;
        }
        let sequence = sequence_of(segment, key_major);
        let rows = select(sequence.queries, sequence.keys, key_major) * times;
        let first = min(nth * ROWS, rows);
        assigned = Tile(sequence, place.y, first, min(rows - first, ROWS));
    }
    tile = workgroupUniformLoad(&assigned);
}

fn query_index(row: u32) -> vec3u {
    let token = row / launch.call.group;
    return vec3u(tile.sequence.index, tile.sequence.first_query + token, (tile.kv_head - token) * launch.call.group + row);
}

fn key_index(key: u32) -> vec3u { return vec3u(tile.sequence.index, tile.sequence.first_key + key, tile.kv_head); }

// From the first key that one row of queries sees to past the last that another does.
fn keys_between(rows: vec2u) -> vec2u {
    let tokens = vec2i((tile.first_row + rows) / launch.call.group);
    let reach = tokens + diagonal(tile.sequence) + vec2i(-launch.call.left, launch.call.right + 1);
    return vec2u(clamp(reach, vec2i(), vec2i(i32(tile.sequence.keys))));
}

fn keys_seen() -> vec2u { return keys_between(vec2u(0, tile.rows - 1)); }
fn keys_all_see() -> vec2u { return keys_between(vec2u(tile.rows - 1, 0)); }

// The rows of queries that see the tile's keys.
fn queries_seeing() -> vec2u {
    let keys = vec2i(vec2u(tile.first_row, tile.first_row + tile.rows - 1));
    let reach = keys - diagonal(tile.sequence) + vec2i(-launch.call.right, launch.call.left + 1);
    return vec2u(clamp(reach, vec2i(), vec2i(i32(tile.sequence.queries)))) * launch.call.group;
}

// Four rows of queries, with four keys.
fn pairs_of(rows: vec4u, keys: vec4u, valid: vec4<bool>) -> Pairs {
    let tokens = rows / launch.call.group;
    return Pairs((tile.kv_head - tokens) * launch.call.group + rows, tokens, keys, valid);
}
