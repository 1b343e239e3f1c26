// A tile's products by cooperative matrices, f16 into f32. `products.wgsl` describes the functions.
//
// Each of the first WARPS subgroups keeps STRIPS strips of SIDE rows in registers: their operands and their sums.
// Nothing says which lane holds which element, so scores and weights pass through workgroup memory, column by column.

const DEPTH: u32 = 64 * CHUNKS;
const STEPS: u32 = DEPTH / SIDE;
const ACROSS: u32 = COLUMNS / SIDE;
const STRIPS: u32 = ROWS / SIDE / WARPS;
const LINES: u32 = COLUMNS * 8 / THREADS;
// In vectors. The padding spreads rows over the banks.
const PITCH: u32 = DEPTH / 4 + 2;
const SCORE_PITCH: u32 = ROWS / 4 + 1;
const WEIGHT_PITCH: u32 = ROWS / 4 + 2;
// Rescaling takes a trip through memory, so it waits until a weight would pass e^5.
const SLACK: f32 = 5.0;

var<private> held: array<Left, HELD * STRIPS * STEPS>;
var<private> sums: array<Sum, STRIPS * STEPS>;
var<private> arriving: array<vec4u, LINES * CHUNKS>;
var<private> is_arriving: array<bool, LINES>;
// Counts the calls of `any_rises`, and the last one in which a peak did.
var<private> polls: u32;
var<workgroup> last_rise: array<atomic<u32>, 4>;

fn strip_row(strip: u32) -> u32 { return (subgroup % WARPS * STRIPS + strip) * SIDE; }
fn has_rows(rows: u32) -> bool { return subgroup < WARPS && strip_row(0) < rows; }
fn score_at(strip: u32, across: u32) -> u32 { return SPREAD * (SCORES_AT + across * SIDE * SCORE_PITCH + strip_row(strip) / 4); }

// Eight threads take a line of the other side's tile, and it waits in their registers while the tile before is used.
fn request(operand: u32, ahead: u32) {
    // Finding a row may read a page table, and that wait would also be one for any load before it.
    var rows: array<u32, LINES>;
    for (var line = 0u; line < LINES; line++) {
        let found = other_line(operand, ahead + line * THREADS / 8 + thread / 8);
        rows[line] = found.row;
        is_arriving[line] = found.exists;
    }
    for (var line = 0u; line < LINES; line++) {
        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            arriving[line * CHUNKS + chunk] = load_quad(other_slot(operand), rows[line] + 8 * chunk + lane());
        }
    }
}

fn stage(operand: u32) {
    for (var line = 0u; line < LINES; line++) {
        let column = line * THREADS / 8 + thread / 8;
        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            let nth = 8 * chunk + lane();
            let quad = quad_within_row(arriving[line * CHUNKS + chunk], nth, depth_of(operand), is_arriving[line]);
            put_quad(OTHER_TILE_AT + column * PITCH + 2 * nth, quad);
        }
    }
}

// Matrices are picked by branches, since their indices must be constant. naga cannot tell that a whole subgroup takes each.
@diagnostic(off, derivative_uniformity)
fn load_held(operand: u32) {
    for (var which = 0u; which < HELD; which++) {
        if which == operand {
            for (var i = 0u; i < STRIPS * STEPS; i++) {
                let at = OWN_TILE_AT + strip_row(i / STEPS) * PITCH + i % STEPS * SIDE / 4;
                held[which * STRIPS * STEPS + i] = coopLoadT<Left>(&halves[SPREAD * at], SPREAD * PITCH);
            }
        }
    }
}

fn hold(operand: u32) {
    workgroupBarrier();
    if thread == 0 { atomicStore(&last_rise[0], 0); }
    for (var item = thread; item < ROWS * DEPTH / 8; item += THREADS) {
        let octet = own_octet(operand, item / (DEPTH / 8), item % (DEPTH / 8));
        let at = OWN_TILE_AT + item / (DEPTH / 8) * PITCH + item % (DEPTH / 8) * 2;
        put_halves(at, vec4<f16>(octet[0]));
        put_halves(at + 1, vec4<f16>(octet[1]));
    }
    workgroupBarrier();
    if has_rows(ROWS) { load_held(operand); }
}

