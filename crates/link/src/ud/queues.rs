//! A port's queue pair and its registered buffers, which serve every peer.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use ferrule_base::{Access, Span};

use super::{Config, STATS};
use crate::verbs::{
    self, Abilities, AddressHandle, Buffers, Completion, Completions, Cq, GRH_BYTES, PinError,
    Port, Qp, QpSizes, Receives, Sge, Work,
};

/// The most requests in one post or poll.
const BATCH: usize = 16;
/// The fewest buffers of each kind.
const FEWEST: usize = 4;
/// One port takes this fraction of the locked-memory limit, leaving room for other ports and links.
const SHARE_OF_LIMIT: usize = 4;

/// Where a datagram goes.
pub struct Address {
    pub handle: Arc<AddressHandle>,
    pub qp_number: u32,
    pub qkey: u32,
}

/// A datagram that has arrived, in a buffer that is in no queue until [`Queues::give_back`].
#[derive(Clone, Copy)]
pub struct Packet {
    pub buffer: u32,
    /// Aligned to 8 bytes.
    pub data: Span,
}

impl Packet {
    /// There is none if the receive failed, or its length makes no sense.
    #[inline(always)]
    fn of(completion: &Completion, receives: &Receives) -> Option<Self> {
        let (buffer, len) = (completion.id() as u32, completion.received());
        let whole = completion.status().is_ok().then(|| receives.buffer(buffer))?;
        (GRH_BYTES <= len && len <= whole.len())
            .then(|| Self { buffer, data: whole.take(len).skip(GRH_BYTES) })
    }
}

/// The queue pair comes first, so that it is destroyed before its buffers.
pub struct Queues {
    qp: Qp,
    send_cq: Arc<Cq>,
    receive_cq: Arc<Cq>,
    /// `sends` buffers that are used in turn, and as many to lend.
    buffers: Buffers,
    receive_buffers: Buffers,
    sends: usize,
    /// The sends made so far, and how many may be until more are known to be over.
    started: usize,
    allowed: usize,
    /// The next send buffer.
    slot: usize,
    /// A send asks for a completion if its number has none of these bits.
    unsignalled: usize,
    /// Where every send is signalled, they may complete in any order: those that did so early.
    early: Option<BTreeSet<usize>>,
    unposted: Vec<Work>,
    /// Serves every packet that is posted by itself.
    lone: Work,
    send_batch: Completions,
    /// The last receive completions, of which `unread` are still to be handed out.
    receive_batch: Completions,
    unread: Range<usize>,
    receives: Receives,
    /// Free receives are posted `repost_batch` at a time, and this many are still to come.
    until_repost: usize,
    repost_batch: usize,
    /// Why the queue pair no longer works.
    pub failure: Option<String>,
}

impl Queues {
    /// Takes fewer buffers than asked for if the device, the locked-memory limit or the `budget` of
    /// bytes requires it.
    pub fn new(
        port: &Arc<Port>,
        config: &Config,
        able: Abilities,
        (receives, budget): (usize, usize),
    ) -> Result<Self, String> {
        let most = port.caps.max_qp_wr.min(port.caps.max_cqe) as usize;
        let wish = (2 * config.sd_num.min(most), receives.min(most));
        let (buffers, receive_buffers) =
            pin(port, wish, budget).map_err(|error| error.to_string())?;
        let (sends, receives) = (buffers.count() / 2, receive_buffers.count());
        let open = || -> verbs::Result<_> {
            let (sends, receives) = (sends as u32, receives as u32);
            // SAFETY: the queues and their one queue pair are only used through `&mut self`.
            let cq = |entries| unsafe { Cq::private(port, entries, able.unlocked) };
            let (send_cq, receive_cq) = (cq(sends)?, cq(receives)?);
            let sizes = QpSizes { sends, receives, inline: able.inline, unlocked: able.unlocked };
            let (pkey_index, qkey) = (config.path(port).pkey_index, config.ib_qkey);
            let qp = Qp::datagram(port, &send_cq, &receive_cq, sizes, pkey_index, qkey)?;
            Ok((qp, send_cq, receive_cq))
        };
        let (qp, send_cq, receive_cq) = open().map_err(|error| error.to_string())?;
        STATS.bytes_pinned.add(buffers.pinned() + receive_buffers.pinned());
        let lone = Work::send(0, buffers.sge(0, 1));
        let mut queues = Self {
            qp,
            send_cq,
            receive_cq,
            buffers,
            receive_buffers,
            sends,
            started: 0,
            allowed: sends,
            slot: 0,
            unsignalled: if able.unsignalled { (sends / 4).next_power_of_two() - 1 } else { 0 },
            early: (!able.unsignalled).then(BTreeSet::new),
            unposted: Vec::with_capacity(BATCH),
            lone,
            send_batch: Completions::new(BATCH),
            receive_batch: Completions::new(BATCH),
            unread: 0..0,
            receives: Receives::default(),
            until_repost: 0,
            repost_batch: (receives / 8).clamp(1, BATCH),
            failure: None,
        };
        queues.receives.add(&queues.receive_buffers, receives, u64::from);
        queues.repost();
        queues.failure.take().map_or(Ok(queues), Err)
    }

