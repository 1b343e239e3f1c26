//! Hundreds of buffers with no room to spare, and tens of thousands. Limits here are counted work, not time.

use onchip_plan::{Buffer, Space};

use crate::support::{Random, planner};

/// A full square of side 1,024, cut into pieces and shuffled.
pub fn cut_rectangle(seed: u64, count: usize) -> Vec<Buffer> {
    let mut random = Random(seed);
    let mut pieces = vec![(0, 1024, 1024)];
    while pieces.len() < count {
        let drawn = (0..3).map(|_| random.below(pieces.len() as u64) as usize);
        let at = drawn.max_by_key(|&at| (pieces[at].1 - pieces[at].0) * pieces[at].2).unwrap();
        let (start, end, size) = pieces.swap_remove(at);
        let (cut, time) = (random.below(size), start + random.below(end - start));
        pieces.extend(match random.below(2) {
            0 if cut > 0 => vec![(start, end, cut), (start, end, size - cut)],
            _ if time > start => vec![(start, time, size), (time, end, size)],
            _ => vec![(start, end, size)],
        });
    }
    pieces
        .into_iter()
        .zip(0..)
        .map(|((start, end, size), id)| Buffer::bytes(format!("{id}"), size).live(start..end))
        .collect()
}

#[test]
fn full_rectangles_are_put_together_again() {
    for (seed, count) in (0..12).zip([100, 200, 300, 450].into_iter().cycle()) {
        let whole = cut_rectangle(seed, count);
        let holed: Vec<_> = whole
            .iter()
            .enumerate()
            .filter(|(at, _)| at % 10 > 0)
            .map(|(_, piece)| piece.clone())
            .collect();
        assert!(planner(whole).capacity(1024).solve().unwrap().is_optimal());
        assert!(planner(holed).capacity(1024).solve().is_ok());
    }
}

#[test]
fn ragged_sizes_with_mixed_alignments_still_fit() {
    let mut random = Random(5);
    let pieces = planner(cut_rectangle(2, 300)).capacity(1 << 20).solve().unwrap();
    let ragged = pieces.placements().iter().map(|piece| {
        let buffer = Buffer::bytes(piece.name(), piece.size() * 1024 - random.below(512));
        buffer.align(64 << random.below(5)).live(piece.live()[0].clone())
    });
    assert!(planner(ragged).capacity(1 << 20).solve().is_ok());
}

#[test]
fn a_search_gives_the_same_plan_every_time() {
    let tight = planner(cut_rectangle(7, 300)).capacity(1024);
    assert_eq!(tight.solve(), tight.solve());
}

fn scattered(count: u64, longest: u64) -> impl Iterator<Item = Buffer> {
    let mut random = Random(longest);
    (0..count).map(move |id| {
        let start = random.below(count);
        Buffer::bytes(id.to_string(), 1 + random.below(4096))
            .live(start..start + 1 + random.below(longest))
    })
}

#[test]
fn sixty_thousand_buffers_come_close_to_their_bound() {
    for longest in [100, 60_000] {
        let plan = planner(scattered(60_000, longest)).capacity(1 << 40).solve().unwrap();
        let usage = plan.usage(Space::Shared).unwrap();
        assert!(usage.used <= usage.lower_bound + usage.lower_bound / 8, "{usage:?}");
    }
}

#[test]
fn thousands_of_buffers_are_lowered_beyond_the_greedy_passes() {
    let loose = planner(scattered(5000, 60)).capacity(1 << 40);
    let usage = loose.solve().unwrap().usage(Space::Shared).unwrap();
    let tighter = usage.lower_bound.midpoint(usage.used);
    assert!(tighter < usage.used && loose.capacity(tighter).solve().is_ok(), "{usage:?}");
}
