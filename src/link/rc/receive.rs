//! Takes packets from completion queues and rings, in order, and puts frames together.
//!
//! A packet's credits count as soon as it is gathered. Its contents wait in one queue for the
//! sink, so that nested polls keep the order, and its buffer is freed when the sink returns.

#![forbid(unsafe_code)]

use zerocopy::{FromBytes, IntoBytes};

use super::connection::{Connection, Ending, WorkId};
use super::ring::{RemoteRing, Ring};
use super::state::{State, Step};
use super::wire::{HEADER, HIGH, Header, RingOffer, What, kind};
use super::{MAX_MESSAGE, STATS};
use crate::link::{Label, Landing, PeerId, Span};
use crate::proto::credit::Road;
use crate::verbs::{self, Fabric};

pub const BATCH: usize = 32;

/// The buffer that a packet is in.
#[derive(Clone, Copy)]
pub enum Source {
    Own(u32),
    Shared(u32),
    Slot(u32),
}

/// A packet that waits for the sink.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub connection: usize,
    pub peer: PeerId,
    pub what: What,
    pub payload: Span,
    source: Source,
}

/// The frame that has begun to arrive. `at` bytes of `len` are there.
pub enum Incoming {
    Nothing,
    Message { label: Label, words: Vec<u64>, at: usize, len: usize },
    Bulk { landing: Landing, at: usize, len: usize },
}

/// What a piece of a frame asks of the sink.
pub enum Piece<'a> {
    Nothing,
    /// The first `len` bytes of `words` are a message.
    Message {
        label: Label,
        words: Vec<u64>,
        len: usize,
    },
    /// A bulk frame of `len` bytes needs a landing, for [`State::land`].
    Bulk {
        label: Label,
        head: &'a [u8],
        len: usize,
        start: &'a [u8],
    },
    Landed(Landing),
}

impl Connection {
    fn repost(&mut self) -> verbs::Result<()> {
        let posted = self.end.qp.post_receives(&mut self.unposted);
        self.unposted.clear();
        self.flow.reposted();
        posted
    }
}

impl State {
    /// Collects what has happened, and sends what that allows. Returns the number of completions.
    #[inline(always)]
    pub fn gather(&mut self) -> usize {
        if self.dialer.has_news() {
            self.read_news();
        }
        self.cache.refresh();
        // Adapters discard a destroyed queue pair's completions, so a poll must follow its halt.
        let ended = self.ending.len();
        let (mut events, mut all_taken) = (0, true);
        for at in 0..self.cqs.len() {
            match self.cqs[at].cq.poll(&mut self.batch).map(<[_]>::len) {
                Ok(0) => {}
                Ok(count) => {
                    (0..count).for_each(|entry| self.completed(entry));
                    events += count;
                    all_taken &= count < BATCH;
                }
                Err(error) => self.fail_all(&error.to_string()),
            }
        }
        for at in 0..self.ringed.len() {
            self.read_ring(self.ringed[at]);
        }
        if ended > 0 && all_taken {
            self.bury(ended);
        }
        events
    }

    fn completed(&mut self, entry: usize) {
        let done = &self.batch[entry];
        let (status, qp, len) = (done.status(), done.qp_number(), done.received());
        let (serial, what, number) = WorkId(done.id()).unpack();
        let index = self.by_qp.get(&qp).copied().or_else(|| {
            self.read_news();
            self.by_qp.get(&qp).copied()
        });
        let shared = what.checked_sub(WorkId::SHARED_RECEIVE).map(|lane| lane as usize);
        // The number of a queue pair that is gone may have been given to a new one.
        let ours =
            |&index: &usize| shared.is_some() || self.connections[index].end.serial == serial;
        match index.filter(ours) {
            Some(index) if status.is_ok() => {
                let (buffer, source) = match (shared, &self.connections[index].end.buffers) {
                    _ if what == WorkId::SEND => return self.sent(index, number),
                    (Some(lane), _) => (self.shared[lane].span(number), Source::Shared(number)),
                    (None, own) => (
                        own.as_ref().expect("it was posted").span(number as usize),
                        Source::Own(number),
                    ),
                };
                return self.received(index, buffer.take(len), source);
            }
            Some(index) if status.is_flushed() => {
                self.end(index, Ending::Vague(status.to_string()))
            }
            Some(index) => self.end(index, Ending::Explained(status.to_string())),
            None => {}
        }
        if let Some(Err(error)) = shared.map(|lane| self.shared[lane].give_back(number)) {
            self.fail_all(&error.to_string());
        }
    }

