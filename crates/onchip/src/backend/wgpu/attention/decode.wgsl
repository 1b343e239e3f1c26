// Attention for a few rows of queries, at the speed of memory: keys and values go straight to registers.
//
// In each step every thread scores one key. Then the threads form teams, each as wide as a value head has octets,
// and the teams take turns at the values. A row's arithmetic does not depend on the rest of its tile.

const QUADS: u32 = ROWS / 4;

// Octet by octet, each for all the rows, with zeros up to a whole block.
fn stage_queries() {
    let octets = 4 * divide_up(launch.call.head_dim, 32);
    for (var item = thread; item < octets * ROWS; item += THREADS) {
        let row = item % ROWS;
        let nth = item / ROWS;
        let loaded = load_float_octet(Q, row_at(Q, query_index(tile.first_row + row)), nth);
        let octet = within_row(loaded, nth, launch.call.head_dim, row < tile.rows);
        put(QUERIES_AT + 2 * item, octet[0]);
        put(QUERIES_AT + 2 * item + 1, octet[1]);
    }
    workgroupBarrier();
}

fn products_with(at: vec2u) -> array<vec4f, QUADS> {
    var products = array<vec4f, QUADS>();
    for (var block = 0u; 32 * block < launch.call.head_dim; block++) {
        let scale = block_scale(K_SCALES, at, block);
        for (var nth = 0u; nth < 4; nth++) {
            let stored = dequantised(load_from_block(K, CODE, at.x, block, nth), scale);
            let key = within_row(stored, 4 * block + nth, launch.call.head_dim, true);
            for (var row = 0u; row < ROWS; row++) {
                let query = QUERIES_AT + 2 * ((4 * block + nth) * ROWS + row);
                products[row / 4][row % 4] += dot(fetch(query), key[0]) + dot(fetch(query + 1), key[1]);
            }
        }
    }
    return products;
}

fn run(workgroup: u32) {
    let place = cell(workgroup);
    assign(place, false);
    if tile.rows == 0 { return; }
    stage_queries();
    let team_size = 1u << (32 - countLeadingZeros(divide_up(launch.call.value_dim, 8) - 1));
    let teams = THREADS / team_size;
    let team = thread / team_size;
    let octet = thread % team_size;

    var peaks: array<vec4f, QUADS>;
    var totals: array<vec4f, QUADS>;
    var sums: array<Octet, ROWS>;
    for (var quad = 0u; quad < QUADS; quad++) { peaks[quad] = vec4f(HIDDEN); }
    let keys = keys_of_split(place.w, THREADS);
    for (var first = keys.x; first < keys.y; first += THREADS) {
        let key = first + thread;
        let slot = place_of(tile.sequence, key);
        let readable = key < keys.y && in_window(slot.x);
        var products = array<vec4f, QUADS>();
        if readable { products = products_with(stored_at(K, K_SCALES, slot)); }

        var weights: array<vec4f, QUADS>;
        for (var quad = 0u; quad < QUADS; quad++) {
            let rows = 4 * quad + vec4u(0, 1, 2, 3);
            let valid = (rows < vec4u(tile.rows)) & vec4(key < keys.y && is_counted(slot.x));
            let pairs = pairs_of(tile.first_row + rows, vec4u(key), valid);
            let scores = scores_of(products[quad], tile.sequence, pairs).values;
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
        // A value that is not to be read is given the binding's first row, which stays in the cache.
        arena[PLACES_AT + thread] = select(vec4u(), vec4u(stored_at(V, V_SCALES, slot), 1, 0), readable);
        workgroupBarrier();

        // Four loads are in flight at once.
        for (var turn = team; turn < min(keys.y - first, THREADS); turn += 4 * teams) {
            for (var i = 0u; i < 4; i++) {
                let nth = turn + i * teams;
                let at = arena[PLACES_AT + nth % THREADS];
                let value = octet_if(at.z != 0 && nth < THREADS, stored_octet(V, V_SCALES, at.xy, octet));
                for (var quad = 0u; quad < QUADS; quad++) {
                    let weight = fetch(WEIGHTS_AT + QUADS * (nth % THREADS) + quad);
                    for (var row = 0u; row < 4; row++) { sums[4 * quad + row] += value * weight[row]; }
                }
            }
        }
    }

    for (var quad = 0u; quad < QUADS; quad++) { totals[quad] = sum_over(totals[quad], THREADS); }
    for (var row = 0u; row < ROWS; row++) {
        if row >= tile.rows { break; }
        workgroupBarrier();
        put(TEAMS_AT + thread, sums[row][0]);
        put(TEAMS_AT + THREADS + thread, sums[row][1]);
        workgroupBarrier();
        let total = totals[row / 4][row % 4];
        if team == 0 {
            var joined = sums[row];
            for (var other = 1u; other < min(teams, keys.y - keys.x); other++) {
                let at = TEAMS_AT + other * team_size + thread;
                joined += Octet(fetch(at), fetch(at + THREADS));
            }
            emit_octet(row, place.w, octet, joined, total);
        }
        if thread == 0 { emit_statistics(row, place.w, peaks[row / 4][row % 4], total); }
    }
}
