//! Checks a placement against its description, sharing nothing with the solver.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::lower::Checked;
use crate::sort::{SortByRank, pair};
use crate::{Half, Space};

/// Up to this many boxes, every pair is compared.
const ALL_PAIRS: usize = 2048;

/// Where a buffer is said to lie.
pub(crate) type Place = (u64, Option<Half>);

/// Addresses that a buffer holds over some steps.
struct Claim {
    buffer: usize,
    steps: Range<u64>,
    addresses: Range<u64>,
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

fn claims(checked: &Checked, buffer: usize, offset: u64) -> Vec<Claim> {
    let source = &checked.buffers[buffer];
    let whole = 0..checked.extents[buffer].size;
    let mut held = Vec::new();
    let mut rest = source.live.clone().filter(|_| checked.reuse).unwrap_or(0..u64::MAX);
    for gap in source.sorted_gaps().into_iter().filter(|_| checked.reuse) {
        held.extend([
            (rest.start..gap.steps.start, whole.clone()),
            (gap.steps.clone(), gap.kept.clone()),
        ]);
        rest.start = gap.steps.end;
    }
    held.push((rest, whole));
    let real = held.into_iter().filter(|(steps, part)| !steps.is_empty() && !part.is_empty());
    real.map(|(steps, part)| Claim {
        buffer,
        steps,
        addresses: offset + part.start..offset + part.end,
    })
    .collect()
}

/// Two buffers that hold the same memory at the same time without leave. Those with no place are left out.
pub(crate) fn collision(checked: &Checked, places: &[Option<Place>]) -> Option<(usize, usize)> {
    let placed =
        places.iter().enumerate().filter_map(|(buffer, place)| Some((buffer, place.as_ref()?.0)));
    let claims: Vec<Claim> =
        placed.flat_map(|(buffer, offset)| claims(checked, buffer, offset)).collect();
    let half = |buffer: usize| places[buffer].and_then(|place| place.1);
    let collide = |a: &Claim, b: &Claim| {
        let (i, j) = (a.buffer, b.buffer);
        overlap(&a.addresses, &b.addresses)
            && overlap(&a.steps, &b.steps)
            && checked.buffers[i].space() == checked.buffers[j].space()
            && checked.roots[i].index != checked.roots[j].index
            && half(i).zip(half(j)).is_none_or(|(first, second)| first == second)
            && checked
                .liveness
                .as_ref()
                .is_none_or(|liveness| !checked.reuse || liveness.conflicts[i][j])
    };
    let is_plain = |claim: &&Claim| {
        let buffer = &checked.buffers[claim.buffer];
        claims.len() > ALL_PAIRS
            && checked.liveness.is_none()
            && buffer.host.is_none()
            && buffer.space() == Space::Shared
    };
    let (plain, others): (Vec<&Claim>, Vec<&Claim>) = claims.iter().partition(is_plain);
    let found = others
        .iter()
        .find_map(|a| claims.iter().find(|b| collide(a, b)).map(|b| (a.buffer, b.buffer)));
    found.or_else(|| sweep(&plain))
}

/// Replays the claims in time. Those that are live are disjoint, so a new one need only be held against the
/// last that starts below its end.
fn sweep(claims: &[&Claim]) -> Option<(usize, usize)> {
    let ends = claims.iter().map(|claim| (claim.steps.end, false, claim));
    let mut events: Vec<_> =
        claims.iter().map(|claim| (claim.steps.start, true, claim)).chain(ends).collect();
    events.sort_by_rank(|&(step, starts, _)| pair(step, starts.into()));
    let mut live: BTreeMap<u64, &Claim> = BTreeMap::new();
    for (_, starts, claim) in events {
        if !starts {
            live.remove(&claim.addresses.start);
            continue;
        }
        match live.range(..claim.addresses.end).next_back() {
            Some((_, other)) if overlap(&other.addresses, &claim.addresses) => {
                return Some((other.buffer, claim.buffer));
            }
            _ => live.insert(claim.addresses.start, claim),
        };
    }
    None
}

/// Says what is wrong with a placement of every buffer, given the height that it claims for each space.
pub(crate) fn verify(
    checked: &Checked,
    places: &[Place],
    height: impl Fn(Space) -> u64,
) -> Result<(), String> {
    let place_of = |name: &str| {
        checked.buffers.iter().position(|other| other.name == name).map(|index| places[index])
    };
    for ((buffer, extent), &(offset, half)) in
        checked.buffers.iter().zip(&checked.extents).zip(places)
    {
        let host = buffer.host.as_ref().and_then(|(name, inside)| Some((place_of(name)?, inside)));
        let faults = [
            (!offset.is_multiple_of(extent.alignment), "is misaligned"),
            (
                extent.size > 0 && offset + extent.size > height(buffer.space()),
                "ends beyond the plan",
            ),
            (buffer.fixed.is_some_and(|fixed| fixed != offset), "is not at its fixed offset"),
            (
                host.is_some_and(|(host, inside)| host.0 + inside != offset),
                "is not where it belongs in its host",
            ),
            (
                host.is_some_and(|(host, _)| host.1.is_some() && host.1 != half),
                "is not in its host's half",
            ),
            (
                half.is_some() != buffer.takes_half()
                    || buffer.half.is_some() && buffer.half != half,
                "is in the wrong half",
            ),
            (
                buffer.partner.as_deref().and_then(place_of).is_some_and(|other| other.1 != half),
                "is not in its partner's half",
            ),
        ];
        if let Some((_, fault)) = faults.into_iter().find(|fault| fault.0) {
            return Err(format!("{:?} {fault}", buffer.name));
        }
    }
    match collision(checked, &places.iter().copied().map(Some).collect::<Vec<_>>()) {
        Some((a, b)) => {
            Err(format!("{:?} and {:?} overlap", checked.buffers[a].name, checked.buffers[b].name))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Buffer, Element};

    fn fault(buffers: &[Buffer], places: &[Place], height: u64) -> String {
        let checked = Checked::new(buffers, None, 4, true).unwrap();
        verify(&checked, places, |_| height).err().unwrap_or_default()
    }

    #[test]
    fn finds_each_kind_of_fault() {
        let buffers = [
            Buffer::bytes("a", 8).live(0..2),
            Buffer::bytes("b", 8).align(4).live(1..3),
            Buffer::bytes("c", 2).overlay("b", 2),
        ];
        let at = |offsets: [u64; 3]| offsets.map(|offset| (offset, None));
        assert_eq!(fault(&buffers, &at([0, 8, 10]), 16), "");
        assert_eq!(fault(&buffers, &at([0, 4, 6]), 16), r#""a" and "b" overlap"#);
        assert_eq!(fault(&buffers, &at([0, 9, 11]), 20), r#""b" is misaligned"#);
        assert_eq!(fault(&buffers, &at([0, 8, 10]), 15), r#""b" ends beyond the plan"#);
        assert_eq!(
            fault(&buffers, &at([0, 8, 12]), 16),
            r#""c" is not where it belongs in its host"#
        );
        assert_eq!(
            fault(&[Buffer::bytes("a", 1).at(3)], &[(0, None)], 4),
            r#""a" is not at its fixed offset"#
        );
    }

    #[test]
    fn knows_halves() {
        let tile = |name| Buffer::tensor_memory(name, Element::F32, 64, 8);
        let (lower, upper) = ((0, Some(Half::Lower)), (0, Some(Half::Upper)));
        assert_eq!(fault(&[tile("a"), tile("b")], &[lower, upper], 8), "");
        assert_eq!(fault(&[tile("a"), tile("b")], &[upper, upper], 8), r#""a" and "b" overlap"#);
        assert_eq!(
            fault(&[tile("a"), tile("b").same_half_as("a")], &[lower, upper], 8),
            r#""b" is not in its partner's half"#
        );
    }

    #[test]
    fn finds_one_overlap_among_thousands() {
        let buffers: Vec<_> =
            (0..3000).map(|i| Buffer::bytes(i.to_string(), 4).live(i..i + 2)).collect();
        let mut places: Vec<Place> = (0..3000).map(|i| (i % 2 * 4, None)).collect();
        assert_eq!(fault(&buffers, &places, 8), "");
        places[2001].0 = 3;
        assert_eq!(fault(&buffers, &places, 8), r#""2000" and "2001" overlap"#);
    }
}
