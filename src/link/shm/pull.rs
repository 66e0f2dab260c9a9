//! Gets, shared between the two ranks.
//!
//! While the data's owner is inside MPI it streams the data through a ring, so that both cores
//! copy, which is the faster way. When it falls silent, or the getter itself polls rarely, the
//! getter reads what is left straight from the owner's memory. Neither waits for the other.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::claim::{Claim, MOST_UNITS, SERIALS};
use super::direct;
use super::layout::{CLAIMS, View};
use super::outlet::Outlet;
use super::piece::{Kind, LINE, Piece};
use crate::link::{Fault, Span, Token};

/// An owner that has sent nothing for this long is taken to be computing.
const PATIENCE: Duration = Duration::from_micros(20);
/// A getter that was away for this long may not be back soon, and finishes its gets at once.
const ABSENCE: Duration = Duration::from_micros(500);
/// What a getter reads at a time, so that an owner who comes back finds work left.
const STRIDE: usize = 256 << 10;

/// The prefix of a [`Kind::Pull`] piece.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    address: u64,
    len: u64,
    name: Name,
}

impl Request {
    pub fn len(&self) -> usize {
        self.len as usize
    }
}

/// The prefix of a [`Kind::Pulled`] piece.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Part {
    offset: u64,
    name: Name,
}

/// Which claim a get uses.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Name {
    index: u32,
    serial: u32,
}

/// The size of a unit, which fits one piece in the getter's rings.
fn unit_size(getter: View) -> usize {
    (getter.geometry.ring().longest_piece() - LINE).min(32 << 10)
}

fn bytes_of(units: Range<usize>, unit: usize, len: usize) -> Range<usize> {
    units.start * unit..len.min(units.end * unit)
}

/// A get that this rank helps with.
pub struct Errand {
    request: Request,
    claim: Claim,
}

impl Errand {
    pub fn new(request: Request, getter: View) -> Option<Self> {
        let claim = getter.claim(request.name.index as usize, request.name.serial)?;
        Some(Self { request, claim })
    }

    /// Streams units while there is room. Returns how many, and whether the errand is over.
    pub fn run(&self, outlet: &mut Outlet) -> (usize, bool) {
        const MOST_PIECES: usize = 32;
        let Request { address, len, name } = self.request;
        let unit = unit_size(outlet.view());
        // Without a ring, a single copy beats the inbox.
        let Some(ring) = &mut outlet.ring else { return (0, true) };
        for sent in 0..MOST_PIECES {
            let longest = LINE + unit.min(len as usize);
            if !ring.has_room(1, longest, longest) {
                return (sent, self.claim.is_exhausted());
            }
            let Some(first) = self.claim.take_first() else { return (sent, true) };
            let bytes = bytes_of(first..first + 1, unit, len as usize);
            // SAFETY: a peer asks only once it has read this process directly, and its get cannot
            // end before the unit just taken has arrived.
            let data = unsafe { direct::own_memory(address + bytes.start as u64, bytes.len()) };
            let part = Part { offset: bytes.start as u64, name };
            assert!(ring.push(Piece::new(Kind::Pulled, 0, part.as_bytes(), data.bytes())));
            if bytes.end == len as usize {
                return (sent + 1, true);
            }
        }
        (MOST_PIECES, false)
    }
}

/// A get of this rank's.
struct Get {
    owner: usize,
    name: Name,
    claim: Claim,
    local: Span,
    address: u64,
    missing: usize,
    done: Token,
    outcome: Outcome,
}

type Outcome = Result<(), Fault>;

/// Bytes that the getter has taken upon itself to read.
pub struct Share {
    pub owner: usize,
    pub local: Span,
    pub address: u64,
    name: Name,
}

/// The gets that this rank waits for, oldest first.
pub struct Gets {
    view: View,
    pending: VecDeque<Get>,
    free: Vec<u32>,
    serial: u32,
    /// For each rank of the host, whether data has come since the last look.
    heard: Vec<bool>,
    /// For each rank of the host, when it last was known to be helping or was first asked.
    heard_at: Vec<Instant>,
    waiting_for: Vec<u32>,
    looked_at: Instant,
}

