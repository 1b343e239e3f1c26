// RMSNorm and LayerNorm. A thread keeps its first two octets in registers, and reads any others once a pass.

fn input(octet: u32) -> Octet {
    let x = row_octet(X, octet);
    if !present(RESIDUAL) { return x; }
    let sum = x + row_octet(RESIDUAL, octet);
    return Octet(rounded(DTYPE, sum[0]), rounded(DTYPE, sum[1]));
}

// The sums of the elements' distances from `centre`, and of their squares.
fn moments_of(x: Octet, octet: u32, centre: f32) -> vec2f {
    let apart = clipped(x - splat(centre), octet);
    return vec2f(total_of(apart[0] + apart[1]), total_of(apart[0] * apart[0] + apart[1] * apart[1]));
}

fn mean_moments(held: array<Octet, 2>, centre: f32) -> vec2f {
    let step = launch.call.team_size;
    var sums = moments_of(held[0], first_octet(), centre) + moments_of(held[1], first_octet() + step, centre);
    for (var octet = first_octet() + 2 * step; octet < octet_count(); octet += step) { sums += moments_of(input(octet), octet, centre); }
    return sum_over(sums.xyxy, step).xy / f32(columns_of(X));
}

fn run(workgroup: u32) {
    join_team(workgroup);
    let step = launch.call.team_size;
    let last = octet_count() - 1;
    let held = array(input(min(first_octet(), last)), input(min(first_octet() + step, last)));
    let centred = launch.call.centred != 0;
    var centre = 0.0;
    if centred { centre = mean_moments(held, 0.0).x; }
    let moments = mean_moments(held, centre);
    // What the first pass's rounding left of the mean.
    let rest = select(0.0, moments.x, centred);
    let gain = 1.0 / sqrt(abs(moments.y - rest * rest) + launch.call.eps);
    if !live { return; }

    for (var octet = first_octet(); octet <= last; octet += step) {
        var x = held[0];
        if octet >= 2 * step { x = input(octet); } else if octet >= step { x = held[1]; }
        // This comes last, since the sum may be the residual itself.
        if present(SUM) { store_row_octet(SUM, octet, x); }
        let weight = load_float_octet(WEIGHT, row_at(WEIGHT, vec3u()), octet);
        var y = (x - splat(centre) - splat(rest)) * gain;
        y = Octet(y[0] * weight[0], y[1] * weight[1]);
        if present(BIAS) { y += load_float_octet(BIAS, row_at(BIAS, vec3u()), octet); }
        store_row_octet(OUT, octet, y);
    }
}
