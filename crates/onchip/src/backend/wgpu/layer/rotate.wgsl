// RoPE on its own. A thread takes one pair, so it may work in place, or else one element that does not turn.

fn run(workgroup: u32) {
    let n = workgroup * THREADS + thread;
    if n >= cell_count() { return; }
    let place = cell(n);
    let pairs = launch.call.pairs;
    if place.w >= pairs {
        let index = vec4u(place.xyz, place.w + pairs);
        store_bits(OUT, index, load_bits(X, position(X, index)));
        return;
    }
    let at = position(POSITIONS, vec4u(0, 0, place.xy));
    var token = long_position(bitcast<i32>(load_bits(POSITIONS, at)));
    if launch.tensors[POSITIONS].bytes == 8 { token.y = load_word(POSITIONS, 2 * at + 1); }
    let turn = rotation(place.w, token);

    let columns = select(place.w + vec2u(0, pairs), 2 * place.w + vec2u(0, 1), launch.call.interleaved != 0);
    let x = load_float(X, vec4u(place.xyz, columns.x));
    let y = load_float(X, vec4u(place.xyz, columns.y));
    store_float(OUT, vec4u(place.xyz, columns.x), (x * turn.x - y * turn.y) * launch.call.gain);
    store_float(OUT, vec4u(place.xyz, columns.y), (y * turn.x + x * turn.y) * launch.call.gain);
}
