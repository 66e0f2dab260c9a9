//! The sending side of one stream, and when it writes.
//!
//! A lone frame is written at once. Frames that follow it closely are held, to share a system call
//! at the next poll. That must not happen to a call that then returns without polling, so the first
//! few of them are reported complete only by that poll: a blocking send waits for it, and a caller
//! that sends on without a poll has requests to wait for.
//!
//! Where the last burst was short and a poll followed at once, as in a halo exchange, a later first frame
//! of the same length is held too. That saves one of its two system calls.

#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_proto::tcp::frame::Frame;
use ferrule_proto::tcp::resume::Generation;
use ferrule_proto::tcp::streams::Grade;
use rustix::io::Errno;

use super::STATS;
use super::connection::Connection;
use super::notice::Notices;
use super::queue::SendQueue;
use super::sender::Recovery;

/// Frames that follow a write this closely, with no poll between, are a burst.
const BURST_GAP: Duration = Duration::from_micros(20);
/// The frames of a burst that complete only at a poll.
const WAITERS: u32 = 3;
/// A burst is written whenever it has this many bytes.
const BATCH: usize = 48 << 10;
/// From this size a lone body is written from where it lies, ahead of its copy.
const WRITE_THROUGH: usize = 6 << 10;
/// The most writes in one flush.
const WRITES: usize = 8;
/// The kernel is asked what is acknowledged after this many bytes.
const TRIM: u64 = 16 << 10;

/// Never reused.
pub type StreamId = u64;

/// What will happen after a frame is handed over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// A poll is under way or certain to come.
    Polls,
    /// The frame completes in a poll.
    Waits,
    /// The frame completes now, unless it is declined.
    Tries,
    /// Nobody waits for the frame, such as an acknowledgement.
    Leaves,
}

pub struct Stream {
    /// The newest. `None` while it is broken.
    pub connection: Option<Arc<Connection>>,
    pub generation: Generation,
    /// Of the other end of the newest connection.
    pub address: IpAddr,
    /// The index of the peer in the sender's table.
    pub peer: usize,
    pub grade: Grade,
    /// This side dialled the first connection.
    pub is_origin: bool,
    pub queue: SendQueue,
    /// The socket was full at the last write.
    pub is_full: bool,
    /// It is in the sender's list of streams to flush, or in that of streams to settle.
    pub is_listed: bool,
    pub is_unsettled: bool,
    /// This side has queued its last frame.
    pub is_retired: bool,
    /// The peer's last frame has arrived.
    pub is_read_out: bool,
    /// Why the last write failed, for the sender to act on.
    pub error: Option<Errno>,
    pub recovery: Recovery,
    /// The poll after which a lone frame last left, and when.
    last_lone: (u64, Instant),
    /// The frames since that poll that wait for the next.
    waiters: u32,
    /// All frames since that poll.
    burst: u32,
    /// The length of the first of those, and of a first frame that others usually follow.
    opener: usize,
    usual_opener: Option<usize>,
    /// How far the queue was written when the kernel was last asked.
    trimmed: u64,
}

impl Stream {
    pub fn new(peer: usize, grade: Grade, is_origin: bool, address: IpAddr) -> Self {
        Self {
            connection: None,
            generation: Generation::FIRST,
            address,
            peer,
            grade,
            is_origin,
            queue: SendQueue::default(),
            is_full: false,
            is_listed: false,
            is_unsettled: false,
            is_retired: false,
            is_read_out: false,
            error: None,
            recovery: Recovery::default(),
            last_lone: (u64::MAX, Instant::now()),
            waiters: 0,
            burst: 0,
            opener: 0,
            usual_opener: None,
            trimmed: 0,
        }
    }

