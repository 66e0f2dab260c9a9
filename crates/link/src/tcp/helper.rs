//! The link's own thread. It makes connections,
//! writes what a poll did not, and watches for arrivals and silent hosts. It never reads a stream,
//! and never calls the host or the sink.

#![forbid(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventFlags};
use rustix::io::Errno;

use super::connection::Connection;
use super::connector::Connector;
use super::shared::{Shared, Source, State};

/// How often within the dead-peer time the streams are checked.
const CHECKS: u32 = 8;
/// The longest between checks of those that have something outstanding.
const QUICK_CHECK: Duration = Duration::from_secs(1);

struct Helper {
    shared: Arc<Shared>,
    connector: Connector,
    /// The connections that are in the epoll set until they have room.
    full: FxHashMap<u64, Weak<Connection>>,
    next_check: Option<Duration>,
    next_full_check: Duration,
}

/// Runs until the link stops it.
pub fn run(shared: Arc<Shared>, connector: Connector) {
    let mut helper = Helper {
        shared,
        connector,
        full: FxHashMap::default(),
        next_check: None,
        next_full_check: Duration::ZERO,
    };
    let start = Instant::now();
    let mut space = [MaybeUninit::uninit(); 64];
    loop {
        let deadline = helper.connector.deadline().into_iter().chain(helper.next_check).min();
        // An hour fits the older system call's milliseconds.
        let wait =
            deadline.map(|at| at.saturating_sub(start.elapsed()).min(Duration::from_secs(3600)));
        let wait = wait.and_then(|wait| wait.try_into().ok());
        let events = match epoll::wait(&helper.shared.events, &mut space, wait.as_ref()) {
            Err(Errno::INTR) => continue,
            ready => ready.expect("the thread's epoll set is open").0,
        };
        let now = start.elapsed();
        for event in events {
            if !helper.handle(Source::of(event.data), now) {
                return helper.connector.stop();
            }
        }
        helper.check_health(now);
        helper.start_dials(now);
        helper.connector.tick(now);
        if helper.connector.take_activity() {
            helper.next_check.get_or_insert(now);
        }
        if helper.shared.needs_attention() {
            helper.shared.rouse();
        }
    }
}

impl Helper {
    /// Returns false when it is time to stop.
    fn handle(&mut self, (source, key): (Source, u64), now: Duration) -> bool {
        let shared = self.shared.clone();
        match source {
            Source::Alarm => {
                let mut state = shared.lock();
                if state.is_stopping {
                    return false;
                }
                state.alarm = None;
                self.flush(&mut state);
            }
            Source::Arrivals => shared.set_attention(&mut shared.lock(), true),
            Source::Listener => self.connector.accept(key as usize, now),
            Source::Attempt => self.connector.advance(key, now),
            Source::Room => {
                if let Some(connection) = self.full.remove(&key).and_then(|it| it.upgrade()) {
                    let _ = epoll::delete(&shared.events, &connection.socket);
                }
                self.flush(&mut shared.lock());
            }
        }
        true
    }

    fn flush(&mut self, state: &mut State) {
        if state.sender.flush_some(usize::MAX) > 0 || !state.sender.notices.0.is_empty() {
            self.shared.set_attention(state, true);
        }
        for connection in state.sender.unflushed() {
            self.full.entry(connection.id).or_insert_with(|| {
                let (room, once) =
                    (Source::Room.with(connection.id), EventFlags::OUT | EventFlags::ONESHOT);
                epoll::add(&self.shared.events, &connection.socket, room, once)
                    .expect("the kernel has memory to watch a socket");
                Arc::downgrade(connection)
            });
        }
    }

    fn start_dials(&mut self, now: Duration) {
        let dials = std::mem::take(&mut self.shared.lock().sender.dials);
        dials.into_iter().for_each(|dial| self.connector.start(dial, now));
    }

    fn check_health(&mut self, now: Duration) {
        let period = self.shared.config.dead_time() / CHECKS;
        let next = now + period.min(QUICK_CHECK);
        if self.next_check.is_some_and(|at| at <= now) {
            self.full.retain(|_, connection| connection.strong_count() > 0);
            let has_attempts = self.connector.check_health(now);
            let all = next > self.next_full_check;
            if all {
                self.next_full_check = now + period;
            }
            let shared = self.shared.clone();
            let mut state = shared.lock();
            let has_streams = state.sender.check_health(all);
            self.flush(&mut state);
            self.next_check = (has_attempts || has_streams).then_some(next);
        }
    }
}
