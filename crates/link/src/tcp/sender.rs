//! The peers, their lanes and what waits to go out. MPI's threads share it with the link's own.
//!
//! A lane with bytes to write is always in `unflushed`. Whoever unlocks the sender with that list
//! grown has made sure that the thread will see to it, in case no poll comes.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use ferrule_base::{Fault, Label, Outgoing, PeerId, PeerMap, ProcName, SendBuffer, Shape};
use ferrule_proto::tcp::frame::{Frame, INTACT};
use ferrule_proto::tcp::lanes::{self, Grade, MIN_PIECE};
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use smallvec::SmallVec;
use socket2::Socket;

use super::STATS;
use super::lane::{Lane, LaneId};
use super::news::{News, Notice};
use super::outbox::{Body, Outbox};
use super::sys::{self, Health};

/// Bodies up to this size are copied if they have to wait, which costs less than a system call of
/// their own.
const COPY_LIMIT: usize = 16 << 10;
/// The most bytes on one lane that are reported complete and not yet written.
const BACKLOG_LIMIT: usize = 256 << 10;

/// Why a peer is to be dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    Connect,
    Bond,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Unused,
    Dialling,
    Connected,
    /// It has finalized, so nothing that is sent to it matters any more.
    Closed,
    Lost,
}

struct Peer {
    name: ProcName,
    state: State,
    /// The lanes in use, the best first. Empty unless connected.
    kept: SmallVec<[LaneId; 2]>,
    /// Holds the frames until there is a lane.
    waiting: Outbox,
    /// The ordered frames so far, and the striped ones among them.
    count: u64,
    striped: u64,
    may_bond: bool,
}

#[derive(Default)]
pub struct Sender {
    peers: Vec<Peer>,
    by_id: PeerMap<usize>,
    by_name: FxHashMap<ProcName, usize>,
    lanes: FxHashMap<LaneId, Lane>,
    last_lane: LaneId,
    unflushed: VecDeque<LaneId>,
    most_lanes: usize,
    /// Counts the polls that followed a send.
    pub polls: u64,
    pub news: News,
}

impl Sender {
    pub fn new(most_lanes: usize) -> Self {
        Self { most_lanes, ..Self::default() }
    }

    fn index(&mut self, name: ProcName) -> usize {
        *self.by_name.entry(name).or_insert_with(|| {
            self.peers.push(Peer {
                name,
                state: State::Unused,
                kept: SmallVec::new(),
                waiting: Outbox::default(),
                count: 0,
                striped: 0,
                may_bond: self.most_lanes > 1,
            });
            self.peers.len() - 1
        })
    }

    #[inline]
    pub fn knows(&self, id: PeerId) -> bool {
        self.by_id.get(id).is_some()
    }

    pub fn introduce(&mut self, id: PeerId, name: ProcName) {
        let index = self.index(name);
        self.by_id.get_or_insert_with(id, || index);
    }

    /// Hands a small frame to a lane with room for it, or does nothing and returns false.
    #[inline(always)]
    pub fn copy(
        &mut self,
        to: PeerId,
        shape: Shape,
        label: Label,
        head: &[u8],
        body: &[u8],
    ) -> bool {
        let Some(peer) = self.by_id.get(to).map(|index| &mut self.peers[*index]) else {
            return false;
        };
        let Some(&id) = peer.kept.first() else { return false };
        let lane = self.lanes.get_mut(&id).expect("a kept lane exists");
        if body.len() > COPY_LIMIT || lane.outbox.backlog() > BACKLOG_LIMIT {
            return false;
        }
        let len = head.len() + body.len();
        peer.count += 1;
        STATS.count_sent(len);
        let finish = |body, outcome| self.news.finish(body, outcome);
        match shape {
            Shape::Message => {
                let frame = Frame::Message { label, len, trailer: false };
                lane.put(frame, [head, body, &[]], self.polls, finish);
            }
            Shape::Bulk => {
                let frame = Frame::Bulk { label, head, len: body.len() as u64 };
                lane.put(frame, [&[], body, &INTACT], self.polls, finish);
            }
        }
        if !lane.outbox.is_empty() && !lane.is_listed {
            self.review(id);
        }
        true
    }

