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

fn depth_of(operand: u32) -> u32 {
    return select(launch.call.head_dim, launch.call.value_dim, operand == SECOND || (operand == WEIGHED && of_values()));
}

fn index_of(nth: u32, is_key: bool) -> vec3u { return select(query_index(nth), key_index(nth), is_key); }

fn own_octet(operand: u32, row: u32, octet: u32) -> Octet {
    let slot = select(OWN_SECOND, OWN, operand == FIRST);
    let loaded = load_octet(slot, DTYPE, row_at(slot, index_of(tile.first_row + row, key_major())), octet);
    return within_row(loaded, octet, depth_of(operand), row < tile.rows);
}

fn other_slot(operand: u32) -> u32 { return select(select(SUMMED, OTHER_SECOND, operand == SECOND), OTHER, operand == FIRST); }

fn other_line(operand: u32, column: u32) -> Line {
    let nth = step_columns.x + column;
    return Line(row_at(other_slot(operand), index_of(nth, !key_major())), nth < step_columns.y);
}

fn other_octet(operand: u32, column: u32, nth: u32) -> Octet {
    let octet = nth + select(0, first_summed_octet, operand == WEIGHED);
    let line = other_line(operand, column);
    return within_row(load_octet(other_slot(operand), DTYPE, line.row, octet), octet, depth_of(operand), line.exists);
}

// Of the thread's four rows with its column `j`. A query's `own` statistics serve if the rows are queries.
fn weights_at(j: u32, products: vec4f, returns: vec4f, own: Statistics) -> vec4f {
    let rows = tile.first_row + own_rows();
    let column = vec4u(step_columns.x + lane() + 8 * j);
    let valid = (own_rows() < vec4u(tile.rows)) & (column < vec4u(step_columns.y));
    var pairs = pairs_of(rows, column, valid);
    var statistics = own;
    if key_major() {
        pairs = pairs_of(column, rows, valid);
        let found = statistics_at(tile.sequence, pairs.heads.x, pairs.queries.x);
        statistics = Statistics(found.xxxx, found.yyyy);
    }
    let gradients = gradients_of(products, returns, tile.sequence, pairs, statistics);
    return select(gradients.uncapped, gradients.weights, of_values());
}

fn run(workgroup: u32) {
    let place = cell(workgroup);
    assign(place, key_major());
    if tile.rows == 0 { return; }
    first_summed_octet = place.w * 8 * CHUNKS;
    hold(FIRST);
    if !of_values() { hold(SECOND); }

    let rows = tile.first_row + own_rows();
    var statistics: Statistics;
    if !key_major() { statistics = statistics_of(tile.sequence, pairs_of(rows, rows, vec4(true))); }
    step_columns = select(keys_seen(), queries_seeing(), key_major());
    request(FIRST, 0);
    for (; step_columns.x < step_columns.y; step_columns.x += COLUMNS) {
        let columns = min(step_columns.y - step_columns.x, COLUMNS);
        var products = multiply(FIRST, select(SECOND, WEIGHED, of_values()), tile.rows, columns);
        var returns = mat4x4f();
        if !of_values() { returns = multiply(SECOND, WEIGHED, tile.rows, columns); }

        var weights = mat4x4f();
        // The options have too much code to write out four times.
        if GENERAL {
            for (var j = 0u; j < divide_up(columns, 8); j++) { weights[j] = weights_at(j, products[j], returns[j], statistics); }
        } else {
            for (var j = 0u; j < 4; j++) { weights[j] = weights_at(j, products[j], returns[j], statistics); }
        }
        accumulate(weights, tile.rows, columns);
    }

    let gain = select(launch.call.scale, 1.0, of_values());
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        var octets = sums_of(chunk);
        let octet = first_summed_octet + 8 * chunk + lane();
        for (var row = 0u; first_own_row() + row < min(tile.rows, first_own_row() + 4) && 8 * octet < depth_of(WEIGHED); row++) {
            store_octet(GRADIENT, DTYPE, row_at(GRADIENT, index_of(rows[row], key_major())), octet, octets[row] * gain);
        }
    }
}
