// One function of each element. A cell is an octet where every row is aligned, and otherwise one element.

fn silu(x: vec4f) -> vec4f {
    let tail = decay(-abs(x));
    return select(x, x * tail, x < vec4f()) / (1.0 + tail);
}

fn apply(a: vec4f, b: vec4f) -> vec4f {
    let left = select(a, silu(a), launch.call.gated != 0);
    if !present(SECOND) { return left; }
    return select(left * b, left + b, launch.call.adds != 0);
}

fn run(workgroup: u32) {
    let n = workgroup * THREADS + thread;
    if n >= cell_count() { return; }
    let place = cell(n);
    if !OCTETS {
        store_float(OUT, place, apply(vec4f(load_float(FIRST, place)), vec4f(load_float(SECOND, place))).x);
        return;
    }
    // A row may be longer than a binding, so the place is counted from the octet's own first element.
    let index = vec4u(place.xyz, 8 * place.w);
    let a = load_float_octet(FIRST, quad_at(FIRST, index), 0);
    let b = load_float_octet(SECOND, quad_at(SECOND, index), 0);
    store_octet(OUT, type_of(OUT), quad_at(OUT, index), 0, Octet(apply(a[0], b[0]), apply(a[1], b[1])));
}
