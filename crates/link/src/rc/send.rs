//! Turns frames into packets, and packets into chains of work requests.
//!
//! Every packet is copied, into its request or into a registered buffer, so a frame is complete
//! once its last packet is posted.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use ferrule_base::{Access, Label, MAX_HEAD, Outgoing, Shape, Span};
use ferrule_proto::connect::Serial;
use ferrule_proto::credit::Road;
use zerocopy::IntoBytes;

use super::connection::{Connection, WorkId};
use super::plan::{Plan, SEND_BUFFERS};
use super::pool::SendPool;
use super::stripe::Local;
use super::wire::{HEADER, HIGH, Header, LOW, What, kind};
use super::{STATS, ring};
use crate::verbs::{self, Buffers, PinError, Port, Protocol, Sge, Work};

/// The most work requests in one post.
const CHAIN: usize = 16;

/// What is left to do when a request completes.
pub struct Pending {
    /// The count of requests up to and including it.
    pub after: u32,
    /// A send buffer's pool and number.
    pub buffer: Option<(u8, u32)>,
    /// Whether it holds a read token.
    pub read: bool,
    pub is_fence: bool,
    /// A registration that the link made for it.
    pub pin: Option<usize>,
    /// The transfer that ends with it. A get or an atomic takes the contents of `buffer`.
    pub local: Option<Local>,
}

impl Pending {
    pub const NOTHING: Self =
        Self { after: 0, buffer: None, read: false, is_fence: false, pin: None, local: None };
}

/// The tokens of one queue pair's send queue. Counts wrap.
pub struct SendQueue {
    pub depth: u32,
    pub inline: usize,
    pub posted: u32,
    pub completed: u32,
    pub signal_every: u32,
    /// Requests up to and including the next that has to be signalled.
    pub until_signal: u32,
    pub reads_left: u32,
    pub pending: VecDeque<Pending>,
    /// The ends of puts that wait for a fence, and whether one is under way.
    pub unfenced: Vec<Pending>,
    pub is_fencing: bool,
}

impl SendQueue {
    /// Takes a token. Returns the request's id, and whether it is to be signalled.
    #[inline(always)]
    fn take(&mut self, serial: Serial, signal: bool) -> (u64, bool) {
        let id = WorkId::pack(serial, WorkId::SEND, self.posted);
        self.posted = self.posted.wrapping_add(1);
        self.until_signal -= 1;
        let signal = signal || self.until_signal == 0;
        if signal {
            self.until_signal = self.signal_every;
        }
        (id, signal)
    }

    #[inline(always)]
    pub fn in_use(&self) -> u32 {
        self.posted.wrapping_sub(self.completed)
    }

    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.depth - self.in_use()
    }

    /// The request with this number has completed, and so have all before it.
    #[inline(always)]
    pub fn complete(&mut self, number: u32) {
        let count = (number + 1).wrapping_sub(self.completed) & WorkId::NUMBER;
        self.completed = self.completed.wrapping_add(count);
    }

    #[inline(always)]
    pub fn next_completed(&mut self) -> Option<Pending> {
        self.pending.pop_front_if(|it| self.completed.wrapping_sub(it.after) as i32 >= 0)
    }
}

/// A frame that waits, or is partly sent.
pub struct Queued {
    pub frame: Outgoing,
    /// The body bytes that have left, once the first packet has.
    pub sent: Option<usize>,
}

impl Connection {
    /// The road that is open to a packet of `len` bytes, and its size there.
    #[inline(always)]
    fn road(&self, what: What, len: usize) -> Option<(Road, usize)> {
        let road = match what.kind {
            _ if self.sends.room() == 0 => return None,
            kind::UPDATE | kind::FAREWELL => Road::Spare,
            _ => self.flow.road(len <= self.remote_ring.room)?,
        };
        Some((road, if road == Road::Ring { ring::framed(len) } else { len }))
    }

    /// Pays for a packet and writes it into `bytes`. Returns the address and key of its slot, if any.
    #[inline(always)]
    fn compose<const N: usize>(
        &mut self,
        road: Road,
        what: What,
        parts: [&[u8]; N],
        bytes: &mut [u8],
    ) -> Option<(u64, u32)> {
        bytes[..HEADER].copy_from_slice(Header { stamp: self.flow.stamp(road), what }.as_bytes());
        let mut len = HEADER;
        for part in parts {
            Span::copy(part, &mut bytes[len..]);
            len += part.len();
        }
        if road != Road::Ring {
            return None;
        }
        ring::seal(bytes, len);
        Some((self.remote_ring.take(bytes.len()), self.remote_ring.rkey))
    }
}

