//! The link once it has met the ranks of its host: sending, and the work of a poll.

#![forbid(unsafe_code)]

mod offers;
mod transfers;

use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ferrule_base::sync::Lock;
use ferrule_base::{Fault, Outgoing, PeerId, Runtime, Shape, Sink};

use super::STATS;
use super::assist::{self, Assist};
use super::direct::Direct;
use super::errand::Errand;
use super::layout::View;
use super::outlet::{Frame, LEAST_PART, Outlet};
use super::pending::{Finished, Pending};
use super::piece::{INLINE, Kind, Piece};
use super::processor::Habits;
use super::receive::Receiver;
use super::ring::{LONGEST_PREFETCH, Producer};
use super::watch::Watch;

/// A rank that shares memory with this one, or this one itself.
pub struct Neighbour {
    pub peer: PeerId,
    pub view: View,
    pub direct: Direct,
}

pub struct Fabric {
    /// For each peer id, its place in `neighbours`, or `u32::MAX`.
    places: Box<[u32]>,
    senders: Lock<Senders>,
    /// Whether `senders` has work for a poll. It changes only under that lock.
    busy: AtomicBool,
    /// Whether `pending` has any. It changes only under that lock.
    transferring: AtomicBool,
    receiver: Receiver,
    /// Taken before `senders` where both are needed.
    pending: Lock<Pending>,
    /// Taken before the other two.
    watch: Lock<Watch>,
    /// In the same order on every rank.
    pub neighbours: Box<[Neighbour]>,
    me: usize,
    habits: Habits,
}

#[derive(Default)]
struct Senders {
    lanes: Box<[Lane]>,
    /// The places with queued frames or errands.
    backlog: Vec<usize>,
    /// The transfers of others that this rank helps with, and their origins' places.
    assists: VecDeque<(usize, Assist)>,
    finished: VecDeque<Finished>,
    /// The place whose ring is being readied for another frame like its last.
    readying: Option<usize>,
}

struct Lane {
    outlet: Outlet,
    errands: VecDeque<Errand>,
    in_backlog: bool,
    /// The peer left a transfer to this rank, and has not been seen inside MPI since.
    absent: bool,
    /// The peer has asked for long bodies to be offered.
    wants_offers: bool,
    /// This rank has asked the same of the peer.
    invited: bool,
    /// The peer's process has ended, and the sink has been told.
    lost: bool,
}

impl Lane {
    fn is_idle(&self) -> bool {
        self.outlet.queue.is_empty() && self.errands.is_empty()
    }
}

impl Senders {
    /// Sends what it can to one peer, and returns the number of pieces.
    fn serve(&mut self, place: usize) -> usize {
        let lane = &mut self.lanes[place];
        let mut pieces = lane.outlet.flush(|token| self.finished.push_back((token, Ok(()))));
        while let Some(errand) = lane.errands.front_mut() {
            let (sent, over) = errand.run(&mut lane.outlet, None);
            pieces += sent;
            if !over {
                break;
            }
            lane.errands.pop_front();
        }
        if !lane.is_idle() && !std::mem::replace(&mut lane.in_backlog, true) {
            self.backlog.push(place);
        }
        pieces
    }

    fn has_work(&self) -> bool {
        self.readying.is_some()
            || !self.backlog.is_empty()
            || !self.assists.is_empty()
            || !self.finished.is_empty()
    }
}

impl Fabric {
    pub fn new(neighbours: Box<[Neighbour]>, me: usize, habits: Habits) -> Self {
        let ranks = neighbours.len();
        let ids = neighbours.iter().map(|each| each.peer.0 as usize + 1).max().unwrap_or(0);
        let mut places: Box<[u32]> = vec![u32::MAX; ids].into();
        (0..).zip(&neighbours).for_each(|(place, each)| places[each.peer.0 as usize] = place);
        let lane = |(place, each): (usize, &Neighbour)| Lane {
            outlet: Outlet::new(each.view, me as u32, place == me, ranks, habits),
            errands: VecDeque::new(),
            in_backlog: false,
            absent: false,
            wants_offers: false,
            invited: false,
            lost: false,
        };
        let lanes = neighbours.iter().enumerate().map(lane).collect();
        Self {
            places,
            senders: Lock::new(Senders { lanes, ..Senders::default() }),
            busy: AtomicBool::new(false),
            transferring: AtomicBool::new(false),
            receiver: Receiver::new(neighbours[me].view, ranks),
            pending: Lock::new(Pending::new(neighbours[me].view, ranks)),
            watch: Lock::new(Watch::new()),
            neighbours,
            me,
            habits,
        }
    }