impl Gets {
    pub fn new(view: View, ranks: usize) -> Self {
        let now = Instant::now();
        Self {
            view,
            pending: VecDeque::new(),
            free: (0..CLAIMS as u32).collect(),
            serial: 0,
            heard: vec![false; ranks],
            heard_at: vec![now; ranks],
            waiting_for: vec![0; ranks],
            looked_at: now,
        }
    }

    pub fn len(&self) -> usize {
        self.pending.len()
    }

    /// Starts a get if `ask` can send its request. Otherwise the caller copies it all.
    pub fn start(
        &mut self,
        owner: usize,
        (local, address, done): (Span, u64, Token),
        ask: impl FnOnce(Piece) -> bool,
    ) -> bool {
        let units = local.len().div_ceil(unit_size(self.view));
        let Some(&index) = self.free.last().filter(|_| (1..=MOST_UNITS).contains(&units)) else {
            return false;
        };
        self.serial = (self.serial + 1) % SERIALS;
        let name = Name { index, serial: self.serial };
        let claim = self.view.claim(index as usize, name.serial).expect("a free claim exists");
        claim.offer(units);
        let request = Request { address, len: local.len() as u64, name };
        if !ask(Piece::new(Kind::Pull, 0, request.as_bytes(), &[])) {
            return false;
        }
        self.free.pop();
        if self.waiting_for[owner] == 0 {
            self.heard_at[owner] = Instant::now();
            if self.pending.is_empty() {
                self.looked_at = self.heard_at[owner];
            }
        }
        self.waiting_for[owner] += 1;
        self.pending.push_back(Get {
            owner,
            name,
            claim,
            local,
            address,
            missing: local.len(),
            done,
            outcome: Ok(()),
        });
        true
    }

    /// Stores a part that `owner` streamed. Returns the get's token if that completes it.
    pub fn receive(&mut self, owner: usize, part: Part, data: &[u8]) -> Option<(Token, Outcome)> {
        let get = self.pending.iter().find(|get| get.name == part.name && get.owner == owner)?;
        get.local.skip(part.offset as usize).write(data);
        self.heard[owner] = true;
        self.settle(part.name, data.len(), Ok(()))
    }

    /// Counts a share as read. Returns the get's token if that completes it.
    pub fn finish(&mut self, share: &Share, outcome: Outcome) -> Option<(Token, Outcome)> {
        self.settle(share.name, share.local.len(), outcome)
    }

    fn settle(&mut self, name: Name, bytes: usize, outcome: Outcome) -> Option<(Token, Outcome)> {
        let at = self.pending.iter().position(|get| get.name == name)?;
        let get = &mut self.pending[at];
        (get.missing, get.outcome) = (get.missing - bytes, get.outcome.and(outcome));
        if get.missing > 0 {
            return None;
        }
        let get = self.pending.remove(at)?;
        self.free.push(name.index);
        self.waiting_for[get.owner] -= 1;
        Some((get.done, get.outcome))
    }

    /// Takes the bytes that are better read directly than waited for.
    pub fn take_overdue(&mut self, now: Instant, shares: &mut Vec<Share>) {
        let was_away = now - std::mem::replace(&mut self.looked_at, now) > ABSENCE;
        let unit = unit_size(self.view);
        let mut budget = if was_away { usize::MAX } else { STRIDE.div_ceil(unit) };
        for get in &self.pending {
            if std::mem::take(&mut self.heard[get.owner]) {
                self.heard_at[get.owner] = now;
            }
            let overdue = was_away || now - self.heard_at[get.owner] > PATIENCE;
            if overdue && let Some(units) = get.claim.take_last(budget) {
                budget -= units.len();
                let bytes = bytes_of(units, unit, get.local.len());
                let local = get.local.skip(bytes.start).take(bytes.len());
                let address = get.address + bytes.start as u64;
                shares.push(Share { owner: get.owner, local, address, name: get.name });
            }
            if budget == 0 {
                break;
            }
        }
    }

    /// Notes that the getter has been busy with its shares until now, and not away.
    pub fn resume(&mut self, now: Instant) {
        self.looked_at = now;
    }
}
