// Rounds one block of 32 activations a thread to signed bytes. The quad after them has their scale and their sum.

fn run(workgroup: u32) {
    let n = workgroup * THREADS + thread;
    if n >= cell_count() { return; }
    let place = cell(n);
    var x: array<vec4f, 8>;
    // Sizes compare as their bits do, with NaN on top.
    var largest = vec4u();
    for (var nth = 0u; nth < 4; nth++) {
        let octet = 4 * place.w + nth;
        let own = octet_prefix(load_float_octet(X, row_at(X, place.xyz), octet), columns_of(X) - min(8 * octet, columns_of(X)));
        for (var i = 0u; i < 2; i++) {
            x[2 * nth + i] = own[i];
            largest = max(largest, bitcast<vec4u>(own[i]) & vec4u(0x7fffffff));
        }
    }
    let size = max(max(largest.x, largest.y), max(largest.z, largest.w));
    let scale = float_of(size) / 127.0;
    var sums = vec4f();
    var words: array<vec4u, 2>;
    for (var i = 0u; i < 8; i++) {
        let codes = select(vec4f(), clamp(round(x[i] / scale), vec4f(-127.0), vec4f(127.0)), size < INFINITY_BITS && scale > 0.0);
        sums += codes;
        words[i / 4][i % 4] = pack4xI8(vec4i(codes));
    }
    let at = row_at(OUT, place.xyz) + 3 * place.w;
    store_quad(OUT, at, words[0]);
    store_quad(OUT, at + 1, words[1]);
    store_quad(OUT, at + 2, vec4u(select(NAN_BITS, bits_of(scale), size < INFINITY_BITS), bits_of(dot(sums, vec4f(1.0))), 0, 0));
}
