//! Streams whose connections break or fall silent: when to dial again, and when to give up.
//!
//! [`ferrule_proto::tcp::resume`] has the protocol. A peer is lost in two steps. A verdict stops its
//! connections; it takes effect once they are read out, as they may end in a farewell.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferrule_proto::tcp::resume::Generation;
use rustix::io::Errno;

use super::{Sender, State};
use crate::tcp::connection::Connection;
use crate::tcp::dial::{Goal, Reason, Resume};
use crate::tcp::notice::Notice;
use crate::tcp::stream::{Stream, StreamId};

/// A connection that has been silent for so long is replaced, if another can be made.
pub const SILENCE: Duration = Duration::from_secs(2);
/// No network's MTU is lower.
const SHORT_PACKET: u64 = 1000;
/// After so many connections that answered a handshake and delivered no long packet, the MTU is
/// the suspect.
const BARREN: usize = 2;

const NO_ANSWER: &str = "has had no answer from that host; check the host and the network, or \
                         raise btl_mx_dead_peer_seconds to outlast longer outages";
const MTU: &str = "passes short packets and loses long ones; give the hosts and the switches \
                   between them the same MTU, or set net.ipv4.tcp_mtu_probing to 1";

#[derive(Default)]
pub struct Recovery {
    /// Where the origin first dialled, and returns to when it can.
    home: Option<IpAddr>,
    /// The highest count of a generation so far, proven or not.
    count: u32,
    /// The connections that the receiving side has not finished with.
    pub unread: usize,
    /// Why the last connection broke.
    cause: Option<Errno>,
    /// The ticket and reason of the dial under way.
    dial: Option<(u64, Reason)>,
    /// The offset at which the connection began, and whether it has fallen silent yet.
    start: u64,
    has_stalled: bool,
    /// The connections in a row that fell silent at their first long packet.
    barren: usize,
}

impl Stream {
    /// Whether it is broken or silent.
    pub fn is_ailing(&self) -> bool {
        self.connection.as_ref().is_none_or(|it| it.health().is_silent_for(SILENCE))
    }

    fn blame(&self, cause: &str) -> String {
        format!("the TCP connection to {} {cause}", self.address)
    }
}

impl Sender {
    /// Goes on over a newer connection.
    pub(super) fn switch(
        &mut self,
        id: StreamId,
        connection: Arc<Connection>,
        generation: Generation,
    ) {
        self.detach(id);
        let stream = self.stream(id);
        let (recovery, start) = (&mut stream.recovery, stream.queue.acknowledged());
        if stream.is_origin && generation == Generation::FIRST {
            recovery.home = Some(connection.address);
        }
        recovery.count = recovery.count.max(generation.count);
        (recovery.cause, recovery.dial) = (None, None);
        (recovery.start, recovery.has_stalled) = (start, false);
        let said = connection.say(&generation.preamble(start));
        (stream.address, stream.generation) = (connection.address, generation);
        (stream.connection, stream.is_full) = (Some(connection), false);
        said.unwrap_or_else(|error| self.interrupt(id, error));
    }

    fn detach(&mut self, id: StreamId) {
        let stream = self.streams.get_mut(&id).expect("a peer's stream exists");
        stream.settle(&mut self.notices);
        stream.queue.rewind();
        stream.connection.take().inspect(|old| old.stop());
    }

    /// The stream's connection has broken.
    pub(super) fn interrupt(&mut self, id: StreamId, error: Errno) {
        self.detach(id);
        let stream = self.stream(id);
        (stream.recovery.cause, stream.recovery.dial, stream.is_full) = (Some(error), None, true);
        self.remove_if_over(id);
        self.resume(id);
    }

