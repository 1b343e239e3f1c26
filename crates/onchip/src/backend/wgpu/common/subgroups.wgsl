// The entry point of a kernel that uses subgroups, of any size.

var<private> lanes: u32;
var<private> subgroup: u32;

fn shuffle(value: vec4f, distance: u32) -> vec4f { return subgroupShuffleXor(value, distance); }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(subgroup_id) number: u32,
        @builtin(subgroup_size) size: u32, @builtin(subgroup_invocation_id) lane: u32) {
    lanes = size;
    subgroup = number;
    // Nothing ties a lane to the local index, so threads are numbered by their lanes. The remainder changes
    // nothing, but lets a driver drop the checks on most indices into workgroup memory.
    thread = (number * size + lane) % THREADS;
    run(group.x);
}
