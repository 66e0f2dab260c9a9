//! The link's part of a progress pass.
//!
//! While frames flow, every pass asks the kernel. As they stay away, it rests for a few microseconds
//! between questions, which spares a program that polls in a tight loop. Then the link dozes: a
//! pass reads a flag, which the thread sets when bytes arrive. The thread may have to wait for
//! the rank's own core, so a dozing link also looks for itself once in many passes.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use ferrule_base::{Fault, Sink};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::notice::{Arrival, Notice};
use super::reader::Event;
use super::receiver::{Streams, Turn};
use super::stream::{Caller, StreamId};
use super::{STATS, Tcp};

/// The passes without an event after which the link dozes: a few milliseconds of spinning.
const PATIENCE: u32 = 2048;
/// So many of them come without a rest, since an answer is usually on its way.
const EAGER: u32 = 32;
/// Each further one lengthens the rest by a fiftieth of what it takes itself, up to the longest.
const REST_STEP_NS: u64 = 20;
const LONGEST_REST_NS: u64 = 3000;
/// A dozing link that has streams looks at them once in this many passes.
const PEEK_INTERVAL: u32 = 2048;
/// The most full streams that one pass flushes, and the most notices that it reports at a time.
const FLUSHES: usize = 32;
const NOTICES: usize = 256;

/// Only `poll` uses these; they are atomic because its thread may change.
#[derive(Default)]
pub struct Pace {
    /// The passes to skip, unless the link needs attention.
    skip: AtomicU32,
    /// The passes left before dozing.
    patience: AtomicU32,
    /// The monotonic clock's nanoseconds at the end of the rest, or 0.
    rest_ends: AtomicU64,
    /// Some stream had bytes that its socket did not take, or a body that is not released.
    has_backlog: AtomicBool,
    /// A pass is under way, and will write what is sent meanwhile.
    is_polling: AtomicBool,
    /// Some peer has connected whose address has not been looked up.
    has_strangers: AtomicBool,
}

fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

impl Pace {
    #[inline(always)]
    fn is_resting(&self) -> bool {
        let end = self.rest_ends.load(Relaxed);
        end > 0 && now_ns() < end
    }

    /// Counts a pass without an event, with patience for `left` of them.
    fn rest(&self, left: u32) {
        self.patience.store(left - 1, Relaxed);
        if let Some(steps) = (PATIENCE - EAGER).checked_sub(left)
            && !self.has_backlog.load(Relaxed)
        {
            let rest = (u64::from(steps) * REST_STEP_NS).min(LONGEST_REST_NS);
            self.rest_ends.store(now_ns() + rest, Relaxed);
        }
    }

    /// As of the last pass.
    pub fn has_no_streams(&self) -> bool {
        self.skip.load(Relaxed) > PEEK_INTERVAL
    }

    /// `otherwise`, unless a pass is under way.
    #[inline(always)]
    pub fn caller(&self, otherwise: Caller) -> Caller {
        if self.is_polling.load(Relaxed) { Caller::Polls } else { otherwise }
    }
}

impl Tcp {
    #[inline(always)]
    pub(super) fn poll_if_due<S: Sink>(&self, sink: &S) -> usize {
        let skip = self.pace.skip.load(Relaxed);
        if skip > 0 && !self.shared.needs_attention() {
            self.pace.skip.store(skip - 1, Relaxed);
            return 0;
        }
        if self.pace.is_resting() && !self.shared.needs_attention() { 0 } else { self.pass(sink) }
    }

    #[inline(never)]
    pub(super) fn pass<S: Sink>(&self, sink: &S) -> usize {
        let Pace { skip, patience, rest_ends, has_backlog, is_polling, has_strangers } = &self.pace;
        let is_nested = is_polling.load(Relaxed);
        is_polling.store(true, Relaxed);
        skip.store(0, Relaxed);
        rest_ends.store(0, Relaxed);
        if has_strangers.load(Relaxed) && !self.runtime.is_standing_in() {
            has_strangers.store(false, Relaxed);
            let strangers = std::mem::take(&mut *self.strangers.lock());
            strangers.into_iter().for_each(|peer| self.introduce(peer));
        }
        let mut was_called = self.shared.needs_attention();
        let mut events = 0;
        if was_called || has_backlog.load(Relaxed) {
            events += self.serve_sender(sink);
        }
        let mut ready = Streams::new();
        self.receiver.lock().find_ready(&self.shared.arrivals, &mut ready);
        for &id in &ready {
            events += self.read_stream(id, sink);
        }
        if self.shared.needs_attention() {
            was_called = true;
            events += self.serve_sender(sink);
        }
        is_polling.store(is_nested, Relaxed);
        match patience.load(Relaxed) {
            left if was_called || events > 0 => {
                patience.store(PATIENCE, Relaxed);
                if left == 0 {
                    self.shared.rouse();
                }
            }
            // Nothing wakes the thread when the kernel acknowledges.
            1 if self.shared.lock().sender.has_unsettled() => patience.store(PATIENCE, Relaxed),
            0 => self.skip_passes(),
            1 => self.fall_asleep(),
            left => self.pace.rest(left),
        }
        events
    }

    /// Dozes at once, unless something needs polls.
    pub(super) fn doze_if_idle(&self) {
        if !self.shared.is_dozing.load(Relaxed) && !self.pace.has_backlog.load(Relaxed) {
            self.fall_asleep();
        }
    }

    #[cold]
    fn fall_asleep(&self) {
        self.shared.is_dozing.store(true, SeqCst);
        let result = self.receiver.lock().end_direct(&self.shared.arrivals);
        result.unwrap_or_else(|(id, error)| self.fail(id, error));
        self.shared.watch_arrivals();
        self.pace.patience.store(0, Relaxed);
        self.skip_passes();
        if self.shared.needs_attention() {
            self.shared.rouse();
        }
    }

