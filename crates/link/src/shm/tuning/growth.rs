//! When a sender takes a ring, and how much of it. Light traffic takes little memory. Heavy traffic
//! among few ranks writes to cache lines that have long left the receiver's own cache; among many,
//! the other rings see to that, and each has only what its frames need.

/// The bytes of traffic that earn a ring where there are too few for all.
const RING_PRICE: usize = 64 << 10;
/// The bytes that a frame counts for until then, beside its own.
const BYTES_PER_FRAME: usize = 1024;
/// Up to so many ranks on a host, a ring costs nothing.
const FEW_RANKS: usize = 8;
/// What all rings of a host grow to by their traffic alone.
const AMPLE_FOR_HOST: usize = 8 << 20;
/// A ring that has no more than it needs holds so many of its frames.
const FRAMES_NEEDED: usize = 4;
/// A ring grows this far before a sender has to wait for it, since the peer may be computing.
const BUFFERED: usize = 256 << 10;

pub struct Growth {
    /// The traffic still needed before a ring is asked for, or more of it is used.
    due: usize,
    /// What the ring grows to by its traffic alone.
    ample: usize,
}

impl Growth {
    /// For a sender without a ring, which is one of `ranks`.
    pub fn new(has_ring_for_all: bool, ranks: usize) -> Self {
        let due = if has_ring_for_all && ranks <= FEW_RANKS { 0 } else { RING_PRICE };
        Self { due, ample: AMPLE_FOR_HOST / (ranks * ranks) }
    }

    pub fn charge_for_ring(&mut self) {
        self.due = RING_PRICE;
    }

    /// A ring of `extent` bytes is looked at again once it has carried twice that.
    pub fn await_laps(&mut self, extent: usize, has_more: bool) {
        self.due = if has_more { 2 * extent } else { usize::MAX };
    }

    /// Counts a frame of `bytes`, and says whether it is time to grow.
    #[inline(always)]
    pub fn count(&mut self, bytes: usize, has_ring: bool) -> bool {
        self.due = self.due.saturating_sub(if has_ring { bytes } else { bytes + BYTES_PER_FRAME });
        self.due == 0
    }

    /// What a ring of `extent` bytes, or none, grows to when a frame of `bytes` has earned it.
    pub fn earned(&self, extent: usize, bytes: usize) -> usize {
        (2 * extent.max(bytes)).min(self.ample.max(FRAMES_NEEDED * bytes))
    }

    /// What a ring of `extent` bytes grows to when it holds frames up.
    pub fn relieved(extent: usize) -> Option<usize> {
        (extent < BUFFERED).then_some(2 * extent)
    }
}
