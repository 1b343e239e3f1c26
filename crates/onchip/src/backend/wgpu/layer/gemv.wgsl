// A product with ROWS rows, at the speed of memory. A team of threads makes four outputs, so that each element of
// FIRST that it reads serves four weights; its threads take turns along the sum. A cell is one team's.

// One vector of four outputs for each row.
alias Sums = array<vec4f, ROWS>;

var<private> inputs: array<u32, ROWS>;
var<private> weights: vec4u;

fn input_octet(row: u32, octet: u32) -> Octet {
    return clipped(load_float_octet(FIRST, inputs[row], octet), octet, launch.call.depth);
}

fn dots(x: Octet, w: array<Octet, 4>) -> vec4f {
    return x[0] * mat4x4f(w[0][0], w[1][0], w[2][0], w[3][0]) + x[1] * mat4x4f(w[0][1], w[1][1], w[2][1], w[3][1]);
}

fn add_floats(sums: ptr<function, Sums>, octet: u32) {
    var w: array<Octet, 4>;
    for (var i = 0u; i < 4; i++) { w[i] = load_octet(SECOND, WEIGHT_TYPE, weights[i], octet); }
    if 8 * octet + 8 > launch.call.depth {
        for (var i = 0u; i < 4; i++) { w[i] = clipped(w[i], octet, launch.call.depth); }
    }
    for (var row = 0u; row < ROWS; row++) { (*sums)[row] += dots(input_octet(row, octet), w); }
}

// The four outputs' scales, and their zero points.
fn headers_of(block: u32) -> mat2x4f {
    return transpose(mat4x2f(header_of(weights.x, block), header_of(weights.y, block),
                             header_of(weights.z, block), header_of(weights.w, block)));
}

fn add_codes(sums: ptr<function, Sums>, block: u32) {
    let headers = headers_of(block);
    var parts = Sums();
    for (var nth = 0u; nth < 4; nth++) {
        var w: array<Octet, 4>;
        for (var i = 0u; i < 4; i++) { w[i] = code_octet(weights[i], block, nth, headers[1][i]); }
        for (var row = 0u; row < ROWS; row++) { parts[row] += dots(input_octet(row, 4 * block + nth), w); }
    }
    for (var row = 0u; row < ROWS; row++) { (*sums)[row] += parts[row] * headers[0]; }
}

// FIRST is as `activations.wgsl` wrote it.
fn add_integers(sums: ptr<function, Sums>, block: u32) {
    let headers = headers_of(block);
    var parts = array<vec4i, ROWS>();
    for (var nth = 0u; nth < 4; nth++) {
        var w: array<vec2u, 4>;
        for (var i = 0u; i < 4; i++) { w[i] = code_words(weights[i], block, nth); }
        for (var row = 0u; row < ROWS; row++) {
            let quad = load_quad(FIRST, inputs[row] + 3 * block + nth / 2);
            let x = select(quad.xy, quad.zw, (nth & 1) != 0);
            for (var i = 0u; i < 4; i++) { parts[row][i] += dot4I8Packed(x.x, w[i].x) + dot4I8Packed(x.y, w[i].y); }
        }
    }
    for (var row = 0u; row < ROWS; row++) {
        let own = bitcast<vec4f>(load_quad(FIRST, inputs[row] + 3 * block + 2));
        (*sums)[row] += (vec4f(parts[row]) - headers[1] * own.y) * (headers[0] * own.x);
    }
}

fn run(workgroup: u32) {
    let width = launch.call.team_size;
    let n = (workgroup * THREADS + thread) >> countTrailingZeros(width);
    let member = thread & (width - 1);
    let place = cell(min(n, cell_count() - 1));
    for (var row = 0u; row < ROWS; row++) { inputs[row] = row_at(FIRST, vec3u(place.xy, ROWS * place.w + row)); }
    for (var i = 0u; i < 4; i++) { weights[i] = row_at(SECOND, vec3u(place.xy, 4 * place.z + i)); }

    var sums = Sums();
    for (var turn = member; turn < divide_up(launch.call.depth, select(32u, 8u, BITS == 0)); turn += width) {
        if BITS == 0 { add_floats(&sums, turn); } else if INTEGERS { add_integers(&sums, turn); } else { add_codes(&sums, turn); }
    }
    let column = 4 * place.z + thread % 4;
    let stores = n < cell_count() && member < 4 && column < launch.call.columns;
    for (var row = 0u; row != ROWS; row++) {
        // Constant indices keep the sums in registers.
        var own = sums[0];
        for (var i = 0u; i < ROWS; i++) { own = select(own, sums[i], i == row); }
        let sum = sum_over(own, width)[thread % 4];
        let index = vec4u(place.xy, ROWS * place.w + row, column);
        if stores && index.z < launch.call.rows { store_float(OUT, index, sum * launch.call.multiplier + bias_at(column)); }
    }
}
