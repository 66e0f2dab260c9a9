//! The link once it has met the ranks of its host: sending, transfers and the work of a poll.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::fmt::Write;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use super::STATS;
use super::direct::{Direct, Way};
use super::layout::View;
use super::outlet::{Frame, Outlet};
use super::piece::{INLINE, Kind, Piece};
use super::pull::{Errand, Gets, Part, Request};
use super::receive::Receiver;
use super::watch::Watch;
use crate::link::{Action, Fault, Host, Outgoing, PeerId, Shape, Sink, Token, Transfer};
use crate::sync::Lock;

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
    /// Whether `gets` has any. It changes only under that lock.
    getting: AtomicBool,
    receiver: Receiver,
    /// Taken before `senders` where both are needed.
    gets: Lock<Gets>,
    /// Taken before `senders`.
    watch: Lock<Watch>,
    /// In the same order on every rank.
    pub neighbours: Box<[Neighbour]>,
    me: usize,
}

struct Senders {
    lanes: Box<[Lane]>,
    /// The places with queued frames or errands.
    backlog: Vec<usize>,
    finished: VecDeque<(Token, Result<(), Fault>)>,
}

struct Lane {
    outlet: Outlet,
    errands: VecDeque<Errand>,
    in_backlog: bool,
    /// The peer left a get to this rank, and has not been seen inside MPI since.
    absent: bool,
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
        while let Some(errand) = lane.errands.front() {
            let (sent, over) = errand.run(&mut lane.outlet);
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
        !self.backlog.is_empty() || !self.finished.is_empty()
    }
}

impl Fabric {
    pub fn new(neighbours: Box<[Neighbour]>, me: usize) -> Self {
        let ranks = neighbours.len();
        let ids = neighbours.iter().map(|each| each.peer.0 as usize + 1).max().unwrap_or(0);
        let mut places: Box<[u32]> = vec![u32::MAX; ids].into();
        (0..).zip(&neighbours).for_each(|(place, each)| places[each.peer.0 as usize] = place);
        let lane = |each: &Neighbour| Lane {
            outlet: Outlet::new(each.view, me as u32, ranks),
            errands: VecDeque::new(),
            in_backlog: false,
            absent: false,
            lost: false,
        };
        let lanes = neighbours.iter().map(lane).collect();
        Self {
            places,
            senders: Lock::new(Senders { lanes, backlog: Vec::new(), finished: VecDeque::new() }),
            busy: AtomicBool::new(false),
            getting: AtomicBool::new(false),
            receiver: Receiver::new(neighbours[me].view, ranks),
            gets: Lock::new(Gets::new(neighbours[me].view, ranks)),
            watch: Lock::new(Watch::new()),
            neighbours,
            me,
        }
    }

    #[inline(always)]
    pub fn place(&self, peer: PeerId) -> Option<usize> {
        self.places.get(peer.0 as usize).filter(|&&place| place != u32::MAX).map(|&it| it as usize)
    }

    #[inline(always)]
    pub fn try_send_in_line(&self, place: usize, label: u16, head: &[u8], body: &[u8]) -> bool {
        if !(8..=16).contains(&head.len()) || body.len() > INLINE - 16 {
            return false;
        }
        let Some(mut senders) = self.senders.try_lock() else { return false };
        let Some(Lane { outlet, .. }) = senders.lanes.get_mut(place) else { return false };
        let Some(ring) = outlet.open_ring() else { return false };
        let sent = ring.push(Piece::new(Kind::Message, label, head, body));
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
        let sent = match outlet.open_ring() {
            Some(ring) if shape == Shape::Message && size <= ring.longest_piece() => {
                ring.push(Piece::new(Kind::Message, label, head, body)) && {
                    ring.expect_more(self.receiver.polls(), size);
                    true
                }
            }
            _ => outlet.try_send(shape, label, head, body),
        };
        if sent {
            STATS.count_sent(size);
        }
        sent
    }

    pub fn send(&self, place: usize, frame: Outgoing) {
        let mut senders = self.senders.lock();
        STATS.count_sent(frame.size());
        let outlet = &mut senders.lanes[place].outlet;
        outlet.earn(frame.size());
        outlet.queue.push_back(frame);
        senders.serve(place);
        STATS.stalls.add(usize::from(!senders.lanes[place].outlet.queue.is_empty()));
        self.busy.store(senders.has_work(), Relaxed);
    }

    pub fn transfer(&self, place: usize, transfer: Transfer) -> Result<(), Transfer> {
        let Transfer { action, local, remote, done, .. } = transfer;
        let direct = &self.neighbours[place].direct;
        let way = match action {
            Action::Get if direct.is_allowed() => Way::Read,
            Action::Put if direct.is_allowed() => Way::Write,
            _ => return Err(transfer),
        };
        let shared = way == Way::Read && place != self.me && self.ask_for_help(place, transfer);
        let outcome = match (!shared).then(|| direct.copy(way, local, remote.address)) {
            None => None,
            Some(Ok(())) => Some(Ok(())),
            Some(Err(error)) if is_bad_buffer(&error) => Some(Err(Fault::BadBuffer)),
            Some(Err(_)) => return Err(transfer),
        };
        let mut senders = self.senders.lock();
        STATS.transfers.add(1);
        STATS.bytes_transferred.add(local.len());
        if let Some(outcome) = outcome {
            STATS.single_copies.add(1);
            senders.finished.push_back((done, outcome));
            self.busy.store(true, Relaxed);
        }
        Ok(())
    }

