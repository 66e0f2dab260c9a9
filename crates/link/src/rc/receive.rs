//! Takes packets from completion queues and rings, in order, and frees their buffers.
//!
//! Completions are taken one by one from the last batch, so that a nested poll goes on where the
//! outer one is. A packet's buffer is freed when the sink returns.

use ferrule_base::{PeerId, Span};
use ferrule_proto::credit::{Repost, Road};
use zerocopy::FromBytes;

use super::STATS;
use super::connection::{Ending, Phase, WorkId};
use super::ring::Ring;
use super::state::State;
use super::wire::{HEADER, Header, What, kind};
use crate::verbs::{Protocol, Status};

pub const BATCH: usize = 32;

/// The buffer that a packet is in.
#[derive(Clone, Copy)]
pub enum Source {
    Own(u32),
    Shared(u32),
    Slot(u32),
}

/// A packet for the sink.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub connection: usize,
    pub peer: PeerId,
    pub what: What,
    pub payload: Span,
    source: Source,
}

/// # Safety
/// `packet` has arrived, and its buffer has not been freed.
#[inline(always)]
unsafe fn header_of(packet: Span) -> Option<Header> {
    // SAFETY: the caller's promise.
    Header::read_from_prefix(unsafe { packet.bytes() }).ok().map(|(header, _)| header)
}

impl State {
    /// Fetches a batch of completions, unless some of the last one are left. Returns how many wait.
    #[inline(always)]
    pub fn gather(&mut self) -> usize {
        let calm = self.unread.is_empty() && !self.has_chores && !self.dialer.has_news();
        let ([only], true) = (&self.cqs[..], calm) else { return self.gather_with_chores() };
        match only.cq.fill(&mut self.batch) {
            Ok(0) => {
                self.cache.refresh();
                0
            }
            Ok(count) => {
                self.unread = 0..count;
                count
            }
            Err(error) => self.poll_failed(error),
        }
    }

    #[inline(never)]
    fn gather_with_chores(&mut self) -> usize {
        if !self.unread.is_empty() {
            return self.unread.len();
        }
        if self.has_chores || self.dialer.has_news() {
            self.do_chores();
        }
        self.cache.refresh();
        for at in 0..self.cqs.len() {
            let count = match self.cqs[at].cq.fill(&mut self.batch) {
                Ok(count) => count,
                Err(error) => self.poll_failed(error),
            };
            if self.has_chores && count < BATCH {
                self.emptied(at);
            }
            if count > 0 {
                // The other queues come first next time.
                if at + 1 < self.cqs.len() {
                    self.cqs.rotate_left(at + 1);
                }
                self.unread = 0..count;
                return count;
            }
        }
        0
    }

    #[cold]
    fn poll_failed(&mut self, error: crate::verbs::Error) -> usize {
        self.fail_all(&error.to_string());
        0
    }

    /// Acts on the batch up to its next packet for the sink. It stops short, with entries unread,
    /// where a ring has an earlier one.
    #[inline(always)]
    pub fn next_received(&mut self) -> Option<Arrival> {
        while let Some(entry) = self.unread.next() {
            let done = &self.batch[entry];
            let (status, qp, len) = (done.status(), done.qp_number(), done.received());
            let (serial, what, number) = WorkId(done.id()).unpack();
            let known = match what {
                WorkId::SEND | WorkId::OWN_RECEIVE => self.with_serial(serial),
                _ => self.by_qp.get(&qp).copied(),
            };
            let Some(index) = known.filter(|_| status.is_ok()) else {
                self.unusual(entry, known, status);
                continue;
            };
            let connection = &self.connections[index];
            let (buffer, source) = match what {
                WorkId::SEND => {
                    self.sent(index, number);
                    continue;
                }
                WorkId::OWN_RECEIVE => {
                    (connection.end.receives.buffer(number), Source::Own(number))
                }
                _ => (self.shared[connection.end.priority].span(number), Source::Shared(number)),
            };
            let packet = buffer.take(len);
            // SAFETY: the receive has completed, and its connection keeps the buffer.
            match unsafe { header_of(packet) } {
                Some(header) if header.what.kind <= kind::FAREWELL => {
                    self.spare(index, header, source);
                }
                Some(header) if self.connections[index].flow.is_next(header.stamp) => {
                    match self.admit(index, header, packet, source) {
                        None => self.discard(index, source),
                        arrival => return arrival,
                    }
                }
                // What was written before this was sent is in place by now, and goes first.
                _ if self.is_overtaking(index) => {
                    self.unread.start = entry;
                    break;
                }
                _ => self.discard(index, source),
            }
        }
        None
    }

    #[cold]
    fn is_overtaking(&self, index: usize) -> bool {
        self.peek_written(index).is_some()
    }

    /// Takes a completion that failed, or whose connection is not `known`.
    #[cold]
    fn unusual(&mut self, entry: usize, known: Option<usize>, status: Status) {
        match known {
            Some(index) if status.is_flushed() => {
                self.end(index, Ending::Vague(status.to_string()));
            }
            Some(index) => self.end(index, Ending::Explained(status.to_string())),
            // Its connection is new, or else it is gone.
            None if self.read_news() => return self.unread.start = entry,
            None => {}
        }
        let (_, what, number) = WorkId(self.batch[entry].id()).unpack();
        if let Some(priority) = what.checked_sub(WorkId::SHARED_RECEIVE) {
            let queue = &mut self.shared[priority as usize];
            queue.give_back(number);
            if let Err(error) = queue.post() {
                self.fail_all(&error.to_string());
            }
        }
    }

