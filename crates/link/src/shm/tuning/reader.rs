//! What a ring's receiver prefetches.

use std::cell::Cell;
use std::ops::Deref;

use super::{LONGEST_PREFETCH, LONGEST_UNPADDED};
use crate::shm::fragment::{Header, INLINE, LINE};
use crate::shm::memory::Shared;
use crate::shm::ring::Consumer;

/// Prefetching more while idle takes cache lines from a sender that is still writing them.
const LONGEST_EXPECTED: usize = 5 * LINE;

pub struct RingReader {
    ring: Consumer,
    /// The length of the last fragment, if another like it is worth prefetching, and else 0.
    expected: Cell<usize>,
}

impl Deref for RingReader {
    type Target = Consumer;

    #[inline(always)]
    fn deref(&self) -> &Consumer {
        &self.ring
    }
}

impl RingReader {
    pub fn new(ring: Consumer) -> Self {
        Self { ring, expected: Cell::new(0) }
    }

    /// Prefetches what another fragment like the last would fill, while waiting for it. Between
    /// distant cores, 64 to 256 bytes then arrive together with their flag and not after it.
    #[inline(always)]
    pub fn idle(&self) {
        let len = self.expected.get();
        if len > 0 {
            self.ring.prefetch(len);
        }
    }

    #[inline(always)]
    pub fn next_inline_message(&self) -> Option<(Header, Shared)> {
        self.ring.next_inline_message().inspect(|_| self.expected.set(0))
    }

    #[inline(always)]
    pub fn next(&self) -> Option<(Header, Shared)> {
        let (header, bytes) = self.ring.next()?;
        let len = header.len();
        if len > INLINE {
            bytes.prefetch::<false>(0, len.min(LONGEST_PREFETCH));
        }
        // A halo's messages come in groups. Between distant cores of a Zen 3, fetching the next while
        // this one is on its way takes an exchange of 256 bytes from 1.6 µs to 1.3.
        if (INLINE + 1..=LONGEST_PREFETCH).contains(&len) {
            self.ring.prefetch_slot();
            self.ring.prefetch(if len <= LONGEST_UNPADDED { len } else { 0 });
        }
        let is_expected = (INLINE + 1..=LONGEST_EXPECTED).contains(&len) && !header.is_padded();
        self.expected.set(if is_expected { len } else { 0 });
        Some((header, bytes))
    }
}
