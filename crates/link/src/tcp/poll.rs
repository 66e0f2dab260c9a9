//! The link's part of a progress pass.
//!
//! While frames flow, and for a while after, every pass asks the kernel. Then the link dozes: a
//! pass reads a flag, which the thread sets when bytes arrive. The thread may have to wait for
//! the rank's own core, so a dozing link also looks for itself once in many passes.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use ferrule_base::{Fault, Sink};
use rustix::io::Errno;

use super::inbox::{Lanes, Turn};
use super::lane::LaneId;
use super::news::Notice;
use super::reader::Event;
use super::{STATS, Tcp};

/// The passes without an event after which the link dozes: a few milliseconds of spinning.
const PATIENCE: u32 = 8192;
/// A dozing link that has lanes looks at them once in this many passes.
const PEEK_INTERVAL: u32 = 2048;
/// The most lanes that one pass flushes, and the most notices that it reports at a time.
const FLUSHES: usize = 32;
const NOTICES: usize = 256;

/// Only `poll` uses these; they are atomic because its thread may change.
#[derive(Default)]
pub struct Pace {
    /// The passes to skip, unless the link needs attention.
    skip: AtomicU32,
    /// The passes left before dozing.
    patience: AtomicU32,
    /// Some lane had bytes that its socket did not take.
    has_backlog: AtomicBool,
}

impl Tcp {
    #[inline(always)]
    pub(super) fn poll_if_due<S: Sink>(&self, sink: &S) -> usize {
        let skip = self.pace.skip.load(Relaxed);
        if skip > 0 && !self.shared.needs_attention() {
            self.pace.skip.store(skip - 1, Relaxed);
            return 0;
        }
        self.pass(sink)
    }

    #[inline(never)]
    fn pass<S: Sink>(&self, sink: &S) -> usize {
        let Pace { skip, patience, has_backlog } = &self.pace;
        skip.store(0, Relaxed);
        let was_called = self.shared.needs_attention();
        let mut events = 0;
        if was_called || has_backlog.load(Relaxed) {
            events += self.serve_sender(sink);
        }
        let mut ready = Lanes::new();
        self.inbox.lock().find_ready(&self.shared.arrivals, &mut ready);
        for &id in &ready {
            events += self.read_lane(id, sink);
        }
        if events > 0 && self.shared.needs_attention() {
            events += self.serve_sender(sink);
        }
        match patience.load(Relaxed) {
            _ if was_called || events > 0 => patience.store(PATIENCE, Relaxed),
            0 => self.doze(),
            1 => self.fall_asleep(),
            left => patience.store(left - 1, Relaxed),
        }
        events
    }

    #[cold]
    fn fall_asleep(&self) {
        let result = self.inbox.lock().end_direct(&self.shared.arrivals);
        result.unwrap_or_else(|(id, error)| self.fail(id, error));
        self.shared.watch_arrivals();
        self.pace.patience.store(0, Relaxed);
        self.doze();
    }

    fn doze(&self) {
        let passes = if self.inbox.lock().is_empty() { u32::MAX } else { PEEK_INTERVAL };
        self.pace.skip.store(passes, Relaxed);
    }

    /// Writes what waits, and reports what the sending side and the thread have to tell.
    #[inline]
    fn serve_sender<S: Sink>(&self, sink: &S) -> usize {
        let mut events = 0;
        for _ in 0..NOTICES {
            let mut state = self.shared.lock();
            let sender = &mut state.sender;
            // One at a time, so that a nested poll finds the rest.
            let notice = sender.news.notices.pop_front();
            let is_last = sender.news.notices.is_empty();
            if is_last {
                sender.polls += 1;
                events += sender.flush_some(FLUSHES);
                self.pace.has_backlog.store(sender.has_unflushed(), Relaxed);
            }
            let has_more = !sender.news.notices.is_empty();
            self.shared.set_attention(&mut state, has_more);
            drop(state);
            if let Some(notice) = notice {
                self.report(notice, sink);
                events += 1;
            }
            if !has_more {
                break;
            }
        }
        events
    }

    #[inline]
    fn report<S: Sink>(&self, notice: Notice, sink: &S) {
        match notice {
            Notice::Done(token, outcome) => sink.done(token, outcome),
            Notice::Lane(id, name, socket, address) => {
                let peer = self.runtime.peer(name);
                self.runtime.trace(&format!(
                    "tcp: connected to {} at {address}",
                    self.runtime.describe(peer)
                ));
                self.shared.lock().sender.introduce(peer, name);
                let added = self.inbox.lock().add(&self.shared.arrivals, id, peer, socket);
                added.unwrap_or_else(|error| self.fail(id, error));
            }
            Notice::Lost(name, cause) => {
                let peer = self.runtime.peer(name);
                let unfilled = self.inbox.lock().forget(&self.shared.arrivals, peer);
                sink.lost(peer, &cause);
                unfilled.into_iter().for_each(|token| sink.done(token, Err(Fault::PeerLost)));
            }
        }
    }

    #[inline]
    fn read_lane<S: Sink>(&self, id: LaneId, sink: &S) -> usize {
        let (mut turn, mut events) = (Turn::default(), 0);
        loop {
            let next = self.inbox.lock().next(id, &mut turn);
            match next {
                Ok(None) => break,
                Ok(Some((peer, Event::Message(label, mut loan)))) => {
                    STATS.count_received(loan.bytes().len());
                    sink.message(peer, label, loan.bytes());
                }
                Ok(Some((peer, Event::Place(label, head, len)))) => {
                    STATS.count_received(head.len() + len);
                    let buffer = sink.place(peer, label, &head, len);
                    self.inbox.lock().receive_into(id, buffer);
                }
                Ok(Some((_, Event::Done(token, outcome)))) => sink.done(token, outcome),
                Ok(Some((_, last))) => {
                    self.inbox.lock().remove(&self.shared.arrivals, id);
                    self.shared.update(|sender| sender.read_out(id, matches!(last, Event::Closed)));
                }
                Err(error) => self.fail(id, error),
            }
            events += 1;
        }
        if turn.reads > 0 {
            let noted = self.inbox.lock().note(&self.shared.arrivals, id, &turn);
            noted.unwrap_or_else(|(id, error)| self.fail(id, error));
        }
        events.max(turn.reads as usize)
    }

    /// Gives up a lane, and with it the peer.
    #[cold]
    fn fail(&self, id: LaneId, error: Errno) {
        let unfilled = self.inbox.lock().remove(&self.shared.arrivals, id);
        self.shared.update(|sender| {
            sender.fail(id, error);
            let failed = unfilled.map(|token| Notice::Done(token, Err(Fault::PeerLost)));
            sender.news.notices.extend(failed);
        });
    }
}
