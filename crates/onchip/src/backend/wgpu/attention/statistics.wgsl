// What the backward pass needs of each query: its log-sum-exp, and delta = d_out . out - d_lse, which every weight's
// gradient is measured from. Eight threads take a query.

fn run(workgroup: u32) {
    let n = (workgroup * THREADS + thread) / 8;
    let index = cell(min(n, cell_count() - 1));
    let size = launch.call.value_dim;
    var sums = vec4f();
    for (var octet = thread % 8; 8 * octet < size; octet += 8) {
        let a = octet_prefix(load_float_octet(OUT, row_at(OUT, index.xyz), octet), size - 8 * octet);
        let b = octet_prefix(load_float_octet(D_OUT, row_at(D_OUT, index.xyz), octet), size - 8 * octet);
        sums += a[0] * b[0] + a[1] * b[1];
    }
    var delta = dot(sum_over(sums, 8), vec4f(1.0));
    if thread % 8 != 0 || n >= cell_count() { return; }
    if present(D_LSE) { delta -= load_float(D_LSE, index); }
    let lse = load_word(LSE, position(LSE, index));
    let at = position(STATISTICS, index);
    // A query that saw nothing gets weights of 0, whatever gradients arrive for it.
    store_word(STATISTICS, at, select(lse, HIDDEN_BITS, lse == MINUS_INFINITY_BITS));
    store_word(STATISTICS, at + 1, bits_of(delta));
}
