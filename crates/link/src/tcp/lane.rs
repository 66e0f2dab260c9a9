//! The sending side of one connection.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_base::Fault;
use ferrule_proto::tcp::frame::Frame;
use ferrule_proto::tcp::lanes::Grade;
use rustix::io::Errno;
use socket2::Socket;

use super::STATS;
use super::outbox::{Body, Outbox};

/// Frames that follow a write this closely, with no poll between, are a burst.
const BURST_GAP: Duration = Duration::from_micros(20);
/// A burst is written whenever it has this many bytes.
const BATCH: usize = 48 << 10;
/// From this size a lone body is written from where it lies, in place of a copy.
const WRITE_THROUGH: usize = 6 << 10;
/// The most writes in one flush.
const WRITES: usize = 8;

/// Never reused.
pub type LaneId = u64;

pub struct Lane {
    pub socket: Arc<Socket>,
    /// The peer's address, for messages.
    pub address: String,
    /// The index of the peer in the sender's table.
    pub peer: usize,
    pub grade: Grade,
    pub outbox: Outbox,
    /// The socket was full at the last write.
    pub is_full: bool,
    /// It is in the sender's list of lanes to flush.
    pub is_listed: bool,
    /// This side has queued its last frame.
    pub is_retired: bool,
    /// The peer's last frame has arrived.
    pub is_read_out: bool,
    /// Why nothing more can be written.
    pub broken: Option<Errno>,
    /// The poll after which a lone frame last left, and when.
    last_lone: (u64, Instant),
}

impl Lane {
    pub fn new(socket: Arc<Socket>, peer: usize, grade: Grade) -> Self {
        let address = socket.peer_addr().ok().and_then(|address| address.as_socket());
        Self {
            socket,
            address: address.map_or("?".into(), |to| to.ip().to_canonical().to_string()),
            peer,
            grade,
            outbox: Outbox::default(),
            is_full: false,
            is_listed: false,
            is_retired: false,
            is_read_out: false,
            broken: None,
            last_lone: (u64::MAX, Instant::now()),
        }
    }

    /// Takes a frame with its head, body and trailer, none of which is needed after the call.
    #[inline(always)]
    pub fn put(
        &mut self,
        frame: Frame,
        parts: [&[u8]; 3],
        polls: u64,
        finish: impl FnMut(Body, Result<(), Fault>),
    ) {
        if parts[1].len() >= WRITE_THROUGH
            && self.outbox.is_empty()
            && self.broken.is_none()
            && !self.is_in_burst(polls)
        {
            let result = self.outbox.write_through(&*self.socket, frame, parts);
            STATS.system_calls.add_shared(self.note_write(result));
            self.last_lone = (polls, Instant::now());
        } else {
            self.outbox.copy(frame, &parts);
            self.offer(polls, finish);
        }
    }

    #[inline(always)]
    fn is_in_burst(&self, polls: u64) -> bool {
        let (then, at) = self.last_lone;
        then == polls && (self.is_listed || at.elapsed() < BURST_GAP)
    }

    /// Writes what was just queued, unless it is better left to share a later system call.
    /// `polls` counts the polls so far.
    #[inline(always)]
    pub fn offer(&mut self, polls: u64, finish: impl FnMut(Body, Result<(), Fault>)) {
        if self.is_full {
            STATS.stalls.add(1);
            return;
        }
        let is_small = self.outbox.backlog() < BATCH && self.outbox.lent_bodies() == 0;
        if !(is_small && self.is_in_burst(polls)) {
            self.flush(finish);
            self.last_lone = (polls, Instant::now());
        }
    }

    /// Writes what the socket takes, and says whether that was anything.
    #[inline]
    pub fn flush(&mut self, mut finish: impl FnMut(Body, Result<(), Fault>)) -> bool {
        let mut writes = 0;
        while writes < WRITES && !self.outbox.is_empty() && self.broken.is_none() {
            let result = self.outbox.write(&*self.socket, &mut finish);
            writes += self.note_write(result);
            if self.is_full {
                break;
            }
        }
        if writes > 0 {
            STATS.system_calls.add_shared(writes);
        }
        writes > 0
    }

    /// Returns 1 if the socket took anything.
    #[inline(always)]
    fn note_write(&mut self, took_all: Result<bool, Errno>) -> usize {
        match took_all {
            Ok(took_all) => self.is_full = !took_all,
            Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => self.is_full = true,
            Err(error) => self.broken = Some(error),
        }
        took_all.is_ok().into()
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.outbox.is_empty() && self.broken.is_none()
    }

    pub fn describe(&self) -> String {
        let flags = [(self.is_full, ", socket full"), (self.is_retired, ", retired")];
        let flags: String = flags.iter().filter(|(set, _)| *set).map(|(_, text)| *text).collect();
        let (bytes, bodies) = (self.outbox.backlog(), self.outbox.lent_bodies());
        format!("{} ({bytes} bytes and {bodies} bodies queued{flags})", self.address)
    }
}