    fn skip_passes(&self) {
        let passes = if self.receiver.lock().is_empty() { u32::MAX } else { PEEK_INTERVAL };
        self.pace.skip.store(passes, Relaxed);
    }

    /// Writes what waits, and reports what the sending side and the thread have to tell.
    #[inline]
    fn serve_sender<S: Sink>(&self, sink: &S) -> usize {
        let mut events = 0;
        for left in (0..NOTICES).rev() {
            let mut state = self.shared.lock();
            let sender = &mut state.sender;
            // One at a time, so that a nested poll finds the rest.
            let notice = sender.notices.0.pop_front();
            if sender.notices.0.is_empty() || left == 0 {
                sender.polls += 1;
                events += sender.flush_some(FLUSHES);
                sender.settle();
                let has_backlog = sender.has_unflushed() || sender.has_unsettled();
                self.pace.has_backlog.store(has_backlog, Relaxed);
            }
            let has_more = !sender.notices.0.is_empty();
            self.shared.set_attention(&mut state, has_more);
            self.shared.arm(&mut state);
            drop(state);
            if let Some(notice) = notice {
                self.report(notice, sink);
                events += 1;
            }
            // The sink may have sent something.
            if !self.shared.needs_attention() {
                break;
            }
        }
        events
    }

    #[inline]
    fn report<S: Sink>(&self, notice: Notice, sink: &S) {
        match notice {
            Notice::Done(token, outcome) => sink.done(token, outcome),
            Notice::Connected(arrival) => self.start_reading(arrival),
            Notice::Warning(name, text) => {
                let (me, peer) =
                    (self.runtime.me().rank, self.runtime.describe(self.runtime.peer(name)));
                self.runtime.warn(&format!("ferrule: rank {me}, about {peer}: {text}"));
            }
            Notice::Lost(name, cause) => {
                let peer = self.runtime.peer(name);
                let unfilled = self.receiver.lock().forget(&self.shared.arrivals, peer);
                sink.lost(peer, &cause);
                unfilled.into_iter().for_each(|token| sink.done(token, Err(Fault::PeerLost)));
            }
        }
    }

    #[cold]
    fn start_reading(&self, arrival: Arrival) {
        let (id, peer) = (arrival.stream, self.runtime.peer(arrival.peer));
        let name = arrival.peer;
        if self.runtime.is_verbose() {
            let verb = if arrival.is_new { "connected" } else { "connected again" };
            let (who, address) = (self.runtime.describe(peer), arrival.connection.address);
            self.runtime.trace(&format!("tcp: {verb} to {who} at {address}"));
        }
        let added = self.receiver.lock().add(&self.shared.arrivals, peer, arrival);
        added.unwrap_or_else(|error| self.fail(id, error));
        if self.shared.lock().sender.knows(peer) {
            return;
        }
        if !self.runtime.is_standing_in() {
            return self.introduce(peer);
        }
        // This stream serves to answer. The address is only needed to dial another.
        self.shared.lock().sender.number(peer, name);
        self.strangers.lock().push(peer);
        self.pace.has_strangers.store(true, Relaxed);
    }

    /// Tells the sending side of connections that have ended.
    #[cold]
    fn report_ends(&self, id: StreamId) {
        let (spent, has_gap) = self.receiver.lock().take_news(&self.shared.arrivals, id);
        let mut is_lost = false;
        self.shared.update(|sender| {
            // The connection with the missing bytes may be on its way here.
            is_lost = has_gap && !self.shared.has_claims() && sender.notices.0.is_empty();
            spent.iter().for_each(|spent| sender.spend(id, spent.generation, spent.error));
        });
        if is_lost {
            self.fail(id, Errno::NODATA);
        }
    }

    #[inline]
    fn read_stream<S: Sink>(&self, id: StreamId, sink: &S) -> usize {
        let (mut turn, mut events) = (Turn::default(), 0);
        loop {
            let next = self.receiver.lock().next(id, &mut turn);
            match next {
                Ok(None) => break,
                Ok(Some((peer, Event::Message(label, mut loan)))) => {
                    STATS.count_received(loan.bytes().len());
                    sink.message(peer, label, loan.bytes());
                }
                Ok(Some((peer, Event::Place(label, head, len)))) => {
                    STATS.count_received(head.len() + len);
                    let buffer = sink.place(peer, label, &head, len);
                    self.receiver.lock().receive_into(id, buffer);
                }
                Ok(Some((_, Event::Done(token, outcome)))) => sink.done(token, outcome),
                Ok(Some((_, last))) => {
                    self.receiver.lock().remove(&self.shared.arrivals, id);
                    self.shared.update(|sender| sender.read_out(id, matches!(last, Event::Closed)));
                }
                Err(error) => self.fail(id, error),
            }
            events += 1;
        }
        if turn.has_news {
            self.report_ends(id);
        }
        if turn.reads > 0 {
            let noted = self.receiver.lock().note(&self.shared.arrivals, id, &turn);
            noted.unwrap_or_else(|(id, error)| self.fail(id, error));
        }
        events.max(turn.reads as usize)
    }

    /// Gives up a stream, and with it the peer.
    #[cold]
    fn fail(&self, id: StreamId, error: Errno) {
        let unfilled = self.receiver.lock().remove(&self.shared.arrivals, id);
        self.shared.update(|sender| {
            sender.fail(id, error);
            let failed = unfilled.map(|token| Notice::Done(token, Err(Fault::PeerLost)));
            sender.notices.0.extend(failed);
        });
    }
}
