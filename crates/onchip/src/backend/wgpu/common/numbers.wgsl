// Number formats and functions, written so that every driver gives the same answer.
//
// WGSL may assume that no float is infinite or NaN, so those are only ever tested for, and made, as bits.

const INFINITY_BITS: u32 = 0x7f800000;
const MINUS_INFINITY_BITS: u32 = 0xff800000;
const NAN_BITS: u32 = 0x7fc00000;

// Bytes that are codes hold two each.
const U4: u32 = U8;

// Eight neighbouring elements of a row.
alias Octet = mat2x4f;

fn bits_of(x: f32) -> u32 { return bitcast<u32>(x); }
fn float_of(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn is_finite(x: f32) -> bool { return (bits_of(x) & INFINITY_BITS) != INFINITY_BITS; }
fn divide_up(count: u32, size: u32) -> u32 { return (count + size - 1) / size; }

fn octet_if(keep: bool, octet: Octet) -> Octet {
    return Octet(select(vec4f(), octet[0], keep), select(vec4f(), octet[1], keep));
}

// Zeroes all but the first `count` elements.
fn octet_prefix(octet: Octet, count: u32) -> Octet {
    return Octet(select(vec4f(), octet[0], vec4u(0, 1, 2, 3) < vec4u(count)),
                 select(vec4f(), octet[1], vec4u(4, 5, 6, 7) < vec4u(count)));
}

// The same for eight 16-bit elements as they are stored.
fn quad_prefix(quad: vec4u, count: u32) -> vec4u {
    let low = select(vec4u(), vec4u(0xffff), vec4u(0, 2, 4, 6) < vec4u(count));
    return quad & select(low, vec4u(0xffffffff), vec4u(1, 3, 5, 7) < vec4u(count));
}

fn is_nan(bits: vec4u) -> vec4<bool> { return (bits & vec4u(0x7fffffff)) > vec4u(INFINITY_BITS); }

// Rounds to nearest even, keeping all but the `dropped` lowest bits.
fn round_bits(x: vec4f, dropped: u32) -> vec4u {
    let bits = bitcast<vec4u>(x);
    let odd = (bits >> vec4u(dropped)) & vec4u(1);
    let rounded = (bits + odd + ((1u << (dropped - 1)) - 1)) & vec4u(0xffffffffu << dropped);
    return select(rounded, vec4u(NAN_BITS), is_nan(bits));
}

// The nearest numbers that a float type holds. Drivers may round either way when they narrow, so it is done first.
fn rounded(dtype: u32, x: vec4f) -> vec4f {
    if dtype == BF16 { return bitcast<vec4f>(round_bits(x, 16)); }
    if dtype != F16 { return x; }
    let bits = round_bits(x, 13);
    let size = bits & vec4u(0x7fffffff);
    let overflows = (size - vec4u(0x47800000)) < vec4u(INFINITY_BITS - 0x47800000);
    let normal = bitcast<vec4f>(select(bits, (bits ^ size) | vec4u(INFINITY_BITS), overflows));
    return select(normal, round(x * 0x1p24f) * 0x1p-24f, size <= vec4u(0x38800000));
}

fn narrow(dtype: u32, x: vec4f) -> vec2u {
    var exact = x;
    if dtype != F16 || !NARROWS_TO_EVEN { exact = rounded(dtype, x); }
    if dtype == F16 { return vec2u(pack2x16float(exact.xy), pack2x16float(exact.zw)); }
    let bits = bitcast<vec4u>(exact);
    return (bits.xz >> vec2u(16)) | bits.yw;
}

fn widen(dtype: u32, words: vec2u) -> vec4f {
    if dtype == F16 { return vec4f(unpack2x16float(words.x), unpack2x16float(words.y)); }
    let high = (words.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000);
    if dtype == I16 { return vec4f(bitcast<vec4i>(high) >> vec4u(16)); }
    return bitcast<vec4f>(high);
}

fn widen_bytes(dtype: u32, word: u32) -> vec4f {
    if dtype == I8 { return vec4f(bitcast<vec4i>(vec4u(word) << vec4u(24, 16, 8, 0)) >> vec4u(24)); }
    // Each byte becomes the high half of an f16.
    var halves = vec2u(word << 8, word) & vec2u(0xff00ff00);
    if dtype == E4M3 { halves = (halves & vec2u(0x80008000)) | ((halves >> vec2u(1)) & vec2u(0x3f803f80)); }
    let value = widen(F16, halves).xzyw;
    if dtype == E5M2 { return value; }
    let is_number = abs(value) != vec4f(480.0 / 256.0);
    return bitcast<vec4f>(select(vec4u(NAN_BITS), bitcast<vec4u>(value * 256.0), is_number));
}

fn widen_nibbles(word: u32) -> Octet {
    return Octet(vec4f((vec4u(word) >> vec4u(0, 4, 8, 12)) & vec4u(15)),
                 vec4f((vec4u(word) >> vec4u(16, 20, 24, 28)) & vec4u(15)));
}

// The exponential of a number that is not far above 0, however far below.
fn decay(x: vec4f) -> vec4f { return select(exp(x), vec4f(), x < vec4f(-87.0)); }

// A driver's own may overflow for large arguments and lose digits for small ones.
fn exact_tanh(x: vec4f) -> vec4f {
    let square = x * x;
    var series = square * (-1382.0 / 155925.0) + 62.0 / 2835.0;
    series = series * square - 17.0 / 315.0;
    series = series * square + 2.0 / 15.0;
    series = series * square - 1.0 / 3.0;
    let tail = decay(-2.0 * abs(x));
    let large = (1.0 - tail) / (1.0 + tail);
    return select(select(large, -large, x < vec4f()), x + x * square * series, abs(x) < vec4f(0.4));
}

// The product of two 64-bit numbers, each with its low word first, less what overflows.
fn multiply64(a: vec2u, b: vec2u) -> vec2u {
    let x = vec2u(a.x & 0xffff, a.x >> 16);
    let y = vec2u(b.x & 0xffff, b.x >> 16);
    let inner = x.y * y.x + ((x.x * y.x) >> 16);
    let carry = (inner >> 16) + ((x.x * y.y + (inner & 0xffff)) >> 16);
    return vec2u(a.x * b.x, x.y * y.y + carry + a.x * b.y + a.y * b.x);
}