    /// Queues a frame for a peer that was introduced, and says if that calls for a dial.
    pub fn send(&mut self, to: PeerId, frame: Outgoing) -> Option<Goal> {
        let (size, Outgoing { label, shape, background, head, body }) = (frame.size(), frame);
        if body.len() <= COPY_LIMIT && self.copy(to, shape, label, &head, &body) {
            self.news.finish(Body::Whole(body), Ok(()));
            return None;
        }
        let index = *self.by_id.get(to).expect("the peer was introduced");
        let peer = &mut self.peers[index];
        if matches!(peer.state, State::Closed | State::Lost) {
            self.news.finish(Body::Whole(body), peer.outcome_of_unsent());
            return None;
        }
        STATS.count_sent(size);
        peer.count += 1;
        let may_stripe = shape == Shape::Bulk && background && body.len() >= 2 * MIN_PIECE;
        if may_stripe && peer.kept.len() > 1 {
            self.stripe(index, label, &head, body);
            return None;
        }
        let (wire, head) = match shape {
            Shape::Message => (Frame::Message { label, len: size, trailer: true }, &*head),
            Shape::Bulk => (Frame::Bulk { label, head: &head, len: body.len() as u64 }, &[][..]),
        };
        let Some(&id) = peer.kept.first() else {
            STATS.stalls.add(1);
            peer.waiting.lend(wire, head, Body::Whole(body));
            let before = std::mem::replace(&mut peer.state, State::Dialling);
            return (before == State::Unused).then_some(Goal::Connect);
        };
        let bond = may_stripe && std::mem::take(&mut peer.may_bond);
        self.lane(id).outbox.lend(wire, head, Body::Whole(body));
        self.offer(id);
        bond.then_some(Goal::Bond)
    }

    fn stripe(&mut self, index: usize, label: Label, head: &[u8], body: SendBuffer) {
        let peer = &mut self.peers[index];
        let (number, kept) = (peer.count - 1, peer.kept.clone());
        let rate = |id| Health::of(&self.lanes[id].socket).rate(MIN_PIECE);
        let rates: SmallVec<[_; 8]> = kept.iter().map(rate).collect();
        let shares = lanes::shares(body.len(), &rates, peer.striped);
        peer.striped += 1;
        self.lane(kept[0]).outbox.copy(Frame::Striped { label, head, len: body.len() as u64 }, &[]);
        let mut offset = 0;
        for (&id, piece) in kept.iter().zip(Body::stripe(body, shares.into_iter())) {
            let len = piece.len() as u64;
            if len > 0 {
                self.lane(id).outbox.lend(Frame::Piece { number, offset, len }, &[], piece);
            }
            offset += len;
        }
        for id in kept {
            self.flush(id);
        }
    }

    fn lane(&mut self, id: LaneId) -> &mut Lane {
        self.lanes.get_mut(&id).expect("a kept lane exists")
    }

    fn offer(&mut self, id: LaneId) {
        let lane = self.lanes.get_mut(&id).expect("a kept lane exists");
        lane.offer(self.polls, |body, outcome| self.news.finish(body, outcome));
        self.review(id);
    }

    /// Writes what the lane's socket takes, and says whether that was anything.
    pub fn flush(&mut self, id: LaneId) -> bool {
        let Some(lane) = self.lanes.get_mut(&id) else { return false };
        let moved = lane.flush(|body, outcome| self.news.finish(body, outcome));
        self.review(id);
        moved
    }

    /// Flushes up to `most` lanes in turn, and returns how many of them moved.
    pub fn flush_some(&mut self, most: usize) -> usize {
        let mut moved = 0;
        for _ in 0..self.unflushed.len().min(most) {
            let Some(id) = self.unflushed.pop_front() else { break };
            if let Some(lane) = self.lanes.get_mut(&id) {
                lane.is_listed = false;
                moved += usize::from(self.flush(id));
            }
        }
        moved
    }

