//! The peers, their streams and what waits to go out. MPI's threads share it with the helper.
//!
//! A stream with bytes to write is always in `unflushed`. Whoever unlocks the sender with that list
//! grown has made sure that the helper thread will see to it, in case no poll comes.

#![forbid(unsafe_code)]

mod lifecycle;
mod recovery;
mod striping;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use ferrule_base::{Channel, Fault, Label, Outgoing, PeerId, PeerMap, ProcName, Shape};
use ferrule_proto::tcp::frame::{Frame, INTACT};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

#[cfg(test)]
pub use self::lifecycle::LINGER;
pub use self::recovery::{Recovery, SILENCE};
use self::striping::Striping;
use super::body::Body;
use super::connection::Connection;
use super::dial::{Contact, Dial, Goal};
use super::notice::Notices;
use super::queue::SendQueue;
use super::stream::{Caller, Stream, StreamId};
use super::{Config, STATS};

/// Bodies up to this size are copied if they have to wait, which costs less than a system call of
/// their own.
const COPY_LIMIT: usize = 16 << 10;
/// The most copied bytes on one stream that are reported complete and not yet written.
const BACKLOG_LIMIT: usize = 256 << 10;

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
    /// How to dial it, once a poll or a send has looked that up, or why that failed.
    contact: Option<Result<Arc<Contact>, String>>,
    /// All its streams, and those in use on paths of their own, the best first.
    streams: SmallVec<[StreamId; 2]>,
    kept: SmallVec<[StreamId; 2]>,
    /// The serial numbers of the streams that are over, and whether this side was their origin.
    finished: FxHashSet<(u32, bool)>,
    /// Holds the frames until there is a stream.
    waiting: SendQueue,
    /// The ordered frames so far.
    count: u64,
    striping: Striping,
    /// Why it is lost, unless what it sent before says that it has finalized.
    verdict: Option<String>,
}

pub struct Sender {
    config: Config,
    start: Instant,
    peers: Vec<Peer>,
    by_id: PeerMap<usize>,
    by_name: FxHashMap<ProcName, usize>,
    streams: FxHashMap<StreamId, Stream>,
    last_id: u64,
    unflushed: VecDeque<StreamId>,
    /// The streams with a body that is written and not released.
    unsettled: Vec<StreamId>,
    /// The peers whose long transfers are being measured.
    measured: Vec<usize>,
    is_closing: bool,
    /// Counts the polls that followed a send.
    pub polls: u64,
    pub notices: Notices,
    /// For the helper thread to start.
    pub dials: Vec<Dial>,
}

