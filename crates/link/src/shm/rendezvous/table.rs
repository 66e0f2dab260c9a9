//! The state of the transfers that this rank has started. It sends nothing, copies nothing through
//! the kernel and reads no clock: it hands out claims, and says what is due and what has ended.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use ferrule_base::{LocalBuffer, RemoteAddress};

use super::target::Stream;
use super::wire::{COPY_UNIT, DECLINED, Name, Request, Unit, bytes_of};
use crate::shm::claim::{Claim, MOST_UNITS, SERIALS};
use crate::shm::layout::{CLAIMS, View};
use crate::shm::single_copy::Failure;
use crate::shm::tuning::rendezvous::{ABSENCE, TAKEN_FROM_STREAM, patience};

pub type Outcome = Result<(), Failure>;

pub struct Operation {
    /// The target's local rank.
    pub rank: usize,
    pub local: LocalBuffer,
    pub remote: RemoteAddress,
    pub role: Role,
}

#[derive(Clone, Copy)]
pub enum Role {
    /// A put or get of the layers above.
    Transfer,
    /// The body of a frame, for which the request to send with this name went out.
    Send(Name),
    /// The get that answers the peer's request to send with this name.
    Fetch(Name),
}

/// How a transfer is shared.
#[derive(Clone, Copy)]
pub enum Method {
    /// In units of this size through a ring, until the target falls silent.
    Stream { unit: usize },
    /// Both ranks make single copies of this many units.
    SingleCopy { stride: usize },
    /// The peer gets it all, and confirms that as one unit.
    Rts,
}

impl Method {
    fn unit(self, len: usize) -> usize {
        match self {
            Self::Stream { unit } => unit,
            Self::SingleCopy { .. } => COPY_UNIT,
            Self::Rts => len,
        }
    }
}

/// Bytes that the origin has taken, and is to copy.
#[derive(Debug, PartialEq, Eq)]
pub struct Due {
    pub name: Name,
    pub bytes: Range<usize>,
    /// The target should have streamed them.
    pub is_overdue: bool,
}

struct Open {
    operation: Operation,
    method: Method,
    name: Name,
    claim: Claim,
    /// The units that the target is known to have copied.
    confirmed: usize,
    missing: usize,
    outcome: Outcome,
    /// What is left to stream of a put.
    stream: Option<Stream>,
}

#[derive(Clone, Copy)]
struct Target {
    open: u32,
    /// Whether it has copied something since the last look.
    heard: bool,
    /// When it last was known to be helping, or was first asked.
    heard_at: Instant,
}

pub struct Table {
    view: View,
    /// Oldest first.
    open: VecDeque<Open>,
    /// How many of those have a stream.
    streams: usize,
    free: Vec<u8>,
    serial: u64,
    targets: Box<[Target]>,
    looked_at: Instant,
    /// What is over, and has yet to be reported.
    pub ended: VecDeque<(Operation, Outcome)>,
}

