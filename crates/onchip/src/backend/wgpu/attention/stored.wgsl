// What the two forward kernels share: reading keys and values, splitting them, and writing results.

// The fewest keys that a split gets while any are left.
const SHORTEST_SPLIT: u32 = 256;

// A page number out of range reads as zeros, in the first window.
fn is_counted(page: u32) -> bool {
    return in_window(page) || (page >= launch.call.pages && launch.call.first_page == 0);
}

// Where a token's codes and its scales start.
fn stored_at(codes: u32, scales: u32, place: vec2u) -> vec2u {
    let index = vec3u(place, tile.kv_head);
    return vec2u(row_at(codes, index), position(scales, vec4u(index, 0)));
}

// A block's scale and offset.
fn block_scale(scales: u32, at: vec2u, block: u32) -> vec2f {
    if !is_bound(scales) { return vec2f(1.0, 0.0); }
    let stride = launch.tensors[scales].strides.w;
    // A branch would make each load wait for the one before.
    if CODE != U4 { return vec2f(select(1.0, float_of(load_bits(scales, at.y + block * stride) << 16), present(scales)), 0.0); }
    let first = at.y + 2 * block * stride;
    return bitcast<vec2f>(vec2u(load_bits(scales, first), load_bits(scales, first + stride)) << vec2u(16));
}

fn dequantised(codes: Octet, scale: vec2f) -> Octet {
    if CODE == U4 { return Octet(codes[0] * scale.x + scale.y, codes[1] * scale.x + scale.y); }
    return codes * scale.x;
}

fn stored_octet(codes: u32, scales: u32, at: vec2u, octet: u32) -> Octet {
    return dequantised(load_octet(codes, CODE, at.x, octet), block_scale(scales, at, octet / 4));
}

var<workgroup> counted: array<atomic<u32>, 4>;

// The steps from the first to the last in which this window of pages has anything to do.
fn keys_in_window(keys: vec2u, step: u32) -> vec2u {
    if launch.call.end_page - launch.call.first_page >= launch.call.pages { return keys; }
    if thread < 2 { atomicStore(&counted[thread], select(keys.y, 0, thread == 1)); }
    workgroupBarrier();
    let shift = launch.call.page_shift;
    for (var entry = (keys.x >> shift) + thread; entry < divide_up(keys.y, 1u << shift); entry += THREADS) {
        if is_counted(place_of(tile.sequence, entry << shift).x) {
            atomicMin(&counted[0], max(entry << shift, keys.x));
            atomicMax(&counted[1], min((entry + 1) << shift, keys.y));
        }
    }
    let end = workgroupUniformLoad(&counted[1]);
    return vec2u(min(workgroupUniformLoad(&counted[0]) / step * step, end), end);
}

// The keys of one split. They start at a multiple of `step`, so a key's place in a step is the same in any tile.
fn keys_of_split(split: u32, step: u32) -> vec2u {
    let seen = keys_seen();
    let first = seen.x / step * step;
    let end = max(seen.y, first);
    let length = max(divide_up(divide_up(end - first, launch.call.splits), step) * step, SHORTEST_SPLIT);
    let keys = min(first + vec2u(split, split + 1) * length, vec2u(end));
    if keys.x == keys.y { return keys; }
    return keys_in_window(keys, step);
}

// OUT is the result itself, or else the parts that `join.wgsl` reads.
fn is_partial() -> bool { return launch.call.part_octets != 0; }

fn emit_octet(row: u32, split: u32, octet: u32, sums: Octet, total: f32) {
    if row >= tile.rows || 8 * octet >= launch.call.value_dim { return; }
    var value = sums;
    if !is_partial() { value = Octet(normalised(sums[0], total), normalised(sums[1], total)); }
    let part = (launch.call.first_part + split) * launch.call.part_octets;
    store_octet(OUT, type_of(OUT), row_at(OUT, query_index(tile.first_row + row)), part + octet, value);
}

fn emit_statistics(row: u32, split: u32, peak: f32, total: f32) {
    if row >= tile.rows { return; }
    let index = query_index(tile.first_row + row);
    if is_partial() {
        let octet = (launch.call.first_part + split + 1) * launch.call.part_octets - 1;
        store_quad(OUT, row_at(OUT, index) + 2 * octet, bitcast<vec4u>(vec4f(peak, total, 0.0, 0.0)));
    } else if present(LSE) {
        store_word(LSE, position(LSE, vec4u(index, 0)), log_sum_bits(peak, total));
    }
}
