// A tile of a product, by multiply-adds in f32. Each thread keeps eight rows by eight columns in registers.
//
// Workgroup memory has both factors with the sum's index slowest. Within a line, the low halves of all the octets
// come before the high halves, so that neighbouring threads read neighbouring vectors.

fn factor_octet(slot: u32, index: vec3u, octet: u32) -> Octet {
    let row = row_at(slot, index);
    if slot == FIRST || BITS == 0 { return load_float_octet(slot, row, octet); }
    let header = header_of(row, octet / 4);
    return code_octet(row, octet / 4, octet % 4, header.y) * header.x;
}

// Copies `side` rows of a factor from row `first`, and DEPTH of their elements from `start`, in patches of 4 by 8.
fn stage(slot: u32, at: u32, side: u32, transposed: bool, batch: vec2u, first: u32, start: u32) {
    let octets = select(DEPTH, side, transposed) / 8;
    for (var item = thread; item < side * DEPTH / 32; item += THREADS) {
        let quad = item / octets;
        let nth = item % octets;
        let row = select(first, start, transposed) + 4 * quad;
        let octet = select(start, first, transposed) / 8 + nth;
        var low: mat4x4f;
        var high: mat4x4f;
        for (var i = 0u; i < 4; i++) {
            let size = select(launch.call.depth, select(0u, 0xffffffffu, row + i < launch.call.depth), transposed);
            let loaded = clipped(factor_octet(slot, vec3u(batch, row + i), octet), octet, size);
            low[i] = loaded[0];
            high[i] = loaded[1];
        }
        var corner = at + 4 * quad * (side / 4) + nth;
        var apart = side / 8;
        if !transposed {
            corner = at + 8 * nth * (side / 4) + quad % 2 * (side / 8) + quad / 2;
            apart = side;
            low = transpose(low);
            high = transpose(high);
        }
        for (var i = 0u; i < 4; i++) {
            put(corner + i * (side / 4), low[i]);
            put(corner + i * (side / 4) + apart, high[i]);
        }
    }
}

fn run(workgroup: u32) {
    let place = cell(workgroup);
    let down = thread / (COLUMNS / 8);
    let across = thread % (COLUMNS / 8);
    let first_row = place.z * ROWS + 8 * down;
    var sums: array<Octet, 8>;
    for (var start = 0u; start < launch.call.depth; start += DEPTH) {
        workgroupBarrier();
        stage(FIRST, FIRST_TILE_AT, ROWS, launch.call.first_transposed != 0, place.xy, place.z * ROWS, start);
        stage(SECOND, SECOND_TILE_AT, COLUMNS, launch.call.second_transposed != 0, place.xy, place.w * COLUMNS, start);
        workgroupBarrier();
        for (var k = 0u; k < select(0, min(DEPTH, launch.call.depth - start), first_row < launch.call.rows); k++) {
            let a = FIRST_TILE_AT + k * (ROWS / 4) + down;
            let b = SECOND_TILE_AT + k * (COLUMNS / 4) + across;
            let left = Octet(fetch(a), fetch(a + ROWS / 8));
            let right = Octet(fetch(b), fetch(b + COLUMNS / 8));
            for (var row = 0u; row < 8; row++) { sums[row] += right * left[row / 4][row % 4]; }
        }
    }
    let octet = place.w * COLUMNS / 8 + across;
    let bias = bias_octet(octet);
    for (var row = 0u; row < 8; row++) { emit_octet(vec3u(place.xy, first_row + row), octet, sums[row] * launch.call.multiplier + bias); }
}
