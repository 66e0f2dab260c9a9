//! How streams begin and end, and how a peer closes or is lost.

use std::sync::Arc;
use std::time::Duration;

use ferrule_base::ProcName;
use ferrule_proto::tcp::frame::{Frame, HEADER};
use ferrule_proto::tcp::handshake::{Claim, Refusal};
use ferrule_proto::tcp::streams::Grade;
use rustix::io::Errno;

use super::{Sender, State};
use crate::tcp::STATS;
use crate::tcp::connection::Connection;
use crate::tcp::notice::{Arrival, Notice};
use crate::tcp::stream::{Stream, StreamId};

/// How long closing waits for a host that is silent, if no more than the farewell is at stake.
pub const LINGER: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 10 });

impl Sender {
    /// Whether a connection with this claim is wanted. `has_dialled` says which end this is.
    pub fn admit(
        &mut self,
        name: ProcName,
        claim: Claim,
        has_dialled: bool,
    ) -> Result<(), Refusal> {
        let index = self.index(name);
        let peer = &self.peers[index];
        if peer.finished.contains(&claim.key(has_dialled)) {
            Err(Refusal::Finished)
        } else if peer.state == State::Lost || peer.verdict.is_some() {
            Err(Refusal::GivenUp)
        } else {
            Ok(())
        }
    }

    /// Takes a proven connection into use. A stream that only the peer knew of, because its first
    /// connection broke during the handshake, begins with a later one.
    pub fn adopt(
        &mut self,
        name: ProcName,
        connection: Connection,
        claim: Claim,
        has_dialled: bool,
    ) {
        if self.admit(name, claim, has_dialled).is_err() {
            return;
        }
        let (index, key) = (self.index(name), claim.key(has_dialled));
        let has_key =
            |id: &StreamId| (self.streams[id].grade.serial, self.streams[id].is_origin) == key;
        let known = self.peers[index].streams.iter().copied().find(has_key);
        let id = known.unwrap_or_else(|| {
            self.last_id += 1;
            let stream = Stream::new(index, claim.grade, key.1, connection.address);
            self.streams.insert(self.last_id, stream);
            self.peers[index].streams.push(self.last_id);
            self.last_id
        });
        let (connection, generation, is_new) =
            (Arc::new(connection), claim.generation, known.is_none());
        STATS.connections.add(1);
        STATS.retransmissions.add(usize::from(!is_new));
        if !self.stream(id).is_read_out {
            self.stream(id).recovery.unread += 1;
            let connection = connection.clone();
            let arrival = Arrival { stream: id, peer: name, connection, generation, is_new };
            self.notices.0.push_back(Notice::Connected(arrival));
        }
        if is_new || generation > self.stream(id).generation {
            self.switch(id, connection, generation);
        } else {
            connection.stop();
        }
        if is_new {
            self.assign(index, id);
        }
        self.flush(id);
    }

    /// Gives a new stream its job.
    fn assign(&mut self, index: usize, id: StreamId) {
        let (has_room, now) = (self.room_for_extra() > 0, self.start.elapsed());
        let peer = &mut self.peers[index];
        let stream = self.streams.get_mut(&id).expect("it was just made");
        if self.is_closing {
            stream.end_with(Frame::Close);
        } else if peer.state == State::Closed {
            // It is only read.
        } else if !stream.grade.is_extra {
            // Nothing is written yet.
            stream.queue = std::mem::take(&mut peer.waiting);
            peer.state = State::Connected;
            self.choose_streams(index, id);
        } else if stream.is_origin && has_room {
            peer.striping.add(id, now);
        } else {
            stream.end_with(Frame::Retire);
        }
    }

    fn choose_streams(&mut self, index: usize, new: StreamId) {
        let mut all = std::mem::take(&mut self.peers[index].kept);
        let was_best = all.first().copied();
        all.push(new);
        all.sort_by_key(|id| self.streams[id].grade.order());
        if was_best.is_some_and(|id| id != all[0]) {
            let count = self.peers[index].count;
            self.stream(all[0]).queue.copy(Frame::After { count }, &[]);
        }
        let (mut grades, most) = (Vec::new(), self.config.most_paths());
        for &id in &all {
            let stream = self.stream(id);
            if stream.grade.adds_to(&grades, most) {
                grades.push(stream.grade);
                self.peers[index].kept.push(id);
            } else {
                stream.end_with(Frame::Retire);
            }
        }
        for id in all {
            self.flush(id);
        }
    }

    /// The grades of the streams in use to a peer, or `None` if it needs no more.
    pub fn grades(&mut self, name: ProcName) -> Option<Vec<Grade>> {
        let index = self.index(name);
        let peer = &self.peers[index];
        let is_gone = matches!(peer.state, State::Closed | State::Lost) || self.is_closing;
        (!is_gone).then(|| peer.kept.iter().map(|id| self.streams[id].grade).collect())
    }

