//! What the host's processors call for.

use super::ring::Stores;

/// How a rank moves long data. Each chooses for itself.
#[derive(Clone, Copy)]
pub struct Habits {
    pub slow_lines: bool,
    /// Long transfers go by single copies even while their target could stream them.
    pub copies_directly: bool,
    /// They go by the origin's single copy alone, since their target is seldom on a core.
    pub copies_alone: bool,
    pub stores: Stores,
}

impl Habits {
    /// Whether a frame of `len` bytes is best cut into short parts.
    #[inline(always)]
    pub fn wants_short_parts(self, len: usize) -> bool {
        self.slow_lines && len <= 16 << 10
    }
}

/// Whether cores fetch cache lines from each other so slowly that this bounds a ring, as Intel's do.
/// Then one copy fewer outweighs the kernel's work on the pages, parts of a frame are better short,
/// and it pays to take a ring's lines over ahead of time.
pub fn has_slow_lines() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Whether most of a host's `ranks` have to wait for a processor at any time.
pub fn is_crowded(ranks: usize) -> bool {
    // SAFETY: the call has no requirements. It counts the host's, as this rank may be bound to one.
    let processors = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    usize::try_from(processors).is_ok_and(|processors| ranks > 2 * processors)
}