    /// The receiving side has finished with a connection, which ended by itself if with an error.
    pub fn spend(&mut self, id: StreamId, generation: Generation, error: Option<Errno>) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        stream.recovery.unread -= 1;
        let index = stream.peer;
        if let Some(error) =
            error.filter(|_| generation == stream.generation && stream.connection.is_some())
        {
            self.interrupt(id, error);
        }
        self.judge(index);
    }

    /// Breaks every connection under the link's feet.
    #[cfg(test)]
    pub fn sabotage(&self) {
        self.streams.values().flat_map(|stream| &stream.connection).for_each(|it| it.stop());
    }

    pub(super) fn resume_all(&mut self, index: usize) {
        self.peers[index].streams.clone().into_iter().for_each(|id| self.resume(id));
    }

    /// Dials for a stream that is broken, unless that is under way.
    fn resume(&mut self, id: StreamId) {
        let Some(stream) = self.streams.get(&id) else { return };
        let Some(cause) = stream.recovery.cause else { return };
        // A kernel that gave up has already waited, and one that closes in good order has its reason.
        let has_waited = matches!(cause, Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH);
        let patience = if has_waited { Duration::ZERO } else { self.config.dead_time() };
        let refusals = if cause == Errno::PIPE || self.is_closing { 1 } else { 3 };
        if let Some(Err(why)) = &self.peers[stream.peer].contact {
            self.condemn(stream.peer, stream.blame(&format!("broke, and {why}")));
        } else {
            self.redial(id, Reason::Broken { patience, refusals });
        }
    }

    fn redial(&mut self, id: StreamId, reason: Reason) {
        let stream = self.streams.get_mut(&id).expect("a peer's stream exists");
        let (index, peer) = (stream.peer, &self.peers[stream.peer]);
        if stream.recovery.dial.is_some() || peer.contact.is_none() || peer.verdict.is_some() {
            return;
        }
        self.last_id += 1;
        stream.recovery.dial = Some((self.last_id, reason));
        let address =
            stream.recovery.home.filter(|_| reason == Reason::Home).unwrap_or(stream.address);
        let resume =
            Resume { stream: id, ticket: self.last_id, grade: stream.grade, reason, address };
        self.dial(index, Goal::Resume(resume));
    }

    fn dialling(&mut self, resume: &Resume) -> Option<&mut Stream> {
        let stream = self.streams.get_mut(&resume.stream)?;
        stream.recovery.dial.is_some_and(|(ticket, _)| ticket == resume.ticket).then_some(stream)
    }

    pub fn still_needs(&mut self, resume: &Resume) -> bool {
        self.dialling(resume).is_some()
    }

    /// The generation of a new connection, if it is still needed.
    pub fn next_generation(&mut self, resume: &Resume) -> Option<Generation> {
        let stream = self.dialling(resume)?;
        stream.recovery.count += 1;
        Some(Generation { count: stream.recovery.count, by_origin: stream.is_origin })
    }

    /// No connection could be made. `refusal` is how the peer's host said no, if it did.
    pub fn give_up_resuming(&mut self, resume: &Resume, refusal: Option<&str>) {
        let Some(stream) = self.dialling(resume) else { return };
        stream.recovery.dial = None;
        if stream.connection.is_none() {
            let closed = |why| {
                format!("was closed without MPI_Finalize ({why}); look for why that rank ended")
            };
            let (index, cause) =
                (stream.peer, stream.blame(&refusal.map_or(NO_ANSWER.into(), closed)));
            self.condemn(index, cause);
        }
    }

    /// The peer has read all of the stream, and forgotten it.
    pub fn finish_resuming(&mut self, resume: &Resume) {
        let Some(stream) = self.dialling(resume).filter(|stream| stream.is_retired) else {
            return self.give_up_resuming(resume, Some("it has forgotten the connection"));
        };
        (stream.recovery.dial, stream.recovery.cause) = (None, None);
        stream.connection.take().inspect(|old| old.stop());
        for body in stream.queue.abandon() {
            self.notices.finish(body, Ok(()));
        }
        self.remove_if_over(resume.stream);
    }

    fn condemn(&mut self, index: usize, cause: String) {
        self.peers[index].verdict.get_or_insert(cause);
        for id in self.peers[index].streams.clone() {
            self.detach(id);
            self.stream(id).recovery.dial = None;
        }
        self.judge(index);
    }

    /// Carries out a verdict, once no farewell can come.
    pub(super) fn judge(&mut self, index: usize) {
        let peer = &self.peers[index];
        let Some(verdict) = &peer.verdict else { return };
        let mut open = peer.streams.iter().map(|id| &self.streams[id]).filter(|it| !it.is_read_out);
        let is_lost = match open.clone().next() {
            Some(_) => open.any(|stream| stream.recovery.unread == 0),
            None => !matches!(peer.state, State::Closed | State::Lost),
        };
        if is_lost {
            self.lose(index, verdict.clone());
        }
    }

    /// Looks at the streams that have something outstanding, or at `all`. Says if there are any.
    pub fn check_health(&mut self, all: bool) -> bool {
        let is_suspect = |it: &Stream| {
            let is_away = it.recovery.home.is_some_and(|home| home != it.address);
            !it.is_delivered() || it.is_retired || is_away || it.recovery.dial.is_some()
        };
        let chosen = self.streams.iter().filter(|(_, stream)| all || is_suspect(stream));
        for id in chosen.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.check_stream(id);
            self.remove_if_over(id);
        }
        self.retire_idle_streams();
        !self.streams.is_empty()
    }

    fn check_stream(&mut self, id: StreamId) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        stream.settle(&mut self.notices);
        stream.queue.shrink();
        let Some(connection) = &stream.connection else { return };
        let (health, index) = (connection.health(), stream.peer);
        if health.is_silent_for(self.config.dead_time()) {
            let cause =
                stream.blame(if stream.recovery.barren >= BARREN { MTU } else { NO_ANSWER });
            self.condemn(index, cause);
        } else if health.is_over() {
            let error = connection.socket.take_error().ok().flatten();
            self.interrupt(
                id,
                error.and_then(|it| Errno::from_io_error(&it)).unwrap_or(Errno::CONNRESET),
            );
        } else if health.is_silent_for(SILENCE) {
            self.note_silence(id);
        } else {
            let recovery = &mut stream.recovery;
            recovery.dial.take_if(|(_, reason)| *reason == Reason::Silent);
            let is_away = recovery.home.is_some_and(|home| home != stream.address);
            if is_away && recovery.barren < BARREN && !stream.is_retired {
                self.redial(id, Reason::Home);
            }
        }
    }

    fn note_silence(&mut self, id: StreamId) {
        let stream = self.streams.get_mut(&id).expect("a peer's stream exists");
        let (peer, recovery, queue) =
            (&self.peers[stream.peer], &mut stream.recovery, &stream.queue);
        if !std::mem::replace(&mut recovery.has_stalled, true) {
            let is_barren = stream.generation != Generation::FIRST
                && queue.acknowledged() - recovery.start < SHORT_PACKET
                && queue.written() - queue.acknowledged() > SHORT_PACKET;
            recovery.barren = if is_barren { recovery.barren + 1 } else { 0 };
            if recovery.barren == BARREN {
                self.notices.0.push_back(Notice::Warning(peer.name, stream.blame(MTU)));
            }
        }
        let paths =
            peer.contact.iter().flatten().map(|contact| contact.plan.paths.len()).sum::<usize>();
        if stream.recovery.barren < BARREN * paths {
            stream.recovery.dial.take_if(|(_, reason)| *reason == Reason::Home);
            self.redial(id, Reason::Silent);
        }
    }
}