    /// No path leads to the peer. That is the end of it, unless it has dialled this rank.
    pub fn give_up(&mut self, name: ProcName, cause: String) {
        let index = self.index(name);
        if self.peers[index].state == State::Dialling {
            self.lose(index, cause);
        }
    }

    /// The peer's last frame on a stream has arrived. With `closed` it is finalizing.
    pub fn read_out(&mut self, id: StreamId, closed: bool) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        stream.is_read_out = true;
        let index = stream.peer;
        if closed {
            self.stop_sending(index, State::Closed);
        }
        self.peers[index].streams.clone().into_iter().for_each(|id| self.remove_if_over(id));
        self.judge(index);
    }

    pub(super) fn remove_if_over(&mut self, id: StreamId) {
        let Some(stream) = self.streams.get_mut(&id).filter(|it| it.is_read_out) else { return };
        stream.settle(&mut self.notices);
        let peer = &mut self.peers[stream.peer];
        if peer.state == State::Closed || stream.is_retired && stream.is_delivered() {
            peer.finished.insert((stream.grade.serial, stream.is_origin));
            peer.streams.retain(|other| *other != id);
            self.streams.remove(&id);
        }
    }

    /// What arrived on a stream cannot be used.
    pub fn fail(&mut self, id: StreamId, error: Errno) {
        let Some(stream) = self.streams.get(&id) else { return };
        let cause = match error {
            Errno::PROTO => "brought a malformed frame; check the network's hardware".into(),
            Errno::NODATA => "broke, and lost bytes that had been acknowledged; a proxy between \
                              the hosts does that, so let Ferrule's ports bypass it"
                .into(),
            other => format!("failed: {}", crate::tcp::sys::explain(&other.into())),
        };
        self.lose(stream.peer, format!("the TCP connection to {} {cause}", stream.address));
    }

    pub(super) fn lose(&mut self, index: usize, cause: String) {
        let peer = &self.peers[index];
        if self.is_closing && peer.state != State::Closed && self.owes_data(index) {
            let warning = format!("the last messages to it may not have arrived: {cause}");
            self.notices.0.push_back(Notice::Warning(peer.name, warning));
        }
        self.notices.0.push_back(Notice::Lost(peer.name, cause));
        self.stop_sending(index, State::Lost);
        self.peers[index].streams.drain(..).for_each(|id| _ = self.streams.remove(&id));
    }

    /// Whether more than the last frame of each stream is undelivered.
    fn owes_data(&self, index: usize) -> bool {
        let mut queues = self.peers[index].streams.iter().map(|id| &self.streams[id].queue);
        self.borrows_for(index) || queues.any(|it| it.end() - it.acknowledged() > HEADER as u64)
    }

    fn stop_sending(&mut self, index: usize, state: State) {
        let peer = &mut self.peers[index];
        peer.state = state;
        peer.kept.clear();
        let mut unsent: Vec<_> = peer.waiting.abandon().chain(peer.striping.abandon()).collect();
        for id in &peer.streams {
            let stream = self.streams.get_mut(id).expect("a peer's stream exists");
            // The others can still say farewell, which spares a closing peer its doubts.
            if !stream.queue.is_written() || stream.queue.borrowed() > 0 {
                unsent.extend(stream.queue.abandon());
                stream.is_retired = true;
            }
        }
        unsent.into_iter().for_each(|body| self.notices.finish(body, peer.outcome_of_unsent()));
    }

    /// Says farewell on every stream.
    pub fn close(&mut self) {
        self.is_closing = true;
        for index in 0..self.peers.len() {
            // The bodies' owners have stopped waiting, so their memory may be gone.
            if self.borrows_for(index) {
                self.lose(index, "MPI ended before they had left".into());
            }
            self.peers[index].kept.clear();
            self.peers[index].striping.extra.clear();
            for id in self.peers[index].streams.clone() {
                self.streams.entry(id).and_modify(|stream| stream.end_with(Frame::Close));
                self.flush(id);
            }
        }
    }

    /// Whether every peer that has not finalized has all bytes, `waited` after the farewell.
    ///
    /// Bytes that arrive for a closed socket make the kernel reset the connection and discard what
    /// it has not delivered, so the sockets stay open until then.
    pub fn is_closed(&mut self, waited: Duration) -> bool {
        self.streams.values_mut().for_each(|stream| stream.settle(&mut self.notices));
        self.streams.values().all(|stream| {
            stream.is_delivered()
                || self.peers[stream.peer].state == State::Closed
                || waited > LINGER && stream.is_ailing() && !self.owes_data(stream.peer)
        })
    }
}
