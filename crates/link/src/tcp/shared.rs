//! What MPI's threads and the helper thread share, and how each gets the other's attention.

#![forbid(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::Config;
use super::congestion::Congestion;
use super::sender::Sender;
use super::sys::with_descriptor;
use crate::bell::Bell;
use crate::net::Listeners;

/// The longest that a batch waits for a poll before the thread writes it.
const FLUSH_DELAY: Duration = Duration::from_millis(1);
const AT_ONCE: Duration = Duration::from_nanos(1);

/// What an event in the thread's epoll set is about.
#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub enum Source {
    Alarm,
    /// Some stream has bytes to read.
    Arrivals,
    Listener,
    /// A connection that is not proven yet.
    Attempt,
    /// A stream that was full has room.
    Room,
}

impl Source {
    pub fn with(self, key: u64) -> EventData {
        EventData::new_u64(key << 3 | self as u64)
    }

    pub fn of(data: EventData) -> (Self, u64) {
        let all = [Self::Alarm, Self::Arrivals, Self::Listener, Self::Attempt, Self::Room];
        (all[data.u64() as usize & 7], data.u64() >> 3)
    }
}

pub struct State {
    pub sender: Sender,
    /// The delay after which the thread will flush every stream, and dial.
    pub alarm: Option<Duration>,
    pub is_stopping: bool,
}

pub struct Shared {
    pub config: Config,
    pub congestion: Congestion,
    pub listeners: Listeners,
    state: Mutex<State>,
    /// The next poll has something to do. Written only under the mutex, which orders the rest.
    attention: AtomicBool,
    /// No poll is needed until the next [`rouse`](Self::rouse).
    pub is_dozing: AtomicBool,
    pub bell: Mutex<Option<Bell>>,
    /// The epoll set of the streams, which `poll` reads.
    pub arrivals: OwnedFd,
    /// The epoll set in which the thread sleeps.
    pub events: OwnedFd,
    alarm: OwnedFd,
    /// Has a clone in each attempt on which the peer may already be writing.
    pub claims: Arc<()>,
}

impl Shared {
    pub fn new(config: Config, congestion: Congestion, listeners: Listeners) -> io::Result<Self> {
        let new_set = || with_descriptor(|| Ok(epoll::create(CreateFlags::CLOEXEC)?));
        let (arrivals, events) = (new_set()?, new_set()?);
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let alarm =
            with_descriptor(|| Ok(time::timerfd_create(TimerfdClockId::Monotonic, flags)?))?;
        // Setting the timer clears it, so with an edge for each expiry it need never be read.
        epoll::add(&events, &alarm, Source::Alarm.with(0), EventFlags::IN | EventFlags::ET)?;
        epoll::add(&events, &arrivals, Source::Arrivals.with(0), EventFlags::ONESHOT)?;
        let sender = Sender::new(config.clone());
        let state = State { sender, alarm: None, is_stopping: false };
        let (state, attention) = (Mutex::new(state), AtomicBool::new(false));
        let shared = Self {
            config,
            congestion,
            listeners,
            state,
            attention,
            is_dozing: true.into(),
            bell: Mutex::default(),
            arrivals,
            events,
            alarm,
            claims: Arc::default(),
        };
        shared.add_listeners(0..shared.listeners.sockets().len())?;
        Ok(shared)
    }

    /// Has the thread accept on these of the listeners.
    pub fn add_listeners(&self, indices: Range<usize>) -> io::Result<()> {
        for index in indices {
            let (socket, source) = (&self.listeners.sockets()[index], Source::Listener);
            epoll::add(&self.events, socket, source.with(index as u64), EventFlags::IN)?;
            self.congestion.begin(socket)?;
        }
        Ok(())
    }

    pub fn watch_listener(&self, index: usize, interest: EventFlags) {
        let (socket, source) = (&self.listeners.sockets()[index], Source::Listener);
        epoll::modify(&self.events, socket, source.with(index as u64), interest)
            .expect("the listener was added");
    }

    #[inline(always)]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    #[inline(always)]
    pub fn needs_attention(&self) -> bool {
        self.attention.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn set_attention(&self, _locked: &mut State, needed: bool) {
        self.attention.store(needed, Ordering::Relaxed);
    }

    /// Ends a doze, and tells whoever relied on it.
    pub fn rouse(&self) {
        if self.is_dozing.swap(false, Ordering::SeqCst) {
            self.bell.lock().iter().for_each(Bell::ring);
        }
    }

    /// Changes the sender, and has the next poll, or else the thread, finish what that leaves.
    #[inline(always)]
    pub fn update<T>(&self, change: impl FnOnce(&mut Sender) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state.sender);
        self.set_attention(&mut state, true);
        self.arm(&mut state);
        result
    }

    /// [`update`](Self::update) for the thread, which leaves a dozing link alone if it can.
    pub fn change(&self, change: impl FnOnce(&mut Sender)) {
        let mut state = self.lock();
        change(&mut state.sender);
        if !state.sender.notices.0.is_empty() || state.sender.has_unsettled() {
            self.set_attention(&mut state, true);
        }
        self.arm(&mut state);
    }

    /// Makes sure that the thread will see to what the sender has for it.
    #[inline(always)]
    pub fn arm(&self, state: &mut State) {
        if !state.sender.dials.is_empty() {
            self.set_alarm(state, AT_ONCE);
        } else if state.sender.has_unflushed() && state.alarm.is_none() {
            self.set_alarm(state, FLUSH_DELAY);
        }
    }

    pub fn stop_thread(&self) {
        let mut state = self.lock();
        state.is_stopping = true;
        self.set_alarm(&mut state, AT_ONCE);
    }

    pub fn has_claims(&self) -> bool {
        Arc::strong_count(&self.claims) > 1
    }

    #[cold]
    fn set_alarm(&self, state: &mut State, after: Duration) {
        if state.alarm.replace(after) == Some(after) {
            return;
        }
        let it_value = Timespec { tv_sec: 0, tv_nsec: after.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &once)
            .expect("a valid timer");
    }

    /// Has the thread ask for attention, once, when any stream has bytes to read.
    pub fn watch_arrivals(&self) {
        let once = EventFlags::IN | EventFlags::ONESHOT;
        epoll::modify(&self.events, &self.arrivals, Source::Arrivals.with(0), once)
            .expect("the set was added at the start");
    }
}
