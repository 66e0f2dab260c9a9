//! Long transfers, which go in fragments: over several streams, and with later frames between.

use std::collections::VecDeque;
use std::time::Duration;

use ferrule_base::{Label, SendBuffer};
use ferrule_proto::tcp::frame::Frame;
use ferrule_proto::tcp::growth::{Growth, Sample};
use ferrule_proto::tcp::streams::{self, MIN_FRAGMENT};
use smallvec::SmallVec;

use super::{COPY_LIMIT, Sender};
use crate::tcp::body::Body;
use crate::tcp::dial::Goal;
use crate::tcp::stream::StreamId;

/// So much is handed to a peer's streams at a time, or twice the least fragment for each. A later
/// frame waits for that, and for what the socket holds.
const SLICE: usize = 1 << 20;
/// Extra streams are given back after this time without a long transfer.
const IDLE: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 5 });
/// The most extra streams that a rank dials, to all its peers together.
const MOST_EXTRA: usize = 32;

type Streams = SmallVec<[StreamId; 8]>;

#[derive(Default)]
pub struct Striping {
    /// What is left of the bodies that are announced, with their frames' numbers.
    backlog: VecDeque<(u64, Body)>,
    /// The streams that share the paths of the kept ones.
    pub extra: Vec<StreamId>,
    slices: u64,
    has_tried_bonding: bool,
    is_measured: bool,
    last_busy: Duration,
    growth: Option<Box<Growth>>,
}

impl Striping {
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn add(&mut self, extra: StreamId, now: Duration) {
        self.extra.push(extra);
        self.last_busy = now;
    }

    /// Returns the bodies that were still to go.
    pub fn abandon(&mut self) -> impl Iterator<Item = Body> {
        self.extra.clear();
        self.backlog.drain(..).map(|(_, body)| body)
    }
}

impl Sender {
    fn in_use(&self, index: usize) -> Streams {
        let peer = &self.peers[index];
        peer.kept.iter().chain(&peer.striping.extra).copied().collect()
    }

    /// Notes a background frame with a body of `len` bytes, and says if it should be striped.
    pub(super) fn prefers_fragments(&mut self, index: usize, len: usize) -> bool {
        let is_long = len >= 2 * MIN_FRAGMENT;
        let striping = &mut self.peers[index].striping;
        if is_long && !std::mem::replace(&mut striping.is_measured, true) {
            self.measured.push(index);
        }
        if is_long
            && !std::mem::replace(&mut striping.has_tried_bonding, true)
            && self.config.most_paths() > 1
        {
            self.dial(index, Goal::Bond);
        }
        let peer = &self.peers[index];
        let must_wait = peer.striping.has_backlog() || self.streams[&peer.kept[0]].is_full;
        len > SLICE
            || is_long && peer.kept.len() + peer.striping.extra.len() > 1
            || must_wait && len > COPY_LIMIT
    }

    pub(super) fn stripe(&mut self, index: usize, label: Label, head: &[u8], body: SendBuffer) {
        let (peer, len) = (&mut self.peers[index], body.len() as u64);
        peer.striping.backlog.push_back((peer.count - 1, Body::Whole(body)));
        let (best, polls) = (peer.kept[0], self.polls);
        self.stream(best).queue.copy(Frame::Striped { label, head, len }, &[]);
        self.feed(index);
        for id in self.in_use(index) {
            // A broken write may have ended the peer.
            if let Some(stream) = self.streams.get_mut(&id) {
                stream.offer(polls);
                self.review(id);
            }
        }
    }

