//! The built-in provider: Portals 4 matching over Ferrule's links. This file is the initiator's side
//! and the lists' interface; [`target`] takes what arrives.
//!
//! A process is its [`PeerId`]. Only processes that know this one's secret reach a link, so there
//! is no user id to check. Overflow memory is allocated by the message, and is never refused.

mod dump;
mod entries;
mod faults;
mod fifo;
mod matcher;
mod queues;
mod target;
mod unexpected;
mod upkeep;
mod wire;

use std::sync::Arc;

use ferrule_base::sync::Lock;
use ferrule_base::{
    Access, Action, Head, LocalBuffer, Outgoing, PeerId, Runtime, SendBuffer, Shape, Span, Transfer,
};
use ferrule_link::Link;
use ferrule_link::route::Route;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use self::faults::Faults;
use self::target::{Held, Lists};
use self::wire::{DROPPED_GET, FULL, Full, PLAIN, Pair, SIGNAL, Step, label};
use super::{
    Entry, Envelope, Events, Failure, Limits, Process, Provider, Put, RemoteKey, Rendezvous,
    Selector, Signal,
};
use crate::rma::{Handle, Registration, Rma};
use crate::worker::Worker;

/// Above this, a payload goes as a bulk frame, which the target copies while it is being written.
const LONGEST_WHOLE: usize = 2048;

pub struct Settings {
    /// Only the ranks of this job are peers, and all are resolved at the start.
    pub logical: bool,
    /// The period of the test mode's faults.
    pub fault_period: usize,
}

/// With `FAULTY` it is in the test mode, of which no trace is left otherwise.
pub struct Builtin<L, const FAULTY: bool = false> {
    link: Route<L>,
    rma: Arc<Rma>,
    /// The longest payload that is sent as a message frame.
    longest_whole: usize,
    lists: Lock<Lists>,
    runtime: &'static dyn Runtime,
    logical: bool,
    faults: Lock<Faults>,
}

/// A [`RemoteKey`]'s contents.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Region {
    handle: Handle,
    address: U64,
}

#[inline(always)]
fn peer(process: Process) -> PeerId {
    PeerId(process.0 as u32)
}

impl<L: Link, const FAULTY: bool> Builtin<L, FAULTY> {
    pub fn new(worker: &Worker, link: Route<L>, settings: Settings) -> Self {
        let Settings { logical, fault_period } = settings;
        Self {
            longest_whole: LONGEST_WHOLE.min(link.max_message() - size_of::<Full>()),
            link,
            lists: Lock::new(Lists::new()),
            rma: worker.rma().clone(),
            runtime: worker.runtime(),
            logical,
            faults: Lock::new(Faults::new(fault_period)),
        }
    }

    fn control(&self, to: Process, tag: u8, words: [u64; 2]) {
        let head: Pair = words.map(U64::new);
        if !self.link.try_send(peer(to), label(tag), head.as_bytes(), &[]) {
            self.link.send(peer(to), Outgoing::control(label(tag), head.as_bytes()));
        }
    }

    #[inline(never)]
    fn put_bulk_now(&self, envelope: Envelope, data: &[u8]) -> bool {
        let head: Pair = [envelope.bits.into(), envelope.header.into()];
        let (to, head) = (peer(envelope.process), head.as_bytes());
        self.link.try_send_bulk(to, label(PLAIN), head, data)
            || head.len() + data.len() <= self.link.max_message()
                && self.link.try_send(to, label(PLAIN), head, data)
    }
}

impl<L: Link, const FAULTY: bool> Provider for Builtin<L, FAULTY> {
    type Registration = Registration;
    type Claimed = Held;

    const MAY_REFUSE: bool = FAULTY;

    fn limits(&self) -> Limits {
        Limits {
            max_msg_size: isize::MAX as usize,
            max_entries: u32::MAX as usize - 1,
            max_unexpected_headers: u32::MAX as usize - 1,
        }
    }

    fn introduce(&self, peers: &[PeerId]) -> Result<(), String> {
        // A link may have to open up before a rank of another job can call.
        let is_foreign = |peer: &&PeerId| self.runtime.name(**peer).job != self.runtime.me().job;
        peers.iter().filter(is_foreign).for_each(|&peer| _ = self.link.reach(peer));
        peers.iter().filter(|_| self.logical).try_for_each(|&peer| self.resolve(peer).map(drop))
    }

    fn resolve(&self, peer: PeerId) -> Result<(Process, String), String> {
        if self.logical {
            super::logical_rank(self.runtime, peer)?;
        }
        let name = || self.runtime.describe(peer);
        let route = self.link.reach(peer).map_err(|why| format!("cannot reach {}: {why}", name()));
        Ok((Process(peer.0.into()), route?))
    }

    #[inline]
    fn flush(&self, process: Process) {
        self.link.flush(peer(process));
    }

    fn has_closed(&self, process: Process) -> bool {
        self.link.has_closed(peer(process))
    }

    fn is_near(&self, process: Process) -> bool {
        self.link.near(peer(process)).is_some()
    }

