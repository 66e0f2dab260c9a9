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
/// With fewer than these, it grows at once. Beyond them it waits for so many laps, which pay for the
/// new pages: growing after two made a short run of LAMMPS an eighth slower on a Zen 3.
const FRAMES_WANTED: usize = 16;
const LAPS: usize = 64;
/// No stream measures faster with room for more, and the laps would only flush the caches.
const MOST_FRAMES: usize = 256;
/// A ring grows this far before a sender has to wait for it, since the peer may be computing.
const BUFFERED: usize = 256 << 10;

pub struct Growth {
    /// The traffic still needed before a ring is asked for, or more of it is used.
    due: usize,
    /// What the ring grows to by its traffic alone.
    ample: usize,
    /// Those since it last did.
    laps: usize,
}

impl Growth {
    /// For a sender without a ring, which is one of `ranks`.
    pub fn new(has_ring_for_all: bool, ranks: usize) -> Self {
        let due = if has_ring_for_all && ranks <= FEW_RANKS { 0 } else { RING_PRICE };
        Self { due, ample: AMPLE_FOR_HOST / (ranks * ranks), laps: 0 }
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
    pub fn earned(&mut self, extent: usize, bytes: usize) -> usize {
        self.laps += 2;
        let frames = if self.laps < LAPS { FRAMES_WANTED } else { MOST_FRAMES };
        let most = (frames * bytes).min(self.ample).max(FRAMES_NEEDED * bytes);
        let earned = (2 * extent.max(bytes)).min(most);
        if earned > extent {
            self.laps = 0;
        }
        earned
    }

    /// What a ring of `extent` bytes grows to when it holds frames up.
    pub fn relieved(extent: usize) -> Option<usize> {
        (extent < BUFFERED).then_some(2 * extent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The extent after `count` frames of `bytes`, on a host of `ranks`.
    fn grown(ranks: usize, bytes: usize, count: usize) -> usize {
        let (mut growth, mut extent) = (Growth::new(true, ranks), 8 << 10);
        for _ in 0..count {
            if growth.count(bytes, true) {
                extent = growth.earned(extent, bytes).next_power_of_two().max(extent);
                growth.await_laps(extent, true);
            }
        }
        extent
    }

    #[test]
    fn a_ring_grows_with_its_frames_and_their_number() {
        assert_eq!(grown(2, 4 << 10, 1000), 64 << 10);
        assert_eq!(grown(2, 4 << 10, 1_000_000), 1 << 20);
        assert_eq!(grown(2, 256, 1_000_000), 64 << 10);
        assert_eq!(grown(64, 4 << 10, 1_000_000), 16 << 10);
    }
}
