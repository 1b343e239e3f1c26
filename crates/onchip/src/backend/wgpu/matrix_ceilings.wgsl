// Nothing but products of cooperative matrices, in chains that do not wait for each other.

fn multiply() {
    let left = coopLoad<Left>(&halves[SPREAD * OPERAND_AT], SPREAD * SIDE / 4);
    let right = coopLoad<Right>(&halves[SPREAD * OPERAND_AT], SPREAD * SIDE / 4);
    // Each chain starts from memory, so that the compiler cannot tell them to be equal.
    var sums: array<Sum, CHAINS>;
    for (var i = 0u; i < CHAINS; i++) { sums[i] = coopLoad<Sum>(&arena[SPREAD * (RESULTS_AT + i * SIDE * SIDE / 4)], SPREAD * SIDE / 4); }
    for (var nth = 0u; nth < launch.call.rounds; nth++) {
        for (var i = 0u; i < CHAINS; i++) { sums[i] = coopMultiplyAdd(left, right, sums[i]); }
    }
    for (var i = 0u; i < CHAINS; i++) { coopStore(sums[i], &arena[SPREAD * (RESULTS_AT + i * SIDE * SIDE / 4)], SPREAD * SIDE / 4); }
}

fn run(workgroup: u32) {
    for (var i = thread; i < SIDE * SIDE / 4; i += THREADS) { put_halves(OPERAND_AT + i, vec4<f16>(vec4f(launch.call.factor))); }
    for (var i = thread; i < CHAINS * SIDE * SIDE / 4; i += THREADS) { put(RESULTS_AT + i, vec4f()); }
    workgroupBarrier();
    if subgroup == 0 { multiply(); }
    workgroupBarrier();
    store_word(OUT, position(OUT, vec4u(cell(workgroup).xyz, thread)), bits_of(fetch(RESULTS_AT + thread).x));
}
