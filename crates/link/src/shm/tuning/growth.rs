//! When a sender takes a ring, and how much of it. Light traffic takes little memory, and heavy
//! traffic writes to cache lines that have long left the receiver's own cache.

/// The bytes of traffic that earn a ring where there are too few for all.
const RING_PRICE: usize = 64 << 10;
/// The bytes that a frame counts for until then, beside its own.
const BYTES_PER_FRAME: usize = 1024;
/// A ring grows this far before a sender has to wait for it, since the peer may be computing.
const BUFFERED: usize = 256 << 10;

/// The traffic still needed before a ring is asked for, or more of it is used.
pub struct Growth(usize);

impl Growth {
    /// For a sender without a ring. Its first frame earns one if there is one for everybody.
    pub fn new(has_ring_for_all: bool) -> Self {
        Self(if has_ring_for_all { 0 } else { RING_PRICE })
    }

    /// For a ring that has just grown to `extent`: it doubles once it has carried twice that.
    pub fn after(extent: usize, has_more: bool) -> Self {
        Self(if has_more { 2 * extent } else { usize::MAX })
    }

    /// Counts a frame of `bytes`, and says whether it is time to grow.
    #[inline(always)]
    pub fn count(&mut self, bytes: usize, has_ring: bool) -> bool {
        self.0 = self.0.saturating_sub(if has_ring { bytes } else { bytes + BYTES_PER_FRAME });
        self.0 == 0
    }

    /// What a ring of `extent` bytes, or none, grows to when a frame of `bytes` has earned it.
    pub fn earned(extent: usize, bytes: usize) -> usize {
        2 * extent.max(bytes)
    }

    /// What a ring of `extent` bytes grows to when it holds frames up.
    pub fn relieved(extent: usize) -> Option<usize> {
        (extent < BUFFERED).then_some(2 * extent)
    }
}
