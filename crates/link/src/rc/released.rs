//! A log of the address ranges that the process has given back to the kernel.
//!
//! It is written inside `free` and `munmap`, on any thread, so it neither allocates nor waits.
//! Each reader has its own position. One that cannot read an entry takes all memory as released.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use ferrule_base::primitives::AtomicUsize;

struct Entry {
    /// One more than the number of the entry that is here whole.
    stamp: AtomicUsize,
    start: AtomicUsize,
    end: AtomicUsize,
}

pub struct Log<const ENTRIES: usize = 1024> {
    count: AtomicUsize,
    entries: [Entry; ENTRIES],
}

impl<const ENTRIES: usize> Log<ENTRIES> {
    pub const fn new() -> Self {
        const fn zero() -> AtomicUsize {
            AtomicUsize::new(0)
        }
        let entries = [const { Entry { stamp: zero(), start: zero(), end: zero() } }; ENTRIES];
        Self { count: zero(), entries }
    }

    pub fn record(&self, start: usize, len: usize) {
        let number = self.count.fetch_add(1, SeqCst);
        let entry = &self.entries[number % ENTRIES];
        // Only the writer that follows a finished one may write. If one is ever lapped, the entry
        // stays unreadable, which is slow but safe.
        if entry.stamp.load(SeqCst) == (number + 1).saturating_sub(ENTRIES) {
            entry.start.store(start, SeqCst);
            entry.end.store(start.saturating_add(len), SeqCst);
            entry.stamp.store(number + 1, SeqCst);
        }
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.count.load(SeqCst)
    }

    /// Passes on what was released since `position`, and moves that up.
    pub fn read(&self, position: &mut usize, mut released: impl FnMut(Range<usize>)) {
        let count = self.count();
        for number in std::mem::replace(position, count)..count {
            let entry = &self.entries[number % ENTRIES];
            let whole = entry.stamp.load(SeqCst) == number + 1;
            let range = entry.start.load(SeqCst)..entry.end.load(SeqCst);
            if !whole || self.count() > number + ENTRIES {
                return released(0..usize::MAX);
            }
            released(range);
        }
    }
}
