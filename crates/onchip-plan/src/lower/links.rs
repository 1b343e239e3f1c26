//! Resolves the names by which buffers are tied to each other.

use std::collections::HashMap;

use crate::buffer::Extent;
use crate::limits::MAX_BYTES;
use crate::spans::lcm;
use crate::{Buffer, Error, Half, Result};

/// The outermost buffer that one lies in, which is itself unless it is an overlay.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Root {
    pub index: usize,
    pub offset: u64,
}

/// 64-row tiles that must be in the same half.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HalfGroup {
    /// The index of one of them.
    pub leader: usize,
    pub fixed: Option<Half>,
}

fn find(indices: &HashMap<&str, usize>, name: &str) -> Result<usize> {
    indices.get(name).copied().ok_or_else(|| Error::invalid(format!("no buffer is named {name:?}")))
}

pub(super) fn roots(
    buffers: &[Buffer],
    extents: &[Extent],
    indices: &HashMap<&str, usize>,
) -> Result<Vec<Root>> {
    let mut alignments: Vec<u64> = extents.iter().map(|extent| extent.alignment).collect();
    let mut resolve = |index: usize| {
        let mut root = Root { index, offset: 0 };
        let mut path = Vec::new();
        while let Some((name, offset)) = &buffers[root.index].host {
            let (guest, host) = (root.index, find(indices, name)?);
            path.push(guest);
            if path.contains(&host) {
                return Err(Error::invalid(
                    "its overlays form a circle: one buffer must be the outermost",
                ));
            }
            if buffers[guest].space() != buffers[host].space()
                || buffers[host].takes_half() && !buffers[guest].takes_half()
            {
                return Err(Error::invalid(format!(
                    "it cannot overlay {name:?}, which is in other memory or has fewer rows"
                )));
            }
            let (end, room) = (offset.saturating_add(extents[guest].size), extents[host].size);
            if end > room {
                return Err(Error::invalid(format!(
                    "it would end at {end} in {name:?}, whose size is {room}"
                )));
            }
            root = Root { index: host, offset: root.offset + offset };
        }
        let alignment = extents[index].alignment;
        let fixed = buffers[root.index].fixed.unwrap_or(0);
        alignments[root.index] = lcm(alignments[root.index], alignment);
        if !root.offset.is_multiple_of(alignment)
            || !fixed.is_multiple_of(alignment)
            || alignments[root.index] > MAX_BYTES
        {
            return Err(Error::invalid(format!(
                "its offset in its host, and its host's, must be multiples of {alignment}"
            )));
        }
        Ok(root)
    };
    (0..buffers.len())
        .map(|index| resolve(index).map_err(|error| error.in_buffer(&buffers[index].name)))
        .collect()
}

pub(super) fn half_groups(
    buffers: &[Buffer],
    roots: &[Root],
    indices: &HashMap<&str, usize>,
) -> Result<Vec<Option<HalfGroup>>> {
    let mut groups: Vec<_> = buffers
        .iter()
        .enumerate()
        .map(|(i, b)| b.takes_half().then_some(HalfGroup { leader: i, fixed: b.half }))
        .collect();
    for (index, buffer) in buffers.iter().enumerate().filter(|(_, buffer)| buffer.takes_half()) {
        let fail = |message: String| Error::invalid(message).in_buffer(&buffer.name);
        let host = buffer
            .host
            .as_ref()
            .map(|(name, _)| name)
            .filter(|name| buffers[indices[name.as_str()]].takes_half());
        for name in buffer.partner.iter().chain(host) {
            let other = find(indices, name).map_err(|error| error.in_buffer(&buffer.name))?;
            let (Some(own), Some(theirs)) = (groups[index], groups[other]) else {
                return Err(fail(format!(
                    "{name:?} is not a 64-row tile, so it has no half to share"
                )));
            };
            if own.fixed.zip(theirs.fixed).is_some_and(|(a, b)| a != b) {
                return Err(fail(format!(
                    "it must share a half with {name:?}, but they are fixed to different ones"
                )));
            }
            let joined = HalfGroup { leader: own.leader, fixed: own.fixed.or(theirs.fixed) };
            let members = groups
                .iter_mut()
                .flatten()
                .filter(|group| [own.leader, theirs.leader].contains(&group.leader));
            members.for_each(|group| *group = joined);
        }
    }
    let floats = |index: &usize| groups[*index].is_some_and(|group| group.fixed.is_none());
    if let Some(index) =
        (0..buffers.len()).filter(floats).find(|&index| buffers[roots[index].index].fixed.is_some())
    {
        return Err(Error::invalid("a 64-row tile at a fixed column needs a fixed half too")
            .in_buffer(&buffers[index].name));
    }
    Ok(groups)
}
