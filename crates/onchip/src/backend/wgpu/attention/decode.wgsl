// Attention for a few rows of queries, at the speed of memory: keys and values go straight to registers.
//
// In each step every thread weighs one key. To score them, each eight threads share their eight keys, so that a
// load takes neighbouring octets. Then the threads form teams, each as wide as a value head has octets, and the
// teams take turns at the values. A row's arithmetic does not depend on the rest of its tile.

const QUADS: u32 = ROWS / 4;
const X: u32 = Q;
// In place of the row of a key that is not to be read.
const UNREAD: u32 = 0x80000000;

// A vector has one element of four rows. Those that eight threads read at once lie together.
fn query_at(quad: u32, octet: u32, element: u32) -> u32 { return QUERIES_AT + ((octet / 8 * QUADS + quad) * 8 + element) * 8 + octet % 8; }

// Brings the queries to the keys' basis, as `queries.wgsl` does for tiles.
fn stage_queries() {
    let head = tile.kv_head * launch.call.group;
    let factor = factor_of(Q_FACTOR, tile.sequence.index, head) * factor_of(K_FACTOR, tile.sequence.index, head);
    for (var first = 0u; first < launch.call.head_dim; first += THREADS) {
        let column = first + thread;
        for (var quad = 0u; quad != QUADS; quad++) {
            var values = vec4f();
            for (var row = 4 * quad; row < min(4 * quad + 4, tile.rows); row++) {
                let place = i32((tile.first_row + row) / launch.call.group) + diagonal(tile.sequence);
                values[row % 4] = load_turned(Element(query_index(tile.first_row + row), column, true), place);
            }
            values = rotate_block(values * factor);
            if column / 8 < divide_up(launch.call.head_dim, 8) { put(query_at(quad, column / 8, column % 8), values); }
        }
    }
}

// The codes and scales of a step's key, and then those of its value.
fn places_of(nth: u32) -> vec4u { return arena[PLACES_AT + nth]; }

// Each of two threads keeps one of two sums, and adds the other thread's part of it.
fn fold(low: vec4f, high: vec4f, distance: u32) -> vec4f {
    let is_high = (thread & distance) != 0;
    return select(low, high, is_high) + swap(select(high, low, is_high), distance);
}

// The products of the thread's own key, of the step's `count`.
fn products_of_step(count: u32) -> array<vec4f, QUADS> {
    var parts = array<array<vec4f, 8>, QUADS>();
    let octets = select(0, divide_up(launch.call.head_dim, 8), (thread & ~7u) < count);
    for (var octet = thread % 8; octet < octets; octet += 8) {
        var keys: array<Octet, 8>;
        for (var key = 0u; key < 8; key++) { keys[key] = stored_octet(K, K_SCALES, places_of((thread & ~7u) + key).xy, octet); }
        for (var key = 0u; key < 8; key++) {
            if GENERAL { keys[key] = within_row(keys[key], octet, launch.call.head_dim, true); }
        }
        for (var quad = 0u; quad < QUADS; quad++) {
            for (var i = 0u; i < 8; i++) {
                let queries = fetch(query_at(quad, octet, i));
                for (var key = 0u; key < 8; key++) { parts[quad][key] += queries * keys[key][i / 4][i % 4]; }
            }
        }
    }
    var products: array<vec4f, QUADS>;
    for (var quad = 0u; quad < QUADS; quad++) {
        var own = parts[quad];
        for (var i = 0u; i < 4; i++) { own[i] = fold(own[i], own[i + 4], 4); }
        products[quad] = fold(fold(own[0], own[2], 2), fold(own[1], own[3], 2), 1);
    }
    return products;
}