impl Table {
    /// `view` has the claims.
    pub fn new(view: View, ranks: usize, now: Instant) -> Self {
        Self {
            view,
            open: VecDeque::new(),
            streams: 0,
            free: (0..CLAIMS as u8).collect(),
            serial: 0,
            targets: vec![Target { open: 0, heard: false, heard_at: now }; ranks].into(),
            looked_at: now,
            ended: VecDeque::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn targets(&self) -> impl Iterator<Item = usize> {
        self.open.iter().map(|each| each.operation.rank)
    }

    pub fn is_fetching(&self) -> bool {
        self.open.iter().any(|each| matches!(each.operation.role, Role::Fetch(_)))
    }

    pub fn has_streams(&self) -> bool {
        self.streams > 0
    }

    /// Sets up a claim for `len` bytes, if one is free. It stays free unless [`start`](Self::start)
    /// comes next.
    pub fn propose(&mut self, address: u64, len: usize, method: Method) -> Option<Request> {
        if self.free.is_empty() {
            self.reap();
        }
        let unit = method.unit(len);
        let units = if len <= unit { len.min(1) } else { len.div_ceil(unit) };
        let &index = self.free.last().filter(|_| (1..=MOST_UNITS).contains(&units))?;
        self.serial = (self.serial + 1) % SERIALS;
        let name = Name::new(index.into(), self.serial);
        name.claim(self.view).open(units);
        Some(Request { address, len: len as u64, name })
    }

    /// The target has been asked for what was proposed.
    pub fn start(
        &mut self,
        name: Name,
        operation: Operation,
        method: Method,
        stream: Option<Stream>,
        now: Instant,
    ) {
        self.free.pop();
        self.streams += usize::from(stream.is_some());
        self.looked_at = now;
        let target = &mut self.targets[operation.rank];
        if target.open == 0 {
            target.heard_at = now;
        }
        target.open += 1;
        let (claim, missing) = (name.claim(self.view), operation.local.len());
        let (confirmed, outcome) = (0, Ok(()));
        self.open.push_back(Open {
            operation,
            method,
            name,
            claim,
            confirmed,
            missing,
            outcome,
            stream,
        });
    }

    /// Has `run` go on with the stream of each put to a rank, and say whether that is over.
    pub fn stream_puts(&mut self, mut run: impl FnMut(usize, &mut Stream, Option<&[u8]>) -> bool) {
        let streaming = self.open.iter_mut().filter(|each| each.stream.is_some());
        for Open { operation, stream, .. } in streaming.take(self.streams) {
            let over = stream.take_if(|it| run(operation.rank, it, operation.local.source()));
            self.streams -= usize::from(over.is_some());
        }
    }

    /// Stores a unit of a get that the target streamed.
    pub fn receive(&mut self, from: usize, unit: Unit, data: &[u8]) {
        let Some(at) = self.position(unit.name) else { return };
        let Operation { rank, local, remote, .. } = &mut self.open[at].operation;
        if let Some(buffer) = local.result().filter(|_| *rank == from) {
            buffer.store(unit.address.wrapping_sub(remote.address) as usize, data);
            self.targets[from].heard = true;
            self.settle(at, data.len(), Ok(()));
        }
    }

    /// Counts what targets have confirmed.
    pub fn reap(&mut self) {
        let mut at = 0;
        while let Some(each) = self.open.get_mut(at) {
            let (len, is_put) =
                (each.operation.local.len(), each.operation.local.source().is_some());
            let arrives_here = matches!(each.method, Method::Stream { .. }) && !is_put;
            let now = if arrives_here { 0 } else { each.claim.confirmed() };
            if now <= each.confirmed {
                at += 1;
                continue;
            }
            let units = std::mem::replace(&mut each.confirmed, now)..now;
            let bytes = bytes_of(units, each.method.unit(len), len).len();
            let outcome = match (each.method, now) {
                (Method::Rts, DECLINED) => Err(Failure::Unreachable(0..0)),
                _ => Ok(()),
            };
            self.targets[each.operation.rank].heard = true;
            at += usize::from(!self.settle(at, bytes, outcome));
        }
    }

    /// Takes the bytes that are better copied now than waited for.
    pub fn take_due(&mut self, now: Instant) -> Vec<Due> {
        let was_away = now - std::mem::replace(&mut self.looked_at, now) > ABSENCE;
        let mut taken = Vec::new();
        for &Open { ref operation, method, name, claim, .. } in &self.open {
            let (target, len) = (&mut self.targets[operation.rank], operation.local.len());
            if std::mem::take(&mut target.heard) {
                target.heard_at = now;
            }
            let is_late = now - target.heard_at > patience(len);
            let most = match method {
                Method::Rts => continue,
                _ if was_away => usize::MAX,
                Method::SingleCopy { stride } => stride,
                Method::Stream { unit } if is_late => TAKEN_FROM_STREAM.div_ceil(unit),
                Method::Stream { .. } => continue,
            };
            let Some(units) = claim.take_last(most) else { continue };
            let bytes = bytes_of(units, method.unit(len), len);
            let is_long = bytes.len() >= COPY_UNIT;
            taken.push(Due { name, bytes, is_overdue: matches!(method, Method::Stream { .. }) });
            if !was_away && is_long {
                break;
            }
        }
        taken
    }

    /// Has `copy` do what was due, and give the time after that: the origin was busy, and not away.
    pub fn finish(&mut self, due: &Due, copy: impl FnOnce(&mut Operation) -> (Outcome, Instant)) {
        let Some(at) = self.position(due.name) else { return };
        let outcome;
        (outcome, self.looked_at) = copy(&mut self.open[at].operation);
        self.settle(at, due.bytes.len(), outcome);
    }

    /// Fails the transfers whose target has vanished, perhaps with a unit in hand.
    pub fn abandon(&mut self, rank: usize) {
        while let Some(at) = self.open.iter().position(|each| each.operation.rank == rank) {
            self.open[at].outcome = Err(Failure::Gone);
            self.settle(at, self.open[at].missing, Ok(()));
        }
    }

    fn position(&self, name: Name) -> Option<usize> {
        self.open.iter().position(|each| each.name == name)
    }

    /// Counts `bytes` as dealt with, and returns whether that ended the transfer.
    fn settle(&mut self, at: usize, bytes: usize, outcome: Outcome) -> bool {
        let each = &mut self.open[at];
        assert!(bytes <= each.missing, "a stray write has damaged the shared memory");
        each.missing -= bytes;
        if each.outcome.is_ok() {
            each.outcome = outcome;
        }
        if each.missing > 0 {
            return false;
        }
        let Open { operation, name, outcome, stream, .. } =
            self.open.remove(at).expect("it is open");
        self.streams -= usize::from(stream.is_some());
        self.free.push(name.index() as u8);
        self.targets[operation.rank].open -= 1;
        self.ended.push_back((operation, outcome));
        true
    }
}