/// Builds the chain for one connection at a time.
pub struct Outbox {
    pub pools: [SendPool; 2],
    chain: Vec<Work>,
    /// The request of each message that is posted by itself.
    alone: [Work; 1],
    /// Holds the inline bytes of the chain, `stride` for each request.
    stage: Box<[u8]>,
    stride: usize,
    /// Takes what fences read.
    pub sink: Buffers,
    /// Whether something was held back for want of a buffer, which no event of its own will end.
    pub starved: bool,
    /// cxgb4 merges a write with a short send that follows it, and then ignores its inline flag.
    writes_end_chains: bool,
    failure: Option<verbs::Error>,
}

impl Outbox {
    pub fn new(port: &Arc<Port>, plan: &Plan) -> Result<Self, PinError> {
        let pool = |priority: usize| {
            SendPool::new(
                port,
                plan.priorities[priority].buffer_size,
                SEND_BUFFERS[priority],
                plan.send_growth,
            )
        };
        Ok(Self {
            pools: [pool(HIGH)?, pool(LOW)?],
            chain: Vec::with_capacity(CHAIN),
            alone: [Work::send(0, Sge::unregistered(&[0]))],
            stage: vec![0; CHAIN * plan.able.inline as usize].into(),
            stride: plan.able.inline as usize,
            sink: Buffers::new(port, 1, 8, Access::empty())?,
            starved: false,
            writes_end_chains: port.record.is(Protocol::Iwarp),
            failure: None,
        })
    }

    /// A send buffer for `len` bytes.
    #[inline(always)]
    pub fn buffer(&mut self, len: usize) -> Option<(u8, u32)> {
        let pool = usize::from(len > self.pools[HIGH].buffer_size());
        let number = self.pools[pool].take();
        self.starved |= number.is_none();
        Some((pool as u8, number?))
    }

    /// Adds the request that `make` builds from an id. The caller has checked for room.
    #[inline(always)]
    pub fn push(
        &mut self,
        to: &mut Connection,
        signal: bool,
        pending: Option<Pending>,
        make: impl FnOnce(u64) -> Work,
    ) {
        let buffer = pending.as_ref().and_then(|pending| pending.buffer);
        let short = buffer.is_some_and(|(pool, _)| self.pools[usize::from(pool)].is_low());
        let (id, signal) = to.sends.take(to.end.serial, signal || short);
        if let Some(pending) = pending {
            to.sends.pending.push_back(Pending { after: to.sends.posted, ..pending });
        }
        self.chain.push(make(id).signalled(signal));
        if self.chain.len() == CHAIN {
            self.post(to);
        }
    }

    #[inline(always)]
    fn post(&mut self, to: &mut Connection) {
        STATS.work_requests.add(self.chain.len());
        // After a failure, a later request would arrive out of turn.
        if self.failure.is_none()
            && let Err(error) = to.end.qp.post(&mut self.chain)
        {
            self.failure = Some(error);
        }
        self.chain.clear();
    }

    /// Posts what is left of the chain. It ends the work on a connection.
    #[inline(always)]
    pub fn flush(&mut self, to: &mut Connection) -> verbs::Result<()> {
        if !self.chain.is_empty() {
            self.post(to);
        }
        if self.failure.is_none() { Ok(()) } else { self.failure.take().map_or(Ok(()), Err) }
    }

