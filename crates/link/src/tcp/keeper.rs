//! The link's own thread. It does what must go on while the rank computes: it makes connections,
//! writes what a poll did not, and watches for arrivals and silent hosts. It never reads a lane,
//! and never calls the host or the sink.

#![forbid(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventFlags};
use rustix::io::Errno;
use socket2::Socket;

use super::connector::Connector;
use super::lane::LaneId;
use super::shared::{Shared, Source, State};

/// How often within the dead-peer time the lanes are checked.
const CHECKS: u32 = 8;

struct Keeper {
    shared: Arc<Shared>,
    connector: Connector,
    /// The lanes that are in the epoll set until they have room.
    full: FxHashMap<LaneId, Weak<Socket>>,
    next_check: Option<Duration>,
}

/// Runs until the link stops it.
pub fn run(shared: Arc<Shared>, connector: Connector) {
    let mut keeper = Keeper { shared, connector, full: FxHashMap::default(), next_check: None };
    let start = Instant::now();
    let mut space = [MaybeUninit::uninit(); 64];
    loop {
        let deadline = keeper.connector.deadline().into_iter().chain(keeper.next_check).min();
        // An hour fits the older system call's milliseconds.
        let wait =
            deadline.map(|at| at.saturating_sub(start.elapsed()).min(Duration::from_secs(3600)));
        let wait = wait.and_then(|wait| wait.try_into().ok());
        let events = match epoll::wait(&keeper.shared.events, &mut space, wait.as_ref()) {
            Err(Errno::INTR) => continue,
            ready => ready.expect("the thread's epoll set is open").0,
        };
        let now = start.elapsed();
        for event in events {
            if !keeper.handle(Source::of(event.data), now) {
                return keeper.connector.stop();
            }
        }
        keeper.connector.tick(now);
        keeper.check_health(now);
    }
}

impl Keeper {
    /// Returns false when it is time to stop.
    fn handle(&mut self, (source, key): (Source, u64), now: Duration) -> bool {
        let shared = self.shared.clone();
        match source {
            Source::Alarm => {
                let mut state = shared.lock();
                if state.is_stopping {
                    return false;
                }
                state.is_alarm_set = false;
                self.flush(&mut state);
                let dials = std::mem::take(&mut state.dials);
                drop(state);
                dials.into_iter().for_each(|dial| self.connector.start(dial, now));
            }
            Source::Arrivals => shared.set_attention(&mut shared.lock(), true),
            Source::Listener => self.connector.accept(key as usize, now),
            Source::Attempt => self.connector.advance(key, now),
            Source::Room => {
                if let Some(socket) = self.full.remove(&key).and_then(|lane| lane.upgrade()) {
                    let _ = epoll::delete(&shared.events, &socket);
                }
                self.flush(&mut shared.lock());
            }
        }
        true
    }

    fn flush(&mut self, state: &mut State) {
        if state.sender.flush_some(usize::MAX) > 0 || !state.sender.news.notices.is_empty() {
            self.shared.set_attention(state, true);
        }
        for (id, socket) in state.sender.unflushed() {
            self.full.entry(id).or_insert_with(|| {
                let once = EventFlags::OUT | EventFlags::ONESHOT;
                epoll::add(&self.shared.events, socket, Source::Room.with(id), once)
                    .expect("the kernel has memory to watch a socket");
                Arc::downgrade(socket)
            });
        }
    }

    fn check_health(&mut self, now: Duration) {
        let limit = self.shared.config.dead_time();
        if self.next_check.is_some_and(|at| at <= now) {
            self.full.retain(|_, socket| socket.strong_count() > 0);
            let has_attempts = self.connector.check_health(limit, now);
            let shared = self.shared.clone();
            let mut state = shared.lock();
            let has_lanes = state.sender.check_health(limit);
            self.flush(&mut state);
            self.next_check = (has_attempts || has_lanes).then_some(now + limit / CHECKS);
        }
        if self.connector.take_activity() {
            self.next_check.get_or_insert(now + limit / CHECKS);
        }
    }
}
