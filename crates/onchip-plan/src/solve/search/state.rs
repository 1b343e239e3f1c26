//! A partial placement, what follows from it, and how to take it back.

use std::ops::Range;

use super::model::Model;

#[derive(Clone, Copy, Default)]
pub(super) struct ItemState {
    /// The lowest offset above every placed rival.
    pub base: u64,
    /// The lowest offset that it can still take, or its offset once placed.
    pub low: u64,
    /// It is known not to lie at `base`, so it must rest on an item that is not yet placed.
    pub lifted: bool,
    pub placed: bool,
}

/// A section's unplaced items.
#[derive(Clone, Copy, Default)]
pub(super) struct SectionState {
    /// The lowest offset that any of them can take.
    pub floor: u64,
    /// How many can take it.
    pub choices: u32,
    /// Their total size.
    pub load: u64,
}

/// A point to return to.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    items: usize,
    sections: usize,
    area: u128,
}

pub(super) struct State<'a> {
    pub model: &'a Model,
    pub capacity: u64,
    pub items: Vec<ItemState>,
    pub sections: Vec<SectionState>,
    /// Size times sections, over the placed items.
    pub area: u128,
    /// The section of the latest contradiction, if it had one.
    pub culprit: Option<usize>,
    pub use_seams: bool,
    pub work: usize,
    /// Each section's items, kept nearly sorted by falling `low`.
    members: Vec<Vec<u32>>,
    item_trail: Vec<(usize, ItemState)>,
    section_trail: Vec<(usize, SectionState)>,
    is_stale: Vec<bool>,
    stale: Vec<usize>,
    lifted: Vec<(usize, u64)>,
}

impl<'a> State<'a> {
    pub fn new(model: &'a Model, capacity: u64) -> Self {
        let start = |offset: u64| ItemState { base: offset, low: offset, ..ItemState::default() };
        Self {
            model,
            capacity,
            items: model.items.iter().map(|item| start(item.fixed.unwrap_or(0))).collect(),
            sections: vec![SectionState::default(); model.members.len()],
            area: 0,
            culprit: None,
            use_seams: false,
            work: 0,
            members: model.members.clone(),
            item_trail: Vec::new(),
            section_trail: Vec::new(),
            is_stale: vec![true; model.members.len()],
            stale: (0..model.members.len()).collect(),
            lifted: Vec::new(),
        }
    }

    pub fn mark(&self) -> Mark {
        Mark { items: self.item_trail.len(), sections: self.section_trail.len(), area: self.area }
    }

    pub fn undo(&mut self, mark: Mark) {
        self.item_trail.drain(mark.items..).rev().for_each(|(index, old)| self.items[index] = old);
        self.section_trail
            .drain(mark.sections..)
            .rev()
            .for_each(|(index, old)| self.sections[index] = old);
        self.stale.drain(..).for_each(|section| self.is_stale[section] = false);
        self.area = mark.area;
    }

    fn set(&mut self, index: usize, new: ItemState) {
        let old = std::mem::replace(&mut self.items[index], new);
        self.item_trail.push((index, old));
        if new.low != old.low || new.placed {
            let sections = &self.model.items[index].sections;
            self.work += sections.len() / 2;
            for &section in sections {
                if !std::mem::replace(&mut self.is_stale[section as usize], true) {
                    self.stale.push(section as usize);
                }
            }
        }
    }

    /// Records that an item lies above its base, and no lower than `low`.
    pub fn lift(&mut self, index: usize, low: u64) {
        let old = self.items[index];
        self.set(
            index,
            ItemState { low: old.low.max(self.model.items[index].align(low)), lifted: true, ..old },
        );
    }

    /// Places an item at its base, under all of its unplaced rivals.
    pub fn place(&mut self, index: usize) {
        let model = self.model;
        let (item, state) = (&model.items[index], self.items[index]);
        self.set(index, ItemState { placed: true, ..state });
        self.area += u128::from(item.size) * item.sections.len() as u128;
        self.work += item.rivals.len();
        for &rival in &item.rivals {
            let (other, old) = (&model.items[rival as usize], self.items[rival as usize]);
            let base = other.align(state.base + item.size);
            if old.placed || old.base >= base {
                continue;
            }
            // If it could not lie directly under this item, it cannot lie directly on it: they could trade places.
            let refuted =
                old.lifted && old.base == state.base && other.stack_class == item.stack_class;
            let lifted = refuted || old.low > base || other.fixed.is_some();
            self.set(
                rival as usize,
                ItemState { base, low: old.low.max(base), lifted, placed: false },
            );
        }
    }

