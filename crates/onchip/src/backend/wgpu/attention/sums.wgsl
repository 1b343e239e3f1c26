// The rest of `products.wgsl`: weighted sums of the other side's rows.

// How far a row's peak may pass its reference before the sums are rescaled.
const SLACK: f32 = 0.0;

var<private> sums: array<Octet, 4 * CHUNKS>;

// Whether the peaks need a look. Here that costs less than asking the other threads.
fn any_rises(rises: bool) -> bool { return true; }

fn rescale(factors: vec4f) {
    for (var i = 0u; i < 4 * CHUNKS; i++) { sums[i] *= factors[i % 4]; }
}

fn accumulate(weights: mat4x4f, rows: u32, columns: u32) {
    workgroupBarrier();
    let own = WEIGHTS_AT + thread / 8 * COLUMNS;
    for (var j = 0u; j < 4; j++) { put(own + lane() + 8 * j, weights[j]); }
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        if chunk > 0 { workgroupBarrier(); }
        for (var column = thread / 8; column < columns; column += THREADS / 8) {
            let octet = other_octet(WEIGHED, column, 8 * chunk + lane());
            put(WEIGHED_TILE_AT + 16 * column + lane(), octet[0]);
            put(WEIGHED_TILE_AT + 16 * column + 8 + lane(), octet[1]);
        }
        workgroupBarrier();
        // A step is summed apart, so that long sums lose few digits.
        var step = array<Octet, 4>();
        for (var column = 0u; column < select(0, columns, first_own_row() < rows); column++) {
            let at = WEIGHED_TILE_AT + 16 * column + lane();
            let octet = Octet(fetch(at), fetch(at + 8));
            let weight = fetch(own + column);
            for (var row = 0u; row < 4; row++) { step[row] += octet * weight[row]; }
        }
        for (var row = 0u; row < 4; row++) { sums[4 * chunk + row] += step[row]; }
    }
}

// The thread's four rows of one chunk.
fn sums_of(chunk: u32) -> array<Octet, 4> {
    return array(sums[4 * chunk], sums[4 * chunk + 1], sums[4 * chunk + 2], sums[4 * chunk + 3]);
}
