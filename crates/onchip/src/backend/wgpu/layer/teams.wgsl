// A team of threads takes a row, and its threads take turns at the row's octets. A cell is one row.

var<private> index: vec3u;
// Teams past the last cell repeat it and store nothing, since all must reach the barriers.
var<private> live: bool;

fn join_team(workgroup: u32) {
    let n = (workgroup * THREADS + thread) >> countTrailingZeros(launch.call.team_size);
    index = cell(min(n, cell_count() - 1)).xyz;
    live = n < cell_count();
}

fn own_octet(turn: u32) -> u32 { return (thread & (launch.call.team_size - 1)) + turn * launch.call.team_size; }
fn octet_count() -> u32 { return divide_up(columns_of(X), 8); }

// With `filler` past the row's end.
fn clipped(value: Octet, octet: u32, filler: f32) -> Octet {
    if 8 * octet + 8 <= columns_of(X) { return value; }
    let inside = vec4u(columns_of(X) - min(8 * octet, columns_of(X)));
    return Octet(select(vec4f(filler), value[0], vec4u(0, 1, 2, 3) < inside), select(vec4f(filler), value[1], vec4u(4, 5, 6, 7) < inside));
}

fn row_octet(slot: u32, octet: u32) -> Octet { return load_octet(slot, DTYPE, row_at(slot, index), octet); }
fn store_row_octet(slot: u32, octet: u32, value: Octet) { store_octet(slot, DTYPE, row_at(slot, index), octet, value); }
fn total_of(x: vec4f) -> f32 { return (x.x + x.y) + (x.z + x.w); }
fn splat(x: f32) -> Octet { return Octet(vec4f(x), vec4f(x)); }
