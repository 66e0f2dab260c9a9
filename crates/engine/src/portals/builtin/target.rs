//! The built-in provider's target side: frames arrive, match, and become events.
//!
//! A put is matched when its head arrives. An expected payload goes from the link to the entry's
//! buffer in one copy.

use ferrule_base::{Fault, PeerId, ReceiveBuffer, Span, Token};
use ferrule_link::Link;
use slab::Slab;
use smallvec::SmallVec;
use zerocopy::FromBytes;

use super::Builtin;
use super::entries::Entries;
use super::faults::Admission;
use super::matcher::Matcher;
use super::wire::{DROPPED_GET, FULL, Full, PLAIN, Pair, SIGNAL, Step, VERDICT};
use crate::portals::{
    Entry, Envelope, Events, Failure, HEADER_ONLY, LONGEST_KEPT, Process, Rendezvous, Signal,
};

pub struct Lists {
    pub matcher: Matcher<Entry, Held>,
    arrivals: Slab<Arrival>,
}

impl Lists {
    pub fn new() -> Self {
        Self { matcher: Matcher::new(), arrivals: Slab::new() }
    }
}

/// An unexpected put.
pub struct Held {
    pub envelope: Envelope,
    rendezvous: Option<Box<Rendezvous>>,
    payload: Payload,
}

enum Payload {
    Here(SmallVec<[u8; 16]>),
    /// In, or on its way to, this place of the table of arrivals.
    Bulk(usize),
}

/// The payload of a bulk frame. It is delivered once it is whole and has an entry.
struct Arrival {
    envelope: Envelope,
    rendezvous: Rendezvous,
    /// Where the link writes: the entry's buffer, or `overflow`.
    target: Span,
    overflow: Option<Vec<u8>>,
    entry: Option<Entry>,
    is_filled: bool,
}

impl Arrival {
    fn deliver(self, entry: Entry, events: &impl Events) {
        let delivered = match self.overflow {
            // SAFETY: the link has filled `overflow`, and given it back.
            Some(_) => entry.store(unsafe { self.target.bytes() }),
            None => self.target.len(),
        };
        events.matched(entry.user, self.envelope, &self.rendezvous, delivered);
    }
}

#[inline(always)]
fn process(peer: PeerId) -> Process {
    Process(peer.0.into())
}

#[inline(always)]
fn plain(from: PeerId, [bits, header]: Pair) -> Envelope {
    Envelope { process: process(from), bits: bits.get(), header: header.get() }
}

impl<L: Link, const FAULTY: bool> Builtin<L, FAULTY> {
    /// Takes a message frame. The straight line is a plain put that an exact entry awaits.
    #[inline(always)]
    pub(crate) fn message(&self, from: PeerId, tag: u8, bytes: &[u8], events: &impl Events) {
        if tag == PLAIN
            && let Ok((head, payload)) = Pair::read_from_prefix(bytes)
            && let envelope = plain(from, head)
            && let Some(entry) = self.take_entry_now(envelope)
        {
            return events.matched(entry.user, envelope, &Rendezvous::NONE, entry.store(payload));
        }
        std::hint::cold_path();
        self.any_message(from, tag, bytes, events);
    }

    #[inline(always)]
    fn take_entry_now(&self, envelope: Envelope) -> Option<Entry> {
        self.lists.try_lock()?.matcher.entries.take_now(envelope.process, envelope.bits)
    }

    #[inline(never)]
    fn any_message(&self, from: PeerId, tag: u8, bytes: &[u8], events: &impl Events) {
        let words = || Pair::read_from_bytes(bytes).ok().map(|pair| pair.map(|word| word.get()));
        match tag {
            PLAIN if let Ok((head, payload)) = Pair::read_from_prefix(bytes) => {
                self.arrive(plain(from, head), &Rendezvous::NONE, payload, events);
            }
            FULL if let Ok((head, payload)) = Full::read_from_prefix(bytes) => {
                if self.admit(from, &head, events) {
                    self.arrive(head.envelope(process(from)), &head.rendezvous(), payload, events);
                }
            }
            SIGNAL if let Some(signal) = words().and_then(Signal::from_wire) => {
                events.signalled(process(from), signal);
            }
            VERDICT if let Some([receipt @ (1..), accepted]) = words() => {
                let verdict = if accepted == 1 { Ok(()) } else { Err(Failure::Disabled) };
                self.put_done(receipt as usize, verdict, events);
            }
            DROPPED_GET => {}
            _ => self.malformed(from, events),
        }
    }

    #[cold]
    fn malformed(&self, from: PeerId, events: &impl Events) -> ! {
        events.broken(&format!(
            "an unexpected event: {} sent a malformed frame; install the same build on every host",
            self.runtime.describe(from)
        ))
    }

    /// Whether the portal accepts a put, which it always does outside the test mode.
    fn admit(&self, from: PeerId, head: &Full, events: &impl Events) -> bool {
        if head.receipt == 0 {
            return true;
        }
        let faults = FAULTY.then_some(&self.faults);
        let admission = faults.map_or(Admission::Accepted, |all| all.lock().admit(process(from)));
        let accepted = !matches!(admission, Admission::Refused);
        self.control(process(from), VERDICT, [head.receipt.get().into(), accepted.into()]);
        if let Admission::Last(senders) = admission {
            events.disabled(senders);
        }
        accepted
    }

