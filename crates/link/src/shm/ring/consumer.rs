//! The receiving end of a ring.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Dimensions, Header, INLINE, Lines, PADDING, Position, Shared, room_for};

/// A report within a poll covers this much data.
const REPORTED_DATA: u32 = 16 << 10;

/// It works through `&self`, because handling a fragment may poll again.
pub struct Consumer {
    memory: Shared,
    slots: Lines,
    dimensions: Dimensions,
    read: Cell<Position>,
    reported: Cell<Position>,
}

impl Consumer {
    pub fn new(memory: Shared, dimensions: Dimensions) -> Self {
        Self {
            memory,
            slots: dimensions.slots_in(memory),
            dimensions,
            read: Cell::default(),
            reported: Cell::default(),
        }
    }

    /// Whether [`next`](Self::next) has a fragment.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        let count = self.read.get().slots;
        self.slots.get(count).load(0, Relaxed) as u16 == count.wrapping_add(1) as u16
    }

    /// Prefetches the next `len` bytes of the data area.
    #[inline(always)]
    pub fn prefetch(&self, len: usize) {
        self.memory.prefetch::<false>(self.dimensions.bytes_at(self.read.get().data), len);
    }

    #[inline(always)]
    pub fn prefetch_slot(&self) {
        self.slots.get(self.count()).prefetch::<false>(0, 1);
    }

    /// Fragments read so far, wrapping.
    #[inline(always)]
    pub fn count(&self) -> u32 {
        self.read.get().slots
    }

    /// [`next`](Self::next), if that is a message within its slot.
    #[inline(always)]
    pub fn next_inline_message(&self) -> Option<(Header, Shared)> {
        let (header, slot, count) = self.peek();
        header.is_inline_message(count as u16).then(|| {
            self.read.update(|read| Position { slots: count, ..read });
            (header, slot.part(8, header.len()))
        })
    }

    /// The next slot's header, the slot, and the count that a new fragment there has.
    #[inline(always)]
    fn peek(&self) -> (Header, Shared, u32) {
        let (slot, count) = (self.slots.get(self.count()), self.count().wrapping_add(1));
        // Pairs with the Release in `Producer::push`.
        (Header(slot.load(0, Acquire)), slot, count)
    }

    /// The next fragment and its bytes, which stay as they are until [`release`](Self::release).
    #[inline(always)]
    pub fn next(&self) -> Option<(Header, Shared)> {
        let (header, slot, count) = self.peek();
        if header.0 as u16 != count as u16 {
            return None;
        }
        let mut read = Position { slots: count, ..self.read.get() };
        let bytes = if header.len() <= INLINE {
            slot.part(8, header.len())
        } else {
            if header.starts_lap() {
                read.data = self.dimensions.next_lap(read.data);
            }
            let at = self.dimensions.bytes_at(read.data);
            let padding = if header.is_padded() { PADDING } else { 0 };
            read.data = read.data.wrapping_add(room_for(header.len()) + padding);
            self.memory.part(at, header.len())
        };
        self.read.set(read);
        Some((header, bytes))
    }

    /// Whether enough has been read that a sender out of room should hear of it.
    #[inline(always)]
    pub fn release_is_due(&self) -> bool {
        let (read, reported) = (self.read.get(), self.reported.get());
        read.slots.wrapping_sub(reported.slots) >= self.dimensions.slots / 4
            || read.data.wrapping_sub(reported.data) >= REPORTED_DATA
    }

    /// Gives every fragment read so far back to the sender.
    #[inline(always)]
    pub fn release(&self) {
        let read = self.read.get();
        self.reported.set(read);
        // Pairs with the Acquire in `Producer::read_report`.
        self.memory.store(0, u64::from(read.slots) | u64::from(read.data) << 32, Release);
    }

    /// Readies the ring for another sender, once its sender has left it.
    pub fn reset(&self) {
        for slot in 0..self.dimensions.slots {
            self.slots.get(slot).store(0, 0, Relaxed);
        }
        self.read.take();
        self.release();
    }
}
