// One of the three gradients, for a tile of its rows. Each is a weighted sum over the other side, so nothing is added
// atomically and the bits never change.
//
//            OWN  OTHER  OWN_SECOND  OTHER_SECOND  SUMMED
//     d_q    q    k      d_out       v             k
//     d_k    k    q      v           d_out         q
//     d_v    k    q                                d_out

var<private> step_columns: vec2u;
var<private> first_summed_octet: u32;

fn key_major() -> bool { return launch.call.key_major != 0; }
fn of_values() -> bool { return launch.call.of_values != 0; }
fn depth_of(operand: u32) -> u32 { return select(launch.call.value_dim, launch.call.head_dim, operand == FIRST); }
fn summed_size() -> u32 { return select(launch.call.head_dim, launch.call.value_dim, of_values()); }

fn index_of(nth: u32, is_key: bool) -> vec3u { return select(query_index(nth), key_index(nth), is_key); }

fn own_octet(operand: u32, row: u32, octet: u32) -> Octet {
    let slot = select(OWN_SECOND, OWN, operand == FIRST);
    let loaded = load_octet(slot, DTYPE, row_at(slot, index_of(tile.first_row + row, key_major())), octet);
    return within_row(loaded, octet, depth_of(operand), row < tile.rows);
}

fn other_octet(operand: u32, column: u32, nth: u32) -> Octet {
    let slot = select(select(SUMMED, OTHER_SECOND, operand == SECOND), OTHER, operand == FIRST);
    let octet = nth + select(0, first_summed_octet, operand == WEIGHED);
    let loaded = load_octet(slot, DTYPE, row_at(slot, index_of(step_columns.x + column, !key_major())), octet);
    let size = select(depth_of(operand), summed_size(), operand == WEIGHED);
    return within_row(loaded, octet, size, step_columns.x + column < step_columns.y);
}

fn run(workgroup: u32) {
    let place = cell(workgroup);
    assign(place, key_major());
    if tile.rows == 0 { return; }
    first_summed_octet = place.w * 8 * CHUNKS;
    hold(FIRST);
    if !of_values() { hold(SECOND); }

    let rows = tile.first_row + own_rows();
    let has_row = own_rows() < vec4u(tile.rows);
    var statistics: Statistics;
    if !key_major() { statistics = statistics_of(tile.sequence, pairs_of(rows, rows, has_row)); }
    step_columns = select(keys_seen(), queries_seeing(), key_major());
    for (; step_columns.x < step_columns.y; step_columns.x += COLUMNS) {
        let columns = min(step_columns.y - step_columns.x, COLUMNS);
        var products = multiply(FIRST, tile.rows, columns);
        var returns = mat4x4f();
        if !of_values() { returns = multiply(SECOND, tile.rows, columns); }

        var weights = mat4x4f();
        for (var j = 0u; j < scored_columns(columns); j++) {
            let column = vec4u(step_columns.x + lane() + 8 * j);
            let valid = has_row & (column < vec4u(step_columns.y));
            var pairs = pairs_of(rows, column, valid);
            if key_major() {
                pairs = pairs_of(column, rows, valid);
                let own = statistics_at(tile.sequence, pairs.heads.x, pairs.queries.x);
                statistics = Statistics(own.xxxx, own.yyyy);
            }
            let gradients = gradients_of(products[j], returns[j], tile.sequence, pairs, statistics);
            weights[j] = select(gradients.uncapped, gradients.weights, of_values());
        }
        accumulate(weights, tile.rows, columns);
    }

    let gain = select(launch.call.scale, 1.0, of_values());
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        var octets = sums_of(chunk);
        let octet = first_summed_octet + 8 * chunk + lane();
        for (var row = 0u; first_own_row() + row < min(tile.rows, first_own_row() + 4) && 8 * octet < summed_size(); row++) {
            store_octet(GRADIENT, DTYPE, row_at(GRADIENT, index_of(rows[row], key_major())), octet, octets[row] * gain);
        }
    }
}
