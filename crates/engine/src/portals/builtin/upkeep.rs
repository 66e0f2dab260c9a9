//! What the lists' tables share: when they give memory back, and how tests see their cost.

#![forbid(unsafe_code)]

/// A table of up to this many items is kept, as a program that fills it will do so again.
pub const KEPT: usize = 16 << 10;

/// A table with room for `capacity` items is rebuilt once it holds fewer than this. The removals
/// that came before pay for it.
#[inline(always)]
pub const fn rebuild_below(capacity: usize) -> usize {
    if capacity > KEPT { capacity / 16 } else { 0 }
}

#[cfg(test)]
thread_local! {
    pub static STEPS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Marks one round of a loop over a list, for tests to count.
#[inline(always)]
pub fn count_step() {
    #[cfg(test)]
    STEPS.set(STEPS.get() + 1);
}
