// The entry point of a kernel without subgroups, in which every thread is alone.

const lanes: u32 = 1;

fn shuffle(value: vec4f, distance: u32) -> vec4f { return value; }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    thread = index;
    run(group.x);
}
