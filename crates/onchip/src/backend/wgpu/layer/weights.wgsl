// The factors of a product. Both are rows along the sum: FIRST is `[.., M, K]` and SECOND is `[.., N, K]`, unless
// one is transposed. SECOND holds floats, or codes of BITS bits laid out as `weights.rs` says.

// The octet with zeros from element `size` of its row on.
fn clipped(octet: Octet, nth: u32, size: u32) -> Octet {
    if 8 * nth + 8 <= size { return octet; }
    return octet_prefix(octet, size - min(8 * nth, size));
}

// The scale of a block of 32 codes, and their zero point.
fn header_of(row: u32, block: u32) -> vec2f {
    let byte = 16 * row + launch.call.code_bytes + (block >> launch.call.group_shift) * launch.call.header_bytes;
    let bits = load_word(SECOND, byte / 4) >> (byte % 4 * 8);
    let zero = select(0, bitcast<i32>(bits) >> 16, launch.call.header_bytes == 4);
    return vec2f(unpack2x16float(bits).x, f32(zero + select(0, 8, BITS == 4)));
}

// Octet `nth` of a block, as two words of four signed bytes.
fn code_words(row: u32, block: u32, nth: u32) -> vec2u {
    if BITS == 4 {
        let word = load_quad(SECOND, row + block)[nth];
        return vec2u(word, word >> 4) & vec2u(0x0f0f0f0f);
    }
    let quad = load_quad(SECOND, row + 2 * block + nth / 2);
    return select(quad.xy, quad.zw, (nth & 1) != 0);
}

// A byte is dropped into the fraction of 2^23, which the subtraction takes away again. That is exact, and avoids the
// slow conversion unit.
fn less_zero(word: u32, zero: f32) -> vec4f {
    let lift = select(128u, 0u, BITS == 4);
    let bytes = (vec4u(word ^ (lift * 0x01010101)) >> vec4u(0, 8, 16, 24)) & vec4u(0xff);
    return bitcast<vec4f>(bytes | vec4u(0x4b000000)) - (0x1p23f + f32(lift) + zero);
}

fn code_octet(row: u32, block: u32, nth: u32, zero: f32) -> Octet {
    let words = code_words(row, block, nth);
    return Octet(less_zero(words.x, zero), less_zero(words.y, zero));
}

fn bias_at(column: u32) -> f32 {
    if !present(BIAS) { return 0.0; }
    return load_float(BIAS, vec4u(0, 0, 0, column));
}

fn bias_octet(octet: u32) -> Octet {
    var bias: Octet;
    for (var i = 0u; i < select(0u, 8u, present(BIAS)); i++) { bias[i / 4][i % 4] = bias_at(8 * octet + i); }
    return bias;
}

fn emit_octet(index: vec3u, octet: u32, value: Octet) {
    if index.z < launch.call.rows && 8 * octet < launch.call.columns {
        store_octet(OUT, type_of(OUT), row_at(OUT, index), octet, value);
    }
}
