//! Sending: the choice of protocol, and the messages that wait for an event.

use std::mem::MaybeUninit;

use ferrule_base::Span;
use rustc_hash::FxHashMap;

use super::credit::cost;
use super::request::{Blocked, Request};
use super::wire::{self, ANSWER, FREE, LONG, PIECES, STREAM};
use super::{Mtl, Peer, STATS};
use crate::ompi::{Convertor, Vector, Walk};
use crate::portals::{Envelope, Events, Failure, Process, Provider, Put, Signal, Ticket};

/// Data with gaps goes in about this many pieces, within these bounds. A piece costs more on a
/// network than in shared memory.
const PIECES_WANTED: usize = 8;
const NEAR_PIECE: (usize, usize) = (4 << 10, 32 << 10);
const FAR_PIECE: (usize, usize) = (32 << 10, 128 << 10);

/// Who is told that a send is over.
pub enum Waiter {
    Request(Request),
    Caller(Blocked),
    Nobody,
}

/// A send in progress. It has at most one message on its way.
struct Send {
    waiter: Waiter,
    /// The message's bytes, if they had to be packed.
    packed: Vec<u8>,
    stream: Option<Stream>,
}

struct Stream {
    walk: Walk,
    /// The key of the stream's envelope.
    key: u32,
    /// Bytes not yet packed.
    left: usize,
    piece: usize,
}

/// A send whose message waits for events.
struct Waiting<P: Provider> {
    send: Send,
    to: Process,
    exposure: Option<P::Exposure>,
    /// The put is not over.
    sending: bool,
    /// The receiver has yet to signal.
    unanswered: bool,
    outcome: Result<(), Failure>,
}

pub struct Sends<P: Provider> {
    waiting: FxHashMap<u32, Waiting<P>>,
    last_key: u32,
}

impl<P: Provider> Default for Sends<P> {
    fn default() -> Self {
        Self { waiting: FxHashMap::default(), last_key: 0 }
    }
}

impl<P: Provider> Sends<P> {
    /// A key that no waiting message has. Key 0 is for puts that need no ticket.
    fn new_key(&mut self) -> u32 {
        loop {
            self.last_key = self.last_key.wrapping_add(1);
            if self.last_key != 0 && !self.waiting.contains_key(&self.last_key) {
                return self.last_key;
            }
        }
    }
}

impl Send {
    fn new(waiter: Waiter) -> Self {
        Self { waiter, packed: Vec::new(), stream: None }
    }

    /// Memory for a message, valid until the next call or the send's end.
    fn room(packed: &mut Vec<u8>, length: usize) -> Span {
        packed.reserve_exact(length);
        // SAFETY: the vector has this capacity. It stays empty, so it never moves what it holds,
        // and its send keeps it until the message is over.
        unsafe { Span::new(packed.as_mut_ptr(), length) }
    }

    /// Packs up to `most` more bytes.
    fn pack(packed: &mut Vec<u8>, walk: &mut Walk, most: usize) -> Span {
        let room = Self::room(packed, most);
        room.take(walk.pack(room))
    }

    fn finish(self, outcome: Result<(), Failure>) {
        match self.waiter {
            Waiter::Request(request) => request.finish_send(outcome),
            Waiter::Caller(blocked) => blocked.release(outcome),
            Waiter::Nobody => {}
        }
    }
}

impl<P: Provider> Mtl<P> {
    /// Sends a short message in standard mode at once, or does nothing and returns false.
    #[inline(always)]
    pub fn send_now(&self, to: &Peer, envelope: Envelope, data: Span) -> bool {
        self.send_by::<false>(to, envelope, data)
    }

    /// [`send_now`](Self::send_now), which if `IN_LINE` takes only what needs no function call.
    #[inline(always)]
    pub fn send_by<const IN_LINE: bool>(&self, to: &Peer, envelope: Envelope, data: Span) -> bool {
        let cost = cost(data.len());
        if data.len() >= self.immediate_bound
            || !IN_LINE && self.leaves_to_get(envelope, data)
            || !to.account.spend(cost, self.budget.low_water)
        {
            return false;
        }
        let sent = match IN_LINE {
            true => self.provider.put_in_line(envelope, data.bytes()),
            false => self.provider.put_now(envelope, data.bytes()),
        };
        if sent {
            STATS.count_sent(data.len());
            return true;
        }
        to.account.refund(cost);
        false
    }

