//! Sending: the choice of protocol, and the messages that wait for an event.

use std::mem::MaybeUninit;

use ferrule_base::Span;
use rustc_hash::FxHashMap;

use super::credit::cost;
use super::request::set_selector;
use super::wire::{self, ANSWER, FRAGMENTS, FREE, LONG, STREAM};
use super::{Comm, Data, Peer, Request, STATS, Tagged, Walk};
use crate::portals::{
    Envelope, Events, Failure, PROTOCOL_BITS, Process, Provider, Put, Rendezvous, Selector,
};

/// Data with gaps goes in about this many fragments, within these bounds. A fragment costs more on a
/// network than in shared memory.
const FRAGMENTS_WANTED: usize = 8;
const NEAR_FRAGMENT: (usize, usize) = (4 << 10, 32 << 10);
const FAR_FRAGMENT: (usize, usize) = (32 << 10, 128 << 10);

/// The room for waiting sends that is kept after a flood.
const SPARE_SENDS: usize = 1024;

/// A send in progress. It has at most one message on its way.
struct Send<R: Request> {
    /// Absent if nobody waits for it.
    request: Option<R>,
    /// The message's bytes, if they had to be packed.
    packed: Vec<u8>,
    stream: Option<Stream<R::Walk>>,
}

struct Stream<W> {
    walk: W,
    /// The key of the stream's envelope.
    key: u32,
    /// Bytes not yet packed.
    left: usize,
    fragment: usize,
    /// Whether the envelope took the credit for all fragments.
    is_paid: bool,
}

/// A message, or the envelope of a stream, that is ready to go.
pub(super) struct Message<R: Request> {
    pub envelope: Envelope,
    pub data: Span,
    send: Send<R>,
}

/// A send whose message waits for events.
struct Waiting<P: Provider, R: Request> {
    send: Send<R>,
    to: Process,
    /// The match bits, for the dump.
    bits: u64,
    registration: Option<P::Registration>,
    /// The put is not over.
    sending: bool,
    /// The receiver has yet to signal.
    unanswered: bool,
    outcome: Result<(), Failure>,
}

impl<P: Provider, R: Request> Waiting<P, R> {
    fn keeps_data(&self) -> bool {
        self.sending || self.registration.is_some()
    }
}

pub struct Sends<P: Provider, R: Request> {
    waiting: FxHashMap<u32, Waiting<P, R>>,
    last_key: u32,
}

impl<P: Provider, R: Request> Default for Sends<P, R> {
    fn default() -> Self {
        Self { waiting: FxHashMap::default(), last_key: 0 }
    }
}

impl<P: Provider, R: Request> Sends<P, R> {
    /// A key that no waiting message has. Key 0 is for puts that need no rendezvous.
    fn new_key(&mut self) -> u32 {
        loop {
            self.last_key = self.last_key.wrapping_add(1);
            if self.last_key != 0 && !self.waiting.contains_key(&self.last_key) {
                return self.last_key;
            }
        }
    }
}

impl<R: Request> Send<R> {
    fn new(request: Option<R>) -> Self {
        Self { request, packed: Vec::new(), stream: None }
    }

    /// Memory for a message, valid until the next call or the send's end.
    fn room(packed: &mut Vec<u8>, length: usize) -> Span {
        packed.reserve_exact(length);
        // SAFETY: the vector has this capacity. It stays empty, so it never moves what it holds,
        // and its send keeps it until the message is over.
        unsafe { Span::new(packed.as_mut_ptr(), length) }
    }

    /// Packs up to `most` more bytes.
    fn pack(packed: &mut Vec<u8>, walk: &mut R::Walk, most: usize) -> Span {
        let room = Self::room(packed, most);
        room.take(walk.pack(room))
    }

    fn finish(self, outcome: Result<(), Failure>) {
        if let Some(request) = self.request {
            request.finish_send(outcome);
        }
    }
}

impl<P: Provider, R: Request> Tagged<P, R> {
    /// Sends a short message in standard mode at once, or does nothing and returns false. With
    /// `IN_LINE` it takes only what needs no function call.
    #[inline(always)]
    pub fn try_send<const IN_LINE: bool>(
        &self,
        comm: &Comm,
        to: &Peer,
        tag: i32,
        data: Span,
    ) -> bool {
        self.put_now::<IN_LINE>(to, comm.envelope(to, tag, data.len()), data)
    }