    #[inline(always)]
    pub fn place(&self, peer: PeerId) -> Option<usize> {
        self.places.get(peer.0 as usize).filter(|&&place| place != u32::MAX).map(|&it| it as usize)
    }

    #[inline(always)]
    pub fn try_send_in_line(&self, peer: PeerId, label: u16, head: &[u8], body: &[u8]) -> bool {
        if !(8..=16).contains(&head.len()) || body.len() > INLINE - 16 {
            return false;
        }
        let Some(&place) = self.places.get(peer.0 as usize) else { return false };
        let Some(mut senders) = self.senders.try_lock() else { return false };
        let Some(Lane { outlet, .. }) = senders.lanes.get_mut(place as usize) else { return false };
        let Some(ring) = outlet.open_ring() else { return false };
        let sent = ring.push_short(Piece::new(Kind::Message, label, head, body));
        if sent {
            ring.expect_more(self.receiver.polls(), 0);
            STATS.count_sent(head.len() + body.len());
        }
        sent
    }

    #[inline(always)]
    pub fn try_send(&self, place: usize, frame: Frame) -> bool {
        let Frame { shape, label, head, body } = frame;
        let size = head.len() + body.len();
        let mut senders = self.senders.lock();
        let outlet = &mut senders.lanes[place].outlet;
        let (mut ring, moment) = (outlet.open_ring(), self.receiver.polls());
        if let Some(ring) = &mut ring
            && !self.habits.slow_lines
        {
            ring.space_unless_in_burst(moment);
        }
        let sent = match ring {
            Some(ring) if shape == Shape::Message && size <= ring.longest_piece() => {
                ring.push(Piece::new(Kind::Message, label, head, body)) && {
                    ring.expect_more(moment, size);
                    outlet.earn(size);
                    true
                }
            }
            Some(ring) if self.habits.wants_short_parts(size) => {
                // Parts only shorten the way of a lone frame. A burst does better as messages.
                let declines = shape == Shape::Bulk && ring.is_in_burst(moment);
                !(declines && size <= ring.longest_piece())
                    && outlet.try_send(shape, label, head, body)
            }
            // A frame that would be one piece anyway is handled faster as a message.
            Some(ring) if body.len() <= LEAST_PART && size <= ring.longest_piece() => false,
            Some(ring) => {
                ring.is_in_burst(moment);
                outlet.try_send(shape, label, head, body)
            }
            None => outlet.try_send(shape, label, head, body),
        };
        if sent {
            STATS.count_sent(size);
            if size > LONGEST_PREFETCH {
                self.start_readying(&mut senders, place, size);
            }
        }
        sent
    }

    /// Has the next polls take over the lines for `size` more bytes, where that pays.
    #[inline(never)]
    fn start_readying(&self, senders: &mut Senders, place: usize, size: usize) {
        if let Some(ring) = &mut senders.lanes[place].outlet.ring
            && (self.habits.slow_lines || size < assist::SHORTEST && ring.spaces(size))
        {
            ring.want_ready(size);
            senders.readying = Some(place);
            self.busy.store(true, Relaxed);
        }
    }

    pub fn send(&self, place: usize, frame: Outgoing) {
        let Some(frame) = self.offer(place, frame) else { return };
        let mut senders = self.senders.lock();
        STATS.count_sent(frame.size());
        let outlet = &mut senders.lanes[place].outlet;
        outlet.earn(frame.size());
        outlet.queue.push_back(frame);
        let stalled = loop {
            senders.serve(place);
            let outlet = &mut senders.lanes[place].outlet;
            if outlet.queue.is_empty() || !outlet.relieve() {
                break !outlet.queue.is_empty();
            }
        };
        STATS.stalls.add(stalled.into());
        self.busy.store(senders.has_work(), Relaxed);
    }

    /// A lone message is often answered at once, and with as much. Asking for the answer's lines
    /// now lets them travel while the layers above are still at work.
    #[inline(always)]
    pub fn expect_answer(&self, place: usize, len: usize) {
        if let Some(senders) = self.senders.try_lock()
            && let Some(ring) = senders.lanes.get(place).and_then(|lane| lane.outlet.ring.as_ref())
        {
            ring.expect(0, len);
        }
    }

