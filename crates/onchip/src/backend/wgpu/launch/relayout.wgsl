// Copies one element a thread, or writes zeros if there is no source.

fn run(workgroup: u32) {
    let n = workgroup * THREADS + thread;
    if n >= cell_count() { return; }
    let index = cell(n);
    var bits = 0u;
    if present(X) { bits = load_bits(X, position(X, index)); }
    if launch.call.converts != 0 { bits = float_bits(type_of(OUT), float_in(type_of(X), bits)); }
    store_bits(OUT, index, bits);
}
