//! Frames between the ranks of a host: sending, and the work of a poll.
//!
//! The [`Upper`] layer gets fragments and bulk frames of its own, claims, and single copies.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ferrule_base::place::Distance;
use ferrule_base::sync::Lock;
use ferrule_base::{Fault, PeerId, ReceiveBuffer, Runtime, Sink, Token};

use super::STATS;
use super::endpoint::{Endpoint, Frame, Queued};
use super::fragment::{Fragment, INLINE, Kind};
use super::layout::View;
use super::receive::Receiver;
use super::single_copy::SingleCopy;
use super::tuning::{CpuProfile, RingWriter};
use super::watch::Watch;
use crate::LONGEST_IN_LINE;

const _: () = assert!(16 + LONGEST_IN_LINE <= INLINE);

/// The label of the upper layer's bulk frames.
pub const UPPER_LABEL: u16 = 0xfff;

/// The layer above a transport. It is called from a poll, with no lock held. Ranks are local ranks.
pub trait Upper {
    fn transport(&self) -> &Transport;

    /// A fragment of [`Kind::Upper`] arrived.
    fn fragment(&self, from: usize, label: u16, prefix: &[u8], body: &[u8], sink: &impl Sink);

    /// A bulk frame with [`UPPER_LABEL`] began to arrive.
    fn place(&self, from: usize, head: &[u8]) -> ReceiveBuffer;

    /// A bulk frame with a body of `len` bytes began to arrive in several fragments.
    fn long_frame_began(&self, from: usize, len: usize);

    /// The rank's process has ended. This is repeated, for what has been started since.
    fn abandon(&self, rank: usize);
}

/// A rank that shares memory with this one, or this one itself.
pub struct Neighbour {
    pub peer: PeerId,
    pub view: View,
    pub single_copy: SingleCopy,
    pub distance: Distance,
}

pub struct Transport {
    /// For each peer id, its local rank, or `u32::MAX`.
    local_ranks: Box<[u32]>,
    senders: Lock<Senders>,
    /// Whether `senders` has work for a poll. It changes only under that lock.
    busy: AtomicBool,
    receiver: Receiver,
    watch: Lock<Watch>,
    /// By local rank, which is the same on every rank.
    pub neighbours: Box<[Neighbour]>,
    pub me: usize,
}

#[derive(Default)]
struct Senders {
    endpoints: Box<[Endpoint]>,
    /// The local ranks with queued frames.
    backlog: Vec<usize>,
    finished: VecDeque<(Token, Result<(), Fault>)>,
    /// The local rank whose ring has a write prefetch planned.
    prefetching: Option<usize>,
}

impl Senders {
    /// Sends what it can to one peer, and returns the number of fragments.
    fn flush(&mut self, rank: usize) -> usize {
        self.endpoints[rank].flush(|token| self.finished.push_back((token, Ok(()))))
    }

    fn has_work(&self) -> bool {
        self.prefetching.is_some() || !self.backlog.is_empty() || !self.finished.is_empty()
    }
}

impl Transport {
    pub fn new(neighbours: Box<[Neighbour]>, me: usize, profile: CpuProfile) -> Self {
        let ranks = neighbours.len();
        let ids = neighbours.iter().map(|each| each.peer.0 as usize + 1).max().unwrap_or(0);
        let mut local_ranks: Box<[u32]> = vec![u32::MAX; ids].into();
        (0..).zip(&neighbours).for_each(|(rank, each)| local_ranks[each.peer.0 as usize] = rank);
        let endpoint = |(rank, each): (usize, &Neighbour)| {
            Endpoint::new(each.view, me as u32, rank == me, ranks, profile)
        };
        let endpoints = neighbours.iter().enumerate().map(endpoint).collect();
        Self {
            local_ranks,
            senders: Lock::new(Senders { endpoints, ..Senders::default() }),
            busy: AtomicBool::new(false),
            receiver: Receiver::new(neighbours[me].view, ranks),
            watch: Lock::new(Watch::new()),
            neighbours,
            me,
        }
    }