    #[inline(always)]
    pub fn poll(&self, sink: &impl Sink) -> usize {
        let mut events = self.receiver.poll(self, sink);
        let copied = if self.transferring.load(Relaxed) { self.advance_transfers(sink) } else { 0 };
        events += copied;
        if self.busy.load(Relaxed) {
            events += self.work_off_backlog(copied == 0, sink);
        }
        if self.receiver.tick() {
            self.review_rings();
            self.look_for_losses(sink);
        }
        events
    }

    /// A rank assists only if it `has_time`: where both have copying to do, each is best at its own.
    #[inline(never)]
    fn work_off_backlog(&self, has_time: bool, sink: &impl Sink) -> usize {
        let mut senders = self.senders.lock();
        let mut events = 0;
        for index in (0..senders.backlog.len()).rev() {
            let place = senders.backlog[index];
            events += senders.serve(place);
            if senders.lanes[place].is_idle() {
                senders.lanes[place].in_backlog = false;
                senders.backlog.swap_remove(index);
            }
        }
        senders.readying = senders.readying.filter(|&place| {
            senders.lanes[place].outlet.ring.as_mut().is_some_and(Producer::ready_some)
        });
        let is_over = |&mut (place, assist): &mut (usize, Assist)| {
            !assist.is_needed(self.neighbours[place].view)
        };
        while senders.assists.pop_front_if(is_over).is_some() {}
        if has_time && let Some(assist) = senders.assists.pop_front() {
            drop(senders);
            let has_more = self.copy_for(assist);
            senders = self.senders.lock();
            if has_more {
                senders.assists.push_front(assist);
            }
            events += 1;
        }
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
            let mut senders = self.senders.lock();
            senders
                .lanes
                .iter_mut()
                .filter(|lane| lane.is_idle())
                .for_each(|it| it.outlet.review());
        }
    }

    /// Reports each vanished neighbour once, and fails whatever has been queued for it since.
    #[cold]
    fn look_for_losses(&self, sink: &impl Sink) {
        let mut watch = self.watch.lock();
        if !watch.is_due(Instant::now()) {
            return;
        }
        let mut newly_lost = Vec::new();
        let (mut pending, mut senders) = (self.pending.lock(), self.senders.lock());
        let Senders { lanes, finished, .. } = &mut *senders;
        for (place, (lane, each)) in lanes.iter_mut().zip(&self.neighbours).enumerate() {
            if !lane.lost && watch.has_vanished(each.view) {
                lane.lost = true;
                newly_lost.push(each.peer);
            }
            if lane.lost {
                lane.errands.clear();
                pending.abandon(place, finished);
                finished.extend(lane.outlet.abandon().map(|token| (token, Err(Fault::PeerLost))));
            }
        }
        self.busy.store(senders.has_work(), Relaxed);
        drop((senders, pending, watch));
        newly_lost.into_iter().for_each(|peer| sink.lost(peer, "its process has ended"));
    }

    pub fn is_drained(&self) -> bool {
        !self.transferring.load(Relaxed)
            && self.senders.lock().lanes.iter().all(|lane| lane.outlet.queue.is_empty())
    }

    pub fn dump(&self, runtime: &dyn Runtime, only: Option<PeerId>) -> String {
        let mut text = format!("  shm: {} puts and gets under way\n", self.pending.lock().len());
        for (lane, each) in self.senders.lock().lanes.iter_mut().zip(&self.neighbours) {
            let in_use = !lane.is_idle() || lane.outlet.ring.is_some();
            if only.map_or(in_use, |peer| peer == each.peer) {
                let way = match &mut lane.outlet.ring {
                    Some(ring) => {
                        let kib = ring.extent() >> 10;
                        format!("a ring with {} pieces unread, {kib} KiB long", ring.unread())
                    }
                    None => "its inbox".into(),
                };
                let (queued, errands) = (lane.outlet.queue.len(), lane.errands.len());
                let peer = runtime.describe(each.peer);
                writeln!(
                    text,
                    "  shm to {peer}: {way}, {queued} frames queued, {errands} transfers streaming"
                )
                .expect("strings grow");
            }
        }
        text
    }
}