    /// Ends a blocking send that has not polled, so that it leaves nothing behind.
    #[inline]
    pub fn flush(&self, to: &Peer) {
        self.provider.flush(to.process);
    }

    #[inline(always)]
    fn put_now<const IN_LINE: bool>(&self, to: &Peer, envelope: Envelope, data: Span) -> bool {
        let cost = cost(data.len());
        if data.len() >= self.immediate_bound
            || !IN_LINE && self.leaves_to_get(envelope, data)
            || !to.account.spend(cost, self.budget.low_water)
        {
            return false;
        }
        // SAFETY: the send has only just begun.
        let bytes = unsafe { data.bytes() };
        let sent = match IN_LINE {
            true => self.provider.put_in_line(envelope, bytes),
            false => self.provider.put_now(envelope, bytes),
        };
        if sent {
            STATS.count_sent(data.len());
            return true;
        }
        to.account.deposit(cost);
        false
    }

    /// Whether only the envelope is put, because a get is faster. A program may count on its short
    /// messages being buffered. Collectives, whose tags are negative, never do.
    #[inline(always)]
    fn leaves_to_get(&self, envelope: Envelope, data: Span) -> bool {
        (wire::tag(envelope) < 0 || data.len() > self.short_limit)
            && self.provider.prefers_get(envelope.process, data.len())
    }

    /// [`try_send`](Self::try_send), for data with gaps that makes one fragment. The walk may
    /// have moved on even if it returns false.
    #[inline(never)]
    pub fn try_send_packed(&self, comm: &Comm, to: &Peer, tag: i32, walk: &mut R::Walk) -> bool {
        let mut packed = MaybeUninit::<[u8; NEAR_FRAGMENT.0]>::uninit();
        // SAFETY: the span covers the array, and is not used after it.
        let room = unsafe { Span::new(packed.as_mut_ptr().cast(), NEAR_FRAGMENT.0) };
        walk.size() <= room.len()
            && self.try_send::<false>(comm, to, tag, room.take(walk.pack(room)))
    }

    /// Whether a message of `length` bytes is short, yet would have to wait for credit.
    pub fn lacks_credit(&self, to: &Peer, length: usize) -> bool {
        length <= self.short_limit && !to.account.covers(cost(length))
    }

    /// Starts any send.
    pub fn send(
        &self,
        comm: &Comm,
        to: &Peer,
        tag: i32,
        data: Data<R::Walk>,
        synchronous: bool,
        request: R,
    ) {
        let length = data.size();
        if length > wire::MAX_LENGTH {
            self.broken(&format!("a message has {length} bytes; split it into parts below 1 TiB"));
        }
        set_selector(&request, Selector::NOTHING);
        let (mut envelope, mut send) = (comm.envelope(to, tag, length), Send::new(Some(request)));
        envelope.bits |= if synchronous { ANSWER } else { 0 };
        let data = match data {
            Data::Contiguous(data) => data,
            Data::Gaps(mut walk) => {
                let (fragment, may_buffer) = (self.fragment(to, &walk), self.may_buffer(envelope));
                // Fragments go ahead of the match only where the whole would, were it contiguous.
                let is_paid = length > fragment && may_buffer && self.spend(to, cost(length));
                if is_paid || length > fragment && !may_buffer {
                    send.stream = Some(Stream { walk, key: 0, left: length, fragment, is_paid });
                    let message = Message { envelope, data: Span::EMPTY, send };
                    return if is_paid {
                        self.dispatch(to, message, true)
                    } else {
                        self.submit(to, message, 0)
                    };
                }
                Send::<R>::pack(&mut send.packed, &mut walk, length)
            }
        };
        self.start_message(to, Message { envelope, data, send });
    }

    /// Sends in standard mode, leaving `data` free for reuse.
    pub fn send_copy(&self, comm: &Comm, to: &Peer, tag: i32, data: Span) {
        let envelope = comm.envelope(to, tag, data.len());
        if !self.put_now::<false>(to, envelope, data) {
            let mut send = Send::new(None);
            let copy = Send::<R>::room(&mut send.packed, data.len());
            // SAFETY: the send has only just begun, and the copy is its own.
            unsafe { copy.write(data.bytes()) };
            self.start_message(to, Message { envelope, data: copy, send });
        }
    }