    #[inline]
    pub fn has_unflushed(&self) -> bool {
        !self.unflushed.is_empty()
    }

    /// The lanes that have bytes to write.
    pub fn unflushed(&self) -> impl Iterator<Item = (LaneId, &Arc<Socket>)> {
        let listed = self.unflushed.iter().filter_map(|id| Some((*id, self.lanes.get(id)?)));
        listed.filter(|(_, lane)| lane.has_work()).map(|(id, lane)| (id, &lane.socket))
    }

    /// Lists a lane that has work, and removes one that is finished.
    fn review(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        if lane.has_work() {
            if !std::mem::replace(&mut lane.is_listed, true) {
                self.unflushed.push_back(id);
            }
        } else if !lane.is_read_out {
            // What the peer sent before it went may still say that it closed in good order.
            if lane.broken.is_some() {
                let _ = lane.socket.shutdown(Shutdown::Read);
            }
        } else if let Some(error) = lane.broken {
            // The peer's process has closed the lane, and its better one tells why.
            if !matches!(error, Errno::PIPE | Errno::CONNRESET) {
                self.fail(id, error);
            }
        } else if lane.is_retired && Health::of(&lane.socket).is_sent() {
            self.lanes.remove(&id);
        }
    }

    /// Takes a proven connection into use.
    pub fn adopt(&mut self, name: ProcName, socket: Socket, grade: Grade) {
        let index = self.index(name);
        let peer = &mut self.peers[index];
        if peer.state == State::Lost {
            return;
        }
        self.last_lane += 1;
        let (id, mut lane) = (self.last_lane, Lane::new(Arc::new(socket), index, grade));
        STATS.connections.add(1);
        let address = lane.address.as_str().into();
        self.news.notices.push_back(Notice::Lane(id, name, lane.socket.clone(), address));
        lane.outbox = std::mem::take(&mut peer.waiting);
        self.lanes.insert(id, lane);
        if peer.state != State::Closed {
            peer.state = State::Connected;
            self.choose_lanes(index, id);
        }
    }

    fn choose_lanes(&mut self, index: usize, new: LaneId) {
        let mut all = std::mem::take(&mut self.peers[index].kept);
        let was_best = all.first().copied();
        all.push(new);
        all.sort_by_key(|id| self.lanes[id].grade.order());
        if was_best.is_some_and(|id| id != all[0]) {
            let count = self.peers[index].count;
            self.lane(all[0]).outbox.copy(Frame::After { count }, &[]);
        }
        let (mut grades, most) = (Vec::new(), self.most_lanes);
        for &id in &all {
            let lane = self.lane(id);
            if lane.grade.adds_to(&grades, most) {
                grades.push(lane.grade);
                self.peers[index].kept.push(id);
            } else {
                lane.outbox.copy(Frame::Retire, &[]);
                lane.is_retired = true;
            }
        }
        for id in all {
            self.flush(id);
        }
    }

    /// The grades of the lanes in use to a peer, or `None` if it needs no more.
    pub fn grades(&mut self, name: ProcName) -> Option<Vec<Grade>> {
        let index = self.index(name);
        let peer = &self.peers[index];
        let is_gone = matches!(peer.state, State::Closed | State::Lost);
        (!is_gone).then(|| peer.kept.iter().map(|id| self.lanes[id].grade).collect())
    }

    /// No path leads to the peer. That is the end of it, unless it has dialled this rank.
    pub fn give_up(&mut self, name: ProcName, cause: String) {
        let index = self.index(name);
        if self.peers[index].state == State::Dialling {
            self.lose(index, cause);
        }
    }

