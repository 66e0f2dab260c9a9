//! The choices that only speed depends on. The rings, the inbox and the rendezvous are correct
//! whatever these say.
//!
//! docs/shared-memory.md lists them.

#![forbid(unsafe_code)]

mod duel;
mod growth;
mod reader;
pub mod rendezvous;
mod stores;
mod writer;

pub use duel::Duels;
pub use growth::Growth;
pub use reader::RingReader;
pub use stores::{Gauge, Stores};
pub use writer::RingWriter;

use super::fragment::LINE;

/// Prefetching more at once would hold up the caller.
const LONGEST_PREFETCH: usize = 2048 + LINE;
/// Up to this length, a fragment gains more from its receiver's prefetch than from padding.
const LONGEST_UNPADDED: usize = 8 * LINE;
/// Shorter fragments of a long body measure slower, since each costs a transfer of its slot.
const LEAST_FRAGMENT: usize = 8 << 10;
pub const LONGEST_FRAGMENT: usize = 32 << 10;

/// What suits the host's processors. Each rank chooses for itself.
#[derive(Clone, Copy)]
pub struct CpuProfile {
    /// See [`has_slow_cache_lines`].
    pub slow_cache_lines: bool,
    /// Long transfers go by single copies even while their target could stream them.
    pub prefers_single_copy: bool,
    /// That is only the first guess of a [duel](Duels).
    pub times_long_copies: bool,
    /// They go by the origin's single copy alone, since their target is seldom on a core.
    pub origin_copies_all: bool,
    pub stores: Stores,
}

impl CpuProfile {
    #[inline(always)]
    fn wants_short_fragments(self, len: usize) -> bool {
        self.slow_cache_lines && len <= 16 << 10
    }

    /// A long body is cut so that the receiver copies one fragment out while the next is copied in.
    #[inline(always)]
    pub fn fragment_size(self, body: usize) -> usize {
        let least = LEAST_FRAGMENT >> u8::from(self.wants_short_fragments(body));
        (body / 8).next_multiple_of(LINE).clamp(least, LONGEST_FRAGMENT)
    }

    /// Whether a bulk frame of `size` bytes, which would fit one fragment, is faster as a message.
    /// It is if its `body` would not be cut, and short fragments only help a frame that is alone.
    #[inline(always)]
    pub fn prefers_message(self, size: usize, body: usize, is_in_burst: bool) -> bool {
        if self.wants_short_fragments(size) { is_in_burst } else { body <= LEAST_FRAGMENT }
    }
}

/// Whether cores fetch cache lines from each other so slowly that this bounds a ring, as an Intel
/// Xeon's (Ice Lake) do and an AMD EPYC's (Zen 3 and 4) do not. Then one copy fewer outweighs the
/// kernel's work on the pages, fragments are better short, and write prefetch always pays.
pub fn has_slow_cache_lines() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
    #[cfg(not(target_arch = "x86_64"))]
    false
}