    #[inline]
    fn prefers_get(&self, process: Process, len: usize) -> bool {
        self.link.near(peer(process)).is_some_and(|near| near.prefers_get(peer(process), len))
    }

    #[inline(always)]
    fn put_now(&self, envelope: Envelope, data: &[u8]) -> bool {
        if data.len() > self.longest_whole {
            return self.put_bulk_now(envelope, data);
        }
        let head: Pair = [envelope.bits.into(), envelope.header.into()];
        self.link.try_send(peer(envelope.process), label(PLAIN), head.as_bytes(), data)
    }

    #[inline(always)]
    fn put_in_line(&self, envelope: Envelope, data: &[u8]) -> bool {
        let head = [envelope.bits.to_le(), envelope.header.to_le()];
        self.link.try_send_in_line(peer(envelope.process), label(PLAIN), head.as_bytes(), data)
    }

    fn put(&self, &Put { envelope, rendezvous, data }: &Put, user: usize) {
        // A put's user pointer is the key of its send, which is never 0.
        let receipt = if FAULTY { user as u32 } else { 0 };
        let full = Full::new(envelope, rendezvous, receipt);
        let (tag, head) = match (receipt, rendezvous.key) {
            (0, 0) => (PLAIN, &full.as_bytes()[..size_of::<Pair>()]),
            _ => (FULL, full.as_bytes()),
        };
        let frame = Outgoing {
            label: label(tag),
            shape: if data.len() > self.longest_whole { Shape::Bulk } else { Shape::Message },
            background: false,
            head: Head::new(head),
            // SAFETY: a put's data is lent until its event, which this token brings.
            body: unsafe { SendBuffer::new(data, Step::Put(user).token()) },
        };
        self.link.send(peer(envelope.process), frame);
    }

    fn register(
        &self,
        reader: Process,
        _: u32,
        memory: Span,
    ) -> Result<(Registration, RemoteKey), Failure> {
        // A reader on this host needs nothing pinned.
        let registration = match self.link.near(peer(reader)) {
            Some(near) => self.rma.target.register(near, memory, Access::REMOTE_READ),
            None => self.rma.target.register(&self.link, memory, Access::REMOTE_READ),
        };
        let registration = registration.ok_or(Failure::NoSpace)?;
        let region = Region { handle: registration.handle, address: memory.address().into() };
        Ok((registration, transmute!(region)))
    }

    fn deregister(&self, registration: Registration) {
        self.rma.target.deregister(&self.link, registration);
    }

    fn get(&self, from: Process, rendezvous: &Rendezvous, offset: usize, into: Span, user: usize) {
        let Region { handle, address } = transmute!(rendezvous.remote_key);
        let remote = handle.at(address.get().wrapping_add(offset as u64));
        if FAULTY && self.faults.lock().drops_get() {
            let body = SendBuffer::from_static(&[], Step::DroppedGet(user).token());
            return self
                .link
                .send(peer(from), Outgoing { body, ..Outgoing::control(label(DROPPED_GET), &[]) });
        }
        // SAFETY: a get's buffer is lent until its event, which this token brings.
        let local = unsafe { LocalBuffer::new(Action::Get, into, Step::Get(user).token()) };
        self.rma.origin.start(&self.link, peer(from), Transfer { local, local_pin: None, remote });
    }

    fn signal(&self, to: Process, signal: Signal) {
        let Signal::Finished(_) = signal else { return self.control(to, SIGNAL, signal.to_wire()) };
        let head: Pair = signal.to_wire().map(U64::new);
        match self.link.try_send(peer(to), label(SIGNAL), head.as_bytes(), &[]) {
            true => self.link.flush(peer(to)),
            false => {
                self.link.send_ack(peer(to), Outgoing::control(label(SIGNAL), head.as_bytes()))
            }
        }
    }

    #[inline(always)]
    fn append_now(&self, selector: Selector, entry: Entry) -> bool {
        self.lists.try_lock().is_some_and(|mut lists| lists.matcher.append_now(selector, entry))
    }

    #[inline]
    fn append(&self, selector: Selector, entry: Entry, events: &impl Events) {
        let mut lists = self.lists.lock();
        let Some(held) = lists.matcher.claim(selector) else {
            return lists.matcher.entries.append(selector, entry);
        };
        drop(lists);
        self.match_held(held, entry, events);
    }

    fn unlink(&self, selector: Selector, user: usize) -> bool {
        self.lists.lock().matcher.entries.unlink(selector, user)
    }

    #[inline(always)]
    fn search(&self, selector: Selector) -> Option<Envelope> {
        Some(self.lists.lock().matcher.search(selector)?.envelope)
    }

    fn claim(&self, selector: Selector) -> Option<(Envelope, Held)> {
        self.lists.lock().matcher.claim(selector).map(|held| (held.envelope, held))
    }

    fn deliver(&self, held: Held, entry: Entry, events: &impl Events) {
        self.match_held(held, entry, events);
    }

    fn enable(&self) {
        self.faults.lock().enable();
    }
}