    /// The peer's last frame on a lane has arrived. With `closed` it is finalizing.
    pub fn read_out(&mut self, id: LaneId, closed: bool) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        lane.is_read_out = true;
        let index = lane.peer;
        if closed || self.peers[index].state == State::Closed {
            self.drop_lanes(index, State::Closed);
        }
        self.review(id);
    }

    /// A lane ended before its last frame.
    pub fn fail(&mut self, id: LaneId, error: Errno) {
        let Some(lane) = self.lanes.get(&id) else { return };
        let cause = match lane.broken.filter(|_| error == Errno::PIPE).unwrap_or(error) {
            Errno::PIPE | Errno::CONNRESET => {
                "was closed without MPI_Finalize; look for why that rank ended".into()
            }
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => {
                "has had no answer from that host; check the host and the network, or raise \
                 btl_mx_dead_peer_seconds to outlast longer outages"
                    .into()
            }
            Errno::PROTO => "brought a malformed frame; check the network's hardware".into(),
            other => format!("failed: {}", sys::explain(&other.into())),
        };
        self.lose(lane.peer, format!("the TCP connection to {} {cause}", lane.address));
    }

    fn lose(&mut self, index: usize, cause: String) {
        self.news.notices.push_back(Notice::Lost(self.peers[index].name, cause));
        self.drop_lanes(index, State::Lost);
    }

    /// Stops sending to a peer. The lanes from one that closed stay until they have been read.
    fn drop_lanes(&mut self, index: usize, state: State) {
        let peer = &mut self.peers[index];
        peer.state = state;
        peer.kept.clear();
        let mut unsent: Vec<_> = peer.waiting.abandon().collect();
        self.lanes.retain(|_, lane| {
            if lane.peer == index {
                unsent.extend(lane.outbox.abandon());
            }
            lane.peer != index || (state == State::Closed && !lane.is_read_out)
        });
        unsent.into_iter().for_each(|body| self.news.finish(body, peer.outcome_of_unsent()));
    }

    /// Breaks the lanes whose peer's host has been silent for `limit`, and says if any are left.
    pub fn check_health(&mut self, limit: Duration) -> bool {
        let is_silent = |lane: &Lane| Health::of(&lane.socket).is_silent_for(limit);
        let silent = self.lanes.iter().filter(|(_, lane)| is_silent(lane)).map(|(id, _)| *id);
        for id in silent.collect::<Vec<_>>() {
            self.lanes.entry(id).and_modify(|lane| lane.broken = Some(Errno::TIMEDOUT));
            self.review(id);
        }
        let spent = self.lanes.iter().filter(|(_, lane)| lane.is_retired && lane.is_read_out);
        for id in spent.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.review(id);
        }
        !self.lanes.is_empty()
    }

    pub fn is_drained(&self) -> bool {
        self.unflushed().next().is_none() && self.peers.iter().all(|peer| peer.waiting.is_empty())
    }

    /// Hands over every lane, to be closed.
    pub fn take_lanes(&mut self) -> Vec<Lane> {
        self.peers.iter_mut().for_each(|peer| peer.kept.clear());
        self.lanes.drain().map(|(_, lane)| lane).collect()
    }

    /// A line about each peer in use, or only about one.
    pub fn describe(&self, only: Option<PeerId>) -> Vec<(PeerId, String)> {
        let chosen = self.by_id.iter().filter(|(id, _)| only.is_none_or(|only| only == *id));
        let line = |index: usize| {
            let Peer { state, count, waiting, .. } = &self.peers[index];
            let lanes = self.lanes.values().filter(|lane| lane.peer == index);
            let lanes: String =
                lanes.map(|lane| format!("; lane to {}", lane.describe())).collect();
            format!("{state:?}, {count} frames sent, {} await a lane{lanes}", waiting.lent_bodies())
        };
        chosen.map(|(id, index)| (id, line(*index))).collect()
    }
}

impl Peer {
    fn outcome_of_unsent(&self) -> Result<(), Fault> {
        if self.state == State::Closed { Ok(()) } else { Err(Fault::PeerLost) }
    }
}
