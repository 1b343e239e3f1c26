// A tile of an f16 product, by cooperative matrices. The first WARPS subgroups each keep TALL by WIDE of them.
//
// Factors lie in workgroup memory the way they lie in their tensors, since a matrix loads either way. The next
// step's elements are on their way to registers while this step's are multiplied.

const TALL: u32 = ROWS / SIDE * WARPS_ACROSS / WARPS;
const WIDE: u32 = COLUMNS / SIDE / WARPS_ACROSS;

struct Factor {
    slot: u32,
    at: u32,
    side: u32,
    transposed: bool,
}

const FIRST_FACTOR = Factor(FIRST, FIRST_TILE_AT, ROWS, FIRST_TRANSPOSED);
const SECOND_FACTOR = Factor(SECOND, SECOND_TILE_AT, COLUMNS, SECOND_TRANSPOSED);

var<private> place: vec4u;
var<private> arriving: array<vec4u, FIRST_LOADS + SECOND_LOADS>;
var<private> sums: array<Sum, TALL * WIDE>;

fn octets_of(factor: Factor) -> u32 { return select(DEPTH, factor.side, factor.transposed) / 8; }
// In vectors. The padding spreads lines over the banks.
fn pitch_of(factor: Factor) -> u32 { return 2 * octets_of(factor) + 2; }

// The line and the octet of a thread's load within the tile.
fn item_of(factor: Factor, load: u32) -> vec2u {
    let item = load * THREADS + thread;
    return vec2u(item / octets_of(factor), item % octets_of(factor));
}

fn request(factor: Factor, load: u32, tile: u32, start: u32) -> vec4u {
    let first = tile * factor.side;
    let item = item_of(factor, load) + select(vec2u(first, start / 8), vec2u(start, first / 8), factor.transposed);
    return load_quad(factor.slot, row_at(factor.slot, vec3u(place.xy, item.x)) + item.y);
}

fn request_step(start: u32) {
    for (var i = 0u; i < FIRST_LOADS; i++) { arriving[i] = request(FIRST_FACTOR, i, place.z, start); }
    for (var i = 0u; i < SECOND_LOADS; i++) { arriving[FIRST_LOADS + i] = request(SECOND_FACTOR, i, place.w, start); }
}

// Zeroes what lies beyond the `remaining` terms of the sum.
fn clip(factor: Factor, load: u32, quad: vec4u, remaining: u32) -> vec4u {
    let item = item_of(factor, load);
    return quad_prefix(quad, select(remaining - min(8 * item.y, remaining), 8 * u32(item.x < remaining), factor.transposed));
}

fn stage(factor: Factor, load: u32, quad: vec4u) {
    if (load + 1) * THREADS > factor.side * DEPTH / 8 && load * THREADS + thread >= factor.side * DEPTH / 8 { return; }
    let item = item_of(factor, load);
    put_quad(factor.at + item.x * pitch_of(factor) + 2 * item.y, quad);
}

fn stage_step(remaining: u32) {
    if remaining < DEPTH {
        for (var i = 0u; i < FIRST_LOADS; i++) { arriving[i] = clip(FIRST_FACTOR, i, arriving[i], remaining); }
        for (var i = 0u; i < SECOND_LOADS; i++) { arriving[FIRST_LOADS + i] = clip(SECOND_FACTOR, i, arriving[FIRST_LOADS + i], remaining); }
    }
    for (var i = 0u; i < FIRST_LOADS; i++) { stage(FIRST_FACTOR, i, arriving[i]); }
    for (var i = 0u; i < SECOND_LOADS; i++) { stage(SECOND_FACTOR, i, arriving[FIRST_LOADS + i]); }
}

fn matrix_at(factor: Factor, nth: u32, k: u32) -> u32 {
    let corner = select(vec2u(nth * SIDE, k), vec2u(k, nth * SIDE), factor.transposed);
    return SPREAD * (factor.at + corner.x * pitch_of(factor) + corner.y / 4);
}

// naga cannot tell that the branch is the same throughout a subgroup.
@diagnostic(off, derivative_uniformity)
fn multiply() {
    let first_pitch = SPREAD * pitch_of(FIRST_FACTOR);
    let second_pitch = SPREAD * pitch_of(SECOND_FACTOR);
    for (var step = 0u; step < DEPTH / SIDE; step++) {
        let k = step * SIDE;
        var left: array<Left, TALL>;
        for (var i = 0u; i < TALL; i++) {
            let at = matrix_at(FIRST_FACTOR, subgroup % WARPS / WARPS_ACROSS * TALL + i, k);
            if FIRST_TRANSPOSED { left[i] = coopLoad<Left>(&halves[at], first_pitch); } else { left[i] = coopLoadT<Left>(&halves[at], first_pitch); }
        }
        for (var j = 0u; j < WIDE; j++) {
            let at = matrix_at(SECOND_FACTOR, subgroup % WARPS_ACROSS * WIDE + j, k);
            var right: Right;
            if SECOND_TRANSPOSED { right = coopLoadT<Right>(&halves[at], second_pitch); } else { right = coopLoad<Right>(&halves[at], second_pitch); }
            for (var i = 0u; i < TALL; i++) { sums[i * WIDE + j] = coopMultiplyAdd(left[i], right, sums[i * WIDE + j]); }
        }
    }
}

// Each subgroup has room for one matrix.
@diagnostic(off, derivative_uniformity)
fn spill(nth: u32) {
    let at = SPREAD * (RESULTS_AT + subgroup * SIDE * SIDE / 4);
    for (var i = 0u; i < TALL * WIDE; i++) {
        if i == nth { coopStoreT(sums[i], &arena[at], SPREAD * SIDE / 4); }
    }
}

fn run(workgroup: u32) {
    place = cell(workgroup);
    request_step(0);
    for (var start = 0u; start < launch.call.depth; start += DEPTH) {
        workgroupBarrier();
        let remaining = launch.call.depth - start;
        stage_step(remaining);
        workgroupBarrier();
        // The last request is never used, and costs less than a branch.
        request_step(start + DEPTH);
        if subgroup < WARPS { multiply(); }
    }
    for (var nth = 0u; nth != TALL * WIDE; nth++) {
        workgroupBarrier();
        if subgroup < WARPS { spill(nth); }
        workgroupBarrier();
        for (var item = thread; item < WARPS * SIDE * SIDE / 8; item += THREADS) {
            let line = item / (SIDE / 8);
            let warp = line / SIDE;
            let row = place.z * ROWS + (warp / WARPS_ACROSS * TALL + nth / WIDE) * SIDE + line % SIDE;
            let octet = (place.w * COLUMNS + (warp % WARPS_ACROSS * WIDE + nth % WIDE) * SIDE) / 8 + item % (SIDE / 8);
            let value = Octet(fetch(RESULTS_AT + 2 * item), fetch(RESULTS_AT + 2 * item + 1));
            emit_octet(vec3u(place.xy, row), octet, value + bias_octet(octet));
        }
    }
}
