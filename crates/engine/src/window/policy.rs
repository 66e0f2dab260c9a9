//! The sizes at which a window changes its ways. The protocol is correct whatever they are.

#![forbid(unsafe_code)]

/// Data is cut at multiples of this, which every predefined datatype's size divides.
pub const GRAIN: usize = 960;

/// The bytes that are gathered on the stack, or updated in one turn at the target's memory.
pub const CHUNK: usize = 8 * GRAIN;

/// The bytes of records and replies that may be on their way to and from one target.
pub const IN_FLIGHT: u64 = 2 << 20;
/// The same while the target may have to keep them, as it has not granted the lock.
pub const BEFORE_GRANT: u64 = 64 << 10;
/// The transfers and queued messages that may be on their way to one target.
pub const LOANS: usize = 256;

/// How many newcomers may take a free lock before the first in its queue does. In strict order,
/// ranks that share a core would take a time slice for each lock.
pub const PASSES: u32 = 64;

/// A process that serves nobody still polls in one of this many synchronisations.
pub const POLL_PERIOD: u32 = 64;

/// What depends on the link to a target.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// The most data in one record, and about that in one batch.
    pub fragment: usize,
    /// From this size on, an operand is not copied into a batch, but is a message by itself.
    pub in_place: usize,
}

impl Sizes {
    /// Within a host a message costs less than copying a kilobyte, and short fragments let both
    /// ranks work at once. Between hosts it costs more than copying a fragment.
    pub fn new(near: bool, longest_data: usize) -> Self {
        let fragment = (longest_data / GRAIN).min(if near { 16 } else { 64 }) * GRAIN;
        Self { fragment, in_place: if near { 1024 } else { fragment } }
    }

    /// Whether a put or get of one run of bytes should be a transfer. `direct` says that the link
    /// needs no help from the target for that, which a passive target may be slow to give.
    pub fn transfers(self, size: usize, direct: bool, passive: bool) -> bool {
        size > self.fragment || direct && (passive || size > 2048)
    }
}
