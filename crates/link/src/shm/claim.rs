//! Shares out the units of a put or get between the two processes that can copy them.
//!
//! The target takes units from the front, and the origin from the back. The target touches its
//! memory only for a unit that it took, so once the origin has every unit, that memory is free.
//! Taking needs no ordering, because the data travels through a ring or the kernel.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use super::memory::Shared;

pub const SIZE: usize = 16;
/// The low bits of the serial, and the units that nobody has taken.
const LEFT_AT: usize = 0;
/// The whole serial, and how many units the target has copied, unless it streams them.
const COPIED_AT: usize = 8;

const FIELD: u32 = 20;
pub const MOST_UNITS: usize = (1 << FIELD) - 1;
/// A claim is reused only with another serial, which leaves a stale fragment nothing to take.
pub const SERIALS: u64 = 1 << (64 - FIELD);

/// One transfer's use of [`SIZE`] bytes in its origin's segment.
#[derive(Clone, Copy)]
pub struct Claim {
    memory: Shared,
    serial: u64,
}

impl Claim {
    pub fn new(memory: Shared, serial: u64) -> Self {
        Self { memory, serial }
    }

    fn encode(self, left: Range<usize>) -> u64 {
        (self.serial << FIELD | left.start as u64) << FIELD | left.end as u64
    }

    fn decode(self, word: u64) -> Option<Range<usize>> {
        let left = (word >> FIELD) as usize & MOST_UNITS..word as usize & MOST_UNITS;
        (word == self.encode(left.clone()) && !left.is_empty()).then_some(left)
    }

    fn tally(self, order: Ordering) -> Option<usize> {
        let word = self.memory.load(COPIED_AT, order);
        (word >> FIELD == self.serial).then_some(word as usize & MOST_UNITS)
    }

    pub fn open(self, units: usize) {
        self.memory.store(COPIED_AT, self.serial << FIELD, Relaxed);
        self.memory.store(LEFT_AT, self.encode(0..units), Relaxed);
    }

    /// The units that nobody has taken, if any.
    pub fn left(self) -> Option<Range<usize>> {
        self.tally(Relaxed)?;
        self.decode(self.memory.load(LEFT_AT, Relaxed))
    }

    pub fn take_first(self, most: usize) -> Option<Range<usize>> {
        let split = |left: &Range<usize>| left.start + left.len().min(most);
        self.shrink(|left| split(left)..left.end).map(|before| before.start..split(&before))
    }

    /// Undoes the last `take_first`, which gave this many units.
    pub fn give_back(self, units: usize) {
        self.memory.fetch_add(LEFT_AT, ((units as u64) << FIELD).wrapping_neg(), Relaxed);
    }

    pub fn take_last(self, most: usize) -> Option<Range<usize>> {
        let split = |left: &Range<usize>| left.end - left.len().min(most);
        self.shrink(|left| left.start..split(left)).map(|before| split(&before)..before.end)
    }

    /// Says that the target has copied the first `units`, which it took.
    pub fn confirm(self, units: usize) {
        // Pairs with the Acquire in `confirmed`.
        self.memory.store(COPIED_AT, self.serial << FIELD | units as u64, Release);
    }

    pub fn confirmed(self) -> usize {
        self.tally(Acquire).unwrap_or(0)
    }

    fn shrink(self, rest: impl Fn(&Range<usize>) -> Range<usize>) -> Option<Range<usize>> {
        let mut left = self.left()?;
        loop {
            let (old, new) = (self.encode(left.clone()), self.encode(rest(&left)));
            match self.memory.compare_exchange(LEFT_AT, old, new, Relaxed) {
                Ok(_) => return Some(left),
                Err(now) => left = self.decode(now)?,
            }
        }
    }
}
