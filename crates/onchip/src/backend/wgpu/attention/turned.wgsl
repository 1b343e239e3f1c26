// Reads X with RoPE applied.

fn load_number(index: vec3u, column: u32) -> f32 {
    let bits = load_bits(X, position(X, vec4u(index, column)));
    return select(float_in(type_of(X), bits), widen_bytes(E4M3, bits).x, type_of(X) == E4M3);
}

// Zero past the head's end.
fn load_turned(element: Element, place: i32) -> f32 {
    let column = element.column;
    let pairs = launch.call.pairs;
    if column >= columns_of(X) { return 0.0; }
    let own = load_number(element.index, column);
    if column >= 2 * pairs { return own; }
    let interleaved = launch.call.interleaved != 0;
    let second = select(column >= pairs, column % 2 != 0, interleaved);
    let distance = select(pairs, 1, interleaved);
    let other = load_number(element.index, select(column + distance, column - distance, second));
    let turn = rotation(select(column % pairs, column / 2, interleaved), long_position(place));
    return (own * turn.x + select(-other, other, second) * turn.y) * launch.call.rope_gain;
}
