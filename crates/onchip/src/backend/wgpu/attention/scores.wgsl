// From the products q.k to scores, four at a time. Only a GENERAL variant has more than the scale and the band;
// in it, each option is a flag that is read at run time.

// Queries and keys count within their sequence.
struct Pairs {
    heads: vec4u,
    queries: vec4u,
    keys: vec4u,
    valid: vec4<bool>,
}

struct Scores {
    values: vec4f,
    // The derivative of the cap.
    slopes: vec4f,
}

fn gather(slot: u32, sequence: u32, pairs: Pairs) -> vec4u {
    var bits: vec4u;
    for (var i = 0; i < 4; i++) {
        bits[i] = load_bits(slot, position(slot, vec4u(sequence, pairs.heads[i], pairs.queries[i], pairs.keys[i])));
    }
    return bits;
}

fn floats_in(dtype: u32, bits: vec4u) -> vec4f {
    if dtype == F32 { return bitcast<vec4f>(bits); }
    return widen(dtype, (bits.xz & vec2u(0xffff)) | (bits.yw << vec2u(16)));
}

fn scores_of(products: vec4f, sequence: Sequence, pairs: Pairs) -> Scores {
    let ahead = vec4i(pairs.keys) - vec4i(pairs.queries) - diagonal(sequence);
    var visible = pairs.valid & (ahead >= vec4i(-launch.call.left)) & (ahead <= vec4i(launch.call.right));
    var scores = products * launch.call.scale;
    var slopes = vec4f(1.0);
    if GENERAL {
        if launch.call.softcap != 0.0 {
            let capped = exact_tanh(products * launch.call.scale_over_softcap);
            slopes = 1.0 - capped * capped;
            scores = capped * launch.call.softcap;
        }
        if present(BIAS) {
            let bias = floats_in(type_of(BIAS), gather(BIAS, sequence.index, pairs));
            visible &= bitcast<vec4u>(bias) != vec4u(MINUS_INFINITY_BITS);
            scores += bias;
        }
        if present(SLOPES) { scores -= floats_in(type_of(SLOPES), gather(SLOPES, sequence.index, pairs)) * vec4f(abs(ahead)); }
        if present(MASK) { visible &= (gather(MASK, sequence.index, pairs) & vec4u(0xff)) != vec4u(); }
        let bits = bitcast<vec4u>(scores);
        scores = bitcast<vec4f>(select(bits, vec4u(HIDDEN_BITS - 1), (bits - HIDDEN_BITS) < vec4u(2)));
    }
    return Scores(select(vec4f(HIDDEN), scores, visible), slopes);
}

fn mix32(word: vec4u) -> vec4u {
    var x = (word ^ (word >> vec4u(16))) * 0x21f0aaad;
    x = (x ^ (x >> vec4u(15))) * 0x735a2d97;
    return x ^ (x >> vec4u(15));
}

// What dropout multiplies each weight by. `onchip_core::Dropout` documents the generator.
fn dropout(sequence: u32, pairs: Pairs) -> vec4f {
    if !present(SALTS) { return vec4f(1.0); }
    var query_salts: vec4u;
    var key_salts: vec4u;
    for (var i = 0; i < 4; i++) {
        let at = position(SALTS, vec4u(sequence, pairs.heads[i], 0, 0));
        query_salts[i] = load_word(SALTS, at);
        key_salts[i] = load_word(SALTS, at + 1);
    }
    let words = mix32(mix32(pairs.queries ^ query_salts) + mix32(pairs.keys ^ key_salts));
    return select(vec4f(), vec4f(launch.call.dropout_gain), words >= vec4u(launch.call.dropout_threshold));
}

// An octet of a row of `size` elements, with zeros past its end. Only a GENERAL variant has rows that end in one.
fn within_row(octet: Octet, nth: u32, size: u32, keep: bool) -> Octet {
    if GENERAL { return octet_prefix(octet, select(0, size - 8 * nth, keep && 8 * nth < size)); }
    return octet_if(keep && 8 * nth < size, octet);
}

// The same for f16 as it is stored.
fn quad_within_row(quad: vec4u, nth: u32, size: u32, keep: bool) -> vec4u {
    if GENERAL { return quad_prefix(quad, select(0, size - 8 * nth, keep && 8 * nth < size)); }
    return select(vec4u(), quad, keep && 8 * nth < size);
}