    #[inline(always)]
    pub fn local_rank(&self, peer: PeerId) -> Option<usize> {
        let rank = self.local_ranks.get(peer.0 as usize)?;
        (*rank != u32::MAX).then_some(*rank as usize)
    }

    #[inline]
    pub fn with_endpoint<T>(&self, rank: usize, act: impl FnOnce(&mut Endpoint) -> T) -> T {
        act(&mut self.senders.lock().endpoints[rank])
    }

    #[inline(always)]
    pub fn try_send_in_line(&self, peer: PeerId, label: u16, head: &[u8], body: &[u8]) -> bool {
        if !(8..=16).contains(&head.len()) || body.len() > LONGEST_IN_LINE {
            return false;
        }
        let Some(&rank) = self.local_ranks.get(peer.0 as usize) else { return false };
        let Some(mut senders) = self.senders.try_lock() else { return false };
        let Some(endpoint) = senders.endpoints.get_mut(rank as usize) else { return false };
        let Some(ring) = endpoint.open_ring() else { return false };
        let message = Fragment::new(Kind::Message, label, head, body);
        let sent = ring.push_inline_message(message, || self.receiver.polls());
        if sent {
            STATS.count_sent(head.len() + body.len());
        }
        sent
    }

    #[inline(always)]
    pub fn try_send(&self, rank: usize, frame: Frame) -> bool {
        let size = frame.head.len() + frame.body.len();
        let mut senders = self.senders.lock();
        let endpoint = &mut senders.endpoints[rank];
        let sent = endpoint.try_send(frame, self.receiver.polls());
        if sent {
            STATS.count_sent(size);
            if endpoint.ring.as_mut().is_some_and(|ring| ring.plan_prefetch(size)) {
                senders.prefetching = Some(rank);
                self.busy.store(true, Relaxed);
            }
        }
        sent
    }

    pub fn send(&self, rank: usize, frame: Queued) {
        let mut senders = self.senders.lock();
        if frame.label != UPPER_LABEL {
            STATS.count_sent(frame.size());
        }
        let endpoint = &mut senders.endpoints[rank];
        endpoint.count(frame.size());
        endpoint.queue.push_back(frame);
        loop {
            senders.flush(rank);
            let endpoint = &mut senders.endpoints[rank];
            if endpoint.queue.is_empty() {
                break;
            }
            if !endpoint.relieve() {
                STATS.stalls.add(1);
                if !std::mem::replace(&mut endpoint.in_backlog, true) {
                    senders.backlog.push(rank);
                    // This rank may leave MPI before there is room.
                    crate::bell::ring(self.neighbours[self.me].view.bell().futex());
                }
                break;
            }
        }
        self.busy.store(senders.has_work(), Relaxed);
    }

    /// [`send`](Self::send), for a message that passes a full ring and the frames that wait for it.
    pub fn send_ack(&self, rank: usize, frame: Queued) {
        let mut senders = self.senders.lock();
        let endpoint = &mut senders.endpoints[rank];
        if !endpoint.push_ack(Fragment::new(Kind::Message, frame.label, &frame.head, &frame.body)) {
            drop(senders);
            return self.send(rank, frame);
        }
        endpoint.count(frame.size());
        STATS.count_sent(frame.size());
        senders.finished.extend(frame.body.finish().map(|token| (token, Ok(()))));
        self.busy.store(senders.has_work(), Relaxed);
    }

    /// See [`RingWriter::expect_answer`].
    #[inline(always)]
    pub fn expect_answer(&self, rank: usize, len: usize) {
        if let Some(senders) = self.senders.try_lock()
            && let Some(ring) = senders.endpoints.get(rank).and_then(|it| it.ring.as_ref())
        {
            ring.expect_answer(len);
        }
    }

    /// Polls the transport of `upper`.
    #[inline(always)]
    pub fn poll(upper: &impl Upper, sink: &impl Sink) -> usize {
        let this = upper.transport();
        let mut events = this.receiver.poll(upper, sink);
        if this.busy.load(Relaxed) {
            events += this.work_off_backlog(sink);
        }
        if this.receiver.tick() {
            this.keep_house(upper, sink);
        }
        events
    }