fn run(workgroup: u32) {
    let place = cell(workgroup);
    assign(place, false);
    if tile.rows == 0 { return; }
    let keys = keys_of_split(place.w, THREADS);
    var upcoming = place_of(tile.sequence, keys.x + thread);
    if keys.x < keys.y { stage_queries(); }
    let team_shift = 32 - countLeadingZeros(divide_up(launch.call.value_dim, 8) - 1);
    let teams = THREADS >> team_shift;
    let team = thread >> team_shift;
    let octet = thread - (team << team_shift);

    var peaks: array<vec4f, QUADS>;
    var totals: array<vec4f, QUADS>;
    var sums: array<Octet, ROWS>;
    for (var quad = 0u; quad < QUADS; quad++) { peaks[quad] = vec4f(HIDDEN); }
    for (var first = keys.x; first < keys.y; first += THREADS) {
        let key = first + thread;
        let count = min(keys.y - first, THREADS);
        let slot = upcoming;
        upcoming = place_of(tile.sequence, key + THREADS);
        let readable = key < keys.y && in_window(slot.x);
        let places = vec4u(stored_at(K, K_SCALES, slot), stored_at(V, V_SCALES, slot));
        workgroupBarrier();
        arena[PLACES_AT + thread] = select(vec4u(UNREAD, 0, UNREAD, 0), places, readable);
        workgroupBarrier();
        var products = products_of_step(count);

        var weights: array<vec4f, QUADS>;
        for (var quad = 0u; quad < QUADS; quad++) {
            let rows = 4 * quad + vec4u(0, 1, 2, 3);
            let valid = (rows < vec4u(tile.rows)) & vec4(key < keys.y && is_counted(slot.x));
            let pairs = pairs_of(tile.first_row + rows, vec4u(key), valid);
            let scores = scores_of(select(vec4f(), products[quad], readable), tile.sequence, pairs).values;
            let highest = max_over(scores, THREADS);
            let rises = highest > peaks[quad];
            let factors = select(vec4f(1.0), weights_of(peaks[quad], highest), rises);
            peaks[quad] = select(peaks[quad], highest, rises);
            weights[quad] = weights_of(scores, peaks[quad]);
            totals[quad] = totals[quad] * factors + weights[quad];
            weights[quad] *= dropout(tile.sequence.index, pairs);
            for (var row = 0u; row < 4; row++) { sums[4 * quad + row] *= factors[row]; }
        }
        workgroupBarrier();
        for (var quad = 0u; quad < QUADS; quad++) { put(WEIGHTS_AT + QUADS * thread + quad, weights[quad]); }
        workgroupBarrier();

        for (var turn = team; turn < count; turn += 8 * teams) {
            var values: array<Octet, 8>;
            for (var i = 0u; i < 8; i++) {
                let at = places_of((turn + i * teams) % THREADS).zw;
                values[i] = octet_if(at.x != UNREAD && turn + i * teams < THREADS, stored_octet(V, V_SCALES, at, octet));
            }
            for (var i = 0u; i < 8; i++) {
                for (var quad = 0u; quad < QUADS; quad++) {
                    let weight = fetch(WEIGHTS_AT + QUADS * ((turn + i * teams) % THREADS) + quad);
                    for (var row = 0u; row < 4; row++) { sums[4 * quad + row] += values[i] * weight[row]; }
                }
            }
        }
    }

    for (var quad = 0u; quad < QUADS; quad++) { totals[quad] = sum_over(totals[quad], THREADS); }
    for (var row = 0u; row < tile.rows; row++) {
        // Constant indices keep the arrays in registers.
        var joined: Octet;
        var statistics: vec2f;
        for (var i = 0u; i < ROWS; i++) {
            joined = Octet(select(joined[0], sums[i][0], i == row), select(joined[1], sums[i][1], i == row));
            statistics = select(statistics, vec2f(peaks[i / 4][i % 4], totals[i / 4][i % 4]), i == row);
        }
        workgroupBarrier();
        put(TEAMS_AT + thread, joined[0]);
        put(TEAMS_AT + THREADS + thread, joined[1]);
        workgroupBarrier();
        if team == 0 {
            for (var other = 1u; other < min(teams, keys.y - keys.x); other++) {
                let at = TEAMS_AT + (other << team_shift) + thread;
                joined += Octet(fetch(at), fetch(at + THREADS));
            }
            emit_octet(row, place.w, octet, joined, statistics.y);
        }
        if thread == 0 { emit_statistics(row, place.w, statistics.x, statistics.y); }
    }
}