    /// Draws the consequences of the latest changes among these items. False means a contradiction.
    pub fn propagate(&mut self, range: &Range<usize>) -> bool {
        self.culprit = None;
        loop {
            let checked = self.section_trail.len();
            if !self.support_lifted(range) || !self.check_sections() {
                return false;
            }
            if !self.use_seams {
                return true;
            }
            let mut seams: Vec<usize> =
                self.section_trail[checked..].iter().flat_map(|&(s, _)| [s, s + 1]).collect();
            seams.sort_unstable();
            seams.dedup();
            if let Some(seam) = seams.into_iter().find(|&seam| !self.check_seam(seam)) {
                self.culprit = Some(seam);
                return false;
            }
            // Two seams can push each other up in tiny steps, and stopping early only prunes less.
            if self.stale.is_empty() || self.work > 1_000_000 {
                return self.support_lifted(range) && self.check_sections();
            }
        }
    }

    /// Raises each lifted item to the lowest top of a rival that could carry it, as in a shortest-path search.
    fn support_lifted(&mut self, range: &Range<usize>) -> bool {
        let items = &self.model.items;
        self.lifted.clear();
        self.work += range.len();
        for index in range.clone() {
            let (item, state) = (&items[index], self.items[index]);
            if !state.lifted || state.placed {
                continue;
            }
            // Unless a rival reaches into the room at its base, the item could drop there.
            let (mut support, mut blocked) = (u64::MAX, false);
            for &rival in &item.rivals {
                let other = self.items[rival as usize];
                self.work += 1;
                if !other.placed {
                    blocked |= other.low < state.base + item.size;
                    if !other.lifted {
                        support = support.min(other.low + items[rival as usize].size);
                    }
                    if blocked && support <= state.low {
                        break;
                    }
                }
            }
            if !blocked || item.fixed.is_some() {
                return false;
            }
            self.lifted.push((index, support));
        }
        while let Some(lowest) = (0..self.lifted.len()).min_by_key(|&at| self.lifted[at].1) {
            self.work += 2 * self.lifted.len();
            let (index, support) = self.lifted.swap_remove(lowest);
            if support > self.capacity {
                return false;
            }
            if support > self.items[index].low {
                self.lift(index, support);
            }
            let top = self.items[index].low + items[index].size;
            for (other, support) in &mut self.lifted {
                if top < *support && items[index].meets(&items[*other], *other) {
                    *support = top;
                }
            }
        }
        true
    }

    /// In each changed section, the items that cannot lie below some offset must fit above it.
    fn check_sections(&mut self) -> bool {
        while let Some(section) = self.stale.pop() {
            self.is_stale[section] = false;
            let (members, states) = (&mut self.members[section], &self.items);
            self.work += 2 * members.len();
            for next in 1..members.len() {
                let (moving, mut at) = (members[next], next);
                while at > 0 && states[members[at - 1] as usize].low < states[moving as usize].low {
                    members[at] = members[at - 1];
                    at -= 1;
                }
                members[at] = moving;
                self.work += next - at;
            }
            let mut new = SectionState::default();
            let mut fits = true;
            for &member in members.iter() {
                let state = states[member as usize];
                if !state.placed {
                    let choices = if state.low == new.floor { new.choices + 1 } else { 1 };
                    new = SectionState {
                        floor: state.low,
                        choices,
                        load: new.load + self.model.items[member as usize].size,
                    };
                    fits &= new.floor + new.load <= self.capacity;
                }
            }
            self.work += 4 * self.model.grains.len() * members.len();
            if !fits || !self.model.grains.iter().all(|&grain| self.fits_padded(section, grain)) {
                self.culprit = Some(section);
                return false;
            }
            self.section_trail.push((section, std::mem::replace(&mut self.sections[section], new)));
        }
        true
    }

    /// The same for the items aligned to `grain`, of which all but the highest take up whole grains.
    fn fits_padded(&self, section: usize, grain: u64) -> bool {
        let (mut load, mut largest_pad) = (0, 0);
        self.members[section].iter().all(|&member| {
            let (item, state) = (&self.model.items[member as usize], self.items[member as usize]);
            if state.placed || item.alignment < grain || !item.alignment.is_multiple_of(grain) {
                return true;
            }
            let rounded = item.size.next_multiple_of(grain);
            load += rounded;
            largest_pad = largest_pad.max(rounded - item.size);
            state.low + load - largest_pad <= self.capacity
        })
    }

    /// The room that a section can still waste.
    pub fn slack(&self, section: usize) -> u64 {
        self.capacity - self.sections[section].floor - self.sections[section].load
    }

    /// Whether an item may be placed at its base now.
    pub fn is_grounded(&self, index: usize) -> bool {
        !self.items[index].placed && !self.items[index].lifted
    }
}