    pub fn qp_number(&self) -> u32 {
        self.qp.number()
    }

    pub fn sends(&self) -> usize {
        self.sends
    }

    pub fn receives(&self) -> usize {
        self.receives.count()
    }

    /// Buffers that nothing here writes to, and whose packets are sent without a copy.
    pub fn to_lend(&self) -> impl Iterator<Item = Span> {
        (self.sends..2 * self.sends).map(|index| self.buffers.span(index))
    }

    /// The packets that are known to fit the send queue.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.allowed - self.started
    }

    #[inline(always)]
    pub fn has_room(&mut self, packets: usize) -> bool {
        if self.room() < packets {
            self.reap();
        }
        self.room() >= packets
    }

    /// Takes a packet, for which there is room. It leaves at the next [`flush`](Self::flush).
    pub fn send(&mut self, to: &Address, packet: &[u8]) {
        let place = match self.lent_part(packet) {
            Some(part) => Sge::new(part, self.buffers.region().lkey),
            None => self.copy(packet),
        };
        let (id, signalled) = self.start();
        let work = Work::datagram(id, place, &to.handle, to.qp_number, to.qkey);
        self.unposted.push(work.signalled(signalled).inline(self.is_inline(packet)));
        if self.unposted.len() == BATCH {
            self.flush();
        }
    }

    fn lent_part(&self, packet: &[u8]) -> Option<Span> {
        let offset =
            (packet.as_ptr() as u64).checked_sub(self.buffers.span(self.sends).address())?;
        let index = offset as usize / self.buffers.size().next_multiple_of(64);
        (index < self.sends).then(|| self.buffers.span(self.sends + index).take(packet.len()))
    }

    fn copy(&mut self, packet: &[u8]) -> Sge {
        let slot = self.slot;
        self.slot = if slot + 1 == self.sends { 0 } else { slot + 1 };
        self.buffers.bytes_mut(slot)[..packet.len()].copy_from_slice(packet);
        self.buffers.sge(slot, packet.len())
    }

    /// Posts a packet at once, from where it is if it can go inline. Nothing may await a flush.
    #[inline(always)]
    pub fn send_now(&mut self, to: &Address, packet: &[u8]) {
        debug_assert!(self.unposted.is_empty());
        if !self.is_inline(packet) {
            std::hint::cold_path();
            self.send(to, packet);
            return self.flush();
        }
        STATS.work_requests.add(1);
        let (id, signalled) = self.start();
        self.lone.reuse(id, Sge::unregistered(packet), None, signalled);
        self.lone.address(&to.handle, to.qp_number, to.qkey);
        if let Err(error) = self.qp.post(std::slice::from_mut(&mut self.lone)) {
            self.fail(error);
        }
    }

    #[inline(always)]
    fn is_inline(&self, packet: &[u8]) -> bool {
        packet.len() <= self.qp.sizes().inline as usize
    }

    /// The id of the next send, and whether it asks for a completion.
    #[inline(always)]
    fn start(&mut self) -> (u64, bool) {
        self.started += 1;
        (self.started as u64, self.started & self.unsignalled == 0)
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        if !self.unposted.is_empty() {
            self.post();
        }
    }

    fn post(&mut self) {
        STATS.work_requests.add(self.unposted.len());
        if let Err(error) = self.qp.post(&mut self.unposted) {
            self.fail(error);
        }
        self.unposted.clear();
    }

    /// Frees the buffers of finished sends, and notices failed ones.
    #[inline(never)]
    pub fn reap(&mut self) {
        self.flush();
        match self.send_cq.poll(&mut self.send_batch) {
            Ok(done) => match done.iter().map(Completion::status).find(|it| !it.is_ok()) {
                None if let Some(early) = &mut self.early => {
                    early.extend(done.iter().map(|it| it.id() as usize));
                    while early.remove(&(self.allowed - self.sends + 1)) {
                        self.allowed += 1;
                    }
                }
                None => {
                    self.allowed =
                        done.last().map_or(self.allowed, |it| it.id() as usize + self.sends)
                }
                Some(status) => self.fail(status),
            },
            Err(error) => self.fail(error),
        }
    }

    /// From now on every send asks for a completion. Returns how many there have been.
    pub fn start_closing(&mut self) -> usize {
        self.unsignalled = 0;
        self.started
    }

    /// Whether the adapter has sent all that followed the first `earlier` packets, or never will.
    pub fn is_quiet(&mut self, earlier: usize) -> bool {
        self.reap();
        self.started == earlier || self.room() == self.sends || self.failure.is_some()
    }

    /// Looks for new packets, when none is unread. If just one came, this takes it.
    #[inline(always)]
    pub fn fetch(&mut self) -> Option<Packet> {
        match self.receive_cq.poll(&mut self.receive_batch) {
            Ok([only]) if let Some(packet) = Packet::of(only, &self.receives) => {
                return Some(packet);
            }
            Ok(arrived) => self.unread = 0..arrived.len(),
            Err(error) => self.fail(error),
        }
        None
    }

    /// Makes the packet that [`fetch`](Self::fetch) took unread.
    #[inline(always)]
    pub fn put_back(&mut self) {
        self.unread = 0..1;
    }

    #[inline(always)]
    pub fn has_packet(&self) -> bool {
        !self.unread.is_empty()
    }

    #[inline(always)]
    pub fn next_packet(&mut self) -> Option<Packet> {
        let completion = &self.receive_batch[self.unread.next()?];
        let (buffer, status) = (completion.id() as u32, completion.status());
        if !status.is_ok() {
            self.fail(status);
            return None;
        }
        Packet::of(completion, &self.receives).or(Some(Packet { buffer, data: Span::EMPTY }))
    }

    #[inline(always)]
    pub fn give_back(&mut self, buffer: u32) {
        self.receives.free(buffer);
        self.until_repost -= 1;
        if self.until_repost == 0 {
            self.repost();
        }
    }

    /// Spends an idle moment on what would otherwise delay a later message.
    #[inline(always)]
    pub fn tidy(&mut self) {
        if 2 * self.until_repost <= self.repost_batch {
            self.repost();
        }
        if 4 * self.room() < self.sends {
            self.reap();
        }
    }

    #[inline(never)]
    fn repost(&mut self) {
        if let Err(error) = self.qp.restock(&mut self.receives) {
            self.fail(error);
        }
        self.until_repost = self.repost_batch;
    }

    #[cold]
    #[inline(never)]
    pub fn fail(&mut self, cause: impl Display) {
        self.failure.get_or_insert_with(|| cause.to_string());
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        STATS.bytes_pinned.sub(self.buffers.pinned() + self.receive_buffers.pinned());
    }
}

