// The workgroup memory of a kernel with cooperative matrices, as vectors. `arena.wgsl` has the rule for sharing it.

// Array elements to a vector of four.
const SPREAD: u32 = 1;

var<workgroup> arena: array<vec4f, ARENA_LENGTH>;
var<workgroup> halves: array<vec4<f16>, HALVES_LENGTH>;

fn fetch(at: u32) -> vec4f { return arena[at]; }
fn put(at: u32, value: vec4f) { arena[at] = value; }
fn put_halves(at: u32, value: vec4<f16>) { halves[at] = value; }
