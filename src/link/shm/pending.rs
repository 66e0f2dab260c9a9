//! This rank's puts and gets, which it shares with their targets.
//!
//! While a target is inside MPI the data streams through a ring, which is the faster way. When it
//! falls silent, or the origin itself polls rarely, the origin copies what is left straight from or
//! into the target's memory. Neither waits for the other.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::claim::{Claim, MOST_UNITS, SERIALS};
use super::direct::Way;
use super::errand::{Name, Part, Request, bytes_of};
use super::layout::{CLAIMS, View};
use crate::link::{Fault, Span, Token};

/// An origin that was away for this long may not be back soon, and finishes all at once.
const ABSENCE: Duration = Duration::from_micros(500);
/// What an origin copies at a time, so that a target who comes back finds work left.
const STRIDE: usize = 256 << 10;

/// A target that has done nothing for this long is taken to be computing. It is a few times what
/// a single copy of `len` bytes would cost, up to that of a unit.
fn patience(len: usize) -> Duration {
    Duration::from_nanos((4_000 + len as u64 / 2).min(20_000))
}

type Outcome = Result<(), Fault>;
pub type Finished = (Token, Outcome);

/// A transfer, or the part of one that its origin has taken upon itself.
#[derive(Clone, Copy)]
pub struct Stretch {
    /// The target's place among the ranks of the host.
    pub place: usize,
    pub way: Way,
    pub local: Span,
    pub address: u64,
}

struct Open {
    whole: Stretch,
    name: Name,
    claim: Claim,
    unit: usize,
    /// The units of a put that the target is known to have written.
    confirmed: usize,
    missing: usize,
    finished: Finished,
}

#[derive(Clone, Copy)]
struct Target {
    open: u32,
    /// Whether it has copied something since the last look.
    heard: bool,
    /// When it last was known to be helping, or was first asked.
    heard_at: Instant,
}

pub struct Pending {
    view: View,
    /// Oldest first.
    open: VecDeque<Open>,
    free: Vec<u8>,
    serial: u64,
    targets: Box<[Target]>,
    looked_at: Instant,
}

impl Pending {
    pub fn new(view: View, ranks: usize) -> Self {
        let now = Instant::now();
        Self {
            view,
            open: VecDeque::new(),
            free: (0..CLAIMS as u8).collect(),
            serial: 0,
            targets: vec![Target { open: 0, heard: false, heard_at: now }; ranks].into(),
            looked_at: now,
        }
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn is_full(&self) -> bool {
        self.free.is_empty()
    }

    /// Starts a transfer if `ask` can tell its target. Otherwise the caller copies it all.
    pub fn start(
        &mut self,
        whole: Stretch,
        unit: usize,
        done: Token,
        ask: impl FnOnce(Request) -> bool,
    ) -> bool {
        let missing = whole.local.len();
        let units = if missing <= unit { missing.min(1) } else { missing.div_ceil(unit) };
        let Some(&index) = self.free.last().filter(|_| (1..=MOST_UNITS).contains(&units)) else {
            return false;
        };
        self.serial = (self.serial + 1) % SERIALS;
        let name = Name::new(index.into(), self.serial);
        let claim = name.claim(self.view);
        claim.offer(units);
        if !ask(Request { address: whole.address, len: missing as u64, name }) {
            return false;
        }
        self.free.pop();
        self.looked_at = Instant::now();
        let target = &mut self.targets[whole.place];
        if target.open == 0 {
            target.heard_at = self.looked_at;
        }
        target.open += 1;
        let finished = (done, Ok(()));
        self.open.push_back(Open { whole, name, claim, unit, confirmed: 0, missing, finished });
        true
    }

    /// Stores a part of a get that the rank at `place` streamed.
    pub fn receive(&mut self, place: usize, part: Part, data: &[u8]) -> Option<Finished> {
        let at = self.open.iter().position(|each| {
            each.name == part.name && each.whole.place == place && each.whole.way == Way::Read
        })?;
        let Stretch { local, address, .. } = self.open[at].whole;
        local.skip(part.address.wrapping_sub(address) as usize).write(data);
        self.targets[place].heard = true;
        self.settle(at, data.len(), Ok(()))
    }

    /// Counts what the targets of puts have written.
    pub fn reap(&mut self, finished: &mut impl Extend<Finished>) {
        let mut at = 0;
        while let Some(each) = self.open.get_mut(at) {
            let now = if each.whole.way == Way::Write { each.claim.confirmed() } else { 0 };
            if now <= each.confirmed {
                at += 1;
                continue;
            }
            let units = std::mem::replace(&mut each.confirmed, now)..now;
            let bytes = bytes_of(units, each.unit, each.whole.local.len()).len();
            self.targets[each.whole.place].heard = true;
            let over = self.settle(at, bytes, Ok(()));
            at += usize::from(over.is_none());
            finished.extend(over);
        }
    }

    /// Takes the bytes that are better copied directly than waited for.
    pub fn take_overdue(&mut self, now: Instant) -> Vec<(Name, Stretch)> {
        let was_away = now - std::mem::replace(&mut self.looked_at, now) > ABSENCE;
        let (mut taken, mut budget) = (Vec::new(), if was_away { usize::MAX } else { STRIDE });
        for &Open { whole, name, claim, unit, .. } in &self.open {
            let target = &mut self.targets[whole.place];
            if std::mem::take(&mut target.heard) {
                target.heard_at = now;
            }
            let overdue = was_away || now - target.heard_at > patience(whole.local.len());
            if overdue && let Some(units) = claim.take_last(budget.div_ceil(unit)) {
                budget = budget.saturating_sub(units.len() * unit);
                let bytes = bytes_of(units, unit, whole.local.len());
                let local = whole.local.skip(bytes.start).take(bytes.len());
                let address = whole.address + bytes.start as u64;
                taken.push((name, Stretch { local, address, ..whole }));
            }
            if budget == 0 {
                break;
            }
        }
        taken
    }

    /// Counts `bytes` that were taken as copied. The origin was busy with them, and not away.
    pub fn finish(&mut self, name: Name, bytes: usize, outcome: Outcome) -> Option<Finished> {
        self.looked_at = Instant::now();
        self.settle(self.open.iter().position(|each| each.name == name)?, bytes, outcome)
    }

    /// Fails the transfers whose target has vanished, perhaps with a unit in hand.
    pub fn abandon(&mut self, place: usize, finished: &mut impl Extend<Finished>) {
        while let Some(at) = self.open.iter().position(|each| each.whole.place == place) {
            finished.extend(self.settle(at, self.open[at].missing, Err(Fault::PeerLost)));
        }
    }

    fn settle(&mut self, at: usize, bytes: usize, outcome: Outcome) -> Option<Finished> {
        let Open { missing, finished, .. } = &mut self.open[at];
        *missing = missing.checked_sub(bytes).expect("a stray write has damaged the shared memory");
        finished.1 = finished.1.and(outcome);
        if *missing > 0 {
            return None;
        }
        let Open { whole, name, finished, .. } = self.open.remove(at)?;
        self.free.push(name.index() as u8);
        self.targets[whole.place].open -= 1;
        Some(finished)
    }
}
