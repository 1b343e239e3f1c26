// The gradient of one head's sink: its weight times -delta, summed over all queries in a fixed order.

fn run(workgroup: u32) {
    let head = cell(workgroup).w;
    let sink = load_float(SINKS, vec4u(0, 0, 0, head));
    let tokens = launch.call.queries;
    var sum = vec4f();
    if present(STATISTICS) && bits_of(sink) != MINUS_INFINITY_BITS {
        for (var n = thread; n < (launch.tensors[STATISTICS].last.x + 1) * tokens; n += THREADS) {
            let at = position(STATISTICS, vec4u(n / tokens, n % tokens, head, 0));
            let lse = load_word(STATISTICS, at);
            if lse != HIDDEN_BITS { sum -= decay(vec4f(sink - float_of(lse))) * float_of(load_word(STATISTICS, at + 1)); }
        }
    }
    sum = sum_over(sum, THREADS);
    if thread == 0 { store_float(D_SINKS, vec4u(0, 0, 0, head), sum.x); }
}