impl Sender {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            start: Instant::now(),
            peers: Vec::new(),
            by_id: PeerMap::new(),
            by_name: FxHashMap::default(),
            streams: FxHashMap::default(),
            last_id: 0,
            unflushed: VecDeque::new(),
            unsettled: Vec::new(),
            measured: Vec::new(),
            is_closing: false,
            polls: 0,
            notices: Notices::default(),
            dials: Vec::new(),
        }
    }

    fn index(&mut self, name: ProcName) -> usize {
        *self.by_name.entry(name).or_insert_with(|| {
            self.peers.push(Peer {
                name,
                state: State::Unused,
                contact: None,
                streams: SmallVec::new(),
                kept: SmallVec::new(),
                finished: FxHashSet::default(),
                waiting: SendQueue::default(),
                count: 0,
                striping: Striping::default(),
                verdict: None,
            });
            self.peers.len() - 1
        })
    }

    #[inline]
    pub fn knows(&self, id: PeerId) -> bool {
        self.by_id.get(id).is_some()
    }

    /// Lets frames be sent to a peer, on streams that it makes.
    pub fn number(&mut self, id: PeerId, name: ProcName) -> usize {
        let index = self.index(name);
        self.by_id.get_or_insert_with(id, || index);
        index
    }

    pub fn introduce(&mut self, id: PeerId, name: ProcName, contact: Result<Contact, String>) {
        let index = self.number(id, name);
        self.peers[index].contact.get_or_insert(contact.map(Arc::new));
        self.resume_all(index);
    }

    fn stream(&mut self, id: StreamId) -> &mut Stream {
        self.streams.get_mut(&id).expect("a peer's stream exists")
    }

    fn dial(&mut self, index: usize, goal: Goal) {
        match &self.peers[index].contact {
            Some(Ok(contact)) => self.dials.push(Dial { contact: contact.clone(), goal }),
            Some(Err(cause)) if matches!(goal, Goal::Connect) => self.lose(index, cause.clone()),
            _ => {}
        }
    }

    /// Hands a small frame to a stream that takes it, or does nothing and returns false.
    #[inline(always)]
    pub fn copy(
        &mut self,
        to: PeerId,
        (shape, label): (Shape, Label),
        [head, body]: [&[u8]; 2],
        caller: Caller,
    ) -> bool {
        let Some(peer) = self.by_id.get(to).map(|index| &mut self.peers[*index]) else {
            return false;
        };
        let Some(&id) = peer.kept.first() else { return false };
        let stream = self.streams.get_mut(&id).expect("a peer's stream exists");
        if body.len() > COPY_LIMIT || stream.queue.backlog() > BACKLOG_LIMIT {
            return false;
        }
        // A one-sided operation is over only when a poll brings its answer.
        let caller = if label.channel == Channel::Rma { Caller::Polls } else { caller };
        let len = head.len() + body.len();
        let (frame, parts) = match shape {
            Shape::Message => (Frame::Message { label, len, trailer: false }, [head, body, &[]]),
            Shape::Bulk => {
                (Frame::Bulk { label, head, len: body.len() as u64 }, [&[], body, &INTACT[..]])
            }
        };
        if !stream.put(frame, parts, self.polls, caller) {
            return false;
        }
        peer.count += 1;
        STATS.count_sent(len);
        let is_in_order = stream.is_listed || stream.queue.is_written();
        if !is_in_order
            || stream.needs_trim()
            || stream.error.is_some()
            || stream.queue.has_written_body()
        {
            self.review(id);
        }
        true
    }

    /// Queues a frame for a peer that was introduced.
    pub fn send(&mut self, to: PeerId, frame: Outgoing, caller: Caller) {
        let (size, Outgoing { label, shape, background, head, body }) = (frame.size(), frame);
        if body.len() <= COPY_LIMIT && self.copy(to, (shape, label), [&head, &body], caller) {
            return self.notices.finish(Body::Whole(body), Ok(()));
        }
        let index = *self.by_id.get(to).expect("the peer was introduced");
        let peer = &mut self.peers[index];
        if matches!(peer.state, State::Closed | State::Lost) {
            return self.notices.finish(Body::Whole(body), peer.outcome_of_unsent());
        }
        STATS.count_sent(size);
        peer.count += 1;
        let (wire, start) = match shape {
            Shape::Message => (Frame::Message { label, len: size, trailer: true }, &*head),
            Shape::Bulk => (Frame::Bulk { label, head: &head, len: body.len() as u64 }, &[][..]),
        };
        let Some(&id) = peer.kept.first() else {
            STATS.stalls.add(1);
            peer.waiting.lend(wire, start, Body::Whole(body));
            if std::mem::replace(&mut peer.state, State::Dialling) == State::Unused {
                self.dial(index, Goal::Connect);
            }
            return;
        };
        if shape == Shape::Bulk && background && self.prefers_fragments(index, body.len()) {
            return self.stripe(index, label, &head, body);
        }
        let polls = self.polls;
        let stream = self.stream(id);
        stream.queue.lend(wire, start, Body::Whole(body));
        stream.offer(polls);
        self.review(id);
    }

    /// Writes what is held back for a peer.
    pub fn end_batch(&mut self, to: PeerId) {
        let polls = self.polls;
        if let Some(&id) = self.by_id.get(to).and_then(|index| self.peers[*index].kept.first())
            && self.stream(id).end_batch(polls)
        {
            self.review(id);
        }
    }

    /// Writes what the stream's socket takes, and says whether that was anything.
    fn flush(&mut self, id: StreamId) -> bool {
        let Some(stream) = self.streams.get_mut(&id) else { return false };
        let moved = stream.flush();
        self.review(id);
        moved
    }

    /// Flushes the streams in turn, but only `most_full` of those whose sockets were full. Returns
    /// how many moved.
    pub fn flush_some(&mut self, mut most_full: usize) -> usize {
        let (mut moved, mut skipped) = (0, Vec::new());
        for _ in 0..self.unflushed.len() {
            let Some(id) = self.unflushed.pop_front() else { break };
            let Some(stream) = self.streams.get_mut(&id) else { continue };
            if stream.is_full && most_full == 0 {
                skipped.push(id);
                continue;
            }
            most_full -= usize::from(stream.is_full);
            stream.is_listed = false;
            stream.end_burst();
            moved += usize::from(self.flush(id));
        }
        skipped.into_iter().rev().for_each(|id| self.unflushed.push_front(id));
        moved
    }

    /// Releases the bodies that have got far enough, and measures long transfers.
    #[inline]
    pub fn settle(&mut self) {
        if !self.measured.is_empty() {
            self.measure();
        }
        self.unsettled.retain(|id| {
            let Some(stream) = self.streams.get_mut(id) else { return false };
            stream.settle(&mut self.notices);
            stream.is_unsettled = stream.queue.has_written_body();
            stream.is_unsettled
        });
    }

    #[inline]
    pub fn has_unflushed(&self) -> bool {
        !self.unflushed.is_empty()
    }

    #[inline]
    pub fn has_unsettled(&self) -> bool {
        !self.unsettled.is_empty()
    }

    /// The connections that have bytes to write.
    pub fn unflushed(&self) -> impl Iterator<Item = &Arc<Connection>> {
        let listed = self.unflushed.iter().filter_map(|id| self.streams.get(id));
        listed.filter(|stream| stream.has_work()).filter_map(|stream| stream.connection.as_ref())
    }

    /// Follows up a write.
    fn review(&mut self, id: StreamId) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        if let Some(error) = stream.error.take() {
            return self.interrupt(id, error);
        }
        if stream.queue.has_written_body() {
            if !std::mem::replace(&mut stream.is_unsettled, true) {
                self.unsettled.push(id);
            }
        } else if stream.needs_trim() {
            stream.settle(&mut self.notices);
        }
        if stream.has_work() && !std::mem::replace(&mut stream.is_listed, true) {
            self.unflushed.push_back(id);
        }
        let index = stream.peer;
        if self.peers[index].striping.has_backlog() {
            self.feed(index);
        }
    }

    pub fn has_closed(&self, peer: PeerId) -> bool {
        self.by_id.get(peer).is_some_and(|&index| self.peers[index].state == State::Closed)
    }

    /// Whether no frame waits for its completion. Closing sees to the rest.
    pub fn is_drained(&mut self) -> bool {
        self.settle();
        (0..self.peers.len()).all(|index| !self.borrows_for(index))
    }

    fn borrows_for(&self, index: usize) -> bool {
        let peer = &self.peers[index];
        peer.waiting.borrowed() > 0
            || peer.striping.has_backlog()
            || peer.streams.iter().any(|id| self.streams[id].queue.borrowed() > 0)
    }

    /// A line about each peer in use, or only about one.
    pub fn describe(&self, only: Option<PeerId>) -> Vec<(PeerId, String)> {
        let chosen = self.by_id.iter().filter(|(id, _)| only.is_none_or(|only| only == *id));
        let line = |index: usize| {
            let Peer { state, count, waiting, streams, .. } = &self.peers[index];
            let describe = |id| format!("; stream to {}", self.streams[id].describe());
            let streams: String = streams.iter().map(describe).collect();
            format!(
                "{state:?}, {count} frames sent, {} await a stream{streams}",
                waiting.borrowed()
            )
        };
        chosen.map(|(id, index)| (id, line(*index))).collect()
    }
}

impl Peer {
    fn outcome_of_unsent(&self) -> Result<(), Fault> {
        if self.state == State::Closed { Ok(()) } else { Err(Fault::PeerLost) }
    }
}