    /// Hands on slices of the backlog until the streams have enough to write.
    pub(super) fn feed(&mut self, index: usize) {
        let used = self.in_use(index);
        let slice = SLICE.max(2 * MIN_FRAGMENT * used.len());
        let unwritten = |id| self.streams[id].queue.end() - self.streams[id].queue.written();
        let mut queued = used.iter().map(unwritten).sum::<u64>() as usize;
        while queued < slice / 2
            && let Some((number, body)) = self.peers[index].striping.backlog.pop_front()
        {
            let len = if body.len() < slice + slice / 2 { body.len() } else { slice };
            let mut rest = Some(body);
            for (&id, len) in used.iter().zip(self.shares(index, len)).filter(|(_, len)| *len > 0) {
                let fragment;
                (fragment, rest) = rest.expect("the shares add up").split(len);
                let (offset, len) = (fragment.offset() as u64, len as u64);
                let stream = self.streams.get_mut(&id).expect("a peer's stream exists");
                stream.queue.lend(Frame::Fragment { number, offset, len }, &[], fragment);
                if stream.has_work() && !std::mem::replace(&mut stream.is_listed, true) {
                    self.unflushed.push_back(id);
                }
            }
            if let Some(rest) = rest {
                self.peers[index].striping.backlog.push_front((number, rest));
            }
            queued += len;
        }
    }

    /// How much of `len` bytes each stream in use gets. An extra one goes by its path's rate.
    fn shares(&mut self, index: usize, len: usize) -> Vec<usize> {
        let peer = &mut self.peers[index];
        let count = peer.kept.len() + peer.striping.extra.len();
        if count == 1 || len < 2 * MIN_FRAGMENT {
            return vec![len];
        }
        let rate = |id: &StreamId| match peer.kept.len() {
            1 => Some(1),
            _ => self.streams[id].connection.as_ref()?.health().rate(MIN_FRAGMENT),
        };
        let mut rates: SmallVec<[_; 8]> = peer.kept.iter().map(rate).collect();
        for extra in &peer.striping.extra {
            let shares_path = |id| self.streams[id].address == self.streams[extra].address;
            rates.push(rates[peer.kept.iter().position(shares_path).unwrap_or(0)]);
        }
        peer.striping.slices += 1;
        streams::shares(len, &rates, peer.striping.slices - 1)
    }

    /// Adds or gives back extra streams, by how the long transfers under way fare.
    pub(super) fn measure(&mut self) {
        let now = self.start.elapsed();
        let mut measured = std::mem::take(&mut self.measured);
        measured.retain(|&index| {
            let is_busy = self.borrows_for(index);
            let striping = &mut self.peers[index].striping;
            (striping.is_measured, striping.last_busy) = (is_busy, now);
            if self.config.max_streams > 1
                && striping.growth.get_or_insert_default().is_due(now)
                && let Some(sample) = self.sample(index, now)
                && let Some(growth) = &mut self.peers[index].striping.growth
                && let Some(wanted) = growth.observe(sample, self.config.max_streams)
            {
                self.resize(index, wanted);
            }
            is_busy
        });
        self.measured = measured;
    }

    fn sample(&self, index: usize, now: Duration) -> Option<Sample> {
        let used = self.in_use(index);
        let mut sample =
            Sample { now, streams: used.len(), is_backlogged: true, ..Sample::default() };
        for id in &used {
            self.streams[id].connection.as_ref()?.health().add_to(&mut sample);
        }
        (!used.is_empty()).then_some(sample)
    }

    /// Moves towards `wanted` streams in all.
    fn resize(&mut self, index: usize, wanted: usize) {
        let room = self.room_for_extra();
        let peer = &mut self.peers[index];
        let (kept, extra) = (peer.kept.clone(), &mut peer.striping.extra);
        let wanted = wanted.saturating_sub(kept.len());
        let added = (extra.len()..wanted).take(room);
        for id in extra.split_off(wanted.min(extra.len())) {
            self.stream(id).end_with(Frame::Retire);
            self.flush(id);
        }
        for place in added {
            self.dial(index, Goal::Extra(self.streams[&kept[place % kept.len()]].address));
        }
    }

    pub(super) fn room_for_extra(&self) -> usize {
        MOST_EXTRA.saturating_sub(self.peers.iter().map(|peer| peer.striping.extra.len()).sum())
    }

    pub(super) fn retire_idle_streams(&mut self) {
        let now = self.start.elapsed();
        for index in 0..self.peers.len() {
            let striping = &self.peers[index].striping;
            if !striping.extra.is_empty()
                && now > striping.last_busy + IDLE
                && !self.borrows_for(index)
            {
                self.peers[index].striping.growth = None;
                self.resize(index, 0);
            }
        }
    }
}
