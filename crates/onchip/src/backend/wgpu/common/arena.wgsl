// Workgroup memory, laid out by the planner. Every phase of a kernel starts with a barrier before it writes here,
// so buffers of different phases can share a place.

var<workgroup> arena: array<vec4u, ARENA_LENGTH>;

fn fetch(at: u32) -> vec4f { return bitcast<vec4f>(arena[at]); }
fn put(at: u32, value: vec4f) { arena[at] = bitcast<vec4u>(value); }
