//! The locks of one rank's memory, which the ranks of its host take by themselves.
//!
//! Exclusive locks that must wait draw tickets, so that a rank that takes one again and again starves
//! nobody. Shared ones pass them: they may be waiting for a holder which waits for the newcomer. The
//! owner draws and waits for the ranks of other hosts. While it does, it has the lock *watched*, and
//! whoever changes the lock tells it. That is a store and a load on each side, hence `SeqCst`.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use zerocopy::TryFromBytes;

use super::policy::PASSES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Mode {
    Shared = 1,
    Exclusive,
    /// Shared, as a part of `MPI_Win_lock_all`.
    All,
}

const EXCLUSIVE: u32 = u32::MAX;

/// All zero, it is free.
#[repr(C, align(128))]
pub struct Control {
    /// The number of those that share the lock, or [`EXCLUSIVE`].
    holders: AtomicU32,
    tickets: AtomicU32,
    serving: AtomicU32,
    /// The newcomers since the queue last moved.
    passed: AtomicU32,
    watched: AtomicU32,
    updating: Updating,
}

/// Held, for a bounded time, by whoever accumulates.
#[repr(align(64))]
struct Updating(AtomicU32);

/// A place in the queue for a lock.
pub struct Waiter {
    mode: Mode,
    ticket: Option<u32>,
}

impl Control {
    fn seize(&self, mode: Mode) -> bool {
        let taken = |holders| match mode {
            Mode::Exclusive => (holders == 0).then_some(EXCLUSIVE),
            _ => u32::checked_add(holders, 1),
        };
        self.holders.try_update(SeqCst, SeqCst, taken).is_ok()
    }

    /// Takes the lock, or a place in its queue, which must be [tried](Self::retry) until it is taken.
    pub fn lock(&self, mode: Mode) -> Result<(), Waiter> {
        let passes = mode != Mode::Exclusive;
        let may_try = passes
            || self.tickets.load(SeqCst) == self.serving.load(SeqCst)
            || self.passed.fetch_add(1, Relaxed) < PASSES;
        if may_try && self.seize(mode) {
            return Ok(());
        }
        Err(Waiter { mode, ticket: (!passes).then(|| self.tickets.fetch_add(1, SeqCst)) })
    }

    pub fn retry(&self, &Waiter { mode, ticket }: &Waiter) -> bool {
        let taken = ticket.is_none_or(|it| it == self.serving.load(SeqCst)) && self.seize(mode);
        if taken && ticket.is_some() {
            self.passed.store(0, Relaxed);
            self.serving.fetch_add(1, SeqCst);
        }
        taken
    }

    pub fn unlock(&self, mode: Mode) {
        self.holders.fetch_sub(if mode == Mode::Exclusive { EXCLUSIVE } else { 1 }, SeqCst);
    }

    pub fn watch(&self, on: bool) {
        self.watched.store(on.into(), SeqCst);
    }

    pub fn is_watched(&self) -> bool {
        self.watched.load(SeqCst) != 0
    }

    /// Runs `update` while no other accumulate touches the memory. It must not wait for anything.
    #[inline(always)]
    pub fn atomically(&self, update: impl FnOnce()) {
        // Pairs with the Release below.
        while self.updating.0.swap(1, Acquire) != 0 {
            self.await_turn();
        }
        update();
        self.updating.0.store(0, Release);
    }

    #[cold]
    fn await_turn(&self) {
        let mut spins = 0..200;
        while self.updating.0.load(Relaxed) != 0 {
            match spins.next() {
                Some(_) => std::hint::spin_loop(),
                None => std::thread::yield_now(),
            }
        }
    }
}
