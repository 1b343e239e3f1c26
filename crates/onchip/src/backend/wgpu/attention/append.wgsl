// Turns, quantises and stores new keys, or new values. `KvFormat` documents the formats.

fn largest_code(code: u32) -> f32 {
    switch code {
        case I8: { return 127.0; }
        case I16: { return 32767.0; }
        case U4: { return 15.0; }
        case E4M3: { return 448.0; }
        default: { return 57344.0; }
    }
}

// The FP8 number nearest to `value`, or the largest one.
fn fp8_bits(code: u32, value: f32) -> u32 {
    let fraction_bits = select(2u, 3u, code == E4M3);
    let lowest_exponent = select(113u, 121u, code == E4M3);
    let magnitude = bits_of(value) & 0x7fffffff;
    let size = min(magnitude, bits_of(largest_code(code)));
    let exponent = max(size >> 23, lowest_exponent);
    let units = u32(round(float_of(size) * float_of((254 + fraction_bits - exponent) << 23)));
    let bits = (((exponent - lowest_exponent) << fraction_bits) + units) | ((bits_of(value) >> 24) & 0x80);
    return select(bits, 0x7f, magnitude > INFINITY_BITS);
}

// The least bf16 scale with which the codes span so much. Division may be inexact, but this product is not.
fn scale_for(span: f32, code: u32) -> f32 {
    let near = round_bits(vec4f(span / largest_code(code)), 16).x;
    return float_of(near + select(0u, 0x10000u, float_of(near) * largest_code(code) < span));
}

fn bf16_below(x: f32) -> f32 { return float_of((bits_of(x) + select(0u, 0xffffu, x < 0.0)) & 0xffff0000); }

fn run(workgroup: u32) {
    let element = element_of(workgroup);
    let segment = segment_of_token(element.index.x, element.index.y);
    let sequence = sequence_of(segment, false);
    let nth = element.index.y - sequence.first_query;
    var token = nth;
    if present(LENGTHS) { token += bitcast<u32>(load_index(LENGTHS, 0, sequence.index)) - sequence.queries; }
    let place = place_of(sequence, token);
    let stored = element.live && sequence.index < launch.call.batch && nth < sequence.queries
        && token < launch.call.keys && in_window(place.x);
    let index = vec3u(place, element.index.z);

    var value = load_turned(element, i32(token));
    if present(FACTOR) && element.column < columns_of(X) { value /= factor_of(FACTOR, sequence.index, index.z); }
    value = rotate_block(vec4f(value)).x;
    let code = type_of(CODES);
    if present(SCALES) {
        let extremes = max_over(vec4f(value, -value, f32(!is_finite(value)), 0.0), 32);
        let finite = extremes.z == 0.0;
        let offset = select(0.0, bf16_below(-extremes.y), code == U4 && finite);
        let scale = scale_for(select(max(abs(extremes.x), abs(extremes.y)), abs(extremes.x - offset), code == U4), code);
        let count = select(1u, 2u, code == U4);
        if stored && thread % 32 < count {
            let bits = select(select(NAN_BITS, bits_of(scale), finite), bits_of(offset), thread % 32 == 1);
            store_bits(SCALES, vec4u(index, element.column / 32 * count + thread % 32), bits >> 16);
        }
        value = select(0.0, clamp((value - offset) / scale, -largest_code(code), largest_code(code)), finite && scale > 0.0);
    }

    if !stored { return; }
    var bits = bitcast<u32>(i32(round(value)));
    if code == U4 {
        let byte = position(CODES, vec4u(index, element.column / 2));
        let shift = byte % 4 * 8 + element.column % 2 * 4;
        store_masked(CODES, byte / 4, 15u << shift, bits << shift);
    } else if element.column < columns_of(CODES) {
        if code == E4M3 || code == E5M2 { bits = fp8_bits(code, value); }
        if code == F32 || code == F16 || code == BF16 { bits = float_bits(code, value); }
        store_bits(CODES, vec4u(index, element.column), bits);
    }
}
