//! Round trips, timeouts, and the queue of peers that have a deadline.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use ferrule_base::PeerId;

use super::{MAX_WINDOW, Micros};

/// The pause in a peer's packets after which they are acknowledged unasked.
pub const ACK_DELAY: Micros = 250;
/// The longest wait between retransmissions.
pub const MAX_TIMEOUT: Micros = 1_000_000;
/// The idle time after which a peer's queues are freed.
pub const LINGER: Micros = 10_000;
/// The wait before any round trip has been measured. Too short a one costs a packet; too long a
/// one idles a receiver whose queue dropped the first burst of many senders.
const FIRST_TIMEOUT: Micros = 500;
/// Covers the coarseness of ticks.
const SLACK: Micros = 50;

/// A smoothed round trip and its deviation, as in RFC 6298. Zero means not yet measured.
#[derive(Clone, Copy, Debug, Default)]
pub struct RoundTrip {
    mean: u32,
    deviation: u32,
}

impl RoundTrip {
    /// A sample may include time that the peer spent computing, so each has a bounded effect.
    #[inline]
    pub fn add(&mut self, sample: Micros) {
        let sample = sample.min(4 * self.timeout()).min(MAX_TIMEOUT) as u32;
        if self.mean == 0 {
            *self = Self { mean: sample, deviation: sample / 2 };
        } else {
            self.deviation = (3 * self.deviation + self.mean.abs_diff(sample)) / 4;
            self.mean = (7 * self.mean + sample) / 8;
        }
    }

    /// The wait for an acknowledgement that the peer may delay.
    #[inline]
    pub fn timeout(self) -> Micros {
        self.prompt_timeout() + 2 * ACK_DELAY
    }

    /// The wait for one that it sends at once.
    #[inline]
    pub fn prompt_timeout(self) -> Micros {
        match self.mean {
            0 => FIRST_TIMEOUT,
            mean => Micros::from(mean + 4 * self.deviation) + SLACK,
        }
    }
}

/// The wait after `silence`. It grows by a third or so each time, so that a peer that can listen
/// again is not kept waiting for much longer than it was away. `noise` adds up to a half, so that
/// senders who lost packets together do not retry together.
#[inline]
pub fn back_off(base: Micros, silence: Micros, noise: u64) -> Micros {
    let wait = (base + silence / 4).min(MAX_TIMEOUT * 2 / 3);
    wait + wait * (noise.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) / 512
}

/// When recent transmissions left: each entry is the last number that a tick found sent.
#[derive(Debug, Default)]
pub struct Departures(VecDeque<(u64, Micros)>);

impl Departures {
    #[inline]
    pub fn note(&mut self, number: u64, now: Micros) {
        if self.0.len() == MAX_WINDOW {
            self.0.pop_front();
        }
        self.0.push_back((number, now));
    }

    /// When transmission `number` left. It and all before it are then forgotten.
    #[inline]
    pub fn take(&mut self, number: u64) -> Option<Micros> {
        while let Some(&(last, time)) = self.0.front() {
            if last <= number {
                self.0.pop_front();
            }
            if last >= number {
                return Some(time);
            }
        }
        None
    }
}

/// Deadlines, earliest first. None is ever cancelled: its owner checks it when it comes up.
#[derive(Default)]
pub struct Timers(BinaryHeap<Reverse<(Micros, PeerId)>>);

impl Timers {
    pub fn set(&mut self, at: Micros, peer: PeerId) {
        self.0.push(Reverse((at, peer)));
    }

    #[inline(always)]
    pub fn earliest(&self) -> Option<Micros> {
        self.0.peek().map(|entry| entry.0.0)
    }

    #[inline(always)]
    pub fn pop_due(&mut self, now: Micros) -> Option<(Micros, PeerId)> {
        if self.earliest()? > now { None } else { self.0.pop().map(|entry| entry.0) }
    }
}
