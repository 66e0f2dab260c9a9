//! Lends what a rank's thread owns to a helper thread, while the rank is elsewhere.
//!
//! The rank's side is two plain additions and a load. The helper pays for both: its fence
//! interrupts every thread of the process.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::primitives::{AtomicUsize, heavy_fence, light_fence};

/// The low part of `visits` counts the calls that the rank is in, and the rest all that it made.
const VISIT: usize = 1 << 16;
const LENT: usize = 1;
const MAIL: usize = 2;

/// Several threads may use the rank's side at once. Then [`Visits`] still changes with their calls,
/// but nothing may be borrowed any more.
#[repr(align(64))]
pub struct Gate {
    visits: AtomicUsize,
    flags: AtomicUsize,
}

/// Differs from an earlier one if the rank has made or ended a call since.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Visits(usize);

impl Visits {
    /// How many calls the rank is in.
    pub fn depth(self) -> usize {
        self.0 % VISIT
    }
}

/// The helper has what the gate guards.
pub struct Loan<'a>(&'a Gate);

impl Gate {
    pub const fn open() -> Self {
        Self { visits: AtomicUsize::new(0), flags: AtomicUsize::new(0) }
    }

    /// The rank begins a call. Unless this returns true, it has to wait while the gate
    /// [is lent](Self::is_lent), and then [take its mail](Self::take_mail).
    #[inline(always)]
    #[must_use]
    pub fn enter(&self) -> bool {
        self.visits.store(self.visits.load(Relaxed).wrapping_add(VISIT + 1), Relaxed);
        light_fence();
        // Pairs with the Release in `Loan::drop`.
        self.flags.load(Acquire) == 0
    }

    #[inline(always)]
    pub fn leave(&self) {
        // Pairs with the Acquire in `borrow`.
        self.visits.store(self.visits.load(Relaxed).wrapping_sub(1), Release);
    }

    pub fn is_lent(&self) -> bool {
        // Pairs with the Release in `Loan::drop`.
        self.flags.load(Acquire) & LENT != 0
    }

    pub fn visits(&self) -> Visits {
        Visits(self.visits.load(Relaxed))
    }

    /// For the one helper. It fails while the rank is in a call.
    pub fn borrow(&self) -> Option<Loan<'_>> {
        self.flags.fetch_add(LENT, Relaxed);
        let loan = Loan(self);
        heavy_fence();
        (Visits(self.visits.load(Acquire)).depth() == 0).then_some(loan)
    }

    /// Has the rank's next call look for something that a mutex guards.
    pub fn post(&self) {
        let _ = self.flags.try_update(Relaxed, Relaxed, |flags| Some(flags | MAIL));
    }

    pub fn take_mail(&self) -> bool {
        let take = |flags| (flags & MAIL != 0).then_some(flags & !MAIL);
        self.flags.try_update(Relaxed, Relaxed, take).is_ok()
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.flags.fetch_sub(LENT, Release);
    }
}