    /// Takes a packet that came in a spare receive.
    fn spare(&mut self, index: usize, header: Header, source: Source) {
        self.free_spare(index, source);
        let connection = &mut self.connections[index];
        match &mut connection.phase {
            Phase::Answered => connection.phase = Phase::Open,
            Phase::Over(over) => over.was_open = true,
            Phase::Open | Phase::Leaving => {}
        }
        if connection.flow.accept(header.stamp, Road::Spare).is_err() {
            return self.malformed(index);
        }
        if header.what.kind == kind::FAREWELL {
            let peer = connection.peer;
            self.peer(peer).left = true;
            // On iWARP the peer still has a fence to be answered, and then disconnects.
            if !self.common.port.record.is(Protocol::Iwarp) {
                self.end(index, Ending::Vague("it has closed".into()));
            }
        }
        self.touch(index);
    }

    /// The header and bytes of the packet in a connection's ring, if it is the next in order.
    #[inline(always)]
    pub fn peek_written(&self, index: usize) -> Option<(Option<Header>, Span)> {
        let connection = &self.connections[index];
        let packet = connection.ring.as_ref()?.peek()?;
        // SAFETY: the peer stays out of the slot until it is released.
        let header = unsafe { header_of(packet) };
        header
            .is_none_or(|header| connection.flow.is_next(header.stamp))
            .then_some((header, packet))
    }

    #[inline(always)]
    pub fn next_written(&mut self, index: usize) -> Option<Arrival> {
        let (header, packet) = self.peek_written(index)?;
        let slot = self.connections[index].ring.as_mut()?.advance();
        let arrival = header.and_then(|it| self.admit(index, it, packet, Source::Slot(slot)));
        if arrival.is_none() {
            self.malformed(index);
        }
        arrival
    }

    /// Lends the next data packet to the sink, unless it breaks the protocol.
    #[inline(always)]
    fn admit(
        &mut self,
        index: usize,
        header: Header,
        packet: Span,
        source: Source,
    ) -> Option<Arrival> {
        let connection = &mut self.connections[index];
        connection.flow.accept(header.stamp, Road::Send).ok()?;
        connection.lent += 1;
        let (peer, payload) = (connection.peer, packet.skip(HEADER));
        if connection.waiting {
            self.touch(index);
        }
        Some(Arrival { connection: index, peer, what: header.what, payload, source })
    }

    #[cold]
    fn discard(&mut self, index: usize, source: Source) {
        self.free_spare(index, source);
        self.malformed(index);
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
        let connection = &mut self.connections[index];
        connection.lent -= 1;
        let repost = match arrival.source {
            Source::Own(number) => {
                connection.end.receives.free(number);
                connection.flow.buffer_freed()
            }
            Source::Shared(number) => self.shared[connection.end.priority].give_back(number),
            Source::Slot(slot) => {
                let freed = connection.ring.as_mut().map_or(0, |ring| ring.release(slot));
                connection.flow.slots_freed(freed);
                if connection.flow.owes_update() {
                    self.touch(index);
                }
                return;
            }
        };
        if connection.until_ring > 0 {
            self.count_towards_ring(index, arrival.payload.len());
        }
        match repost {
            Repost::NotYet => {}
            Repost::Soon => {
                self.restock.push(index);
                self.has_chores = true;
            }
            Repost::Now => self.repost(index),
        }
    }

    /// Frees a buffer that no credit paid for, and posts it again at once.
    fn free_spare(&mut self, index: usize, source: Source) {
        let connection = &mut self.connections[index];
        match source {
            Source::Own(number) => connection.end.receives.free(number),
            Source::Shared(number) => _ = self.shared[connection.end.priority].give_back(number),
            Source::Slot(_) => unreachable!("a slot is paid for"),
        }
        self.repost(index);
    }

    /// Posts the free buffers of the queue that a connection receives from.
    #[inline(never)]
    pub fn repost(&mut self, index: usize) {
        let connection = &mut self.connections[index];
        let posted = match self.shared.get_mut(connection.end.priority) {
            Some(queue) => queue.post(),
            None => {
                connection.flow.reposted();
                connection.end.restock()
            }
        };
        match posted {
            Err(error) => self.end(index, Ending::Explained(error.to_string())),
            Ok(()) if connection.flow.owes_update() => self.touch(index),
            Ok(()) => {}
        }
    }

    #[cold]
    fn count_towards_ring(&mut self, index: usize, len: usize) {
        let (plan, connection) = (&self.common.plan, &mut self.connections[index]);
        connection.until_ring -= u32::from(len < plan.slot_size / 2);
        if connection.until_ring == 0
            && self.ringed.len() < plan.rings
            && plan.writes_in_order.unwrap_or_else(|| connection.end.qp.places_writes_in_order())
            && let Ok(ring) = Ring::new(&self.common.port, plan.ring_slots, plan.slot_size)
        {
            STATS.bytes_pinned.add(ring.pinned());
            connection.flow.ring_announced(plan.ring_slots);
            (connection.ring, connection.ring_unannounced) = (Some(ring), true);
            self.ringed.push(index);
            self.touch(index);
        }
    }
}