    /// Takes a frame with its head, body and trailer, none of which is needed after the call, or
    /// declines it. `polls` counts the polls so far.
    #[inline(always)]
    pub fn put(&mut self, frame: Frame, parts: [&[u8]; 3], polls: u64, caller: Caller) -> bool {
        if self.last_lone.0 != polls {
            self.opener = parts[1].len();
            if self.usual_opener == Some(self.opener) && self.opener < WRITE_THROUGH {
                self.note_lone(polls);
                self.burst = 0;
            }
        }
        let (then, at) = self.last_lone;
        let is_held = then == polls
            && caller != Caller::Leaves
            && (self.is_listed || at.elapsed() < BURST_GAP);
        if is_held && self.waiters < WAITERS {
            if caller == Caller::Tries {
                return false;
            }
            self.waiters += u32::from(caller == Caller::Waits && self.burst > 0);
        }
        self.burst = if is_held { self.burst.saturating_add(1) } else { 1 };
        if parts[1].len() >= WRITE_THROUGH
            && !is_held
            && self.queue.is_written()
            && let Some(connection) = &self.connection
        {
            let result = self.queue.write_through(connection, frame, parts);
            STATS.system_calls.add_shared(self.note_write(result));
            self.note_lone(polls);
        } else {
            self.queue.copy(frame, &parts);
            if !is_held || self.is_full || self.queue.backlog() >= BATCH {
                self.offer(polls);
            }
        }
        true
    }

    /// Writes what was just queued, unless the socket is known to be full.
    #[inline(always)]
    pub fn offer(&mut self, polls: u64) {
        if self.is_full {
            STATS.stalls.add(1);
        } else {
            self.flush();
            self.note_lone(polls);
        }
    }

    /// Writes what is held back, and says if there was anything. A new batch may follow.
    pub fn end_batch(&mut self, polls: u64) -> bool {
        self.waiters = 0;
        self.usual_opener.take_if(|usual| *usual == self.opener);
        let is_held = self.has_work() && !self.is_full;
        if is_held {
            self.offer(polls);
        }
        is_held
    }

    /// What is held back is about to be written by a poll, or else by the thread.
    pub fn end_burst(&mut self) {
        if self.burst > 1 && self.last_lone.1.elapsed() < BURST_GAP {
            self.usual_opener = Some(self.opener);
        } else {
            self.usual_opener.take_if(|usual| *usual == self.opener);
        }
    }

    #[inline(always)]
    fn note_lone(&mut self, polls: u64) {
        if self.last_lone.0 != polls {
            self.waiters = 0;
        }
        self.last_lone = (polls, Instant::now());
    }

    /// Writes what the socket takes, and says whether that was anything.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let mut writes = 0;
        while writes < WRITES
            && self.has_work()
            && let Some(connection) = &self.connection
        {
            let result = self.queue.write(connection);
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
            Err(error) => (self.is_full, self.error) = (true, Some(error)),
        }
        took_all.is_ok().into()
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.queue.is_written() && self.connection.is_some()
    }

    /// Whether so much was written that it is time to [`settle`](Self::settle).
    #[inline]
    pub fn needs_trim(&self) -> bool {
        self.queue.written() >= self.trimmed + TRIM
    }

    /// Forgets what the peer's kernel has acknowledged.
    pub fn settle(&mut self, notices: &mut Notices) {
        let Some(connection) = &self.connection else { return };
        let release = |body, outcome| notices.finish(body, outcome);
        self.queue.acknowledge(connection.unacknowledged(), release);
        self.trimmed = self.queue.written();
    }

    /// Whether the peer's kernel had everything when it was last asked.
    pub fn is_delivered(&self) -> bool {
        self.queue.acknowledged() == self.queue.end()
    }

    /// Queues the last frame, unless that is done.
    pub fn end_with(&mut self, last: Frame) {
        if !std::mem::replace(&mut self.is_retired, true) {
            self.queue.copy(last, &[]);
        }
    }

    pub fn describe(&self) -> String {
        let flags = [
            (self.connection.is_none(), ", broken"),
            (self.is_full, ", socket full"),
            (self.is_retired, ", retired"),
        ];
        let flags: String = flags.iter().filter(|(set, _)| *set).map(|(_, text)| *text).collect();
        let (bytes, bodies) = (self.queue.backlog(), self.queue.borrowed());
        format!("{} ({bytes} bytes and {bodies} bodies queued{flags})", self.address)
    }
}
