//! This rank's puts and gets, which it shares with their targets, and the bodies that it offers.
//!
//! What a target does not copy, the origin copies straight from or into the target's memory. So
//! neither waits for the other.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use ferrule_base::{Fault, LocalBuffer, Token};

use super::assist::UNIT;
use super::claim::{Claim, MOST_UNITS, SERIALS};
use super::errand::{Errand, Name, Part, Request, bytes_of};
use super::layout::{CLAIMS, View};
use super::outlet::Outlet;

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

/// A put, a get, or the body of an offer.
pub struct Whole {
    /// The target's place among the ranks of the host.
    pub place: usize,
    pub local: LocalBuffer,
    pub address: u64,
    /// The claim of the offer that this get fetches.
    pub offer: Option<Claim>,
}

impl Whole {
    pub fn end(self, outcome: Outcome) -> Option<Finished> {
        self.offer.inspect(|offer| offer.confirm(1));
        Some((self.local.finish()?, outcome))
    }
}

/// Bytes that the origin has taken.
pub struct Due {
    pub name: Name,
    pub bytes: Range<usize>,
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

impl Method {
    fn unit(self, len: usize) -> usize {
        match self {
            Self::Stream { unit } => unit,
            Self::Direct { .. } => UNIT,
            Self::Offer => len,
        }
    }
}

struct Open {
    whole: Whole,
    method: Method,
    name: Name,
    claim: Claim,
    unit: usize,
    /// The units that the target is known to have copied.
    confirmed: usize,
    missing: usize,
    outcome: Outcome,
    /// What is left to stream of a put.
    errand: Option<Errand>,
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
    /// How many of them have an errand.
    errands: usize,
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
            errands: 0,
            targets: vec![Target { open: 0, heard: false, heard_at: now }; ranks].into(),
            looked_at: now,
            has_new_fetch: false,
        }
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn is_fetching(&self) -> bool {
        self.open.iter().any(|each| each.whole.offer.is_some())
    }

    pub fn is_full(&self) -> bool {
        self.free.is_empty()
    }

    /// A name for a transfer of `len` bytes, if `ask` can tell its target. [`start`](Self::start)
    /// comes next.
    pub fn propose(
        &mut self,
        address: u64,
        len: usize,
        method: Method,
        ask: impl FnOnce(Request) -> bool,
    ) -> Option<Request> {
        let unit = method.unit(len);
        let units = if len <= unit { len.min(1) } else { len.div_ceil(unit) };
        let &index = self.free.last().filter(|_| (1..=MOST_UNITS).contains(&units))?;
        self.serial = (self.serial + 1) % SERIALS;
        let name = Name::new(index.into(), self.serial);
        name.claim(self.view).offer(units);
        Some(Request { address, len: len as u64, name }).filter(|&request| ask(request))
    }

    pub fn start(&mut self, request: Request, whole: Whole, method: Method, outlet: &mut Outlet) {
        self.free.pop();
        self.has_new_fetch |= whole.offer.is_some();
        let mut errand = None;
        if let (Method::Stream { .. }, Some(data)) = (method, whole.local.source()) {
            let mut new = Errand::new(request, self.view);
            errand = (self.errands > 0 || !new.run(outlet, Some(data)).1).then_some(new);
            self.errands += usize::from(errand.is_some());
        }
        self.looked_at = Instant::now();
        let target = &mut self.targets[whole.place];
        if target.open == 0 {
            target.heard_at = self.looked_at;
        }
        target.open += 1;
        let (name, missing) = (request.name, whole.local.len());
        let (claim, unit) = (name.claim(self.view), method.unit(missing));
        let (confirmed, outcome) = (0, Ok(()));
        let open = Open { whole, method, name, claim, unit, confirmed, missing, outcome, errand };
        self.open.push_back(open);
    }

    /// Has `run` stream each put that has data left, and say whether that was all.
    pub fn stream(&mut self, mut run: impl FnMut(usize, &mut Errand, &[u8]) -> bool) {
        let streaming = self.open.iter_mut().filter(|each| each.errand.is_some());
        for Open { whole, errand, .. } in streaming.take(self.errands) {
            let data = whole.local.source().expect("only a put has an errand");
            self.errands -= usize::from(errand.take_if(|it| run(whole.place, it, data)).is_some());
        }
    }

    pub fn find(&mut self, name: Name) -> Option<&mut Whole> {
        Some(&mut self.open.iter_mut().find(|each| each.name == name)?.whole)
    }

    /// Stores a part of a get that the rank at `place` streamed.
    pub fn receive(&mut self, place: usize, part: Part, data: &[u8]) -> Option<Finished> {
        let at = self
            .open
            .iter()
            .position(|each| each.name == part.name && each.whole.place == place)?;
        let Whole { local, address, .. } = &mut self.open[at].whole;
        local.result()?.store(part.address.wrapping_sub(*address) as usize, data);
        self.targets[place].heard = true;
        self.settle(at, data.len(), Ok(()))
    }

    /// Counts what targets have confirmed.
    pub fn reap(&mut self, finished: &mut impl Extend<Finished>) {
        let mut at = 0;
        while let Some(each) = self.open.get_mut(at) {
            let streams_here =
                matches!(each.method, Method::Stream { .. }) && each.whole.local.source().is_none();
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
        for &Open { ref whole, method, name, claim, unit, .. } in &self.open {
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
            let is_long = bytes.len() >= UNIT;
            taken.push(Due { name, bytes, is_overdue: matches!(method, Method::Stream { .. }) });
            if !was_away && is_long {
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
        let Open { whole, name, outcome, errand, .. } = self.open.remove(at)?;
        self.errands -= usize::from(errand.is_some());
        self.free.push(name.index() as u8);
        self.targets[whole.place].open -= 1;
        whole.end(outcome)
    }
}