    #[inline(always)]
    fn received(&mut self, index: usize, packet: Span, source: Source) {
        let Ok((header, _)) = Header::read_from_prefix(packet.bytes()) else {
            self.free(index, source, false);
            return self.malformed(index);
        };
        if header.what.kind <= kind::FAREWELL {
            return self.spare(index, header, source);
        }
        if !self.connections[index].flow.is_next(header.stamp) {
            // What was written before this was sent is in place by now.
            self.read_ring(index);
        }
        if !self.admit(index, header, packet, source) {
            self.free(index, source, false);
        }
    }

    /// Takes a packet that came in a spare receive.
    fn spare(&mut self, index: usize, header: Header, source: Source) {
        self.free(index, source, false);
        let connection = &mut self.connections[index];
        connection.opened = true;
        if connection.flow.accept(header.stamp, Road::Spare).is_err() {
            return self.malformed(index);
        }
        if header.what.kind == kind::FAREWELL {
            let peer = connection.peer;
            self.peer(peer).left = true;
            // On iWARP the peer still has a fence to be answered, and then disconnects.
            if !self.common.port.record.is(Fabric::Iwarp) {
                self.end(index, Ending::Vague("it has closed".into()));
            }
        }
        self.touch(index);
    }

    #[inline(always)]
    fn read_ring(&mut self, index: usize) {
        loop {
            let connection = &mut self.connections[index];
            let Some(ring) = &mut connection.ring else { return };
            let Some(packet) = ring.peek() else { return };
            let Ok((header, _)) = Header::read_from_prefix(packet.bytes()) else {
                return self.malformed(index);
            };
            if !connection.flow.is_next(header.stamp) {
                return;
            }
            let slot = ring.advance();
            if !self.admit(index, header, packet, Source::Slot(slot)) {
                return;
            }
        }
    }

    /// Queues a data packet for the sink, unless it breaks the protocol.
    #[inline(always)]
    fn admit(&mut self, index: usize, header: Header, packet: Span, source: Source) -> bool {
        let connection = &mut self.connections[index];
        let Header { stamp, what } = header;
        if !connection.flow.is_next(stamp) || connection.flow.accept(stamp, Road::Send).is_err() {
            self.malformed(index);
            return false;
        }
        connection.lent += 1;
        let (peer, payload) = (connection.peer, packet.skip(HEADER));
        self.ready.push_back(Step::Packet(Arrival {
            connection: index,
            peer,
            what,
            payload,
            source,
        }));
        if connection.waiting {
            self.touch(index);
        }
        true
    }

    #[cold]
    pub fn malformed(&mut self, index: usize) {
        STATS.dropped.add(1);
        let cause = "it sent a malformed packet; check that all hosts run the same Ferrule";
        self.end(index, Ending::Explained(cause.into()));
    }

    /// The sink has finished with a packet.
    #[inline(always)]
    pub fn release(&mut self, arrival: &Arrival) {
        let index = arrival.connection;
        self.free(index, arrival.source, true);
        let connection = &mut self.connections[index];
        connection.lent -= 1;
        if connection.ring.is_none() && arrival.payload.len() < self.common.plan.slot_size / 2 {
            connection.short_messages = connection.short_messages.saturating_add(1);
            if connection.short_messages == self.common.plan.ring_threshold {
                self.offer_ring(index);
            }
        }
        if self.connections[index].flow.owes_update() {
            self.touch(index);
        }
    }