    #[cold]
    fn keep_house(&self, upper: &impl Upper, sink: &impl Sink) {
        self.senders.lock().endpoints.iter_mut().for_each(Endpoint::knock);
        if self.receiver.polls().is_multiple_of(4096) {
            self.review_rings();
            self.look_for_losses(upper, sink);
        }
    }

    pub fn is_idle(&self) -> bool {
        !self.busy.load(Relaxed)
    }

    #[inline(never)]
    fn work_off_backlog(&self, sink: &impl Sink) -> usize {
        let mut senders = self.senders.lock();
        let mut events = 0;
        for index in (0..senders.backlog.len()).rev() {
            let rank = senders.backlog[index];
            events += senders.flush(rank);
            if senders.endpoints[rank].queue.is_empty() {
                senders.endpoints[rank].in_backlog = false;
                senders.backlog.swap_remove(index);
            }
        }
        senders.prefetching = senders.prefetching.filter(|&rank| {
            senders.endpoints[rank].ring.as_mut().is_some_and(RingWriter::prefetch_some)
        });
        // Only those that are there now: their callbacks may add more without end.
        for _ in 0..senders.finished.len() {
            let Some((token, outcome)) = senders.finished.pop_front() else { break };
            drop(senders);
            sink.done(token, outcome);
            events += 1;
            senders = self.senders.lock();
        }
        self.busy.store(senders.has_work(), Relaxed);
        events
    }

    #[cold]
    fn review_rings(&self) {
        if self.neighbours.len() > self.neighbours[self.me].view.geometry.rings as usize {
            self.senders.lock().endpoints.iter_mut().for_each(Endpoint::review);
        }
    }

    #[cold]
    fn look_for_losses(&self, upper: &impl Upper, sink: &impl Sink) {
        let Some(watch) = self.watch.lock().if_due(Instant::now()) else { return };
        for (rank, each) in self.neighbours.iter().enumerate() {
            if self.with_endpoint(rank, |it| it.is_lost) || watch.has_vanished(each.view) {
                self.lose(rank, upper, sink);
            }
        }
    }

    /// Reports once that a rank's process has ended, and fails whatever waits for it.
    #[cold]
    pub fn lose(&self, rank: usize, upper: &impl Upper, sink: &impl Sink) {
        let mut senders = self.senders.lock();
        let Senders { endpoints, finished, .. } = &mut *senders;
        let is_new = !std::mem::replace(&mut endpoints[rank].is_lost, true);
        finished.extend(endpoints[rank].abandon().map(|token| (token, Err(Fault::PeerLost))));
        self.busy.store(senders.has_work(), Relaxed);
        drop(senders);
        upper.abandon(rank);
        if is_new {
            sink.lost(self.neighbours[rank].peer, "its process has ended");
        }
    }

    /// Whether a rank has closed in good order, and so will never read again.
    pub fn has_closed(&self, rank: usize) -> bool {
        self.neighbours[rank].view.owner() == 0
    }

    pub fn is_drained(&self) -> bool {
        let senders = self.senders.lock();
        let mut endpoints = senders.endpoints.iter().enumerate();
        endpoints.all(|(rank, endpoint)| endpoint.queue.is_empty() || self.has_closed(rank))
    }

    pub fn dump(&self, runtime: &dyn Runtime, only: Option<PeerId>) -> String {
        let mut text = String::new();
        for (endpoint, each) in self.senders.lock().endpoints.iter_mut().zip(&self.neighbours) {
            let queued = endpoint.queue.len();
            if only.map_or(queued > 0 || endpoint.ring.is_some(), |peer| peer == each.peer) {
                let way = endpoint.ring.as_mut().map_or("its inbox".into(), |ring| {
                    let (unread, kib) = (ring.unread(), ring.extent() >> 10);
                    format!("a ring with {unread} fragments unread, {kib} KiB long")
                });
                let peer = runtime.describe(each.peer);
                writeln!(text, "  shm to {peer}: {way}, {queued} frames queued")
                    .expect("strings grow");
            }
        }
        text
    }
}
