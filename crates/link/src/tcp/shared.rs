//! What MPI's threads and the link's own thread share, and how each gets the other's attention.

#![forbid(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::Config;
use super::connector::Dial;
use super::sender::Sender;
use super::sys::{self, with_descriptor};
use crate::net::Listeners;

/// The longest that a batch waits for a poll before the thread writes it.
const FLUSH_DELAY: Duration = Duration::from_millis(1);

/// What an event in the thread's epoll set is about.
#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub enum Source {
    Alarm,
    /// Some lane has bytes to read.
    Arrivals,
    Listener,
    /// A connection that is not proven yet.
    Attempt,
    /// A lane that was full has room.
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
    /// For the thread to start.
    pub dials: Vec<Dial>,
    /// The thread will soon flush every lane.
    pub is_alarm_set: bool,
    pub is_stopping: bool,
}

pub struct Shared {
    pub config: Config,
    pub listeners: Listeners,
    state: Mutex<State>,
    /// The next poll has something to do. Written only under the mutex, which orders the rest.
    attention: AtomicBool,
    /// The epoll set of the lanes, which `poll` reads.
    pub arrivals: OwnedFd,
    /// The epoll set in which the thread sleeps.
    pub events: OwnedFd,
    alarm: OwnedFd,
}

impl Shared {
    pub fn new(config: Config, listeners: Listeners) -> io::Result<Self> {
        let new_set = || with_descriptor(|| Ok(epoll::create(CreateFlags::CLOEXEC)?));
        let (arrivals, events) = (new_set()?, new_set()?);
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let alarm =
            with_descriptor(|| Ok(time::timerfd_create(TimerfdClockId::Monotonic, flags)?))?;
        // Setting the timer clears it, so with an edge for each expiry it need never be read.
        epoll::add(&events, &alarm, Source::Alarm.with(0), EventFlags::IN | EventFlags::ET)?;
        epoll::add(&events, &arrivals, Source::Arrivals.with(0), EventFlags::ONESHOT)?;
        let sender = Sender::new(config.most_lanes());
        let state = State { sender, dials: Vec::new(), is_alarm_set: false, is_stopping: false };
        let (state, attention) = (Mutex::new(state), AtomicBool::new(false));
        let shared = Self { config, listeners, state, attention, arrivals, events, alarm };
        shared.add_listeners(0..shared.listeners.sockets().len())?;
        Ok(shared)
    }

    /// Has the thread accept on these of the listeners.
    pub fn add_listeners(&self, indices: Range<usize>) -> io::Result<()> {
        for index in indices {
            let (socket, source) = (&self.listeners.sockets()[index], Source::Listener);
            epoll::add(&self.events, socket, source.with(index as u64), EventFlags::IN)?;
            sys::choose_congestion_control(socket, self.config.congestion)?;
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

    /// Changes the sender, and has the next poll, or else the thread, finish what that leaves.
    #[inline(always)]
    pub fn update<T>(&self, change: impl FnOnce(&mut Sender) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state.sender);
        self.set_attention(&mut state, true);
        if state.sender.has_unflushed() && !state.is_alarm_set {
            self.set_alarm(&mut state, FLUSH_DELAY);
        }
        result
    }

    /// Changes the state, and has the thread look at it now.
    pub fn tell_thread(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        self.set_alarm(&mut state, Duration::from_nanos(1));
    }

    #[cold]
    fn set_alarm(&self, state: &mut State, after: Duration) {
        let it_value = Timespec { tv_sec: 0, tv_nsec: after.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &once)
            .expect("a valid timer");
        state.is_alarm_set = true;
    }

    /// Has the thread ask for attention, once, when any lane has bytes to read.
    pub fn watch_arrivals(&self) {
        let once = EventFlags::IN | EventFlags::ONESHOT;
        epoll::modify(&self.events, &self.arrivals, Source::Arrivals.with(0), once)
            .expect("the set was added at the start");
    }
}
