//! The state of the traffic with one peer, and what is kept of it while that peer is idle.

mod send;
mod serve;

use std::collections::VecDeque;
use std::fmt;

pub use self::serve::Need;
use super::acks::Arrivals;
use super::common::Common;
use super::frames::Assembly;
use super::packet::Seq;
use super::retransmit::Flight;
use super::timers::{Departures, RoundTrip};
use super::window::Window;
use super::{Micros, Path};
use ferrule_base::{Outgoing, PeerId};

/// All that is kept of an idle peer.
#[derive(Clone, Copy, Debug)]
pub struct Resting {
    path: Path,
    next: Seq,
    expected: Seq,
    number: u64,
    echo: u16,
    round_trip: RoundTrip,
}

impl Resting {
    pub fn new(path: Path, own_secret: u64) -> Self {
        let (next, expected) = (Seq::first(path.secret), Seq::first(own_secret));
        Self { path, next, expected, number: 0, echo: 0, round_trip: RoundTrip::default() }
    }

    pub fn expected(&self) -> Seq {
        self.expected
    }
}

/// What the peer's last packet said about those sent from here.
#[derive(Clone, Copy)]
struct Heard {
    ack: Seq,
    echo: u16,
    advertised: u8,
    /// It has not been [taken in](Flow::take_in) yet.
    is_new: bool,
}

pub struct Flow {
    peer: PeerId,
    path: Path,
    pub arrivals: Arrivals,
    pub assembly: Assembly,
    /// Frames that wait for the window, and how much of the first one's body has left.
    queue: VecDeque<Outgoing>,
    sent: Option<usize>,
    flight: Flight,
    window: Window,
    heard: Heard,
    /// Packets sent since all were acknowledged, or an acknowledgement was asked for.
    unasked: usize,
    /// The last transmission made, the last one dated, the last one echoed, and the last one
    /// that a timeout caused.
    number: u64,
    dated: u64,
    echoed: u64,
    after_pause: Option<u64>,
    departures: Departures,
    round_trip: RoundTrip,
    /// When a packet last left, or the peer last made progress; `None` until the next tick.
    active_at: Option<Micros>,
    /// The sum of the timeouts since the peer was heard. This process's own absences add little.
    silence: Micros,
    /// The last nudge's number, and how many were answered since the peer made progress.
    nudge: Option<u64>,
    nudges_answered: u8,
    /// The engine's notes: whether the next tick will serve this flow, when its timer is set for,
    /// and whether the peer counts as a busy sender.
    pub listed: bool,
    pub timer: Micros,
    pub busy: bool,
}

impl Flow {
    pub fn is_unreached(&self) -> bool {
        self.echoed == 0 && self.number > 0
    }

    pub fn wake(peer: PeerId, resting: Resting, advertised: u8) -> Self {
        Self {
            peer,
            path: resting.path,
            arrivals: Arrivals::new(resting.expected, resting.echo),
            assembly: Assembly::Between,
            queue: VecDeque::new(),
            sent: None,
            flight: Flight::new(resting.next),
            window: Window::new(advertised),
            heard: Heard { ack: resting.next, echo: 0, advertised, is_new: false },
            unasked: 0,
            number: resting.number,
            dated: resting.number,
            echoed: resting.number,
            after_pause: None,
            departures: Departures::default(),
            round_trip: resting.round_trip,
            active_at: None,
            silence: 0,
            nudge: None,
            nudges_answered: 0,
            listed: false,
            timer: Micros::MAX,
            busy: false,
        }
    }

    pub fn rest(&self) -> Resting {
        Resting {
            path: self.path,
            next: self.flight.next_seq(),
            expected: self.arrivals.expected(),
            number: self.number,
            echo: self.arrivals.echo(),
            round_trip: self.round_trip,
        }
    }

    /// Frees everything, and fails what was not done.
    pub fn abandon(mut self, common: &mut Common) {
        self.flight.acknowledge(self.flight.next_seq(), &mut common.pool);
        self.queue.into_iter().for_each(|frame| common.fail(frame.body.finish()));
        if let Assembly::Bulk { buffer, .. } = self.assembly {
            common.fail(buffer.finish());
        }
    }

    pub fn is_silent(&self) -> bool {
        self.silence > 0
    }

    /// Whether packets wait for the window.
    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        !self.queue.is_empty() || self.flight.has_lost()
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "queued={} unacknowledged={} window={} early={} timeout_us={} silent_us={}",
            self.queue.len(),
            self.flight.len(),
            self.window.size(),
            self.arrivals.ahead().count_ones(),
            self.round_trip.timeout(),
            self.silence,
        )
    }
}
