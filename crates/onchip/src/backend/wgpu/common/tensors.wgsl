// What a launch is told, and how it reaches its tensors. A tensor is named by the constant of its slot.

// Positions count elements from the start of the binding, and wrap: element 0 may lie outside it.
struct Tensor {
    first: u32,
    dtype: u32,
    // Of an element; 0 if the call has no such tensor.
    bytes: u32,
    columns: u32,
    strides: vec4u,
    last: vec4u,
}

struct Launch {
    // The part of the grid that this dispatch covers.
    origin: vec4u,
    extent: vec4u,
    tensors: array<Tensor, SLOTS>,
    call: Call,
    // RoPE's angles a position, two pairs to an entry.
    turns: array<vec4u, 128>,
}

@group(0) @binding(0) var<uniform> launch: Launch;

var<private> thread: u32;

// The place of this dispatch's cell `n` in the grid, with the last axis fastest.
fn cell(n: u32) -> vec4u { return cell_within(n, launch.extent); }

fn cell_within(n: u32, extent: vec4u) -> vec4u {
    // Divisions are slow, and most grids of small cells have one long axis.
    if extent.x * extent.y * min(extent.z, extent.w) == 1 { return launch.origin + select(vec4u(0, 0, n, 0), vec4u(0, 0, 0, n), extent.z == 1); }
    let z = n / extent.w;
    let y = z / extent.z;
    let x = y / extent.y;
    return launch.origin + vec4u(x, y - x * extent.y, z - y * extent.z, n - z * extent.w);
}

fn cell_count() -> u32 { return launch.extent.x * launch.extent.y * launch.extent.z * launch.extent.w; }

fn is_bound(slot: u32) -> bool { return ((BOUND >> slot) & 1) != 0; }
fn present(slot: u32) -> bool { return is_bound(slot) && launch.tensors[slot].bytes != 0; }
fn type_of(slot: u32) -> u32 { return launch.tensors[slot].dtype; }
fn columns_of(slot: u32) -> u32 { return launch.tensors[slot].columns; }

// Indices are clamped, which also makes an axis of size 1 broadcast.
fn position(slot: u32, index: vec4u) -> u32 {
    let offsets = launch.tensors[slot].strides * min(index, launch.tensors[slot].last);
    return launch.tensors[slot].first + offsets.x + offsets.y + offsets.z + offsets.w;
}

// An element in the low bits, with whatever follows it above them.
fn load_bits(slot: u32, at: u32) -> u32 {
    let byte = at * launch.tensors[slot].bytes;
    return load_word(slot, byte >> 2) >> ((byte & 3) * 8);
}

fn load_index(slot: u32, row: u32, column: u32) -> i32 {
    return bitcast<i32>(load_word(slot, position(slot, vec4u(0, 0, row, column))));
}

fn float_in(dtype: u32, bits: u32) -> f32 {
    return select(float_of(select(bits, bits << 16, dtype == BF16)), unpack2x16float(bits).x, dtype == F16);
}

fn load_float(slot: u32, index: vec4u) -> f32 {
    return float_in(type_of(slot), load_bits(slot, position(slot, index)));
}

fn store_bits(slot: u32, index: vec4u, bits: u32) {
    let bytes = launch.tensors[slot].bytes;
    let byte = position(slot, index) * bytes;
    let shift = (byte & 3) * 8;
    if bytes == 4 {
        store_word(slot, byte >> 2, bits);
    } else {
        store_masked(slot, byte >> 2, ((1u << (8 * bytes)) - 1) << shift, bits << shift);
    }
}

fn float_bits(dtype: u32, value: f32) -> u32 {
    return select(narrow(dtype, vec4f(value)).x, bits_of(value), dtype == F32);
}

fn store_float(slot: u32, index: vec4u, value: f32) { store_bits(slot, index, float_bits(type_of(slot), value)); }

// The rest is for tensors whose rows are contiguous and start at multiples of 16 bytes: of a quad.

// The sign is kept, since a row may start before the part of it that is bound.
fn quad_at(slot: u32, index: vec4u) -> u32 {
    return bitcast<u32>(bitcast<i32>(position(slot, index) * launch.tensors[slot].bytes) >> 4);
}

fn row_at(slot: u32, index: vec3u) -> u32 { return quad_at(slot, vec4u(index, 0)); }

// Octet `nth` of a row's block of 32 elements. The octets of a block share their loads once a loop is unrolled.
fn load_from_block(slot: u32, dtype: u32, row: u32, block: u32, nth: u32) -> Octet {
    switch dtype {
        case F32: {
            let at = row + 8 * block + 2 * nth;
            return Octet(bitcast<vec4f>(load_quad(slot, at)), bitcast<vec4f>(load_quad(slot, at + 1)));
        }
        case F16, BF16, I16: {
            let quad = load_quad(slot, row + 4 * block + nth);
            return Octet(widen(dtype, quad.xy), widen(dtype, quad.zw));
        }
        case U4: { return widen_nibbles(load_quad(slot, row + block)[nth]); }
        default: {
            let quad = load_quad(slot, row + 2 * block + nth / 2);
            let words = select(quad.xy, quad.zw, (nth & 1) != 0);
            return Octet(widen_bytes(dtype, words.x), widen_bytes(dtype, words.y));
        }
    }
}

fn load_octet(slot: u32, dtype: u32, row: u32, octet: u32) -> Octet {
    return load_from_block(slot, dtype, row, octet / 4, octet % 4);
}

// For rows whose type is known only at run time.
fn load_float_octet(slot: u32, row: u32, octet: u32) -> Octet {
    if type_of(slot) == F32 { return load_octet(slot, F32, row, octet); }
    let quad = load_quad(slot, row + octet);
    if type_of(slot) == F16 { return Octet(widen(F16, quad.xy), widen(F16, quad.zw)); }
    return Octet(widen(BF16, quad.xy), widen(BF16, quad.zw));
}

fn store_octet(slot: u32, dtype: u32, row: u32, octet: u32, value: Octet) {
    if dtype == F32 {
        store_quad(slot, row + 2 * octet, bitcast<vec4u>(value[0]));
        store_quad(slot, row + 2 * octet + 1, bitcast<vec4u>(value[1]));
    } else {
        store_quad(slot, row + octet, vec4u(narrow(dtype, value[0]), narrow(dtype, value[1])));
    }
}
