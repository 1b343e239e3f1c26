// For kernels whose cells are batch entry, token, head and block, with a thread for each of a block's 32 elements.

struct Element {
    // Of its row.
    index: vec3u,
    column: u32,
    // Threads past the last cell repeat it, since all must reach the barriers.
    live: bool,
}

fn element_of(workgroup: u32) -> Element {
    let n = (workgroup * THREADS + thread) / 32;
    let place = cell(min(n, cell_count() - 1));
    return Element(place.xyz, 32 * place.w + thread % 32, n < cell_count());
}

// The orthonormal Walsh-Hadamard transform, which is its own inverse.
fn rotate_block(own: vec4f) -> vec4f {
    if launch.call.rotated == 0 { return own; }
    var value = own;
    for (var distance = 1u; distance < 32; distance *= 2) {
        value = swap(value, distance) + select(value, -value, (thread & distance) != 0);
    }
    return value * 0.17677669529663687;
}

fn factor_of(slot: u32, sequence: u32, head: u32) -> f32 {
    if !present(slot) { return 1.0; }
    return load_float(slot, vec4u(0, 0, sequence, head / launch.call.group));
}
