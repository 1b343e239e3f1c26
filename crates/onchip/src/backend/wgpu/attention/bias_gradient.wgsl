// Adds to the gradient of one tile of the bias. The grid is sequences, heads, tiles of queries and tiles of keys.
// Along the axes on which the bias broadcasts, a workgroup goes through the dispatch's cells by itself.

// Padded, since a workgroup variable must have a multiple of 16 bytes.
struct Assigned { @size(32) sequence: Sequence }

var<workgroup> assigned: Assigned;
var<private> sequence: Sequence;
// The head, the first query and the first key.
var<private> corner: vec3u;

fn depth_of(operand: u32) -> u32 { return select(launch.call.value_dim, launch.call.head_dim, operand == FIRST); }

fn own_octet(operand: u32, row: u32, octet: u32) -> Octet {
    let slot = select(D_OUT, Q, operand == FIRST);
    let index = vec3u(sequence.index, sequence.first_query + corner.y + row, corner.x);
    return within_row(load_float_octet(slot, row_at(slot, index), octet), octet, depth_of(operand), true);
}

fn other_octet(operand: u32, column: u32, octet: u32) -> Octet {
    let slot = select(V, K, operand == FIRST);
    let index = vec3u(sequence.index, sequence.first_key + corner.z + column, corner.x / launch.call.group);
    return within_row(load_float_octet(slot, row_at(slot, index), octet), octet, depth_of(operand), true);
}

fn gradients_of_tile() -> mat4x4f {
    let rows = min(sequence.queries - corner.y, ROWS);
    let columns = min(sequence.keys - corner.z, COLUMNS);
    var products = multiply(FIRST, SECOND, rows, columns);
    var returns = multiply(SECOND, FIRST, rows, columns);
    var pairs = Pairs(vec4u(corner.x), corner.y + own_rows(), vec4u(), vec4(false));
    let statistics = statistics_of(sequence, pairs);
    var gradients = mat4x4f();
    for (var j = 0u; j < divide_up(columns, 8); j++) {
        pairs.keys = vec4u(corner.z + lane() + 8 * j);
        pairs.valid = (own_rows() < vec4u(rows)) & vec4(lane() + 8 * j < columns);
        gradients[j] = gradients_of(products[j], returns[j], sequence, pairs, statistics).scores;
    }
    return gradients;
}

fn run(workgroup: u32) {
    let last = launch.tensors[SUMS].last;
    let serial = last == vec4u();
    let first = cell_within(workgroup, select(launch.extent, vec4u(1), serial));
    let end = first + select(vec4u(1), launch.extent, serial);
    var sums = mat4x4f();
    for (var index = first.x; index < end.x; index++) {
        if thread == 0 { assigned.sequence = sequence_of(index + 1, false); }
        sequence = workgroupUniformLoad(&assigned).sequence;
        for (corner.x = first.y; corner.x < end.y; corner.x++) {
            for (corner.y = first.z * ROWS; corner.y < min(end.z * ROWS, sequence.queries); corner.y += ROWS) {
                for (corner.z = first.w * COLUMNS; corner.z < min(end.w * COLUMNS, sequence.keys); corner.z += COLUMNS) {
                    sums += gradients_of_tile();
                }
            }
        }
    }

    if serial.w { sums[0] = sum_over(sums * vec4f(1.0), 8); }
    if serial.z {
        var columns = vec4f(1.0) * sums;
        for (var distance = 8u; distance < THREADS; distance *= 2) { columns += swap(columns, distance); }
        sums = mat4x4f(columns.xxxx, columns.yyyy, columns.zzzz, columns.wwww);
    }
    let origin = select(first * vec4u(1, 1, ROWS, COLUMNS), vec4u(), serial);
    for (var i = 0u; i != 16; i++) {
        let index = origin + vec4u(0, 0, first_own_row() + i % 4, lane() + i / 4 * 8);
        if all(index <= last) {
            let at = position(SUMS, index);
            store_word(SUMS, at, bits_of(float_of(load_word(SUMS, at)) + sums[i / 4][i % 4]));
        }
    }
}
