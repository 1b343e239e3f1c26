// Softmax in three passes, the last two from the cache. Infinities and NaN are told by their bits.

const LOWEST: f32 = -0x1.fffffep127f;

fn weights_at(octet: u32, peak: f32) -> Octet {
    let x = row_octet(X, octet);
    var weights: Octet;
    for (var side = 0u; side < 2; side++) {
        weights[side] = select(decay(x[side] - peak), vec4f(), bitcast<vec4u>(x[side]) == vec4u(MINUS_INFINITY_BITS));
    }
    return clipped(weights, octet, 0.0);
}

fn run(workgroup: u32) {
    join_team(workgroup);
    let step = launch.call.team_size;
    let last = octet_count() - 1;
    // As unsigned numbers, the bits of a negative NaN are the highest; as signed ones, those of the others and +inf.
    var unsigned_peak = 0u;
    var signed_peak = 0;
    var peak = LOWEST;
    for (var first = own_octet(0); first <= last; first += HELD * step) {
        var held: array<Octet, HELD>;
        for (var i = 0u; i < HELD; i++) { held[i] = row_octet(X, min(first + i * step, last)); }
        for (var i = 0u; i < HELD; i++) {
            let x = clipped(held[i], min(first + i * step, last), LOWEST);
            for (var j = 0u; j < 8; j++) {
                let bits = bits_of(x[j / 4][j % 4]);
                unsigned_peak = max(unsigned_peak, bits);
                signed_peak = max(signed_peak, bitcast<i32>(bits));
                peak = max(peak, float_of(min(bits, MINUS_INFINITY_BITS - 1)));
            }
        }
    }
    let spoilt = unsigned_peak > MINUS_INFINITY_BITS || signed_peak >= i32(INFINITY_BITS);
    let found = max_over(vec4f(select(peak, 0.0, spoilt), f32(spoilt), 0.0, 0.0), step);
    var sums = vec4f();
    for (var octet = own_octet(0); octet <= last; octet += step) {
        let weights = weights_at(octet, found.x);
        sums += weights[0] + weights[1];
    }
    let total = sum_over(vec4f(total_of(sums)), step).x;
    let gain = float_of(select(bits_of(select(1.0 / total, 0.0, total == 0.0)), NAN_BITS, found.y != 0.0));
    if !live { return; }
    for (var octet = own_octet(0); octet <= last; octet += step) { store_row_octet(OUT, octet, weights_at(octet, found.x) * gain); }
}
