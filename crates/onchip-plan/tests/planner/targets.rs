use onchip_plan::{Limiter, Target};

use crate::support::refused;

fn target(name: &str) -> Target {
    name.parse().unwrap()
}

#[test]
fn names_are_read_in_their_usual_forms() {
    let names = ["sm_90a", "90", "9.0", "SM90A", "compute_100f", "12.1", "Apple9", " WebGPU "];
    let read = names.map(|name| target(name).to_string());
    assert_eq!(
        read,
        ["sm_90a", "sm_90", "sm_90", "sm_90a", "sm_100f", "sm_121", "apple9", "webgpu"]
    );
    assert_eq!(target("sm_103a").compute_capability(), Some((10, 3)));
    for name in ["", "sm_91", "apple11", "h100"] {
        refused(name.parse::<Target>(), "sm_120");
    }
    assert!(Target::known().iter().all(|known| target(known.name()) == *known));
}

#[test]
fn capacities_are_the_vendors() {
    let capacities = [
        ("70", 98_304),
        ("75", 65_536),
        ("80 87", 166_912),
        ("86 88 89 120 121", 101_376),
        ("90 100 103 110", 232_448),
        ("apple4 apple10", 32_768),
        ("apple3 webgpu", 16_384),
    ];
    for (names, bytes) in capacities {
        names
            .split(' ')
            .for_each(|name| assert_eq!(target(name).bytes_per_block(), bytes, "{name}"));
    }
    let with_tensor_memory: Vec<_> = Target::known()
        .iter()
        .filter(|t| t.tensor_columns() == 512)
        .map(Target::to_string)
        .collect();
    assert_eq!(with_tensor_memory, ["sm_100", "sm_103", "sm_110"]);
}

#[test]
fn occupancy_counts_the_reserve_the_granule_and_registers() {
    let cases = [
        ("sm_90", 115_712, 128, None, 2, Limiter::SharedMemory),
        ("sm_90", 115_713, 128, None, 1, Limiter::SharedMemory),
        ("sm_90", 232_449, 128, None, 0, Limiter::SharedMemory),
        ("sm_70", 19_457, 32, None, 4, Limiter::SharedMemory),
        ("sm_86", 0, 1024, None, 1, Limiter::Threads),
        ("sm_86", 0, 32, None, 16, Limiter::Blocks),
        ("sm_80", 0, 128, Some(129), 3, Limiter::Registers),
        ("sm_90", 0, 384, Some(169), 0, Limiter::Registers),
        ("webgpu", 0, 512, None, 0, Limiter::Threads),
        ("apple9", 32_768, 512, None, 1, Limiter::Unknown),
    ];
    for (name, bytes, threads, registers, blocks, limiter) in cases {
        let occupancy = target(name).occupancy(bytes, threads, registers);
        assert_eq!(
            (occupancy.blocks(), occupancy.limiter()),
            (blocks, limiter),
            "{name} {bytes} {threads}"
        );
    }
}

#[test]
fn a_device_that_the_table_lacks_can_be_described() {
    let future = Target::cuda(13, 0);
    assert_eq!((future.name(), future.bytes_per_block()), ("sm_130", 49_152));
    let reported = future.with_bytes_per_block(99 << 10).with_multiprocessor(200 << 10, 32, 2048);
    assert_eq!(reported.occupancy(99 << 10, 256, None).blocks(), 2);
}
