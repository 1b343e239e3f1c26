use onchip_plan::{Arena, ErrorKind, Handle};

use crate::support::{Random, refused};

#[test]
fn freed_neighbours_join_and_a_handle_is_freed_once() {
    let mut arena = Arena::new(300);
    let [a, b, c] = [100; 3].map(|size| arena.allocate(size, 1).unwrap());
    arena.free(a).unwrap();
    arena.free(c).unwrap();
    assert_eq!((arena.stats().fragmentation, arena.stats().largest_free), (0.5, 100));
    let error = arena.allocate(150, 1).unwrap_err();
    assert!(
        error.kind() == ErrorKind::CannotFit && error.to_string().contains("compact"),
        "{error}"
    );
    arena.free(b).unwrap();
    assert_eq!((arena.stats().fragmentation, arena.stats().largest_free), (0.0, 300));
    refused(arena.free(b), "already freed");
    refused(arena.free(Arena::new(8).allocate(1, 1).unwrap()), "another arena");
    refused(arena.allocate(1, 0), "alignment");
    assert!(arena.allocate(u64::MAX, u64::MAX).is_err());
    assert_eq!((arena.range(b), arena.stats().failures, arena.stats().peak), (None, 2, 300));
}

#[test]
fn contents_survive_and_figures_are_true_under_random_use() {
    const CAPACITY: usize = 2000;
    let (mut random, mut arena, mut memory) =
        (Random(3), Arena::new(CAPACITY as u64), [0u32; CAPACITY]);
    let mut live: Vec<(Handle, u64, u32)> = Vec::new();
    let (mut failures, mut peak) = (0, 0);
    let cells = |arena: &Arena, handle| {
        arena.range(handle).map(|range| range.start as usize..range.end as usize).unwrap()
    };
    for tag in 1..5000 {
        match random.below(20) {
            0 => {
                for moved in arena.compact() {
                    memory.copy_within(
                        moved.from as usize..(moved.from + moved.size) as usize,
                        moved.to as usize,
                    );
                }
            }
            1..9 if !live.is_empty() => {
                arena.free(live.swap_remove(random.below(live.len() as u64) as usize).0).unwrap()
            }
            _ => {
                let alignment = [1, 3, 8, 64][random.below(4) as usize];
                match arena.allocate(random.below(150), alignment) {
                    Ok(handle) => {
                        memory[cells(&arena, handle)].fill(tag);
                        live.push((handle, alignment, tag));
                    }
                    Err(_) => failures += 1,
                }
            }
        }
        let mut taken = [false; CAPACITY];
        for &(handle, alignment, tag) in &live {
            let cells = cells(&arena, handle);
            assert!(
                cells.start.is_multiple_of(alignment as usize)
                    && memory[cells.clone()].iter().all(|&cell| cell == tag)
            );
            taken[cells].fill(true);
        }
        let used = taken.iter().filter(|&&taken| taken).count() as u64;
        let largest_free = taken.split(|&taken| taken).map(<[bool]>::len).max().unwrap() as u64;
        peak = used.max(peak);
        let stats = arena.stats();
        assert_eq!((stats.used, stats.peak, stats.largest_free), (used, peak, largest_free));
        assert_eq!((stats.failures, stats.allocations), (failures, live.len() as u64));
    }
    assert!(failures > 100);
}
