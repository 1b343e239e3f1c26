// Softmax in three passes, the last two from the cache. Infinities and NaN are told by their bits.

const LOWEST: f32 = -0x1.fffffep127f;

// Half an octet's bits, with -inf past the row's end.
fn bits_in(x: Octet, octet: u32, side: u32) -> vec4u {
    let inside = 8 * octet + 4 * side + vec4u(0, 1, 2, 3) < vec4u(columns_of(X));
    return select(vec4u(MINUS_INFINITY_BITS), bitcast<vec4u>(x[side]), inside);
}

fn weights_at(octet: u32, peak: f32) -> Octet {
    let x = row_octet(X, octet);
    var weights: Octet;
    for (var side = 0u; side < 2; side++) {
        weights[side] = select(decay(x[side] - peak), vec4f(), bits_in(x, octet, side) == vec4u(MINUS_INFINITY_BITS));
    }
    return weights;
}

fn run(workgroup: u32) {
    join_team(workgroup);
    let step = launch.call.team_size;
    var peaks = vec4f(LOWEST);
    var spoilt = false;
    for (var octet = first_octet(); octet < octet_count(); octet += step) {
        let x = row_octet(X, octet);
        for (var side = 0u; side < 2; side++) {
            let bits = bits_in(x, octet, side);
            let finite = (bits & vec4u(INFINITY_BITS)) != vec4u(INFINITY_BITS);
            peaks = max(peaks, select(vec4f(LOWEST), x[side], finite));
            spoilt |= any(!finite & (bits != vec4u(MINUS_INFINITY_BITS)));
        }
    }
    let found = max_over(vec4f(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), f32(spoilt), 0.0, 0.0), step);
    var sums = vec4f();
    for (var octet = first_octet(); octet < octet_count(); octet += step) {
        let weights = weights_at(octet, found.x);
        sums += weights[0] + weights[1];
    }
    let total = total_of(sum_over(sums, step));
    let gain = float_of(select(bits_of(select(1.0 / total, 0.0, total == 0.0)), NAN_BITS, found.y != 0.0));
    if !live { return; }
    for (var octet = first_octet(); octet < octet_count(); octet += step) { store_row_octet(OUT, octet, weights_at(octet, found.x) * gain); }
}
