//! This rank's puts and gets, which it shares with their targets, and the bodies that it offers.
//!
//! What a target does not copy, the origin copies straight from or into the target's memory. So
//! neither waits for the other.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferrule_base::{Fault, Span, Token};

use super::assist::UNIT;
use super::claim::{Claim, MOST_UNITS, SERIALS};
use super::direct::Way;
use super::errand::{Name, Part, Request, bytes_of};
use super::layout::{CLAIMS, View};

/// An origin that was away for this long may not be back soon, and finishes all at once.
const ABSENCE: Duration = Duration::from_micros(500);
/// What an origin takes from a stream at a time, so that a target who comes back finds work left.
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

/// Bytes that the origin has taken.
pub struct Due {
    pub name: Name,
    pub stretch: Stretch,
    /// The target should have streamed them.
    pub is_overdue: bool,
}

/// How a transfer is shared.
#[derive(Clone, Copy)]
pub enum Method {
    /// In units of this size through a ring, until the target falls silent.
    Stream { unit: usize },
    /// Both ranks make single copies of this many units.
    Direct { stride: usize },
    /// The peer fetches it all, and confirms that as one unit.
    Offer,
}

/// Who hears of a transfer's end.
#[derive(Clone, Copy)]
pub struct Ending {
    pub token: Option<Token>,
    /// The claim of the offer that this get fetches.
    pub offer: Option<Claim>,
}

impl Ending {
    pub fn reach(self, outcome: Outcome) -> Option<Finished> {
        self.offer.inspect(|offer| offer.confirm(1));
        Some((self.token?, outcome))
    }
}

struct Open {
    whole: Stretch,
    method: Method,
    name: Name,
    claim: Claim,
    unit: usize,
    /// The units that the target is known to have copied.
    confirmed: usize,
    missing: usize,
    outcome: Outcome,
    ending: Ending,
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
    /// The fetch of an offer has started since this was last cleared.
    pub has_new_fetch: bool,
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
            has_new_fetch: false,
        }
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn is_fetching(&self) -> bool {
        self.open.iter().any(|each| each.ending.offer.is_some())
    }

    pub fn is_full(&self) -> bool {
        self.free.is_empty()
    }

    /// Starts a transfer if `ask` can tell its target. Otherwise the caller copies it all.
    pub fn start(
        &mut self,
        whole: Stretch,
        method: Method,
        ending: Ending,
        ask: impl FnOnce(Request) -> bool,
    ) -> bool {
        let missing = whole.local.len();
        let unit = match method {
            Method::Stream { unit } => unit,
            Method::Direct { .. } => UNIT,
            Method::Offer => missing,
        };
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
        self.has_new_fetch |= ending.offer.is_some();
        self.looked_at = Instant::now();
        let target = &mut self.targets[whole.place];
        if target.open == 0 {
            target.heard_at = self.looked_at;
        }
        target.open += 1;
        let (confirmed, outcome) = (0, Ok(()));
        let open = Open { whole, method, name, claim, unit, confirmed, missing, outcome, ending };
        self.open.push_back(open);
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

    /// Counts what targets have confirmed.
    pub fn reap(&mut self, finished: &mut impl Extend<Finished>) {
        let mut at = 0;
        while let Some(each) = self.open.get_mut(at) {
            let streams_here =
                matches!(each.method, Method::Stream { .. }) && each.whole.way == Way::Read;
            let now = if streams_here { 0 } else { each.claim.confirmed() };
            if now <= each.confirmed {
                at += 1;
                continue;
            }
            let units = std::mem::replace(&mut each.confirmed, now)..now;
            let bytes = bytes_of(units, each.unit, each.whole.local.len()).len();
            let here = at;
            at += usize::from(bytes < each.missing);
            self.targets[each.whole.place].heard = true;
            finished.extend(self.settle(here, bytes, Ok(())));
        }
    }

    /// Takes the bytes that are better copied now than waited for.
    pub fn take_due(&mut self, now: Instant) -> Vec<Due> {
        let was_away = now - std::mem::replace(&mut self.looked_at, now) > ABSENCE;
        let mut taken = Vec::new();
        for &Open { whole, method, name, claim, unit, .. } in &self.open {
            let target = &mut self.targets[whole.place];
            if std::mem::take(&mut target.heard) {
                target.heard_at = now;
            }
            let is_late = now - target.heard_at > patience(whole.local.len());
            let most = match method {
                Method::Offer => continue,
                _ if was_away => usize::MAX,
                Method::Direct { stride } => stride,
                Method::Stream { .. } if is_late => STRIDE.div_ceil(unit),
                Method::Stream { .. } => continue,
            };
            let Some(units) = claim.take_last(most) else { continue };
            let bytes = bytes_of(units, unit, whole.local.len());
            let local = whole.local.skip(bytes.start).take(bytes.len());
            let stretch = Stretch { local, address: whole.address + bytes.start as u64, ..whole };
            taken.push(Due { name, stretch, is_overdue: matches!(method, Method::Stream { .. }) });
            if !was_away && local.len() >= UNIT {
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
        let each = &mut self.open[at];
        assert!(bytes <= each.missing, "a stray write has damaged the shared memory");
        (each.missing, each.outcome) = (each.missing - bytes, each.outcome.and(outcome));
        if each.missing > 0 {
            return None;
        }
        let Open { whole, name, outcome, ending, .. } = self.open.remove(at)?;
        self.free.push(name.index() as u8);
        self.targets[whole.place].open -= 1;
        ending.reach(outcome)
    }
}
