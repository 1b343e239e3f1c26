// Attention for a tile of queries. The grid's last axis holds the splits of the keys, and within each the slices of
// a value head that is wider than the sums.

var<private> step_keys: vec2u;
var<private> first_value_octet: u32;

fn depth_of(operand: u32) -> u32 { return select(launch.call.value_dim, launch.call.head_dim, operand == FIRST); }

fn own_octet(operand: u32, row: u32, octet: u32) -> Octet {
    let loaded = load_float_octet(Q, row_at(Q, query_index(tile.first_row + row)), octet);
    return within_row(loaded, octet, launch.call.head_dim, row < tile.rows);
}

fn place_at(column: u32) -> vec2u { return place_of(tile.sequence, step_keys.x + column); }

fn other_slot(operand: u32) -> u32 { return select(V, K, operand == FIRST); }

fn other_line(operand: u32, column: u32) -> Line {
    let place = place_at(column);
    return Line(row_at(other_slot(operand), vec3u(place, tile.kv_head)), step_keys.x + column < step_keys.y && in_window(place.x));
}

fn other_octet(operand: u32, column: u32, nth: u32) -> Octet {
    let place = place_at(column);
    let keep = other_line(operand, column).exists;
    if operand == FIRST {
        return within_row(stored_octet(K, K_SCALES, stored_at(K, K_SCALES, place), nth), nth, launch.call.head_dim, keep);
    }
    let octet = first_value_octet + nth;
    return within_row(stored_octet(V, V_SCALES, stored_at(V, V_SCALES, place), octet), octet, launch.call.value_dim, keep);
}

fn pairs_at(j: u32) -> Pairs {
    let key = step_keys.x + lane() + 8 * j;
    var valid = key < step_keys.y;
    if GENERAL { valid &= is_counted(place_at(lane() + 8 * j).x); }
    return pairs_of(tile.first_row + own_rows(), vec4u(key), (own_rows() < vec4u(tile.rows)) & vec4(valid));
}

fn run(workgroup: u32) {
    let place = cell(workgroup);
    assign(place, false);
    if tile.rows == 0 { return; }
    let split = place.w / launch.call.slices;
    first_value_octet = place.w % launch.call.slices * 8 * CHUNKS;
    hold(FIRST);

    var peaks = vec4f(HIDDEN);
    var totals = vec4f();
    let unmasked = keys_all_see();
    step_keys = keys_of_split(split, COLUMNS);
    let first_key = step_keys.x;
    request(FIRST, 0);
    for (; step_keys.x < step_keys.y; step_keys.x += COLUMNS) {
        let columns = min(step_keys.y - step_keys.x, COLUMNS);
        var products = multiply(FIRST, WEIGHED, tile.rows, columns);
        var scores = mat4x4f(vec4f(HIDDEN), vec4f(HIDDEN), vec4f(HIDDEN), vec4f(HIDDEN));
        // The options have too much code to write out four times.
        if GENERAL {
            for (var j = 0u; j < divide_up(columns, 8); j++) { scores[j] = scores_of(products[j], tile.sequence, pairs_at(j)).values; }
        } else if step_keys.x >= unmasked.x && step_keys.x + COLUMNS <= min(unmasked.y, step_keys.y) {
            scores = products * launch.call.scale;
        } else {
            for (var j = 0u; j < 4; j++) { scores[j] = scores_of(products[j], tile.sequence, pairs_at(j)).values; }
        }

        let own_highest = max(max(scores[0], scores[1]), max(scores[2], scores[3]));
        if any_rises(any(own_highest > peaks + SLACK)) {
            let highest = max_over(own_highest, 8);
            let rises = highest > peaks + SLACK;
            let factors = select(vec4f(1.0), weights_of(peaks, highest), rises);
            if step_keys.x != first_key { rescale(factors); }
            peaks = select(peaks, highest, rises);
            totals *= factors;
        }

        var weights: mat4x4f;
        for (var j = 0u; j < 4; j++) { weights[j] = weights_of(scores[j], peaks); }
        totals += (weights[0] + weights[1]) + (weights[2] + weights[3]);
        if present(SALTS) {
            for (var j = 0u; j < divide_up(columns, 8); j++) { weights[j] *= dropout(tile.sequence.index, pairs_at(j)); }
        }
        accumulate(weights, tile.rows, columns);
    }

    totals = sum_over(totals, 8);
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        var octets = sums_of(chunk);
        for (var row = 0u; row < min(4, tile.rows); row++) {
            emit_octet(first_own_row() + row, split, first_value_octet + 8 * chunk + lane(), octets[row], totals[row]);
        }
    }
    if lane() < 4 && first_value_octet == 0 { emit_statistics(first_own_row() + lane(), split, peaks[lane()], totals[lane()]); }
}