    /// The targets of the sends that are not over. One that is only to be answered is over.
    pub(super) fn awaited_by_sends(&self) -> Vec<Process> {
        let mut targets: Vec<_> = self.backlogs.lock().keys().copied().collect();
        let is_open = |it: &&Waiting<P, R>| it.send.request.is_some() || it.keeps_data();
        targets.extend(self.sends.lock().waiting.values().filter(is_open).map(|it| it.to));
        targets
    }

    /// The target, context and tag of each send that the program may wait for.
    pub(super) fn unfinished_sends(&self) -> Vec<Selector> {
        let (backlogs, sends) = (self.backlogs.lock(), self.sends.lock());
        let held = backlogs.values().flat_map(|it| it.unsent()).map(|it| (it.process, it.bits));
        let waiting = sends.waiting.values().filter(|it| it.send.request.is_some());
        let all = waiting.map(|it| (it.to, it.bits)).chain(held);
        all.map(|(to, bits)| Selector::new(to, bits & !PROTOCOL_BITS)).collect()
    }

    /// Whether the send may complete before its receive is posted.
    fn may_buffer(&self, envelope: Envelope) -> bool {
        wire::length(envelope) <= self.short_limit && envelope.bits & ANSWER == 0
    }

    fn start_message(&self, to: &Peer, message: Message<R>) {
        let Message { envelope, data, .. } = message;
        let is_buffered = self.may_buffer(envelope) && !self.leaves_to_get(envelope, data);
        self.submit(to, message, if is_buffered { cost(data.len()) } else { 0 });
    }

    /// Sends a message whose turn it is. Unless it `is_paid`, its receive is posted or awaited, so
    /// that it can do without credit.
    pub(super) fn dispatch(&self, to: &Peer, message: Message<R>, is_paid: bool) {
        let Message { envelope, data, send } = message;
        if send.stream.is_some() {
            return self.start_stream(to, envelope, send);
        }
        // An empty message was whole when it was announced.
        if wire::is_fragment(envelope) && data.is_empty() {
            to.account.deposit(if envelope.bits & FREE == 0 { cost(0) } else { 0 });
            return send.finish(Ok(()));
        }
        if let Some(send) = self.put(to, envelope, data, send, is_paid) {
            send.finish(Ok(()));
        }
    }

    /// Hands the send back if the data has left at once.
    fn put(
        &self,
        to: &Peer,
        mut envelope: Envelope,
        data: Span,
        send: Send<R>,
        is_paid: bool,
    ) -> Option<Send<R>> {
        let (short, is_answered) = (data.len() <= self.short_limit, envelope.bits & ANSWER != 0);
        let fetched = !is_paid && self.leaves_to_get(envelope, data);
        let is_paid = is_paid || short && !fetched && self.spend(to, cost(data.len()));
        STATS.count_sent(data.len());
        if is_paid
            && !is_answered
            && !P::MAY_REFUSE
            // SAFETY: the send is not over.
            && self.provider.put_now(envelope, unsafe { data.bytes() })
        {
            return Some(send);
        }
        let key = self.sends.lock().new_key();
        if is_paid {
            let rendezvous =
                Rendezvous { key: if is_answered { key } else { 0 }, ..Rendezvous::NONE };
            self.issue(key, Put { envelope, rendezvous, data }, None, send);
            return None;
        }
        envelope.bits |= LONG | ANSWER | FREE;
        let start = data.take(if short || fetched { 0 } else { self.long_start });
        match self.provider.register(to.process, key, data) {
            Ok((registration, remote_key)) => {
                let put = Put { envelope, rendezvous: Rendezvous { key, remote_key }, data: start };
                self.issue(key, put, Some(registration), send);
            }
            Err(failure) => send.finish(Err(failure)),
        }
        None
    }

    /// How much to pack at a time, of data with gaps.
    fn fragment(&self, to: &Peer, walk: &R::Walk) -> usize {
        let (least, most) =
            if self.provider.is_near(to.process) { NEAR_FRAGMENT } else { FAR_FRAGMENT };
        let wanted = (walk.size() / FRAGMENTS_WANTED).clamp(least, most).max(walk.least_fragment());
        wanted.min(self.short_limit.max(NEAR_FRAGMENT.0))
    }

