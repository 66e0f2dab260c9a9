//! The test mode, in which the built-in provider fails as hardware does: its receive portal gets
//! disabled, and gets are dropped.

#![forbid(unsafe_code)]

use rustc_hash::{FxHashMap, FxHashSet};

use crate::portals::{Failure, Process};

#[derive(Default)]
pub struct Faults {
    /// So many puts are accepted, and so many gets served, between two faults.
    period: usize,
    accepted: usize,
    gets: usize,
    senders: FxHashSet<Process>,
    /// The outcome so far of puts that have had one of their two events, by user pointer.
    half_done: FxHashMap<usize, Result<(), Failure>>,
}

pub enum Admission {
    Accepted,
    /// Accepted, and the portal is now disabled. These processes have sent to it.
    Last(Vec<Process>),
    Refused,
}

impl Faults {
    pub fn new(period: usize) -> Self {
        Self { period, ..Self::default() }
    }

    pub fn admit(&mut self, from: Process) -> Admission {
        if self.accepted == self.period {
            return Admission::Refused;
        }
        self.accepted += 1;
        self.senders.insert(from);
        if self.accepted < self.period {
            return Admission::Accepted;
        }
        Admission::Last(self.senders.drain().collect())
    }

    pub fn enable(&mut self) {
        self.accepted = 0;
    }

    pub fn drops_get(&mut self) -> bool {
        self.gets += 1;
        self.gets.is_multiple_of(self.period.saturating_add(1))
    }

    /// A put is over once the link is done with it and the verdict is in, in either order.
    pub fn join(
        &mut self,
        user: usize,
        outcome: Result<(), Failure>,
    ) -> Option<Result<(), Failure>> {
        let first = self.half_done.remove(&user);
        if first.is_none() {
            self.half_done.insert(user, outcome);
        }
        Some(first?.and(outcome))
    }
}
