// As `vector_arenas.wgsl`, for Metal, whose matrices load only from scalars.

const SPREAD: u32 = 4;

var<workgroup> arena: array<f32, 4 * ARENA_LENGTH>;
var<workgroup> halves: array<f16, 4 * HALVES_LENGTH>;

fn fetch(at: u32) -> vec4f { return vec4f(arena[4 * at], arena[4 * at + 1], arena[4 * at + 2], arena[4 * at + 3]); }

fn put(at: u32, value: vec4f) {
    for (var i = 0u; i < 4; i++) { arena[4 * at + i] = value[i]; }
}

fn put_halves(at: u32, value: vec4<f16>) {
    for (var i = 0u; i < 4; i++) { halves[4 * at + i] = value[i]; }
}
