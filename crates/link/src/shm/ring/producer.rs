//! The sending end of a ring.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::{
    Dimensions, FRAGMENTS_A_LAP, Fragment, Header, INLINE, LINE, Lines, PADDING, Position, Shared,
    room_for,
};

/// How a fragment is written to the data area. Any style is correct.
#[derive(Clone, Copy, Default)]
pub struct Style {
    pub is_padded: bool,
    /// Only for a fragment that is longer than any prefix.
    pub is_non_temporal: bool,
}

pub struct Producer {
    memory: Shared,
    slots: Lines,
    dimensions: Dimensions,
    /// The sizes of the part that is in use.
    extent: Dimensions,
    written: Position,
    /// How far there is room, by the receiver's report as last read.
    end: Position,
}

impl Producer {
    /// `memory` is as [`Consumer::reset`] leaves it, or new.
    pub fn new(memory: Shared, dimensions: Dimensions) -> Self {
        Self {
            memory,
            slots: dimensions.slots_in(memory),
            dimensions,
            extent: Dimensions { data: dimensions.first_extent(), ..dimensions },
            written: Position::default(),
            end: Position { slots: dimensions.slots, data: dimensions.data },
        }
    }

    #[inline(always)]
    pub fn longest_fragment(&self) -> usize {
        self.extent.longest_fragment()
    }

    /// The bytes of the data area that are in use.
    pub fn extent(&self) -> usize {
        self.extent.data as usize
    }

    /// Uses `bytes` of the data area, or all of it, if `populate` can put memory behind them.
    /// Returns whether there is more to have.
    pub fn extend(&mut self, bytes: usize, populate: impl FnOnce(Shared) -> bool) -> bool {
        let data = bytes.next_power_of_two().clamp(self.extent(), self.dimensions.data as usize);
        let populated = data == self.extent()
            || populate(self.memory.part(0, self.dimensions.data_at() + data));
        if populated {
            self.extent.data = data as u32;
        }
        populated && self.extent.data < self.dimensions.data
    }

    /// Whether it can take fragments of `len` bytes, after growing if it must.
    #[inline]
    pub fn admit(&mut self, len: usize, populate: impl FnOnce(Shared) -> bool) -> bool {
        if len > self.longest_fragment() {
            self.extend(FRAGMENTS_A_LAP * len, populate);
        }
        len <= self.longest_fragment()
    }

    /// Fragments written so far, wrapping.
    pub fn count(&self) -> u32 {
        self.written.slots
    }

    /// Writes a fragment, unless it is too long or there is no room.
    #[inline(always)]
    pub fn push(&mut self, fragment: Fragment, style: Style) -> bool {
        if fragment.len() <= INLINE {
            return self.push_inline(fragment) || {
                self.read_report();
                self.push_inline(fragment)
            };
        }
        let start = self.cursor_for(fragment.len());
        let mut data = start.wrapping_add(room_for(fragment.len()));
        let end = Position { slots: self.written.slots.wrapping_add(1), data };
        if fragment.len() > self.longest_fragment() || !self.reaches(end) {
            return false;
        }
        match style.is_non_temporal {
            true => fragment.write_non_temporal(self.memory, self.dimensions.bytes_at(start)),
            false => fragment.write(self.memory, self.dimensions.bytes_at(start)),
        }
        let mut header = if start == self.written.data {
            fragment.header
        } else {
            fragment.header.starting_lap()
        };
        if style.is_padded {
            (header, data) = (header.padded(), data.wrapping_add(PADDING));
        }
        self.publish(self.slots.get(self.written.slots), header);
        self.written.data = data;
        true
    }

    /// Writes a fragment that fits its slot, if a slot is known to be free.
    #[inline(always)]
    pub fn push_inline(&mut self, fragment: Fragment) -> bool {
        if self.written.slots == self.end.slots {
            std::hint::cold_path();
            return false;
        }
        let slot = self.slots.get(self.written.slots);
        fragment.write(slot, 8);
        self.publish(slot, fragment.header);
        true
    }

    #[inline(always)]
    fn publish(&mut self, slot: Shared, header: Header) {
        let count = self.written.slots.wrapping_add(1);
        self.written.slots = count;
        // Pairs with the Acquire in `Consumer::peek`.
        slot.store(0, header.0 | u64::from(count as u16), Release);
    }

    /// The cursor at which the next `len` bytes start.
    #[inline(always)]
    pub fn cursor_for(&self, len: usize) -> u32 {
        let cursor = self.written.data;
        let fits = self.dimensions.offset(cursor) as usize + len <= self.extent();
        if fits { cursor } else { self.dimensions.next_lap(cursor) }
    }

    /// The bytes from `cursor` to the end of the data area.
    pub fn rest_of_lap(&self, cursor: u32) -> u32 {
        self.dimensions.data - self.dimensions.offset(cursor)
    }

    /// Whether the receiver has finished with all that lay before `cursor` a lap ago.
    pub fn is_free_up_to(&mut self, cursor: u32) -> bool {
        self.reaches(Position { data: cursor, ..self.written })
    }

    /// Prefetches, for writing, the slot that is `ahead` of the next.
    #[inline(always)]
    pub fn prefetch_slot(&self, ahead: u32) {
        self.slots.get(self.written.slots.wrapping_add(ahead)).prefetch::<true>(0, LINE);
    }

    /// Prefetches, for writing, the `len` bytes at `cursor`.
    #[inline(always)]
    pub fn prefetch_data(&self, cursor: u32, len: usize) {
        self.memory.prefetch::<true>(self.dimensions.bytes_at(cursor), len);
    }

    /// Whether `fragments` fragments of up to `longest` bytes, `bytes` in all, are sure to fit.
    #[inline]
    pub fn has_room(
        &mut self,
        fragments: usize,
        longest: usize,
        bytes: usize,
        are_padded: bool,
    ) -> bool {
        // Each is rounded up to a line, and one may skip the end of the lap.
        let padding = if are_padded { fragments.saturating_sub(1) * PADDING as usize } else { 0 };
        let bytes = bytes + fragments * LINE + padding + longest;
        let wraps = self.cursor_for(bytes) != self.written.data;
        let unused = if wraps { self.dimensions.data - self.extent.data } else { 0 };
        fragments <= self.dimensions.slots as usize
            && longest <= self.longest_fragment()
            && bytes <= self.extent()
            && self.reaches(Position {
                slots: self.written.slots.wrapping_add(fragments as u32),
                data: self.written.data.wrapping_add(bytes as u32 + unused),
            })
    }

    /// How many fragments the receiver has not finished with.
    pub fn unread(&mut self) -> u32 {
        self.read_report();
        self.written.slots.wrapping_add(self.dimensions.slots).wrapping_sub(self.end.slots)
    }

    #[inline(always)]
    fn reaches(&mut self, wanted: Position) -> bool {
        let fits = |end: Position| {
            (end.slots.wrapping_sub(wanted.slots) | end.data.wrapping_sub(wanted.data)) as i32 >= 0
        };
        fits(self.end) || {
            self.read_report();
            fits(self.end)
        }
    }

    /// Returns whether the report has changed.
    #[inline(always)]
    pub fn read_report(&mut self) -> bool {
        // Pairs with the Release in `Consumer::release`.
        let (report, Dimensions { slots, data }) = (self.memory.load(0, Acquire), self.dimensions);
        let end = Position {
            slots: (report as u32).wrapping_add(slots),
            data: ((report >> 32) as u32).wrapping_add(data),
        };
        std::mem::replace(&mut self.end, end) != end
    }
}
