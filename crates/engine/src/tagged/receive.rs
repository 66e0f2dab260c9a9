//! Receiving, probing and cancelling.
//!
//! A receive has one operation outstanding at a time, an entry or a get, whose user pointer is the
//! request. Its state is parked in the request meanwhile, and belongs to whoever takes the event.

use std::ptr::NonNull;
use std::time::Instant;

use ferrule_base::Span;

use super::credit::cost;
use super::request::{park, resume, set_selector};
use super::wire::{self, ANSWER, FRAGMENTS, FREE, LONG, STREAM};
use super::{Comm, Data, Peer, Request, STATS, Slot, Status, Tagged, Walk};
use crate::portals::{
    Entry, Envelope, Events, Failure, LONGEST_KEPT, PROTOCOL_BITS, Process, Provider, Rendezvous,
    Selector, Signal,
};

/// The user pointer of an entry that throws a message away.
const DISCARD: usize = 0;

/// What a request holds while its receive waits.
pub struct Posted<W> {
    /// The user's buffer, or the staging buffer if the data must be unpacked.
    buffer: Span,
    /// The source, unless it is any.
    peer: Option<NonNull<Peer>>,
    /// Absent while a single short put could finish the receive.
    progress: Option<Box<Progress<W>>>,
}

/// A receive that takes several steps.
struct Progress<W> {
    unpack: Option<(W, Vec<u8>)>,
    /// The bytes that the receive has room for.
    capacity: usize,
    /// The envelope that matched, and the key of its fragments if it is a stream's.
    matched: Option<(Envelope, u32)>,
    /// The bytes in fragments before the current message.
    before: usize,
    message: Option<Message>,
    error: Option<Failure>,
}

/// A message, or a fragment, that has matched and may have bytes left to get.
struct Message {
    envelope: Envelope,
    rendezvous: Rendezvous,
    received: usize,
    first_drop: Option<Instant>,
}

impl<W: Walk> Progress<W> {
    fn new(capacity: usize, unpack: Option<(W, Vec<u8>)>) -> Box<Self> {
        Box::new(Self { unpack, capacity, matched: None, before: 0, message: None, error: None })
    }

    /// Where the bytes go that lie `offset` into the current message.
    fn window(&self, buffer: Span, offset: usize) -> Span {
        let position = self.before + offset;
        match self.unpack {
            Some(_) => buffer.take(self.capacity.saturating_sub(position)),
            None => buffer.skip(position),
        }
    }

    /// The next part of the current message to get, which is empty if there is none.
    fn missing(&self, buffer: Span, most: usize) -> Span {
        let Some(Message { envelope, received, .. }) = self.message else { return Span::EMPTY };
        self.window(buffer, received).take((wire::length(envelope) - received).min(most))
    }

    /// Takes in bytes that were just written to the window.
    fn absorb(&mut self, buffer: Span, count: usize) {
        if let Some((walk, _)) = self.unpack.as_mut().filter(|_| count > 0) {
            // SAFETY: this is the staging buffer, which the provider has just given back.
            walk.unpack(unsafe { buffer.take(count).bytes() });
        }
        self.message.as_mut().expect("bytes belong to a message").received += count;
    }
}

impl<W: Walk> Posted<W> {
    #[inline(always)]
    fn new(data: Data<W>, peer: Option<&Peer>) -> Self {
        match data {
            Data::Contiguous(buffer) => {
                Self { buffer, peer: peer.map(NonNull::from), progress: None }
            }
            Data::Gaps(walk) => Self::staged(walk, peer),
        }
    }

    #[inline(never)]
    fn staged(mut walk: W, peer: Option<&Peer>) -> Self {
        let room = walk.size().min(LONGEST_KEPT);
        let mut staging = Vec::new();
        let buffer = walk.staging().map(|own| own.take(room)).unwrap_or_else(|| {
            staging.reserve_exact(room);
            // SAFETY: the vector has this capacity, is never resized, and lasts as the receive does.
            unsafe { Span::new(staging.as_mut_ptr(), room) }
        });
        let progress = Some(Progress::new(walk.size(), Some((walk, staging))));
        Self { buffer, peer: peer.map(NonNull::from), progress }
    }

    #[inline(always)]
    fn park(self, request: impl Request<Walk = W>) -> Entry {
        Entry { buffer: self.buffer, user: park(request, self) }
    }
}

