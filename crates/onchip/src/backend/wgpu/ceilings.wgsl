// Nothing but multiply-adds, in chains that do not wait for each other.

fn run(workgroup: u32) {
    var sums: array<vec4f, CHAINS>;
    for (var i = 0u; i < CHAINS; i++) { sums[i] = vec4f(vec4u(0, 1, 2, 3) + 4 * i + thread); }
    let factor = vec4f(launch.call.factor);
    for (var nth = 0u; nth < launch.call.rounds; nth++) {
        for (var i = 0u; i < CHAINS; i++) { sums[i] = fma(sums[i], factor, factor); }
    }
    var total = vec4f();
    for (var i = 0u; i < CHAINS; i++) { total += sums[i]; }
    store_word(OUT, position(OUT, vec4u(cell(workgroup).xyz, thread)), bits_of(dot(total, total)));
}
