// RMSNorm and LayerNorm. A thread keeps its first HELD octets in registers, and reads any others once a pass.

var<private> held: array<Octet, HELD>;

fn with_residual(x: Octet, residual: Octet) -> Octet {
    return Octet(rounded(DTYPE, x[0] + residual[0]), rounded(DTYPE, x[1] + residual[1]));
}

fn input(octet: u32) -> Octet {
    if !present(RESIDUAL) { return row_octet(X, octet); }
    return with_residual(row_octet(X, octet), row_octet(RESIDUAL, octet));
}

// No branch comes between the loads, so that they wait together.
fn hold_inputs() {
    for (var i = 0u; i < HELD; i++) { held[i] = row_octet(X, min(own_octet(i), octet_count() - 1)); }
    if !present(RESIDUAL) { return; }
    for (var i = 0u; i < HELD; i++) { held[i] = with_residual(held[i], row_octet(RESIDUAL, min(own_octet(i), octet_count() - 1))); }
}

// The sums of the elements' distances from `centre`, and of their squares.
fn moments_of(x: Octet, octet: u32, centre: f32) -> vec2f {
    let apart = clipped(x - splat(centre), octet, 0.0);
    return vec2f(total_of(apart[0] + apart[1]), total_of(apart[0] * apart[0] + apart[1] * apart[1]));
}

fn mean_moments(centre: f32) -> vec2f {
    let step = launch.call.team_size;
    var sums = vec2f();
    for (var i = 0u; i < HELD; i++) { sums += moments_of(held[i], own_octet(i), centre); }
    for (var octet = own_octet(HELD); octet < octet_count(); octet += step) { sums += moments_of(input(octet), octet, centre); }
    return sum_over(sums.xyxy, step).xy / f32(columns_of(X));
}

fn run(workgroup: u32) {
    join_team(workgroup);
    hold_inputs();
    let centred = launch.call.centred != 0;
    var centre = 0.0;
    if centred { centre = mean_moments(0.0).x; }
    let moments = mean_moments(centre);
    // What the first pass's rounding left of the mean.
    let rest = select(0.0, moments.x, centred);
    let gain = 1.0 / sqrt(abs(moments.y - rest * rest) + launch.call.eps);
    if !live { return; }

    let weights = row_at(WEIGHT, vec3u());
    let biases = row_at(BIAS, vec3u());
    for (var octet = own_octet(0); octet < octet_count(); octet += launch.call.team_size) {
        var x = held[0];
        for (var i = 0u; i < HELD; i++) { held[i] = held[min(i + 1, HELD - 1)]; }
        if octet >= own_octet(HELD) { x = input(octet); }
        let weight = load_float_octet(WEIGHT, weights, octet);
        var y = (x - splat(centre) - splat(rest)) * gain;
        y = Octet(y[0] * weight[0], y[1] * weight[1]);
        if present(BIAS) { y += load_float_octet(BIAS, biases, octet); }
        // This comes last, since the sum may be the residual itself.
        if present(SUM) { store_row_octet(SUM, octet, x); }
        store_row_octet(OUT, octet, y);
    }
}
