// The lowest float marks a hidden score, in place of -inf. No visible score is let have these bits.
const HIDDEN_BITS: u32 = 0xff7fffff;
const HIDDEN: f32 = -0x1.fffffep127f;

fn is_hidden(scores: vec4f) -> vec4<bool> { return bitcast<vec4u>(scores) == vec4u(HIDDEN_BITS); }

fn weights_of(scores: vec4f, reference: vec4f) -> vec4f {
    return select(decay(scores - reference), vec4f(), is_hidden(scores));
}

// A row whose weights sum to 0 saw no key.
fn log_sum_bits(peak: f32, total: f32) -> u32 {
    return select(bits_of(peak + log(total)), MINUS_INFINITY_BITS, bits_of(total) == 0);
}

fn normalised(sums: vec4f, total: f32) -> vec4f { return select(sums / total, vec4f(), bits_of(total) == 0); }