    #[inline(always)]
    fn arrive(
        &self,
        envelope: Envelope,
        rendezvous: &Rendezvous,
        payload: &[u8],
        events: &impl Events,
    ) {
        let mut lists = self.lists.lock();
        let Some(entry) = lists.matcher.entries.take(envelope.process, envelope.bits) else {
            let kept = if envelope.bits & HEADER_ONLY == 0 { payload } else { &[] };
            let payload = Payload::Here(SmallVec::from_slice(kept));
            return Self::hold(&mut lists, envelope, rendezvous, payload);
        };
        drop(lists);
        events.matched(entry.user, envelope, rendezvous, entry.store(payload));
    }

    #[inline(always)]
    fn hold(lists: &mut Lists, envelope: Envelope, rendezvous: &Rendezvous, payload: Payload) {
        let rendezvous = (rendezvous.key != 0).then(|| Box::new(*rendezvous));
        lists.matcher.hold(envelope.process, envelope.bits, Held { envelope, rendezvous, payload });
    }

    /// Empties the priority list, with no event.
    pub fn unlink_all(&self) {
        self.lists.lock().matcher.entries = Entries::new();
    }

    /// Says where the `len` bytes of a bulk frame go.
    pub(crate) fn place(
        &self,
        from: PeerId,
        tag: u8,
        head: &[u8],
        len: usize,
        events: &impl Events,
    ) -> ReceiveBuffer {
        let (envelope, rendezvous) = match tag {
            PLAIN if let Ok(head) = Pair::read_from_bytes(head) => {
                (plain(from, head), Rendezvous::NONE)
            }
            FULL if let Ok(head) = Full::read_from_bytes(head) => {
                if !self.admit(from, &head, events) {
                    return ReceiveBuffer::DISCARD;
                }
                (head.envelope(process(from)), head.rendezvous())
            }
            _ => self.malformed(from, events),
        };
        let mut lists = self.lists.lock();
        let entry = lists.matcher.entries.take(envelope.process, envelope.bits);
        let (target, overflow) = match entry {
            Some(entry) => (entry.buffer.take(len), None),
            None if envelope.bits & HEADER_ONLY != 0 => {
                Self::hold(&mut lists, envelope, &rendezvous, Payload::Here(SmallVec::new()));
                return ReceiveBuffer::DISCARD;
            }
            None if len > LONGEST_KEPT => self.malformed(from, events),
            None => {
                let mut overflow = Vec::with_capacity(len);
                // SAFETY: the vector has this capacity, and the arrival keeps it unchanged.
                (unsafe { Span::new(overflow.as_mut_ptr(), len) }, Some(overflow))
            }
        };
        let arrival = Arrival { envelope, rendezvous, target, overflow, entry, is_filled: false };
        let index = lists.arrivals.insert(arrival);
        if entry.is_none() {
            Self::hold(&mut lists, envelope, &Rendezvous::NONE, Payload::Bulk(index));
        }
        // SAFETY: the arrival keeps the entry, or the overflow, until this token is back.
        unsafe { ReceiveBuffer::new(target, Step::Arrival(index).token()) }
    }

    /// Takes a token.
    pub(crate) fn done(&self, token: Token, outcome: Result<(), Fault>, events: &impl Events) {
        match (token.redeem(), outcome) {
            (Step::Put(user), _) => self.put_done(user, outcome.map_err(Failure::from), events),
            (Step::Get(user), _) => events.replied(user, outcome.map_err(Failure::from)),
            (Step::DroppedGet(user), _) => events.replied(user, Err(Failure::Dropped)),
            (Step::Arrival(index), Ok(())) => self.join(index, events, |it| it.is_filled = true),
            (Step::Arrival(_), Err(fault)) => {
                events.broken(&format!("a message broke off: {fault}"))
            }
        }
    }

    fn put_done(&self, user: usize, outcome: Result<(), Failure>, events: &impl Events) {
        let faults = FAULTY.then_some(&self.faults);
        if let Some(outcome) = faults.map_or(Some(outcome), |all| all.lock().join(user, outcome)) {
            events.sent(user, outcome);
        }
    }

    /// Changes an arrival, and delivers it if it then lacks nothing.
    fn join(&self, index: usize, events: &impl Events, change: impl FnOnce(&mut Arrival)) {
        let mut lists = self.lists.lock();
        let arrival = &mut lists.arrivals[index];
        change(arrival);
        if let (true, Some(entry)) = (arrival.is_filled, arrival.entry) {
            let arrival = lists.arrivals.remove(index);
            drop(lists);
            arrival.deliver(entry, events);
        }
    }

    #[inline]
    pub(super) fn match_held(&self, held: Held, entry: Entry, events: &impl Events) {
        match &held.payload {
            Payload::Here(bytes) => {
                let rendezvous = held.rendezvous.as_deref().unwrap_or(&Rendezvous::NONE);
                events.matched(entry.user, held.envelope, rendezvous, entry.store(bytes));
            }
            &Payload::Bulk(index) => self.join(index, events, |it| it.entry = Some(entry)),
        }
    }
}