@diagnostic(off, derivative_uniformity)
fn store_products(operand: u32) {
    var products: array<Sum, STRIPS * ACROSS>;
    for (var i = 0u; i < STRIPS * ACROSS; i++) { products[i] = Sum(); }
    for (var which = 0u; which < HELD; which++) {
        if which == operand {
            for (var step = 0u; step < STEPS; step++) {
                for (var across = 0u; across < ACROSS; across++) {
                    let right = coopLoad<Right>(&halves[SPREAD * (OTHER_TILE_AT + across * SIDE * PITCH + step * SIDE / 4)], SPREAD * PITCH);
                    for (var strip = 0u; strip < STRIPS; strip++) {
                        let left = held[(which * STRIPS + strip) * STEPS + step];
                        products[strip * ACROSS + across] = coopMultiplyAdd(left, right, products[strip * ACROSS + across]);
                    }
                }
            }
        }
    }
    for (var i = 0u; i < STRIPS * ACROSS; i++) { coopStore(products[i], &arena[score_at(i / ACROSS, i % ACROSS)], SPREAD * SCORE_PITCH); }
}

fn own_scores(column: u32) -> u32 { return SCORES_AT + column * SCORE_PITCH + thread / 8; }

fn fetch_columns(first: u32, step: u32) -> mat4x4f {
    return mat4x4f(fetch(own_scores(first)), fetch(own_scores(first + step)),
                   fetch(own_scores(first + 2 * step)), fetch(own_scores(first + 3 * step)));
}

fn multiply(operand: u32, next: u32, rows: u32, columns: u32) -> mat4x4f {
    workgroupBarrier();
    stage(operand);
    workgroupBarrier();
    request(next, 0);
    if has_rows(rows) { store_products(operand); }
    workgroupBarrier();
    return fetch_columns(lane(), 8);
}

// Moves COLUMNS of the sums' columns to where the scores go, or back.
@diagnostic(off, derivative_uniformity)
fn move_sums(piece: u32, back: bool) {
    for (var i = 0u; i < STRIPS * STEPS; i++) {
        if i % STEPS / ACROSS == piece {
            let at = score_at(i / STEPS, i % ACROSS);
            if back { sums[i] = coopLoad<Sum>(&arena[at], SPREAD * SCORE_PITCH); } else { coopStore(sums[i], &arena[at], SPREAD * SCORE_PITCH); }
        }
    }
}

fn spill(piece: u32) {
    workgroupBarrier();
    if has_rows(ROWS) { move_sums(piece, false); }
    workgroupBarrier();
}

fn any_rises(rises: bool) -> bool {
    polls++;
    if rises { atomicStore(&last_rise[0], polls); }
    return workgroupUniformLoad(&last_rise[0]) == polls;
}

fn rescale(factors: vec4f) {
    for (var piece = 0u; piece != DEPTH / COLUMNS; piece++) {
        spill(piece);
        for (var j = 0u; j < 4; j++) { put(own_scores(lane() + 8 * j), fetch(own_scores(lane() + 8 * j)) * factors); }
        workgroupBarrier();
        if has_rows(ROWS) { move_sums(piece, true); }
    }
}

fn add_products() {
    for (var across = 0u; across < ACROSS; across++) {
        var weights: array<Left, STRIPS>;
        for (var strip = 0u; strip < STRIPS; strip++) {
            let at = WEIGHTS_AT + across * SIDE * WEIGHT_PITCH + strip_row(strip) / 4;
            weights[strip] = coopLoad<Left>(&halves[SPREAD * at], SPREAD * WEIGHT_PITCH);
        }
        for (var step = 0u; step < STEPS; step++) {
            let at = OTHER_TILE_AT + across * SIDE * PITCH + step * SIDE / 4;
            let right = coopLoadT<Right>(&halves[SPREAD * at], SPREAD * PITCH);
            for (var strip = 0u; strip < STRIPS; strip++) {
                sums[strip * STEPS + step] = coopMultiplyAdd(weights[strip], right, sums[strip * STEPS + step]);
            }
        }
    }
}

fn accumulate(weights: mat4x4f, rows: u32, columns: u32) {
    workgroupBarrier();
    for (var j = 0u; j < 4; j++) { put_halves(WEIGHTS_AT + (lane() + 8 * j) * WEIGHT_PITCH + thread / 8, vec4<f16>(weights[j])); }
    stage(WEIGHED);
    workgroupBarrier();
    request(FIRST, COLUMNS);
    if has_rows(rows) { add_products(); }
}

fn sums_of(chunk: u32) -> array<Octet, 4> {
    var low: mat4x4f;
    var high: mat4x4f;
    for (var side = 0u; side < 2; side++) {
        spill(2 * chunk + side);
        if lane() / 4 == side {
            low = transpose(fetch_columns(lane() % 4 * 8, 1));
            high = transpose(fetch_columns(lane() % 4 * 8 + 4, 1));
        }
    }
    return array(Octet(low[0], high[0]), Octet(low[1], high[1]), Octet(low[2], high[2]), Octet(low[3], high[3]));
}