    /// Whether only the envelope is put, because a get is faster. A program may count on its short
    /// messages being buffered. Collectives, whose tags are negative, never do.
    #[inline(always)]
    fn leaves_to_get(&self, envelope: Envelope, data: Span) -> bool {
        (wire::tag(envelope) < 0 || data.len() > self.short_limit)
            && self.provider.prefers_get(envelope.process, data.len())
    }

    /// [`send_now`](Self::send_now), for a vector that makes one piece.
    #[inline(never)]
    pub fn send_vector_now(&self, to: &Peer, envelope: Envelope, mut vector: Vector) -> bool {
        let mut packed = MaybeUninit::<[u8; NEAR_PIECE.0]>::uninit();
        // SAFETY: the span covers the array, and is not used after it.
        let room = unsafe { Span::new(packed.as_mut_ptr().cast(), NEAR_PIECE.0) };
        vector.size() <= room.len() && self.send_now(to, envelope, room.take(vector.pack(room)))
    }

    /// Whether a message of `length` bytes is short, yet would have to wait for its receive.
    pub fn lacks_credit(&self, to: &Peer, length: usize) -> bool {
        length <= self.short_limit && !to.account.covers(cost(length))
    }

    /// Starts any send.
    pub fn send(
        &self,
        to: &Peer,
        mut envelope: Envelope,
        convertor: Convertor,
        synchronous: bool,
        waiter: Waiter,
    ) {
        let length = wire::length(envelope);
        let mut send = Send::new(waiter);
        envelope.bits |= if synchronous { ANSWER } else { 0 };
        let data = match convertor.outgoing() {
            Some(data) => data,
            None if length <= self.piece(to, length) => {
                Send::pack(&mut send.packed, &mut convertor.walk(), length)
            }
            None => return self.start_stream(to, envelope, convertor.walk(), send),
        };
        if !synchronous && self.send_now(to, envelope, data) {
            return send.finish(Ok(()));
        }
        self.start_message(to, envelope, data, send);
    }

    /// Sends in standard mode, leaving `data` free for reuse.
    pub fn send_copy(&self, to: &Peer, envelope: Envelope, data: Span) {
        if !self.send_now(to, envelope, data) {
            let mut send = Send::new(Waiter::Nobody);
            let copy = Send::room(&mut send.packed, data.len());
            copy.write(data.bytes());
            self.start_message(to, envelope, copy, send);
        }
    }

    /// Whether a send that was reported complete still keeps data that has not left.
    pub fn owes_data(&self) -> bool {
        self.sends.lock().waiting.values().any(|it| matches!(it.send.waiter, Waiter::Nobody))
    }

    /// Takes the credit for a short message, asking for more if little is left.
    fn spend(&self, to: &Peer, length: usize) -> bool {
        if to.account.spend(cost(length), self.budget.low_water) {
            return true;
        }
        if to.account.should_ask() {
            self.provider.signal(to.process, Signal::Hungry);
        }
        let paid = to.account.spend(cost(length), 0);
        STATS.stalls.add(usize::from(!paid));
        paid
    }

    fn start_message(&self, to: &Peer, mut envelope: Envelope, data: Span, send: Send) {
        let key = self.sends.lock().new_key();
        let short = data.len() <= self.short_limit;
        let fetched = self.leaves_to_get(envelope, data);
        STATS.count_sent(data.len());
        if short && !fetched && self.spend(to, data.len()) {
            let key_if_answered = if envelope.bits & ANSWER != 0 { key } else { 0 };
            let ticket = Ticket { key: key_if_answered, ..Ticket::NONE };
            return self.issue(key, Put { envelope, ticket, data }, None, send);
        }
        envelope.bits |= LONG | ANSWER | FREE;
        let start = data.take(if short || fetched { 0 } else { self.long_start });
        match self.provider.expose(to.process, key, data) {
            Ok((exposure, locator)) => {
                let put = Put { envelope, ticket: Ticket { key, locator }, data: start };
                self.issue(key, put, Some(exposure), send);
            }
            Err(failure) => send.finish(Err(failure)),
        }
    }