    /// Frees a buffer. A spare one is posted again at once.
    #[inline(always)]
    fn free(&mut self, index: usize, source: Source, data: bool) {
        let connection = &mut self.connections[index];
        let posted = match (source, &connection.end.buffers, &mut connection.ring) {
            (Source::Slot(slot), _, Some(ring)) => {
                return connection.flow.slots_freed(ring.release(slot));
            }
            (Source::Shared(number), ..) => self.shared[connection.end.lane].give_back(number),
            (Source::Own(number), Some(buffers), _) => {
                connection.unposted.push(connection.end.receive(buffers, number));
                if data && !connection.flow.buffer_freed() {
                    return;
                }
                connection.repost()
            }
            _ => unreachable!("a packet comes from a buffer that its connection has"),
        };
        if let Err(error) = posted {
            self.end(index, Ending::Vague(error.to_string()));
        }
    }

    #[cold]
    fn offer_ring(&mut self, index: usize) {
        let (plan, connection) = (&self.common.plan, &mut self.connections[index]);
        if connection.end.lane == HIGH
            && self.ringed.len() < plan.rings
            && plan.writes_in_order.unwrap_or_else(|| connection.end.qp.places_writes_in_order())
            && let Ok(ring) = Ring::new(&self.common.port, plan.ring_slots, plan.slot_size)
        {
            STATS.bytes_pinned.add(ring.pinned());
            connection.flow.ring_offered(plan.ring_slots);
            (connection.ring, connection.ring_unannounced) = (Some(ring), true);
            self.ringed.push(index);
            self.touch(index);
        }
    }

    /// Takes any packet but a whole message. `None` means that it is malformed.
    pub fn piece<'a>(&mut self, arrival: &'a Arrival) -> Option<Piece<'a>> {
        let (connection, bytes) =
            (&mut self.connections[arrival.connection], arrival.payload.bytes());
        match (arrival.what.kind, &connection.incoming) {
            (kind::MORE, _) => self.more(arrival.connection, bytes),
            (kind::RING, _) => {
                let offer = RingOffer::read_from_bytes(bytes).ok()?;
                connection.remote_ring = RemoteRing::new(&offer, connection.packet_size);
                connection.flow.ring_granted(offer.slots.into());
                Some(Piece::Nothing)
            }
            (kind @ (kind::LONG | kind::BULK), Incoming::Nothing) => {
                let label = Label::from_wire(arrival.what.label.get())?;
                let (len, rest) = bytes.split_first_chunk()?;
                let len = usize::try_from(u64::from_le_bytes(*len)).ok()?;
                let (head, start) = rest.split_at_checked(arrival.what.head_len.into())?;
                let whole = len.checked_add(head.len()).filter(|_| start.len() <= len)?;
                if kind == kind::BULK {
                    STATS.count_received(whole);
                    return Some(Piece::Bulk { label, head, len, start });
                }
                let mut words = self.assembly.pop().unwrap_or_default();
                words.resize(
                    words.len().max((whole <= MAX_MESSAGE).then_some(whole)?.div_ceil(8)),
                    0,
                );
                connection.incoming = Incoming::Message { label, words, at: 0, len: whole };
                self.more(arrival.connection, rest)
            }
            _ => None,
        }
    }

    /// Starts a bulk frame of `len` bytes with its first ones.
    pub fn land(
        &mut self,
        index: usize,
        landing: Landing,
        len: usize,
        start: &[u8],
    ) -> Option<Piece<'static>> {
        self.connections[index].incoming = Incoming::Bulk { landing, at: 0, len };
        self.more(index, start)
    }

    fn more(&mut self, index: usize, bytes: &[u8]) -> Option<Piece<'static>> {
        let incoming = &mut self.connections[index].incoming;
        let (at, len) = match incoming {
            Incoming::Message { words, at, len, .. } if bytes.len() <= *len - *at => {
                words.as_mut_bytes()[*at..][..bytes.len()].copy_from_slice(bytes);
                (at, *len)
            }
            Incoming::Bulk { landing, at, len } if bytes.len() <= *len - *at => {
                landing.store(*at, bytes);
                (at, *len)
            }
            _ => return None,
        };
        *at += bytes.len();
        if *at < len {
            return Some(Piece::Nothing);
        }
        match std::mem::replace(incoming, Incoming::Nothing) {
            Incoming::Message { label, words, .. } => {
                STATS.count_received(len);
                Some(Piece::Message { label, words, len })
            }
            Incoming::Bulk { landing, .. } => Some(Piece::Landed(landing)),
            Incoming::Nothing => None,
        }
    }
}
