// RoPE's angles. A driver's `sin` and `cos` may be off by 2^-11, so they are not used.

// The cosine and sine of a pair's angle at a 64-bit position.
fn rotation(pair: u32, place: vec2u) -> vec2f {
    let entry = launch.turns[pair / 2];
    let turn = multiply64(select(entry.xy, entry.zw, pair % 2 != 0), place).y;
    let quadrant = (turn + 0x20000000) >> 30;
    let x = f32(bitcast<i32>(turn - (quadrant << 30))) * (6.283185307179586 / 4294967296.0);
    let s = x * x;
    let sine = x + x * s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s * (1.0 / 362880.0))));
    let cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0 - s * (1.0 / 3628800.0)))));
    let turned = select(vec2f(cosine, sine), vec2f(-sine, cosine), (quadrant & 1) != 0);
    return select(turned, -turned, quadrant >= 2);
}

fn long_position(place: i32) -> vec2u { return bitcast<vec2u>(vec2i(place, place >> 31)); }