    /// How much to pack at a time, of `length` bytes with gaps.
    fn piece(&self, to: &Peer, length: usize) -> usize {
        let (least, most) = if self.provider.is_near(to.process) { NEAR_PIECE } else { FAR_PIECE };
        (length / PIECES_WANTED).clamp(least, most).min(self.short_limit.max(NEAR_PIECE.0))
    }

    fn start_stream(&self, to: &Peer, mut envelope: Envelope, walk: Walk, send: Send) {
        let key = self.sends.lock().new_key();
        let left = wire::length(envelope);
        let piece = self.piece(to, left);
        let send = Send { stream: Some(Stream { walk, key, left, piece }), ..send };
        // Pieces go ahead of the match only where the whole would, were it contiguous.
        let ahead = left <= self.short_limit && !self.lacks_credit(to, left) && self.spend(to, 0);
        envelope.bits |= STREAM | if ahead { 0 } else { ANSWER | FREE };
        let put = Put { envelope, ticket: Ticket { key, ..Ticket::NONE }, data: Span::EMPTY };
        if envelope.bits & ANSWER != 0 {
            return self.issue(key, put, None, send);
        }
        self.issue(key, put, None, Send::new(Waiter::Nobody));
        self.proceed(to, send);
    }

    /// Goes on with a send that has no message on its way.
    fn proceed(&self, to: &Peer, mut send: Send) {
        while let Some(stream) = send.stream.as_mut().filter(|stream| stream.left > 0) {
            let most = stream.piece.min(stream.left);
            let data = Send::pack(&mut send.packed, &mut stream.walk, most);
            assert!(!data.is_empty(), "the convertor packed nothing");
            stream.left -= data.len();
            let bits = PIECES | u64::from(stream.key);
            let envelope = Envelope { process: to.process, bits, header: data.len() as u64 };
            if !self.send_now(to, envelope, data) {
                return self.start_message(to, envelope, data, send);
            }
        }
        send.finish(Ok(()));
    }

    fn issue(&self, key: u32, put: Put, exposure: Option<P::Exposure>, send: Send) {
        let (to, unanswered) = (put.envelope.process, put.envelope.bits & ANSWER != 0);
        let waiting = Waiting { send, to, exposure, sending: true, unanswered, outcome: Ok(()) };
        self.sends.lock().waiting.insert(key, waiting);
        match &self.recovery {
            Some(recovery) => recovery.lock().put(to, key as usize, put, self.act()),
            None => self.provider.put(&put, key as usize),
        }
    }

    pub(super) fn on_sent(&self, key: u32, outcome: Result<(), Failure>) {
        if let Some(recovery) = &self.recovery {
            let to = self.sends.lock().waiting[&key].to;
            let refused = outcome == Err(Failure::Disabled);
            recovery.lock().answered(to, key as usize, refused, self.act());
            if refused {
                return STATS.retransmissions.add(1);
            }
        }
        self.update(key, |waiting| {
            (waiting.sending, waiting.outcome) = (false, outcome);
            waiting.unanswered &= outcome.is_ok();
            true
        });
    }

    pub(super) fn on_finished(&self, from: Process, key: u32) {
        self.update(key, |waiting| waiting.to == from && std::mem::take(&mut waiting.unanswered));
    }

    /// Applies an event, which says whether it was expected, and goes on if it was the last.
    fn update(&self, key: u32, event: impl FnOnce(&mut Waiting<P>) -> bool) {
        let mut sends = self.sends.lock();
        let over = sends
            .waiting
            .get_mut(&key)
            .and_then(|waiting| event(waiting).then_some(!waiting.sending && !waiting.unanswered));
        let waiting = if over == Some(true) { sends.waiting.remove(&key) } else { None };
        drop(sends);
        if over.is_none() {
            self.broken("an unexpected event: the answer to a message that awaits none");
        }
        let Some(Waiting { send, to, exposure, outcome, .. }) = waiting else { return };
        if let Some(exposure) = exposure {
            self.provider.conceal(exposure);
        }
        match outcome {
            Ok(()) if send.stream.is_some() => self.proceed(self.peer(to), send),
            _ => send.finish(outcome),
        }
    }
}
