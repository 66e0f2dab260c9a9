//! Shares out the units of a get between the two processes that can copy them.
//!
//! The data's owner takes units from the front, and the getter from the back. The owner touches
//! its memory only for a unit that it took, so once the getter has every unit, it is free.
//! The word carries no data, which travels through a ring or the kernel, so it needs no ordering.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::memory::Shared;

const FIELD: u32 = 20;
pub const MOST_UNITS: usize = (1 << FIELD) - 1;
/// A word is reused only by a get with another serial, which leaves a stale request nothing.
pub const SERIALS: u32 = 1 << (64 - 2 * FIELD);

/// One get's use of a word, which holds its serial and the units that nobody has taken.
#[derive(Clone, Copy)]
pub struct Claim {
    word: Shared,
    serial: u32,
}

impl Claim {
    pub fn new(word: Shared, serial: u32) -> Self {
        Self { word, serial }
    }

    fn encode(self, left: Range<usize>) -> u64 {
        (u64::from(self.serial) << FIELD | left.start as u64) << FIELD | left.end as u64
    }

    fn decode(self, word: u64) -> Option<Range<usize>> {
        let left = (word >> FIELD) as usize & MOST_UNITS..word as usize & MOST_UNITS;
        (word >> (2 * FIELD) == u64::from(self.serial) && !left.is_empty()).then_some(left)
    }

    pub fn offer(self, units: usize) {
        self.word.store(0, self.encode(0..units), Relaxed);
    }

    pub fn is_exhausted(self) -> bool {
        self.decode(self.word.load(0, Relaxed)).is_none()
    }

    pub fn take_first(self) -> Option<usize> {
        self.shrink(|left| left.start + 1..left.end).map(|before| before.start)
    }

    pub fn take_last(self, most: usize) -> Option<Range<usize>> {
        let split = |left: &Range<usize>| left.end - left.len().min(most);
        self.shrink(|left| left.start..split(left)).map(|before| split(&before)..before.end)
    }

    fn shrink(self, rest: impl Fn(&Range<usize>) -> Range<usize>) -> Option<Range<usize>> {
        let mut word = self.word.load(0, Relaxed);
        loop {
            let left = self.decode(word)?;
            match self.word.compare_exchange(0, word, self.encode(rest(&left)), Relaxed) {
                Ok(_) => return Some(left),
                Err(now) => word = now,
            }
        }
    }
}
