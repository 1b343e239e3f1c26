//! Small problems of every kind, against a search that tries every offset on a grid of cells.

use onchip_plan::{Buffer, Element, ErrorKind, Half, Space};
use proptest::prelude::*;

use crate::support::planner;

const STEPS: u64 = 7;

#[derive(Clone, Debug)]
struct Case {
    size: u64,
    alignment: u64,
    start: u64,
    length: u64,
    /// A gap in its second step, and the bytes kept in it.
    gap: Option<(u64, u64)>,
    fixed: Option<u64>,
    /// An overlay of one byte: its place in this buffer, and its one step.
    guest: Option<(u64, u64)>,
    /// As a tile, whether it has 64 rows.
    narrow: bool,
}

fn case() -> impl Strategy<Value = Case> {
    let rare = |chance| prop::option::weighted(chance, (0..STEPS, 0..STEPS));
    let lifetime = (0..5u64, 0..4u64);
    (
        0..5u64,
        prop::sample::select(&[1, 1, 2, 3, 4][..]),
        lifetime,
        rare(0.4),
        rare(0.1),
        rare(0.2),
        any::<bool>(),
    )
        .prop_map(|(size, alignment, (start, length), gap, fixed, guest, narrow)| Case {
            size,
            alignment,
            start,
            length,
            gap: gap.filter(|_| length > 1).map(|(a, b)| (a.min(b).min(size), a.max(b).min(size))),
            fixed: fixed.map(|(at, _)| at % 3 * alignment),
            guest: guest.filter(|_| size > 0).map(|(at, step)| (at % size, step)),
            narrow,
        })
}

impl Case {
    fn buffers(&self, name: &str, space: Space) -> Vec<Buffer> {
        let new = |name: &str, size| match space {
            Space::Tensor => {
                Buffer::tensor_memory(name, Element::F32, if self.narrow { 64 } else { 128 }, size)
            }
            _ => Buffer::bytes(name, size),
        };
        let mut buffer =
            new(name, self.size).align(self.alignment).live(self.start..self.start + self.length);
        if let Some((low, high)) = self.gap {
            buffer = buffer.partial_gap(self.start + 1..self.start + 2, low..high);
        }
        if let Some(offset) = self.fixed {
            buffer = if self.halves(space) == [Some(Half::Upper)] {
                buffer.half(Half::Upper)
            } else {
                buffer
            }
            .at(offset);
        }
        let guest = self.guest.map(|(at, step)| {
            new(&format!("{name} guest"), 1).overlay(name, at).live(step..step + 1)
        });
        [buffer].into_iter().chain(guest).collect()
    }

    fn halves(&self, space: Space) -> &'static [Option<Half>] {
        match (space == Space::Tensor && self.narrow, self.fixed) {
            (false, _) => &[None],
            (true, Some(_)) => &[Some(Half::Upper)],
            (true, None) => &[Some(Half::Lower), Some(Half::Upper)],
        }
    }

    /// Adds the addresses that it holds in each step and half to `taken`, unless one is there already.
    fn claim(&self, offset: u64, half: Option<Half>, mut taken: Grid) -> Option<Grid> {
        let bits = |low: u64, high: u64| (1u128 << high) - (1 << low);
        for (step, cells) in (0..).zip(&mut taken) {
            let mut held = match self.gap {
                Some((low, high)) if step == self.start + 1 => bits(low, high),
                _ if (self.start..self.start + self.length).contains(&step) => bits(0, self.size),
                _ => 0,
            };
            held |= self.guest.filter(|guest| guest.1 == step).map_or(0, |(at, _)| 1 << at);
            held <<= offset;
            held = half.map_or(held | held << 64, |half| held << (4 * half.lane()));
            if *cells & held != 0 {
                return None;
            }
            *cells |= held;
        }
        Some(taken)
    }
}

type Grid = [u128; STEPS as usize];

fn fits(cases: &[Case], space: Space, height: u64, taken: Grid) -> bool {
    let Some((case, rest)) = cases.split_first() else { return true };
    let offsets = match case.fixed {
        _ if case.size == 0 => return fits(rest, space, height, taken),
        Some(offset) => offset..offset + 1,
        None => 0..height,
    };
    offsets.filter(|offset| offset % case.alignment == 0 && offset + case.size <= height).any(
        |offset| {
            case.halves(space)
                .iter()
                .filter_map(|&half| case.claim(offset, half, taken))
                .any(|taken| fits(rest, space, height, taken))
        },
    )
}

fn check(mut cases: Vec<Case>, space: Space) {
    cases.sort_by_key(|case| case.fixed.is_none());
    let buffers =
        cases.iter().enumerate().flat_map(|(index, case)| case.buffers(&index.to_string(), space));
    let planner = planner(buffers).column_alignment(1);
    let fixed = &cases[..cases.partition_point(|case| case.fixed.is_some())];
    if !fits(fixed, space, 60, Grid::default()) {
        return assert_eq!(planner.solve().unwrap_err().kind(), ErrorKind::CannotFit);
    }

    let plan = planner.solve().unwrap();
    let usage = plan.usage(space).unwrap();
    cases.iter().enumerate().fold(Grid::default(), |taken, (index, case)| {
        let placed = plan.get(&index.to_string()).unwrap();
        assert!(
            placed.offset().is_multiple_of(case.alignment)
                && case.fixed.is_none_or(|fixed| fixed == placed.offset())
        );
        assert!(case.size == 0 || placed.offset() + case.size <= usage.used);
        case.claim(placed.offset(), placed.half(), taken).expect("no overlap")
    });
    assert!(usage.is_optimal(), "{usage:?}");
    if let Some(less) = usage.used.checked_sub(1) {
        assert!(!fits(&cases, space, less, Grid::default()), "{less} is enough");
        if space == Space::Shared {
            let error = planner.clone().capacity(less).solve().unwrap_err();
            assert_eq!((error.kind(), error.shortfall()), (ErrorKind::CannotFit, Some(1)));
            assert_eq!(planner.capacity(usage.used).solve().unwrap().shared_bytes(), usage.used);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn shared_memory_never_overlaps_and_optimal_is_true(cases in prop::collection::vec(case(), 1..8)) {
        check(cases, Space::Shared);
    }

    #[test]
    fn tensor_memory_never_overlaps_and_optimal_is_true(cases in prop::collection::vec(case(), 1..7)) {
        check(cases, Space::Tensor);
    }
}
