// A team of threads takes a row, and its threads take turns at the row's octets. A cell is one row.

var<private> index: vec3u;
// Teams past the last cell repeat it and store nothing, since all must reach the barriers.
var<private> live: bool;

fn join_team(workgroup: u32) {
    let n = (workgroup * THREADS + thread) / launch.call.team_size;
    index = cell(min(n, cell_count() - 1)).xyz;
    live = n < cell_count();
}

fn first_octet() -> u32 { return thread % launch.call.team_size; }
fn octet_count() -> u32 { return divide_up(columns_of(X), 8); }

// Zeros past the row's end.
fn clipped(value: Octet, octet: u32) -> Octet {
    if 8 * octet + 8 <= columns_of(X) { return value; }
    return octet_prefix(value, columns_of(X) - min(8 * octet, columns_of(X)));
}

fn row_octet(slot: u32, octet: u32) -> Octet { return load_octet(slot, DTYPE, row_at(slot, index), octet); }
fn store_row_octet(slot: u32, octet: u32, value: Octet) { store_octet(slot, DTYPE, row_at(slot, index), octet, value); }
fn total_of(x: vec4f) -> f32 { return (x.x + x.y) + (x.z + x.w); }
fn splat(x: f32) -> Octet { return Octet(vec4f(x), vec4f(x)); }