impl<P: Provider, R: Request> Tagged<P, R> {
    /// Starts a receive of what `selector` accepts, which comes from `peer` if that is known.
    #[inline(always)]
    pub fn receive(
        &self,
        selector: Selector,
        peer: Option<&Peer>,
        data: Data<R::Walk>,
        request: R,
    ) {
        set_selector(&request, selector);
        let entry = Posted::new(data, peer).park(request);
        if !self.provider.append_now(selector, entry) {
            std::hint::cold_path();
            self.append(entry.user);
        }
    }

    /// Takes all it needs from the parked request, so that its caller saves no registers.
    #[inline(never)]
    fn append(&self, user: usize) {
        // SAFETY: `receive` set the selector and parked the request, which has no entry yet.
        let (selector, entry) = unsafe {
            let (request, posted) = resume::<R>(user);
            (request.slot().as_ref().selector.assume_init(), posted.park(request))
        };
        self.provider.append(selector, entry, self);
    }

    #[inline(always)]
    pub fn probe(&self, selector: Selector) -> Option<Status> {
        self.provider.search(selector).map(status)
    }

    /// Takes a message off the list of unexpected ones, for [`Self::receive_claimed`].
    pub fn claim(&self, selector: Selector) -> Option<(Status, P::Claimed)> {
        self.provider.claim(selector).map(|(envelope, claimed)| (status(envelope), claimed))
    }

    pub fn receive_claimed(&self, claimed: P::Claimed, data: Data<R::Walk>, request: R) {
        set_selector(&request, Selector::NOTHING);
        self.provider.deliver(claimed, Posted::new(data, None).park(request), self);
    }

    /// Cancels the request that has `slot`, if it is a receive that has not matched.
    ///
    /// # Safety
    /// That request was started here, and stays in place even if another thread finishes it now.
    pub unsafe fn cancel(&self, slot: NonNull<Slot<R::Walk>>) {
        let user = slot.as_ptr().expose_provenance();
        // SAFETY: the caller's promise, and every start sets the selector.
        if self.provider.unlink(unsafe { (*slot.as_ptr()).selector.assume_init() }, user) {
            // SAFETY: the entry was this request's one operation, and will have no event.
            unsafe { resume::<R>(user) }.0.finish_cancelled();
        }
    }

    /// Drops what the program left unreceived, so that the context's next owner does not get it.
    pub(super) fn forget(&self, comm: &Comm) {
        while let Some((_, claimed)) = self.provider.claim(comm.selector(None, None)) {
            self.provider.deliver(claimed, Entry { buffer: Span::EMPTY, user: DISCARD }, self);
        }
    }

    #[inline(always)]
    pub(super) fn on_match(
        &self,
        user: usize,
        envelope: Envelope,
        rendezvous: &Rendezvous,
        count: usize,
    ) {
        let Envelope { process, bits, header } = envelope;
        if user != DISCARD && bits & PROTOCOL_BITS == 0 && count == wire::length(envelope) {
            // SAFETY: the entry was made by `park`, and an entry has one event.
            let (request, posted) = unsafe { resume::<R>(user) };
            if posted.progress.is_none() {
                self.give_back_credit(self.source(&posted, envelope), envelope);
                STATS.count_received(count);
                return request.finish_receive(status(envelope), count, None);
            }
            park(request, posted);
        }
        std::hint::cold_path();
        self.take_step(user, process, bits, header, rendezvous, count);
    }

    #[inline(always)]
    fn source(&self, posted: &Posted<R::Walk>, envelope: Envelope) -> &Peer {
        match posted.peer {
            // SAFETY: peers live as long as their table.
            Some(peer) => unsafe { peer.as_ref() },
            None => self.peer(envelope.process),
        }
    }

    #[inline(always)]
    fn give_back_credit(&self, peer: &Peer, envelope: Envelope) {
        if envelope.bits & FREE == 0 && peer.account.matched(cost(wire::length(envelope))) {
            self.settle(peer);
        }
    }

