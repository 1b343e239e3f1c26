// The two words that fix one head's pattern of dropout, from the seed. `onchip_core::Dropout` documents them.

fn shifted_into_itself(x: vec2u, shift: u32) -> vec2u { return x ^ vec2u((x.x >> shift) | (x.y << (32 - shift)), x.y >> shift); }

fn mix64(word: vec2u) -> vec2u {
    var x = word + vec2u(0x7f4a7c15, 0x9e3779b9);
    x.y += u32(x.x < word.x);
    x = multiply64(shifted_into_itself(x, 30), vec2u(0x1ce4e5b9, 0xbf58476d));
    x = multiply64(shifted_into_itself(x, 27), vec2u(0x133111eb, 0x94d049bb));
    return shifted_into_itself(x, 31);
}

fn run(workgroup: u32) {
    let n = workgroup * THREADS + thread;
    if n >= cell_count() { return; }
    let index = cell(n);
    let seed = 2 * position(SEED, vec4u());
    let salts = mix64(mix64(vec2u(load_word(SEED, seed), load_word(SEED, seed + 1))) ^ index.yx);
    store_word(SALTS, position(SALTS, index), salts.x);
    store_word(SALTS, position(SALTS, index) + 1, salts.y);
}
