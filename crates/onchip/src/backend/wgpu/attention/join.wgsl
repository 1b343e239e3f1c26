// Joins parts of attention over separate keys, and finishes the result: the sink, the values' factor and rotation,
// and any type and strides.
//
// A row of PARTS has each part's sums, padded to whole blocks, and then an octet that starts with their reference
// and their total weight. A merge's parts are normalised already, and have only their log-sum-exp there.

fn statistics_of(row: u32, part: u32) -> vec2f {
    let at = row + 8 * ((part + 1) * launch.call.part_octets - 1);
    let peak = load_word(PARTS, at);
    if launch.call.normalised != 0 { return vec2f(float_of(peak), f32(peak != MINUS_INFINITY_BITS)); }
    return bitcast<vec2f>(vec2u(peak, load_word(PARTS, at + 1)));
}

fn run(workgroup: u32) {
    let element = element_of(workgroup);
    let row = position(PARTS, vec4u(element.index, 0));
    var peak = HIDDEN;
    var total = 0.0;
    if present(SINKS) {
        let sink = load_float(SINKS, vec4u(0, 0, 0, element.index.z));
        if bits_of(sink) != MINUS_INFINITY_BITS { peak = sink; total = 1.0; }
    }
    let sink = peak;
    for (var part = 0u; part < launch.call.parts; part++) {
        let statistics = statistics_of(row, part);
        if bits_of(statistics.y) != 0 { peak = max(peak, statistics.x); }
    }
    total *= decay(vec4f(sink - peak)).x;
    var sum = 0.0;
    for (var part = 0u; part < launch.call.parts; part++) {
        let statistics = statistics_of(row, part);
        let own = float_of(load_word(PARTS, row + 8 * part * launch.call.part_octets + element.column));
        let weight = decay(vec4f(statistics.x - peak)).x;
        if bits_of(statistics.y) != 0 {
            total += weight * statistics.y;
            sum += weight * own;
        }
    }

    var value = rotate_block(normalised(vec4f(sum), total)).x;
    if present(V_FACTOR) { value *= factor_of(V_FACTOR, segment_of_token(element.index.x, element.index.y) - 1, element.index.z); }
    if !element.live || element.column >= columns_of(OUT) { return; }
    store_float(OUT, vec4u(element.index, element.column), value);
    if element.column == 0 && present(LSE) { store_word(LSE, position(LSE, vec4u(element.index, 0)), log_sum_bits(peak, total)); }
}