/// Buffers for as many of the wished sends and receives as fit.
fn pin(
    port: &Arc<Port>,
    wish: (usize, usize),
    budget: usize,
) -> Result<(Buffers, Buffers), PinError> {
    let size = GRH_BYTES + port.record.mtu();
    let budget = budget.min(verbs::locked_memory_limit().unwrap_or(usize::MAX) / SHARE_OF_LIMIT);
    let mut room = budget.saturating_sub(verbs::page_size()) / size.next_multiple_of(64);
    let make = |count| Buffers::new(port, count, size, Access::empty());
    loop {
        let (sends, receives) = fit(wish, room);
        match make(sends / 2 * 2).and_then(|first| Ok((first, make(receives)?))) {
            Err(error) if error.is_shortage() && sends + receives > 2 * FEWEST => {
                room = (sends + receives) / 2;
            }
            outcome => return outcome,
        }
    }
}

/// Divides `room` buffers. Receives matter more, since running out of them loses packets.
fn fit((sends, receives): (usize, usize), room: usize) -> (usize, usize) {
    let sends = sends.min((room / 4).max(room.saturating_sub(receives))).max(FEWEST);
    (sends, receives.min(room.saturating_sub(sends)).max(FEWEST))
}

#[cfg(test)]
mod tests {
    use super::fit;

    #[test]
    fn queues_shrink_to_the_room_there_is_but_not_to_nothing() {
        assert_eq!(fit((128, 6000), 10_000), (128, 6000));
        assert_eq!(fit((128, 6000), 400), (100, 300));
        assert_eq!(fit((128, 8), 200), (128, 8));
        assert_eq!(fit((128, 6000), 0), (4, 4));
    }
}