    /// Handles a match that does not simply finish the receive. The envelope comes in parts so that
    /// the caller can keep it in registers.
    #[inline(never)]
    fn take_step(
        &self,
        user: usize,
        process: Process,
        bits: u64,
        header: u64,
        rendezvous: &Rendezvous,
        count: usize,
    ) {
        let envelope = Envelope { process, bits, header };
        if user == DISCARD {
            return self.discard(envelope, rendezvous);
        }
        // SAFETY: the entry was made by `park`, and its one event has left the state parked.
        let (request, mut posted) = unsafe { resume::<R>(user) };
        let peer = self.source(&posted, envelope);
        posted.peer = Some(peer.into());
        self.give_back_credit(peer, envelope);
        let buffer = posted.buffer;
        let progress = posted.progress.get_or_insert_with(|| Progress::new(buffer.len(), None));
        progress.matched.get_or_insert((envelope, rendezvous.key));
        if envelope.bits & STREAM != 0 {
            self.answer(envelope, rendezvous);
            return self.advance(request, posted);
        }
        let expected = progress.window(buffer, 0).take(wire::length(envelope)).len();
        if count > expected || (count < expected && envelope.bits & LONG == 0) {
            self.broken("an unexpected event: a put is not as long as its header says");
        }
        STATS.count_received(wire::length(envelope));
        progress.message =
            Some(Message { envelope, rendezvous: *rendezvous, received: 0, first_drop: None });
        progress.absorb(buffer, count);
        self.advance(request, posted);
    }

    /// Throws a message away. A stream's fragments follow it, one at a time.
    fn discard(&self, envelope: Envelope, rendezvous: &Rendezvous) {
        let (from, length) = (envelope.process, wire::length(envelope));
        self.answer(envelope, rendezvous);
        self.give_back_credit(self.peer(from), envelope);
        let (key, left) = if wire::is_fragment(envelope) {
            let key = wire::tag(envelope) as u32;
            (key, self.discarded.lock().remove(&(from, key)).unwrap_or(0).saturating_sub(length))
        } else {
            (rendezvous.key, if envelope.bits & STREAM != 0 { length } else { 0 })
        };
        if left > 0 {
            self.discarded.lock().insert((from, key), left);
            let entry = Entry { buffer: Span::EMPTY, user: DISCARD };
            self.provider.append(Selector::new(from, FRAGMENTS | u64::from(key)), entry, self);
        }
    }

    fn answer(&self, envelope: Envelope, rendezvous: &Rendezvous) {
        if envelope.bits & ANSWER != 0 {
            self.provider.signal(envelope.process, Signal::Finished(rendezvous.key));
        }
    }

    /// Starts a matched receive's next operation, or finishes it.
    fn advance(&self, request: R, mut posted: Posted<R::Walk>) {
        let buffer = posted.buffer;
        let progress = posted.progress.as_mut().expect("the receive has matched");
        let missing = progress.missing(buffer, self.max_msg_size);
        if let Some(Message { envelope, rendezvous, received, .. }) = progress.message {
            if !missing.is_empty() && progress.error.is_none() {
                let user = park(request, posted);
                return self.provider.get(envelope.process, &rendezvous, received, missing, user);
            }
            self.answer(envelope, &rendezvous);
            progress.before += wire::length(envelope);
            progress.message = None;
        }
        let (envelope, key) = progress.matched.expect("the receive has matched");
        if progress.before < wire::length(envelope) {
            let selector = Selector::new(envelope.process, FRAGMENTS | u64::from(key));
            let entry = Entry { buffer: progress.window(buffer, 0), user: park(request, posted) };
            return self.provider.append(selector, entry, self);
        }
        let stored = wire::length(envelope).min(progress.capacity);
        request.finish_receive(status(envelope), stored, progress.error);
    }

    pub(super) fn on_reply(&self, user: usize, outcome: Result<(), Failure>) {
        // SAFETY: the get was started by `advance`, and a get has one event.
        let (request, mut posted) = unsafe { resume::<R>(user) };
        let progress = posted.progress.as_mut().expect("the receive has matched");
        let count = progress.missing(posted.buffer, self.max_msg_size).len();
        let first_drop = &mut progress.message.as_mut().expect("a get has a message").first_drop;
        match outcome {
            Ok(()) => {
                *first_drop = None;
                STATS.transfers.add(1);
                STATS.bytes_transferred.add(count);
                progress.absorb(posted.buffer, count);
            }
            // The sender's entry may not have been linked when the get arrived.
            Err(Failure::Dropped)
                if first_drop.get_or_insert_with(Instant::now).elapsed() < self.get_timeout =>
            {
                STATS.retransmissions.add(1);
            }
            Err(failure) => progress.error = Some(failure),
        }
        self.advance(request, posted);
    }
}

#[inline(always)]
fn status(envelope: Envelope) -> Status {
    Status { rank: wire::rank(envelope), tag: wire::tag(envelope), length: wire::length(envelope) }
}