    /// Adds a packet made of `parts`, unless it must wait for a credit, a token or a buffer.
    #[inline(always)]
    pub fn packet<const N: usize>(
        &mut self,
        to: &mut Connection,
        what: What,
        parts: [&[u8]; N],
    ) -> bool {
        let len = HEADER + parts.iter().map(|part| part.len()).sum::<usize>();
        let Some((road, size)) = to.road(what, len) else { return false };
        let inline = size <= to.sends.inline;
        let (bytes, sge, pending) = if inline {
            let bytes = &mut self.stage[self.chain.len() * self.stride..][..size];
            let sge = Sge::unregistered(bytes);
            (bytes, sge, None)
        } else {
            let Some(buffer @ (pool, number)) = self.buffer(size) else { return false };
            let (sge, bytes) = self.pools[usize::from(pool)].open(number, size);
            (bytes, sge, Some(Pending { buffer: Some(buffer), ..Pending::NOTHING }))
        };
        let slot = to.compose(road, what, parts, bytes);
        self.push(to, what.kind == kind::FAREWELL, pending, |id| match slot {
            Some((address, rkey)) => Work::write(id, sge, address, rkey).inline(inline),
            None => Work::send(id, sge).inline(inline),
        });
        if slot.is_some() && self.writes_end_chains && !self.chain.is_empty() {
            self.post(to);
        }
        true
    }

    /// Posts a message by itself, if it fits in its request and can leave now. The chain is empty.
    #[inline(always)]
    pub fn at_once(
        &mut self,
        to: &mut Connection,
        label: Label,
        head: &[u8],
        body: &[u8],
    ) -> Option<verbs::Result<()>> {
        let what = What { label: label.to_wire().into(), kind: kind::MESSAGE, head_len: 0 };
        if head.len() > MAX_HEAD {
            return None;
        }
        let len = HEADER + head.len() + body.len();
        // Each road gets code of its own.
        match to.road(what, len)? {
            (Road::Ring, size) => self.post_alone(to, Road::Ring, size, what, [head, body]),
            _ => self.post_alone(to, Road::Send, len, what, [head, body]),
        }
    }

    #[inline(always)]
    fn post_alone(
        &mut self,
        to: &mut Connection,
        road: Road,
        size: usize,
        what: What,
        parts: [&[u8]; 2],
    ) -> Option<verbs::Result<()>> {
        let bytes = self.stage.get_mut(..size).filter(|_| size <= to.sends.inline)?;
        STATS.count_sent(parts[0].len() + parts[1].len());
        STATS.work_requests.add(1);
        let slot = to.compose(road, what, parts, bytes);
        let (id, signal) = to.sends.take(to.end.serial, false);
        self.alone[0].reuse(id, Sge::unregistered(bytes), slot, signal);
        Some(to.end.qp.post(&mut self.alone))
    }

    /// Adds a frame as one packet, if it fits in one and can leave now.
    #[inline(always)]
    pub fn whole(
        &mut self,
        to: &mut Connection,
        shape: Shape,
        label: Label,
        head: &[u8],
        body: &[u8],
    ) -> bool {
        let what = |kind| What { label: label.to_wire().into(), kind, head_len: head.len() as u8 };
        let len = HEADER + head.len() + body.len();
        let sent = match shape {
            Shape::Message => {
                len <= to.packet_size && self.packet(to, what(kind::MESSAGE), [head, body])
            }
            Shape::Bulk => {
                let total = (body.len() as u64).to_le_bytes();
                len + total.len() <= to.packet_size
                    && self.packet(to, what(kind::BULK), [&total, head, body])
            }
        };
        if sent {
            STATS.count_sent(len - HEADER);
        }
        sent
    }

    /// Adds as much of a frame as can leave now, and returns whether that was the rest of it.
    pub fn frame(&mut self, to: &mut Connection, queued: &mut Queued) -> bool {
        let Outgoing { label, shape, ref head, ref body, .. } = queued.frame;
        if shape == Shape::Message && HEADER + queued.frame.size() <= to.packet_size {
            return self.whole(to, shape, label, head, body);
        }
        let total = (body.len() as u64).to_le_bytes();
        while queued.sent != Some(body.len()) {
            let (kind, total, head): (_, &[u8], &[u8]) = match (queued.sent, shape) {
                (Some(_), _) => (kind::MORE, &[], &[]),
                (None, Shape::Message) => (kind::LONG, &total, head),
                (None, Shape::Bulk) => (kind::BULK, &total, head),
            };
            let sent = queued.sent.unwrap_or(0);
            let room = to.packet_size - HEADER - total.len() - head.len();
            let fragment = &body[sent..body.len().min(sent + room)];
            let what = What { label: label.to_wire().into(), kind, head_len: head.len() as u8 };
            if !self.packet(to, what, [total, head, fragment]) {
                return false;
            }
            queued.sent = Some(sent + fragment.len());
        }
        STATS.count_sent(queued.frame.size());
        true
    }
}