    /// Puts the envelope of a stream that nobody waits for, and returns its key.
    pub(super) fn announce(&self, envelope: Envelope) -> u32 {
        let key = self.sends.lock().new_key();
        self.put_envelope(key, envelope, ANSWER | FREE, Send::new(None));
        key
    }

    fn put_envelope(&self, key: u32, mut envelope: Envelope, bits: u64, send: Send<R>) {
        envelope.bits |= STREAM | bits;
        let rendezvous = Rendezvous { key, ..Rendezvous::NONE };
        self.issue(key, Put { envelope, rendezvous, data: Span::EMPTY }, None, send);
    }

    fn start_stream(&self, to: &Peer, envelope: Envelope, mut send: Send<R>) {
        let (key, stream) = (self.sends.lock().new_key(), send.stream.as_mut().expect("a stream"));
        stream.key = key;
        if !stream.is_paid {
            return self.put_envelope(key, envelope, ANSWER | FREE, send);
        }
        self.put_envelope(key, envelope, 0, Send::new(None));
        self.proceed(to, send);
    }

    /// Goes on with a send that has no message on its way.
    fn proceed(&self, to: &Peer, mut send: Send<R>) {
        while let Some(stream) = send.stream.as_mut().filter(|stream| stream.left > 0) {
            let (most, is_paid) = (stream.fragment.min(stream.left), stream.is_paid);
            let data = match stream.walk.staging() {
                Some(room) => room.take(stream.walk.pack(room.take(most))),
                None => Send::<R>::pack(&mut send.packed, &mut stream.walk, most),
            };
            assert!(!data.is_empty(), "the walk packed nothing");
            stream.left -= data.len();
            let bits = FRAGMENTS | u64::from(stream.key) | if is_paid { FREE } else { 0 };
            let envelope = Envelope { process: to.process, bits, header: data.len() as u64 };
            let Some(sent) = self.put(to, envelope, data, send, is_paid) else { return };
            send = sent;
        }
        send.finish(Ok(()));
    }

    fn issue(&self, key: u32, put: Put, registration: Option<P::Registration>, send: Send<R>) {
        let (to, unanswered) = (put.envelope.process, put.envelope.bits & ANSWER != 0);
        let waiting = Waiting {
            send,
            to,
            bits: put.envelope.bits,
            registration,
            sending: true,
            unanswered,
            outcome: Ok(()),
        };
        self.sends.lock().waiting.insert(key, waiting);
        match P::MAY_REFUSE {
            true => self.recovery.lock().put(to, key as usize, put, self.act()),
            false => self.provider.put(&put, key as usize),
        }
    }

    pub(super) fn on_sent(&self, key: u32, outcome: Result<(), Failure>) {
        if P::MAY_REFUSE {
            let to = self.sends.lock().waiting[&key].to;
            let refused = outcome == Err(Failure::Disabled);
            self.recovery.lock().answered(to, key as usize, refused, self.act());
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
        self.release_announced(from, key);
        self.update(key, |waiting| waiting.to == from && std::mem::take(&mut waiting.unanswered));
    }

    /// Applies an event, which says whether it was expected, and goes on if it was the last.
    fn update(&self, key: u32, event: impl FnOnce(&mut Waiting<P, R>) -> bool) {
        let mut sends = self.sends.lock();
        let over = sends
            .waiting
            .get_mut(&key)
            .and_then(|waiting| event(waiting).then_some(!waiting.sending && !waiting.unanswered));
        let waiting = if over == Some(true) { sends.waiting.remove(&key) } else { None };
        if sends.waiting.is_empty() {
            sends.waiting.shrink_to(SPARE_SENDS);
        }
        drop(sends);
        if over.is_none() {
            self.broken("an unexpected event: the answer to a message that awaits none");
        }
        let Some(Waiting { send, to, registration, outcome, .. }) = waiting else { return };
        if let Some(registration) = registration {
            self.provider.deregister(registration);
        }
        match outcome {
            Ok(()) if send.stream.is_some() => self.proceed(self.peer(to), send),
            _ => send.finish(outcome),
        }
    }
}