    fn ask_for_help(&self, place: usize, transfer: Transfer) -> bool {
        let mut gets = self.gets.lock();
        let mut senders = self.senders.lock();
        let lane = &mut senders.lanes[place];
        lane.absent = lane.absent && !lane.outlet.is_read();
        lane.outlet.earn(0);
        let get = (transfer.local, transfer.remote.address, transfer.done);
        let asked = !lane.absent && gets.start(place, get, |request| lane.outlet.push(request));
        self.getting.store(gets.len() > 0, Relaxed);
        asked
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

    /// A peer asks for help with a get.
    pub fn help(&self, place: usize, request: Request) {
        let mut senders = self.senders.lock();
        let lane = &mut senders.lanes[place];
        lane.outlet.earn(request.len());
        lane.errands.extend(Errand::new(request, lane.outlet.view()));
        senders.serve(place);
        self.busy.store(senders.has_work(), Relaxed);
    }

    /// A peer has streamed part of a get.
    pub fn pulled(&self, place: usize, part: Part, data: &[u8], sink: &impl Sink) {
        let mut gets = self.gets.lock();
        let finished = gets.receive(place, part, data);
        self.getting.store(gets.len() > 0, Relaxed);
        drop(gets);
        finished.into_iter().for_each(|(token, outcome)| sink.done(token, outcome));
    }

    #[inline(always)]
    pub fn poll(&self, sink: &impl Sink) -> usize {
        let mut events = self.receiver.poll(self, sink);
        if self.busy.load(Relaxed) {
            events += self.work_off_backlog(sink);
        }
        if self.getting.load(Relaxed) {
            events += self.read_overdue(sink);
        }
        if self.receiver.tick() {
            self.review_rings();
            self.look_for_losses(sink);
        }
        events
    }

    #[inline(never)]
    fn work_off_backlog(&self, sink: &impl Sink) -> usize {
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

    #[inline(never)]
    fn read_overdue(&self, sink: &impl Sink) -> usize {
        let mut shares = Vec::new();
        self.gets.lock().take_overdue(Instant::now(), &mut shares);
        for share in &shares {
            let owner = &self.neighbours[share.owner];
            let outcome =
                owner.direct.copy(Way::Read, share.local, share.address).map_err(|error| {
                    if is_bad_buffer(&error) {
                        return Fault::BadBuffer;
                    }
                    sink.lost(owner.peer, &copy_failure(&error));
                    Fault::PeerLost
                });
            let mut gets = self.gets.lock();
            let finished = gets.finish(share, outcome);
            gets.resume(Instant::now());
            self.getting.store(gets.len() > 0, Relaxed);
            self.senders.lock().lanes[share.owner].absent = true;
            STATS.single_copies.add(1);
            drop(gets);
            finished.into_iter().for_each(|(token, outcome)| sink.done(token, outcome));
        }
        shares.len()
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
        let mut senders = self.senders.lock();
        let Senders { lanes, finished, .. } = &mut *senders;
        for (lane, each) in lanes.iter_mut().zip(&self.neighbours) {
            if !lane.lost && watch.has_vanished(each.view) {
                lane.lost = true;
                newly_lost.push(each.peer);
            }
            if lane.lost {
                lane.errands.clear();
                finished.extend(lane.outlet.abandon().map(|token| (token, Err(Fault::PeerLost))));
            }
        }
        self.busy.store(senders.has_work(), Relaxed);
        drop((senders, watch));
        newly_lost.into_iter().for_each(|peer| sink.lost(peer, "its process has ended"));
    }

    pub fn is_drained(&self) -> bool {
        self.senders.lock().lanes.iter().all(|lane| lane.outlet.queue.is_empty())
    }

    pub fn dump(&self, host: &dyn Host, only: Option<PeerId>) -> String {
        let mut text = format!("  shm: {} gets under way\n", self.gets.lock().len());
        for (lane, each) in self.senders.lock().lanes.iter_mut().zip(&self.neighbours) {
            let in_use = !lane.is_idle() || lane.outlet.ring.is_some();
            if only.map_or(in_use, |peer| peer == each.peer) {
                let way = match &mut lane.outlet.ring {
                    Some(ring) => format!("a ring with {} pieces unread", ring.unread()),
                    None => "its inbox".into(),
                };
                let (queued, errands) = (lane.outlet.queue.len(), lane.errands.len());
                let peer = host.describe(each.peer);
                writeln!(
                    text,
                    "  shm to {peer}: {way}, {queued} frames queued, {errands} gets served"
                )
                .expect("strings grow");
            }
        }
        text
    }
}

fn is_bad_buffer(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}

fn copy_failure(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::ESRCH) => "its process has ended".into(),
        _ => format!(
            "reading its memory was allowed at first and now fails ({error}); \
             set btl_mx_single_copy to 0"
        ),
    }
}
